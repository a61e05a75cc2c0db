"""`pad`, with NumPy's named modes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg._core import Tensor, abstract_tensor, call, define_builtin
from opreg._core.accumulation import in_float32
from opreg._core.results import native
from opreg._errors import ShapeError
from opreg._ops import gather, views
from opreg._ops.pointwise import kind
from opreg._ops.protocol import np_protocol
from opreg._ops.shapes import as_size, normalize_axis
from opreg._symbolic import Size, expect, same, sym_max, sym_min, sym_or
from opreg.numpy import _reductions
from opreg.numpy._arithmetic import floor, maximum, minimum, rint
from opreg.numpy._conversion import tensor_of
from opreg.numpy._dtypes import cast, result_type
from opreg.numpy._elementwise import where
from opreg.numpy._operands import beside, count_up, is_sequence, stored
from opreg.numpy._protocols import implements, unsupported
from opreg.numpy._scalar_casts import checked

__all__ = ["pad"]

_STATISTICS = {"maximum": "max", "minimum": "min", "mean": "mean", "median": "median"}
# The one option that each mode takes.
_OPTIONS = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    "reflect": "reflect_type",
    "symmetric": "reflect_type",
    **dict.fromkeys(_STATISTICS, "stat_length"),
    **dict.fromkeys(("edge", "wrap", "empty")),
}


def _pairs(flat: Sequence[Any]) -> list[tuple[Any, Any]]:
    return list(zip(flat[::2], flat[1::2], strict=True))


def _cpu(x: Any, widths: Any, mode: Any, values: Any, lengths: Any, odd: bool) -> Any:
    options: dict[Any, Any] = {}
    if values:
        options[_OPTIONS[mode]] = _pairs([value[()] for value in values])
    elif lengths:
        options["stat_length"] = _pairs(lengths)
    elif odd:
        options["reflect_type"] = "odd"
    if mode == "mean":
        return in_float32(x.dtype, lambda x: np.pad(x, _pairs(widths), mode, **options), x)
    return np.pad(x, _pairs(widths), mode, **options)


def _abstract(x: Tensor, widths: Any, mode: str, values: Any, lengths: Any, odd: bool) -> Tensor:
    shape = [size + sum(pair) for size, pair in zip(x.shape, _pairs(widths), strict=True)]
    return abstract_tensor(shape, x.dtype, x.device)


def _edges(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    return x[gather.along(axis, slice(1))], x[gather.along(axis, slice(-1, None))]


def _on_axis(row: Tensor, x: Tensor, axis: int) -> Tensor:
    return row[(..., *(None,) * (x.ndim - axis - 1))]


def _repeat_inside(x: Tensor, axis: int, pair: Any, mode: str, odd: bool) -> Tensor:
    """The modes that take each new element from a place inside."""
    size = x.shape[axis]
    places = count_up(x, size + sum(pair)) - pair[0]
    if mode == "edge":
        return gather.take(x, minimum(maximum(places, 0), size - 1), axis)
    if mode == "wrap":
        return gather.take(x, places % sym_max(size, 1), axis)
    # The line is cut into stretches, of which every second is mirrored. The array is stretch 0.
    span = sym_max(size - 1 if mode == "reflect" else size, 1)
    stretch = where(places == size - 1, 0, places // span)
    within, mirrored = places - stretch * span, stretch % 2 == 1
    sources = minimum(where(mirrored, size - 1 - within, within), size - 1)
    taken = gather.take(x, sources, axis)
    if not odd:
        return taken
    # An odd reflection is a half turn about an edge, so each one adds multiples of the edges.
    stretch = where(size == 1, 0, stretch)
    mirrored = stretch % 2 == 1
    is_bool = kind(x.dtype) == "b"
    result = taken if is_bool else where(_on_axis(mirrored, x, axis), -taken, taken)
    for edge, times in zip(_edges(x, axis), (mirrored - stretch, mirrored + stretch), strict=True):
        times = _on_axis(times, x, axis)
        # NumPy goes back to bools after each turn, and on those 2 * edge - x is `edge or x`.
        turned = result | edge if is_bool else result + cast(times, x.dtype) * edge
        result = where(times == 0, result, turned)
    return cast(result, x.dtype)


def _ramp(x: Tensor, axis: int, width: Size, end: Tensor, edge: Tensor) -> Tensor:
    """What `linspace(end, edge, width, endpoint=False)` gives, in the dtype of `x`."""
    work = result_type(end.dtype, edge.dtype, 1.0)
    end = cast(end, work)
    rise, width_or_one = cast(edge, work) - end, sym_max(width, 1)
    counter, step = _on_axis(cast(count_up(x, width), work), x, axis), rise / width_or_one
    # NumPy rounds in another order if any step is 0, which shows in the floor of an integer.
    ramp = where(_reductions.any(step == 0), counter / width_or_one * rise, counter * step) + end
    return cast(floor(ramp) if kind(x.dtype) in "iu" else ramp, x.dtype)


def _statistic(x: Tensor, axis: int, mode: str, part: slice) -> Tensor:
    chunk = x[gather.along(axis, part)]
    result = getattr(np_protocol, _STATISTICS[mode])(chunk, axis=axis, keepdims=True)
    rounds = kind(x.dtype) in "iu" and kind(result.dtype) == "f"
    return cast(rint(result) if rounds else result, x.dtype)


def _border(x: Tensor, axis: int, side: int, width: Size, mode: str, option: Any) -> Tensor:
    """What the other modes put before (`side` 0) or after the array."""
    size = x.shape[axis]
    if mode == "constant":
        fill = option
    elif mode == "linear_ramp":
        fill = _ramp(x, axis, width, option, _edges(x, axis)[side])
        fill = fill[gather.along(axis, slice(None, None, -1))] if side else fill
    else:
        length = size if option is None else sym_min(option, size)
        fill = _statistic(x, axis, mode, slice(size - length, None) if side else slice(length))
    return views.broadcast(cast(fill, x.dtype), gather.with_size(x.shape, axis, width))


def _composite(x: Tensor, widths: Any, mode: str, values: Any, lengths: Any, odd: bool) -> Tensor:
    options = _pairs(values or lengths or [None] * len(widths))
    dtype, x = x.dtype, cast(x, native(x.dtype))
    for axis, pair in enumerate(_pairs(widths)):
        if same(pair[0], 0) and same(pair[1], 0):
            continue
        if mode in ("edge", "wrap", "reflect", "symmetric"):
            x = _repeat_inside(x, axis, pair, mode, odd)
        else:
            before, after = (
                [] if same(width, 0) else [_border(x, axis, side, width, mode, options[axis][side])]
                for side, width in enumerate(pair)
            )
            x = gather.concatenate([*before, x, *after], axis)
    return cast(x, dtype)


# `widths`, `values` and `lengths` hold two entries for each axis. The last two may be empty.
PAD = define_builtin(
    "opreg::pad(Tensor x, SymInt[] widths, str mode, Tensor[] values, SymInt[] lengths, bool odd)"
    " -> Tensor",
    cpu=_cpu,
    abstract=_abstract,
    composite=_composite,
)


def _per_side(option: Any, ndim: int, read: Callable[[Any], Any]) -> list[Any]:
    """An option that broadcasts to (ndim, 2), as a flat list."""

    def spread(value: Any, count: int) -> list[Any]:
        items = list(value) if is_sequence(value) else [value]
        if len(items) not in (1, count):
            raise ShapeError(f"pad needs a pair for each of {ndim} axes, but got {option!r}.")
        return items * count if len(items) == 1 else items

    has_rows = is_sequence(option) and any(map(is_sequence, option))
    rows = spread(option, ndim) if has_rows else [option] * ndim
    return [read(value) for row in rows for value in spread(row, 2)]


def _length(value: Any) -> Size:
    length: Size = as_size(value)
    expect(length >= 0, lambda: ShapeError(f"pad takes no negative lengths, but got {length}."))
    return length


def _widths(x: Tensor, pad_width: Any, mode: str) -> list[Size]:
    if isinstance(pad_width, dict):
        given = {normalize_axis(axis, x.ndim): width for axis, width in pad_width.items()}
        pad_width = [_per_side(given.get(axis, 0), 1, _length) for axis in range(x.ndim)]
    widths = _per_side(pad_width, x.ndim, _length)
    if mode != "constant":
        for size, pair in zip(x.shape, _pairs(widths), strict=True):
            expect(
                sym_or(size > 0, sum(pair) == 0),
                lambda: ShapeError(f"pad cannot extend an empty axis in mode {mode!r}."),
            )
    return widths


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Tensor:
    x = tensor_of(array)
    if callable(mode):
        raise unsupported("A function as the `mode` of pad")
    if mode not in _OPTIONS:
        raise ShapeError(f"pad has no mode {mode!r}. It has {', '.join(_OPTIONS)}.")
    if extra := set(kwargs) - {_OPTIONS[mode]}:
        raise ShapeError(f"pad takes no option {min(extra)!r} in mode {mode!r}.")
    option = next(iter(kwargs.values()), None)
    mode = "constant" if mode == "empty" else mode
    widths = _widths(x, pad_width, mode)
    values: list[Any] = []
    lengths: list[Size] = []
    if mode == "constant":
        given = _per_side(0 if option is None else option, x.ndim, lambda v: v)
        values = [stored(x, checked(value, x.dtype)) for value in given]
    elif mode == "linear_ramp":
        values = _per_side(0 if option is None else option, x.ndim, lambda v: beside(x, v))
    elif mode in _STATISTICS and option is not None:
        lengths = _per_side(option, x.ndim, _length)
    if any(value.ndim for value in values):
        raise ShapeError(f"pad needs a pair of numbers for each axis, but got {option!r}.")
    odd = _OPTIONS[mode] == "reflect_type" and option == "odd"
    result: Tensor = call(PAD, x, widths, mode, values, lengths, odd) if x.ndim else x.copy()
    return result
