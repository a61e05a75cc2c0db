"""One maker for each kind of line. It may give a line that NumPy rejects, which is then dropped."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Unfit(Exception):
    """No value in scope suits this kind of line."""


class Maker(NamedTuple):
    feature: str
    make: Callable
    weight: float
    smooth: bool  # Its line is differentiable.


MAKERS = []


def maker(feature, weight=1.0, smooth=True):
    return lambda make: MAKERS.append(Maker(feature, make, weight, smooth))


def repeats_elements(x):
    reach = x.itemsize
    for stride, size in sorted(zip(map(abs, x.strides), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _slice(b, size):
    rng = b.rng
    if rng.random() < 0.3:
        return rng.choice(
            [":", "::2", "::-1", "1::2", "::-2", "::3", "1:", ":-1", f":{b.number()}"]
        )
    if rng.random() < 0.1:
        return (
            f"{rng.randint(-size - 1, size)}:{rng.randint(-size, size + 1)}:{rng.choice([1, -1])}"
        )
    return b.window(size, rng.randint(min(1, size), size))


def _key(b, name, integers=0.2):
    shape = b.scope[name].shape
    items = [
        str(b.rng.randrange(-size, size)) if size and b.rng.random() < integers else _slice(b, size)
        for size in shape[: b.rng.randint(1, len(shape))]
    ]
    return ", ".join(items)


def _part(b, fits=lambda x: x.ndim):
    """An array to write: a variable, or a slice of one."""
    name = b.target(fits)
    return f"{name}[{_key(b, name, 0)}]" if b.scope[name].ndim and b.rng.random() < 0.4 else name


def _operand(b, text):
    """Something that broadcasts to the shape of `text`."""
    roll = b.rng.random()
    if roll < 0.2:
        return b.number()
    if roll < 0.3 and b.names(lambda x: not x.ndim, scalars=True):
        return b.array(lambda x: not x.ndim, scalars=True)
    if roll < 0.4 and b.value(text).ndim > 1:
        return b.alike(f"{text}[0]")
    return b.alike(text)


def _assigned(b, text):
    """A value for `text[...] = value`. In 1-d, NumPy heeds overlap only at equal strides."""
    operand = _operand(b, text)
    target, value = b.value(text), b.value(operand)
    if np.ndim(target) != 1 or not np.may_share_memory(target, value):
        return operand
    heeded = (target.strides, target.dtype) == (value.strides[-1:], value.dtype)
    return operand if heeded else f"{operand}.copy()"


# Views


@maker("slice", 4)
def _(b):
    x = b.array()
    return f"{b.new()} = {x}[{_key(b, x, 0)}]"


@maker("integer index", 1.5)
def _(b):
    x = b.array()
    return f"{b.new()} = {x}[{_key(b, x, 0.7)}, ...]"


@maker("None index", 0.7)
def _(b):
    x = b.array(lambda x: x.ndim < 3, scalars=True)
    key = b.rng.choice(["None", "..., None", ":, None", "None, ::-1", "None, 0"])
    return f"{b.new()} = {x}[{key}]"


@maker("transpose", 2)
def _(b):
    x = b.array(lambda x: x.ndim > 1)
    order = tuple(b.rng.sample(range(b.scope[x].ndim), b.scope[x].ndim))
    forms = [f"{x}.T", f"{x}.transpose{order}", f"{x}.swapaxes(0, -1)", f"np.moveaxis({x}, 0, -1)"]
    return f"{b.new()} = {b.rng.choice([*forms, f'np.flip({x})'])}"


def _reshape(b, shares):
    x = b.array(lambda x: x.size > 1 and (shares or not x.flags.c_contiguous))
    shape = b.scope[x].shape
    forms = [
        "reshape(-1)",
        "ravel()",
        "reshape(2, -1)",
        "reshape(-1, 2)",
        f"reshape({shape[::-1]})",
    ]
    forms += [f"reshape({x}.shape[0], -1)", f"reshape(-1, {shape[-1]})", "squeeze()"]
    text = f"{x}.{b.rng.choice(forms)}" if b.rng.random() < 0.9 else f"np.ravel({x}, order='F')"
    if np.may_share_memory(b.value(text), b.scope[x]) != shares:
        raise Unfit
    return f"{b.new()} = {text}"


maker("reshape that aliases", 2.5)(lambda b: _reshape(b, True))
maker("reshape that copies", 1.5)(lambda b: _reshape(b, False))


@maker("split", 0.8)
def _(b):
    x = b.array()
    axis = b.rng.randrange(b.scope[x].ndim)
    where = b.rng.choice([2, [b.rng.randint(0, b.scope[x].shape[axis])]])
    return f"{b.new()}, {b.new()} = np.split({x}, {where}, axis={axis})"


@maker("unstack", 0.8)
def _(b):
    x = b.array(lambda x: x.size and min(x.shape, default=9) <= 4)
    shape = b.scope[x].shape
    axis = shape.index(min(shape))
    return f"[{', '.join(b.new() for _ in range(shape[axis]))}] = np.unstack({x}, axis={axis})"


@maker("broadcast_to", 0.7)
def _(b):
    x = b.array(lambda x: x.ndim < 3, scalars=True)
    shape = tuple(3 if size == 1 else size for size in b.scope[x].shape)
    return f"{b.new()} = np.broadcast_to({x}, {(2,) * b.rng.randint(0, 1) + shape})"


@maker("diagonal", 0.8)
def _(b):
    x = b.array(lambda x: x.ndim > 1)
    return f"{b.new()} = np.diagonal({x}, {b.rng.randint(-1, 1)}, 0, {b.rng.choice([1, -1])})"


@maker("dtype view", 1.2, smooth=False)
def _(b):
    x = b.array(lambda x: x.size)
    return f"{b.new()} = {x}.view(np.{b.rng.choice(['int64', 'int32', 'int32', 'uint8'])})"


@maker("as_strided", 1.2)
def _(b):
    x = b.array(lambda x: x.size > 3)
    array, rng = b.scope[x], b.rng
    half, unit = array.shape[-1] // 2, array.itemsize
    if rng.random() < 0.4:
        step = f"{x}.strides[-1]"
        shape, strides = (2, half), f"({rng.choice([1, half])} * {step}, {step})"
    elif array.flags.c_contiguous:
        count = array.size // 2
        shape, strides = rng.choice(
            [((count,), (2,)), ((count, 2), (1, count)), ((2, count), (1, 1)), ((2, count), (1, 2))]
        )
        strides = tuple(stride * unit for stride in strides)
    else:
        raise Unfit
    return f"{b.new()} = xp.as_strided({x}, {shape}, {strides})"


# New arrays


@maker("arithmetic", 4)
def _(b):
    x = b.array(lambda x: True, scalars=True)
    y, sign = _operand(b, x), b.rng.choice("+-*")
    if sign == "*" and b.smooth and b.rng.random() < 0.9:
        # Eagerly, a backward is refused if what it saved was overwritten.
        return f"{b.new()} = np.sin({x} + 1) * ({y} - 1)"
    return f"{b.new()} = {x} {sign} {y}"


@maker("copy", 1.5)
def _(b):
    x = b.array(lambda x: True)
    dtype = "float64" if b.smooth else b.rng.choice(["float64", "int64"])
    forms = [f"{x}.copy()", f"np.copy({x})", f"{x}.copy(order='F')", f"{x}.flatten()"]
    forms += [f"{x}.astype(np.{dtype})", f"{x}.astype(np.{dtype}, copy=False)"]
    return f"{b.new()} = {b.rng.choice(forms)}"


@maker("reduction, join or gather", 1.5)
def _(b):
    x = b.array()
    forms = [f"{x}.sum(axis=0)", f"np.cumsum({x}, axis=-1)", f"np.concatenate([{x}, {x}[:1]])"]
    forms += [f"{x}[{_indices(b, x)}]", f"np.where({x} > 0.25, {x}, {b.alike(x)})"]
    forms += [f"{x}[{x} > 0.25].sum()"]
    return f"{b.new()} = {b.rng.choice(forms)}"


@maker("factory", 1.5)
def _(b):
    x, v = b.array(lambda x: True), b.new()
    shape, dtype = b.scope[x].shape, f"dtype=np.{b.scope[x].dtype}"
    forms = [f"np.zeros_like({x})", f"np.full_like({x}, 2)", f"xp.zeros({x}.shape, {dtype})"]
    forms += [f"xp.full({shape}, 3, {dtype})", f"xp.asarray(np.ones({shape}, {dtype}))"]
    forms += [f"np.empty_like({x}); {v}[...] = {x}", f"xp.empty({shape}, {dtype}); {v}.fill(1)"]
    return f"{v} = {b.rng.choice(forms)}"


@maker("NumPy scalar", 1.2)
def _(b):
    if b.rng.random() < 0.3:
        x, v = b.array(lambda x: isinstance(x, np.generic), scalars=True), b.new()
        return f"{v} = {x}; {v} += 1"
    x = b.array()
    index = ", ".join(str(b.rng.randrange(-size, size)) for size in b.scope[x].shape)
    return f"{b.new()} = {b.rng.choice([f'{x}[{index}]', f'{x}[{index}]', f'{x}.sum()'])}"


@maker("constant", 1.2)
def _(b):
    x = b.array()
    array, rng = b.scope[x], b.rng
    text = f"np.arange({array.shape[-1]}, dtype=np.{array.dtype})"
    if rng.random() < 0.3:
        c = b.new("c", visible=False)
        return f"{c} = {text}; {b.new()} = {x} + {c}; {c} += 1; {b.new()} = {x} - {c}"
    c = b.constant(text + rng.choice(["", "[::-1]"]))
    if rng.random() < 0.4 and array.flags.writeable and not repeats_elements(array):
        return f"{b.target(lambda y: y is array)}[...] = {c}"
    return f"{b.new()} = {rng.choice([f'{c} * {x}', f'{x} - {c}', f'ops.scale({c}, 2) + {x}'])}"


# Built-in writes


@maker("in-place operator", 4)
def _(b):
    x = _part(b, lambda x: True)
    y, sign = _operand(b, x), b.rng.choice("++-*")
    if sign == "*" and b.smooth and b.rng.random() < 0.9:
        y = f"np.cos({y} - 1)"
    return f"{x}{'[...]' * (x.isalnum() and x not in b.own)} {sign}= {y}"


@maker("out=", 1.5)
def _(b):
    x = _part(b, lambda x: True)
    first, name = b.alike(x), b.rng.choice(["add", "subtract"])
    where = f", where={b.alike(x)} > 0.25" * (b.rng.random() < 0.2)
    result, operands = b.new(), [first, _operand(b, x)]
    if where:
        operands = [_apart(b, operand, x) for operand in operands]
    return f"{result} = np.{name}({', '.join(operands)}, out={x}{where})"


def _apart(b, operand, out):
    """With an overlap, NumPy casts the elements that `where` leaves out to the operands' dtype."""
    value, target = b.value(operand), b.value(out)
    is_spoilt = np.may_share_memory(value, target) and value.dtype != target.dtype
    return f"{operand}.copy()" if is_spoilt else operand


@maker("fill", 0.8)
def _(b):
    return f"{b.target(repeats=not b.smooth)}.fill({b.number()})"


@maker("copyto", 1)
def _(b):
    x = _part(b, lambda x: True)
    if b.rng.random() < 0.3:
        return f"np.copyto({x}, {_operand(b, x)} + 0, where={b.alike(x)} > 0.25)"
    return f"np.copyto({x}, {_assigned(b, x)})"


@maker("assignment by slice", 3)
def _(b):
    x = b.target(lambda x: x.ndim)
    text = f"{x}[{_key(b, x)}]"
    return f"{text} = {_assigned(b, text)}"


def _indices(b, name):
    shape = b.scope[name].shape
    count = b.rng.randint(1, 3)
    lists = [str([b.rng.randrange(-size, size) for _ in range(count)]) for size in shape]
    forms = [lists[0], f"..., {lists[-1]}", ", ".join(lists)]
    if not b.smooth and b.rng.random() < 0.2:
        return f"{b.array()}.flatten()[:2].astype(np.int64) % {shape[0]}"
    return b.rng.choice(forms)


@maker("assignment by integer array", 1.5)
def _(b):
    x = b.target(lambda x: x.ndim and x.size)
    key = _indices(b, x)
    value = _operand(b, f"{x}[{key}]")
    if b.rng.random() < 0.15:
        return f"np.add.at({x}, np.s_[{key}], {value} + 0)"
    return f"{x}[{key}] {b.rng.choice(['=', '=', '+='])} {value}"


@maker("assignment by mask", 1.2)
def _(b):
    x = b.target(lambda x: x.ndim)
    mask, m = f"{b.alike(x)} > 0.25", b.new("m", visible=False)
    forms = [f"{x}[{mask}] = {b.number()}", f"{x}[{mask}] += 1"]
    return b.rng.choice([*forms, f"{m} = {mask}; {x}[{m}] = {b.alike(x)}[{m}]"])


@maker("other function that writes", 1)
def _(b):
    x = _part(b, lambda x: x.ndim and x.size)
    y = b.alike(x)
    forms = [f"np.cumsum({y} + 0, axis=0, out={x})", f"np.sum({y} + 0, axis=0, out={x}[0, ...])"]
    forms += [f"np.clip({y}, -1.25, 1.25, out={x})", f"np.negative({y}, {x})"]
    forms += [f"np.put({x}, [0, -1], {b.number()})", f"np.fill_diagonal({x}, {b.number()})"]
    return b.rng.choice(forms + [f"{x}.sort()"] * (not b.smooth))


@maker("position that the data decides", 0.5, smooth=False)
def _(b):
    x, n = b.target(lambda x: x.ndim and len(x) > 1), b.new("n", visible=False)
    position = f"{n} = ({b.array()} > 0.25).sum().item() % 2"
    forms = [f"{x}[{n}] = {b.number()}", f"ops.step({x}[{n}, ...])", f"{x}[{n}:] += 1"]
    return f"{position}; {b.rng.choice(forms)}"


# Custom ops


@maker("pure custom op", 1.5)
def _(b):
    x = b.array(lambda x: True, scalars=True)
    if b.rng.random() < 0.6:
        return f"{b.new()} = ops.scale({x}, {b.number()})"
    return f"{b.new()}, [{b.new()}, {b.new()}] = ops.spread({x})"


@maker("layout-sensitive kernel", 1.2)
def _(b):
    if b.smooth or b.rng.random() < 0.5:
        return f"ops.stamp_layout({_part(b)})"
    return f"{b.new()} = ops.in_memory_order({b.array()})"


@maker("custom op that writes", 2.5)
def _(b):
    out = _part(b)
    x = b.alike(out)
    return b.rng.choice([f"ops.accumulate({out}, {x})", f"ops.reverse({x}, {out})"])


@maker("returned written argument", 1.2)
def _(b):
    x = _part(b, lambda x: True)
    return f"{b.new()} = ops.step({b.rng.choice([x, x, f'ops.step({x})'])})"


@maker("several written arguments", 1.2)
def _(b):
    x = _part(b)
    return f"{b.new()}, {b.new()} = ops.exchange({x}, {b.alike(x, written=True)})"


@maker("written list", 1)
def _(b):
    xs = [_part(b, lambda x: True) for _ in range(b.rng.choice([0, 1, 2, 2, 3]))]
    return f"ops.bump_all([{', '.join(xs)}], {b.number()})"


@maker("written optional", 1)
def _(b):
    if b.rng.random() < 0.3:
        return f"{b.new()} = ops.maybe({b.array()})"
    out = _part(b)
    return f"{b.new()} = ops.maybe({b.alike(out)}, {out})"


@maker("write with fresh results", 1)
def _(b):
    return f"{b.new()}, {b.new()} = ops.observe({_part(b)}, {b.array()}, high={_part(b)})"


@maker("custom view", 1.5)
def _(b):
    x, name = b.array(), b.rng.choice(["every_other", "turned", "halves"])
    return f"{b.new()}{f', {b.new()}' if name == 'halves' else ''} = ops.{name}({x})"


@maker("view of one of two arguments", 0.6)
def _(b):
    return f"{b.new()} = ops.pick({b.array()}, {b.array()}, {b.rng.random() < 0.5})"


@maker("view of a written argument", 1)
def _(b):
    return f"{b.new()} = ops.scale_tail({_part(b)}, {b.number()})"


@maker("Composite that writes", 0.8)
def _(b):
    out = _part(b)
    x = b.alike(out)
    if np.shares_memory(b.value(out), b.value(x)):
        b.tags.add("overlapping arguments")
    return f"{b.new()} = ops.blend({out}, {x})"


@maker("effect", 1.5)
def _(b):
    x = b.array(lambda x: True, scalars=True)
    return b.rng.choice([f"ops.note({x})", f"ops.note({x} + 1)", f"{b.new()} = ops.tick({x})"])
