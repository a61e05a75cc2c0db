"""What can be known of a rule's argument with no data, so that a needless check leaves nothing.

A value that no input reaches is computed by NumPy. Any other of bools or integers gets an interval.
Both are worked out on demand, from the nodes that the run has passed.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from opreg._core import CPU
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._ir.nodes import Value, values_in
from opreg._symbolic import Sym, fold
from opreg.jax._lax.runs import CURRENT, Run


class Span(NamedTuple):
    """All elements lie from `low` to `high`. Bools count as 0 and 1."""

    low: Any
    high: Any
    shape: Any = ()


def known(array: Any) -> Any:
    """An argument of the current rule as a NumPy array, if it depends on no input. Else None."""
    run = CURRENT.get()
    value = None if run is None else run.value_of(array)
    return None if run is None or value is None else _solve(run, value, _computed)


def lies_within(array: Any, low: Any, high: Any) -> bool:
    """Whether an argument of the current rule is sure to lie from `low` to `high`."""
    run = CURRENT.get()
    if not isinstance(array, jax.core.Tracer):
        span = _span_of_data(np.asarray(array))
    elif run is not None and (value := run.value_of(array)) is not None:
        span = _solve(run, value, _bounded)
    else:
        span = _whole(array.dtype)
    return bool(array.size == 0 or (low <= span.low and span.high <= high))


def span_of_term(term: Sym, bindings: Any) -> Span | None:
    """The bounds of a symbolic integer or bool, if no step of it can overflow or divide by zero."""
    run, limits = CURRENT.get(), _whole(np.dtype(np.int64))

    def leaf(item: Any) -> Span | None:
        number = bindings.get(item, item)
        if isinstance(number, int):
            return Span(number, number)
        value = None if run is None else run.items.get(item)
        if run is None or value is None or value.dtype.kind not in "biu":
            return None
        return fitting(_solve(run, value, _bounded))

    def fitting(span: Span) -> Span | None:
        return span if limits.low <= span.low and span.high <= limits.high else None

    def apply(name: str, *operands: Span | None) -> Span | None:
        if None in operands or name not in _OPERATORS:
            return None
        return fitting(_SPANS[_OPERATORS[name]](*operands))

    span: Span | None = fold(term, leaf, apply)
    return span


def _solve(run: Run, goal: Value, step: Callable[[Run, Value], Any]) -> Any:
    """`step` of each value that `goal` needs, operands first, and with no recursion."""
    pending = [goal]
    while pending:
        value = pending[-1]
        if (step, value) in run.facts:
            pending.pop()
            continue
        needed = _needs(run, value, step)
        if needed is None:
            run.facts[step, value] = step(run, value)
        else:
            pending.append(needed)
    return run.facts[step, goal]


def _needs(run: Run, value: Value, step: Any) -> Value | None:
    for operand in values_in(run.origins[value][1]) if value in run.origins else ():
        if step is _bounded and operand.dtype.kind not in "biu":
            continue
        if (step, operand) not in run.facts:
            return operand
        if run.facts[step, operand] is None:
            break
    return None


def _computed(run: Run, value: Value) -> Any:
    if value not in run.origins:
        return value.constant
    node, arguments = run.origins[value]
    if leaves(arguments, jax.Array) or "CPU" not in node.op._impls:
        return None
    if any(run.facts.get((_computed, x)) is None for x in values_in(arguments)):
        return None
    arguments = map_leaves(lambda x: run.facts[_computed, x], arguments, Value)
    for i in info_of(node.op).device_at:
        arguments[i] = CPU
    args, kwargs = info_of(node.op).split(arguments)
    with np.errstate(all="ignore"):
        try:
            return np.asarray(node.op.kernel("CPU")(*args, **kwargs))
        except (IndexError, ValueError, OverflowError):
            return None  # That node has a check of its own, which will fail.


def _whole(dtype: np.dtype[Any]) -> Span:
    if dtype.kind in "iu":
        return Span(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    return Span(0, 1) if dtype.kind == "b" else Span(-math.inf, math.inf)


def _span_of_data(data: Any) -> Span:
    return Span(int(data.min()), int(data.max())) if data.size else Span(0, 0)


def _bounded(run: Run, value: Value) -> Span:
    def operand(x: Value) -> Span:
        span = run.facts[_bounded, x] if x.dtype.kind in "biu" else _whole(x.dtype)
        return Span(span.low, span.high, run.shapes[x])

    whole = _whole(value.dtype)
    if (data := _solve(run, value, _computed)) is not None:
        return _span_of_data(data)
    if value not in run.origins:
        return whole
    node, arguments = run.origins[value]
    rule = _SPANS.get(node.op.name.partition("::")[2])
    if rule is None:
        return whole
    low, high = rule(*map_leaves(operand, arguments, Value))[:2]
    # What does not fit wraps around, and may then be anything.
    fits = whole.low <= low <= high <= whole.high
    return Span(low, high) if fits else whole


def _hull(*spans: Span) -> Span:
    return Span(min(x.low for x in spans), max(x.high for x in spans))


def _corners(fn: Callable[[Any, Any], Any], x: Span, y: Span) -> Span:
    results = [fn(a, b) for a in x[:2] for b in y[:2]]
    return Span(min(results), max(results))


def _total(x: Span, axes: Any, *options: Any) -> Span:
    count = math.prod(x.shape[axis] for axis in axes)
    return Span(x.low * count, x.high * count)


def _extreme(x: Span, axes: Any, *options: Any) -> Span:
    return x if all(x.shape[axis] for axis in axes) else _ANY


def _place(x: Span, axis: int, *options: Any) -> Span:
    return Span(0, x.shape[axis] - 1)


def _maximum(x: Span, y: Span) -> Span:
    return _corners(max, x, y)


def _minimum(x: Span, y: Span) -> Span:
    return _corners(min, x, y)


def _less(x: Span, y: Span) -> Span:
    return Span(int(x.high < y.low), int(x.low < y.high))


def _at_most(x: Span, y: Span) -> Span:
    return Span(int(x.high <= y.low), int(x.low <= y.high)) if _are_finite(x, y) else Span(0, 1)


def _are_finite(*spans: Span) -> bool:
    return all(x.high < math.inf for x in spans)


def _and(x: Span, y: Span) -> Span:
    if x[:2] == y[:2] == (1, 1):
        return x
    tops = [each.high for each in (x, y) if each.low >= 0]
    return Span(0, min(tops)) if tops else _ANY


def _on_bits(fn: Callable[[Any, Any], Any]) -> Callable[[Span, Span], Span]:
    return lambda x, y: _corners(fn, x, y) if set(x[:2] + y[:2]) <= {0, 1} else _ANY


def _equal(x: Span, y: Span) -> Span:
    return Span(int(x.low == x.high == y.low == y.high), int(x.low <= y.high and y.low <= x.high))


def _where(condition: Span, x: Span, y: Span) -> Span:
    return {(1, 1): x, (0, 0): y}.get(condition[:2]) or _hull(x, y)


def _remainder(x: Span, y: Span) -> Span:
    return Span(0, y.high - 1) if y.low > 0 else _ANY


def _fmod(x: Span, y: Span) -> Span:
    most = max(-y.low, y.high, 1) - 1
    return Span(min(max(x.low, -most), 0), max(min(x.high, most), 0))


def _floor_divide(x: Span, y: Span) -> Span:
    return _corners(lambda a, b: a // b, x, y) if y.low > 0 else _ANY


def _right_shift(x: Span, y: Span) -> Span:
    return _corners(lambda a, b: a >> b, x, y) if y.low >= 0 else _ANY


_ANY = Span(-math.inf, math.inf)
_KEEPING = (
    "broadcast", "contiguous", "convert", "copy", "detach", "getitem", "index", "partition",
    "positive", "reshape", "reshape_copy", "roll", "slice", "sort", "take", "to", "transpose",
)  # fmt: skip
# By the name of the op, which a primitive shares with the function that it serves.
_SPANS: dict[str, Callable[..., Span]] = {
    **dict.fromkeys(_KEEPING, lambda x, *options: x),
    **dict.fromkeys(("argmax", "argmin", "argsort"), _place),
    **dict.fromkeys(("max", "min", "reduce_max"), _extreme),
    **dict.fromkeys(("sum", "reduce_sum"), _total),
    "argpartition": lambda x, kth, axis: _place(x, axis),
    "searchsorted": lambda x, values, right: Span(0, x.shape[0]),
    "cumsum": lambda x, axis, *options: _hull(x, _total(x, [axis])),
    "concatenate": lambda arrays, axis: _hull(*arrays),
    "update_slice": lambda x, update, *options: _hull(x, update),
    "scatter": lambda x, indices, updates, axis: _hull(x, updates),
    "index_put.functional": lambda x, indices, axis, value, views: _hull(x, value),
    "add": lambda x, y: Span(x.low + y.low, x.high + y.high),
    "subtract": lambda x, y: Span(x.low - y.high, x.high - y.low),
    "multiply": lambda x, y: _corners(lambda a, b: a * b, x, y),
    "negative": lambda x: Span(-x.high, -x.low),
    "absolute": lambda x: Span(0, max(-x.low, x.high)),
    "floor_divide": _floor_divide,
    "divide": lambda x, y: _floor_divide(x, y) if x.low >= 0 else _ANY,
    "remainder": _remainder,
    "fmod": _fmod,
    "right_shift": _right_shift,
    "bitwise_and": _and,
    "bitwise_or": _on_bits(operator.or_),
    "bitwise_xor": _on_bits(operator.xor),
    "equal": _equal,
    "maximum": _maximum,
    "minimum": _minimum,
    "clip": lambda x, low, high: _minimum(_maximum(x, low), high),
    "where": _where,
    "less": _less,
    "greater": lambda x, y: _less(y, x),
    "less_equal": _at_most,
    "greater_equal": lambda x, y: _at_most(y, x),
}
# The op for each operator of a symbolic number.
_OPERATORS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "neg": "negative", "abs": "absolute",
    "floordiv": "floor_divide", "mod": "remainder", "min": "minimum", "max": "maximum",
    "eq": "equal", "lt": "less", "le": "less_equal", "and": "bitwise_and", "or": "bitwise_or",
    "where": "where",
}  # fmt: skip
