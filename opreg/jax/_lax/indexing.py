"""Reading and writing by index arrays and masks. XLA clamps an index, so each one is checked."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from opreg._errors import IndexingError, ShapeError
from opreg._ir.nodes import Node
from opreg._lowering.rules import Rule
from opreg._ops.pointwise import kind
from opreg.jax._lax.checks import insist
from opreg.jax._lax.numerics import broadcast, cast, counter_for, gathering, where, widened
from opreg.jax._lax.pointwise import ufunc_rule
from opreg.jax._lax.ranges import known, lies_within
from opreg.jax._lax.table import RULES

_BOOL = np.dtype(bool)


def _positions(index: Any, size: Any, *, wraps: bool, is_read: bool = True) -> Any:
    """`index`, checked and counted from the start. With `wraps`, -1 is the last."""
    if lies_within(index, 0, size - 1):
        return cast(index, counter_for(size))
    lowest = -size if wraps else 0
    is_safe = lies_within(index, lowest, size - 1) or not is_read
    counter = counter_for(size)
    index = cast(index, counter if np.can_cast(index.dtype, counter) else np.dtype(np.int64))
    if not is_safe:
        problem = f"an index is out of bounds for an axis of size {size}."
        insist((index >= lowest) & (index < size), IndexingError, problem)
    return cast(where(index < 0, index + size, index), counter)


def _selection(x: Any, indices: Sequence[Any], axis: int) -> list[Any]:
    """The positions on each indexed axis. As in NumPy, an array that picks nothing is not read."""
    picks = jnp.broadcast_shapes(*[index.shape for index in indices])
    return [
        _positions(index, size, wraps=True, is_read=0 not in picks or not index.ndim)
        for index, size in zip(indices, x.shape[axis:], strict=False)
    ]


def _key(places: Sequence[Any], axis: int) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, *places)


def _picked_shape(x: Any, places: Sequence[Any], axis: int) -> tuple[Any, ...]:
    picks = jnp.broadcast_shapes(*[each.shape for each in places])
    return (*x.shape[:axis], *picks, *x.shape[axis + len(places) :])


def gather(x: Any, places: Sequence[Any], axis: int) -> Any:
    if x.size == 0:
        return jnp.zeros(_picked_shape(x, places, axis), x.dtype)

    def read(x: Any, *places: Any) -> Any:
        return x.at[_key(places, axis)].get(mode="clip", wrap_negative_indices=False)

    return gathering(read, jnp.asarray(x), *places)


@RULES.rule("prim::take")
def _take(x: Any, indices: Any, axis: int) -> Any:
    return gather(x, [_positions(indices, x.shape[axis], wraps=False)], axis)


@RULES.rule("opreg::index")
def _index(x: Any, indices: Sequence[Any], axis: int) -> Any:
    return gather(x, _selection(x, indices, axis), axis)


RULES.rule("opreg::take")(lambda x, indices, axis: _index(x, [indices], axis))


def _merged(x: Any, places: Sequence[Any], axis: int, value: Any) -> tuple[Any, Any, Any]:
    """`x` with the indexed axes as one, a vector of positions on that, and an update for each."""
    before, sizes, after = (
        x.shape[:axis],
        x.shape[axis:][: len(places)],
        x.shape[axis + len(places) :],
    )
    counter = counter_for(math.prod(sizes))
    flat = cast(places[0], counter)
    for place, size in zip(places[1:], sizes[1:], strict=True):
        flat = flat * size + cast(place, counter)
    if value is not None:
        value = broadcast(value, _picked_shape(x, places, axis)).reshape(*before, flat.size, *after)
    return jnp.reshape(x, (*before, math.prod(sizes), *after)), flat.reshape(flat.size), value


def _target(merged: Any, flat: Any, updates: Any, axis: int) -> tuple[Any, Any]:
    """A lone update gets a second, past the end, for the reason that `_update_slice` gives."""
    if flat.size == 1:
        flat = jnp.concatenate([flat, jnp.full_like(flat, merged.shape[axis])])
        updates = jnp.concatenate([updates, lax.stop_gradient(updates)], axis)
    return merged.at[_key([flat], axis)], updates


def _scatter(x: Any, places: Sequence[Any], axis: int, value: Any, is_distinct: bool) -> Any:
    """Of equal places the last wins, where XLA lets any."""
    merged, flat, updates = _merged(x, places, axis, value)
    if 0 in (x.size, flat.size):
        return x
    if not is_distinct and flat.size != 1:
        size = merged.shape[axis]
        order = lax.iota(counter_for(size + flat.size), flat.size)
        last = jnp.zeros(size, order.dtype).at[flat].max(order, mode="drop")
        # Each loser gets a place of its own past the end, where it is dropped.
        flat = where(gather(last, [flat], 0) == order, flat, size + order)
    target, updates = _target(merged, flat, updates, axis)
    return target.set(updates, mode="drop", unique_indices=True).reshape(x.shape)


def _are_distinct(indices: Sequence[Any], sizes: Sequence[Any]) -> bool:
    data = [known(index) for index in indices]
    if any(each is None for each in data) or 0 in sizes:
        return False
    flat = np.ravel_multi_index([each.astype(np.intp) for each in data], sizes, "wrap")
    return bool(np.unique(flat).size == np.size(flat))


def _scatter_add(x: Any, places: Sequence[Any], axis: int, value: Any) -> Any:
    merged, flat, updates = _merged(widened(x), places, axis, widened(value))
    if 0 in (x.size, flat.size):
        return x
    target, updates = _target(merged, flat, updates, axis)
    return cast(target.add(updates, mode="drop"), x.dtype).reshape(x.shape)


@RULES.rule("prim::scatter")
def _scatter_primitive(x: Any, indices: Any, updates: Any, axis: int) -> Any:
    places = _positions(indices, x.shape[axis], wraps=False)
    return _scatter(x, [places], axis, updates, _are_distinct([indices], [x.shape[axis]]))


@RULES.rule("prim::scatter_add")
def _scatter_add_primitive(x: Any, indices: Any, updates: Any, axis: int) -> Any:
    return _scatter_add(x, [_positions(indices, x.shape[axis], wraps=False)], axis, updates)


def _is_plain_write(node: Node) -> bool:
    """False where the written array overlaps another argument."""
    return node._values[-1] is None


@RULES.rule("opreg::index_put.functional", when=_is_plain_write)
def _index_put(x: Any, indices: Sequence[Any], axis: int, value: Any, views: None) -> Any:
    is_distinct = _are_distinct(indices, x.shape[axis : axis + len(indices)])
    return _scatter(x, _selection(x, indices, axis), axis, cast(value, x.dtype), is_distinct)


@RULES.rule("opreg::mask_put.functional", when=_is_plain_write)
def _mask_put(x: Any, mask: Any, axis: int, value: Any, views: None) -> Any:
    """Each true element reads the value at its rank, so no size depends on the mask."""
    before, after = x.shape[:axis], x.shape[axis + mask.ndim :]
    chosen, rank = mask.reshape(mask.size), len(before) + 1 + len(after)
    value = cast(value, x.dtype).reshape((1,) * (rank - value.ndim) + value.shape)
    if (count := value.shape[axis]) != 1:
        problem = f"{count} values cannot be assigned where the mask picks another number."
        insist(jnp.sum(chosen, dtype=counter_for(mask.size)) == count, ShapeError, problem)
        value = gather(value, [jnp.cumsum(chosen, dtype=counter_for(mask.size)) - 1], axis)
    value = broadcast(value, (*before, mask.size, *after)).reshape(x.shape)
    return where(mask.reshape(mask.shape + (1,) * len(after)), value, x)


@RULES.maker("opreg::ufunc_at.functional")
def _ufunc_at(node: Node) -> Rule | None:
    """A sum is one scatter. Any other update takes its turn in a loop, as in NumPy."""
    x, _, _, value, name, views = node._values
    ufunc = vars(np).get(name)
    if views is not None or not isinstance(ufunc, np.ufunc):
        return None
    if name == "add" and x.dtype == value.dtype != _BOOL:
        return lambda x, indices, axis, value, *rest: _scatter_add(
            x, _selection(x, indices, axis), axis, value
        )
    operands = [x] if value is None else [x, value]
    is_wide = all(kind(each.dtype) != "f" or each.dtype.itemsize >= 4 for each in operands)
    step = ufunc_rule(ufunc, *[each.dtype for each in operands])
    # The decomposition has no loop, and so a gradient that costs far less.
    if step is None or not is_wide or kind(x.dtype) == "f" or "power" in name:
        return None

    def rule(x: Any, indices: Sequence[Any], axis: int, value: Any, *rest: Any) -> Any:
        merged, flat, updates = _merged(x, _selection(x, indices, axis), axis, value)
        if 0 in (x.size, flat.size):
            return x

        def update(rows: Any, turn: Any) -> Any:
            old = lax.dynamic_index_in_dim(rows, turn[0], axis, keepdims=False)
            new = cast(step(old, *turn[1:]), x.dtype)
            return lax.dynamic_update_index_in_dim(rows, new, turn[0], axis), None

        turns = (flat,) if updates is None else (flat, jnp.moveaxis(updates, axis, 0))
        return lax.scan(update, merged, turns)[0].reshape(x.shape)

    return rule
