"""A backward in torch that only calls opreg's ops and moves data, as those calls on Tensors.

It is traced on fakes, once for each kind of call. A transform or a host then batches and shards
each of its calls by that op's own rules, where `_rules.py` would show it one opaque op.
"""

from __future__ import annotations

import re
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import opreg.numpy as xp
from opreg._C import unwatched
from opreg._context import context
from opreg._core import Device, Op, Tensor, hooks
from opreg._core.namespaces import Namespace, Ops, Overloads
from opreg._core.schema_info import leaves, map_leaves
from opreg._lowering.state import is_on_mutable
from opreg._pystate.guards import ABSENT, Guard, Kind
from opreg._pystate.survey import Survey
from opreg._symbolic import Sym, SymInt, same
from opreg.torch import _private
from opreg.torch._arrays import torch_device, torch_dtype
from opreg.torch._bridge import bridge_of, foreign_keys
from opreg.torch._importer.flattening import Flattener
from opreg.torch._importer.steps import Step
from opreg.torch._packed import replays
from opreg.torch._reading import draws, hides_derivative, may_trace, named_ops, reading_of
from opreg.torch._tracing import SYMBOLIC, example_of, faking

# `backward(call, tensors)` gives a list of tensors and Nones. See `_rules.py` for `call`.
Backward = Callable[[Any, list[Any]], list[Any]]

_KEPT: Final = 64  # Traces, for each op.
_MOVES: Final = frozenset(
    ["alias", "clone", "_to_copy", "view", "_unsafe_view", "permute", "t", "transpose", "unsqueeze"]
)
# Their rules would add guards on a symbolic size.
_MOVES_BY_SIZE: Final = frozenset(["squeeze", "expand", "select", "slice", "zeros_like"])
# Names of torch's that ask about a layout, the tape or a setting, of which a trace shows nothing.
_ASKS: Final = re.compile(
    r"(is|are|get|set)_(?!cuda|cpu|floating_point)\w+|\w*(_grad|_mode|seed)_?|_\w+"
    r"|stride|storage\w*|dim_order|data|grad_fn|autocast|compile|vmap"
)
_ORDERS: Final = frozenset(["contiguous", "channels_last", "channels_last_3d"])
_VALUES: Final = (type(None), int, float, complex, str, np.dtype, Device, SymInt)
_lock: Final = threading.RLock()  # FX patches classes while it traces.


class _Trace(NamedTuple):
    steps: list[Step]  # The first are the inputs: the sizes, and then the tensors.
    results: list[Any]
    dense: set[Step]  # The operands of ops that are in C order.


@dataclass
class _Size:
    """In place of a symbolic size."""

    index: int


def seen_through(op: Op, backward: Backward, call: Any, tensors: list[Tensor]) -> list[Any] | None:
    """What `backward` gives, by calls on these Tensors. None if it must stay opaque."""
    found, trace, sizes = unwatched((), _look_up, op, backward, call, tensors)
    if trace is None:
        return None
    if (enclosing := context.get().state_guards) is not None:
        enclosing += found.guards
    steps, results, dense = trace
    known = dict(zip(steps, [*sizes, *tensors], strict=False))

    def operand(step: Step) -> Any:
        """A kernel may rely on a `contiguous()`, which leaves no node for a fake in C order."""
        is_dense = step in dense and known[step].ndim
        return xp.ascontiguousarray(known[step]) if is_dense else known[step]

    for step in steps:
        if step.fn is not None:
            value_of = operand if step.fn in replays.values() else known.__getitem__
            args = map_leaves(value_of, step.args, Step)
            known[step] = result = step.fn(*args)
            if step.base is None and type(result) is Tensor and args and result is args[0]:
                known[step] = hooks.copy(result)  # The rule of a clone gives its argument.
    return map_leaves(known.__getitem__, results, Step)  # type: ignore[no-any-return]


def _is_c_order(like: Any) -> bool:
    shape, strides = ([*map(example_of, each)] for each in (like.shape, like.stride()))
    return torch.empty_strided(shape, strides, device="meta").is_contiguous()


def _look_up(op: Op, backward: Backward, call: Any, tensors: list[Tensor]) -> Any:
    found = reading_of(op, "Autograd")  # A new one after any change to an op, or to what it reads.
    seen, traces = op._cache.get(seen_through, (None, None))
    if seen is not found:
        traces = {} if _is_plain(op, found) else None
        op._cache[seen_through] = found, traces
    if traces is None or not _is_constant(call):
        return found, None, []
    kinds = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
    sizes: list[Sym] = []

    def number(size: Sym) -> _Size:
        if not any(same(size, each) for each in sizes):
            sizes.append(size)
        return _Size([same(size, each) for each in sizes].index(True))

    call, kinds = map_leaves(number, [call, kinds], Sym)
    key = repr([call, kinds])  # As text, 1 is not 1.0.
    with _lock:
        if key not in traces:
            if len(traces) == _KEPT:
                del traces[next(iter(traces))]
            traces[key] = _trace(backward, call, kinds, len(sizes), found)
        return found, traces[key], sizes


def _is_constant(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, _VALUES)


def _is_plain(op: Op, found: Survey) -> bool:
    """Whether all its code was read, and what it does rests on its arguments' kinds alone."""
    is_read = found.codes and found.is_pure and "_adopted" not in vars(op)
    if not (is_read and may_trace(op, "Autograd")) or hides_derivative(op, "Autograd"):
        return False
    called = [each for each in found.objects if isinstance(each, Op)] + named_ops(found.names)
    return not (
        any(map(_asks, found.names))
        or any(map(torch.is_tensor, found.objects))
        or not all(_is_on_code(guard, found) for guard in found.guards)
        or any(_differs(each) for each in called if not each._builtin)
    )


def _differs(op: Op) -> bool:
    """Whether the trace may lose what PyTorch does for a call: it opens a Composite, for one."""
    has_two_rules = "Composite" in op._declared and "Autograd" in op._declared
    return has_two_rules or draws(op) or bool(foreign_keys(bridge_of(op)))


def _asks(name: str) -> bool:
    member = vars(torch).get(name)
    if isinstance(member, types.ModuleType):
        return name not in ("ops", "torch")
    return (member is not None or hasattr(torch.Tensor, name)) and bool(_ASKS.fullmatch(name))


def _is_on_code(guard: Guard, found: Survey) -> bool:
    value = guard.value
    if is_on_mutable(guard):
        return False
    if guard.kind in (Kind.KEYS, Kind.OBJECT) or type(guard.holder) is types.FunctionType:
        return True
    if isinstance(value, types.ModuleType):
        return not value.__name__.startswith("torch.")
    if isinstance(value, types.FunctionType):
        return value.__code__ in found.codes
    if isinstance(value, (type, types.BuiltinFunctionType)):
        return value.__module__ in ("builtins", "math")
    return value is ABSENT or isinstance(value, (Op, Ops, Namespace, Overloads))


def _trace(
    backward: Backward, call: Any, kinds: list[Any], count: int, found: Survey
) -> _Trace | None:
    env, flattener = ShapeEnv(), Flattener()

    def given(nest: Any, sizes: Any) -> Any:
        return map_leaves(lambda size: sizes[size.index], nest, _Size)

    def run(*inputs: Any) -> Any:
        return backward(given(call, inputs), [*inputs[count:]])

    try:
        with faking(_private.strict_fake_mode(env)), torch.inference_mode(False), torch.no_grad():
            with env.ignore_fresh_unbacked_symbols():  # A branch on one raises.
                sizes = [env.create_unbacked_symint() for _ in range(count)]
            fakes = [
                torch.empty(shape, dtype=torch_dtype(dtype), device=torch_device(device))
                for shape, dtype, device in given(kinds, sizes)
            ]
            assumed = _assumed(env)
            module = make_fx(run)(*sizes, *fakes)
        moves = _MOVES if count else _MOVES | _MOVES_BY_SIZE
        if _assumed(env) != assumed or not all(
            map(partial(_is_seen, moves, fakes[0].device), module.graph.nodes)
        ):
            return None
        inputs = [flattener.add(None, (), each) for each in (*sizes, *fakes)]
        results = flattener.inline(module, inputs)
    except Exception:  # The opaque call works, or raises an error of its own.
        return None
    given_to_ops = leaves([s.args for s in flattener.steps if s.fn in replays.values()], Step)
    operands = {step for step in given_to_ops if torch.is_tensor(step.like)}
    dense = {step for step in operands if _is_c_order(step.like)}
    # JAX and vmap hand a kernel C order, and would undo any other that the backward has asked for.
    if flattener.missing or (dense != operands and not _ORDERS.isdisjoint(found.names)):
        return None
    return _Trace(flattener.steps, results, dense)


def _assumed(env: ShapeEnv) -> Any:
    return env.num_deferred_runtime_asserts, dict(env.var_to_range), dict(env.replacements)


def _is_seen(moves: frozenset[str], device: torch.device, node: torch.fx.Node) -> bool:
    target, value = node.target, node.meta.get("val")
    if node.op != "call_function":
        return node.op != "get_attr"  # That is a tensor of its own.
    if any(tensor.device != device for tensor in leaves(value, torch.Tensor)):
        return False
    if target in replays:
        schema = _private.schema_of(target)
        return not schema.is_mutable and all("Tensor" in str(y.type) for y in schema.returns)
    if not isinstance(target, _private.OpOverload) or isinstance(value, SYMBOLIC):
        return True  # It picks from a tuple, or computes a size.
    is_aten = target.namespace == "aten" and target is not torch.ops.aten.view.dtype
    return is_aten and target.overloadpacket.__name__ in moves
