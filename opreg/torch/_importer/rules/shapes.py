"""Views, copies, joining and padding.

A view that PyTorch always gives is one of the opreg views that never copy.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import opreg.numpy as xp
from opreg._core.accumulation import as_dtype
from opreg._ops import gather, views
from opreg._ops.basics import require
from opreg._ops.strided import restride
from opreg._symbolic import example, same, same_shape, sym_max, sym_min
from opreg.torch._importer.rules.table import Cast, Function, rule, rules

_NO_END = 2**62  # PyTorch writes an open end of a slice as the largest int64, or near it.


def _at(x: Any, dim: int, key: Any) -> Any:
    return views.getitem(x, gather.along(dim % x.ndim, key))


@rule("select.int")
def select(x: Any, dim: int, index: Any) -> Any:
    return _at(x, dim, index)


@rule("slice.Tensor")
def sliced(x: Any, dim: int, start: Any, end: Any, step: Any = 1) -> Any:
    end = None if type(end) is int and end >= _NO_END else end
    if end is None and (start is None or same(start, 0)) and same(step, 1):
        return x
    return _at(x, dim, slice(start, end, step))


@rule("narrow")
def _narrow(x: Any, dim: int, start: Any, length: Any) -> Any:
    rest = sliced(x, dim, start, None)
    require(length <= rest.shape[dim])
    return sliced(rest, dim, 0, length)


@rule("split_with_sizes split.sizes")
def _split_at(x: Any, sizes: Any, dim: int) -> Any:
    ends = list(itertools.accumulate(sizes, initial=0))
    require(ends[-1] == x.shape[dim])
    return [sliced(x, dim, start, end) for start, end in itertools.pairwise(ends)]


@rule("split.Tensor")
def _split(x: Any, size: Any, dim: int) -> Any:
    count = int(sym_max((x.shape[dim] + size - 1) // sym_max(size, 1), 1))
    return _split_at(x, [size] * (count - 1) + [x.shape[dim] - size * (count - 1)], dim)


@rule("chunk")
def _chunk(x: Any, chunks: int, dim: int) -> Any:
    if same(x.shape[dim], 0):
        return [x] * chunks
    return _split(x, (x.shape[dim] + chunks - 1) // chunks, dim)


@rule("squeeze.|dim|dims")
def _squeeze(x: Any, dims: Any = None) -> Any:
    """The rank is fixed, so a symbolic size must stay on its example's side of 1."""
    key: list[Any] = [slice(None)] * x.ndim
    dims = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    for dim in dims if x.ndim else ():
        goes = example(size := x.shape[dim]) == 1
        require(size == 1 if goes else size != 1)
        key[dim] = 0 if goes else slice(None)
    return views.getitem(x, tuple(key))


@rule("expand broadcast_to")
def _expand(x: Any, sizes: Any) -> Any:
    shape = [x.shape[i] if same(sizes[i], -1) else sizes[i] for i in range(-len(sizes), 0)]
    return x if same_shape(shape, x.shape) else views.broadcast(x, shape)


def _unit(x: Any, *axes: int, step: Any = 1) -> list[Any]:
    return [step if axis in axes else 0 for axis in range(x.ndim)]


@rule("diagonal")
def diagonal(x: Any, offset: int, a: int, b: int) -> Any:
    """Unlike NumPy's, it can be written."""
    x = xp.moveaxis(x, (a, b), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    last = x.ndim - 1
    moves = [*[_unit(x, axis) for axis in range(last - 1)], _unit(x, last - 1, last)]
    return restride(x, [*x.shape[:-2], sym_min(*x.shape[-2:])], moves)


@rule("unfold")
def _unfold(x: Any, dim: int, size: int, step: int) -> Any:
    if not x.ndim:
        return x[None][:size]
    dim %= x.ndim
    require(size <= x.shape[dim])
    shape = gather.with_size(x.shape, dim, (x.shape[dim] - size) // step + 1)
    moves = [_unit(x, axis, step=step if axis == dim else 1) for axis in range(x.ndim)]
    return restride(x, [*shape, size], [*moves, _unit(x, dim)])


def _reshape(x: Any, shape: Any) -> Any:
    return x if same_shape(shape, x.shape) else views.reshape(x, shape)


def _flatten(x: Any, start: int = 0, end: int = -1) -> Any:
    shape = x.shape or (1,)
    start, end = start % len(shape), end % len(shape) + 1
    return _reshape(x, (*shape[:start], math.prod(shape[start:end]), *shape[end:]))


def _unflatten(x: Any, dim: int, sizes: Any) -> Any:
    dim, others = dim % x.ndim, math.prod(size for size in sizes if not same(size, -1))
    sizes = [x.shape[dim] // others if same(size, -1) else size for size in sizes]
    return _reshape(x, (*x.shape[:dim], *sizes, *x.shape[dim + 1 :]))


def _complex(real: Any, imaginary: Any) -> Any:
    """`real + 1j * imaginary` would spoil infinities, and the zeros that choose a side of a cut."""
    real, imaginary = xp.broadcast_arrays(real, imaginary)
    result = xp.empty(real.shape, xp.result_type(real, xp.complex64))
    result.real, result.imag = real, imaginary
    return result


def _as_complex(x: Any) -> Any:
    return _complex(x[..., 0], x[..., 1])


def _as_real(x: Any) -> Any:
    return xp.stack([x.real, x.imag], -1)


@rule("cat concat concatenate", Cast.RESULT)
def _cat(parts: Any, dim: int) -> Any:
    # PyTorch skips a tensor of shape (0,), whatever the rank of the others.
    kept = [x for x in parts if not same_shape(x.shape, (0,))]
    return xp.concat(kept, axis=dim) if kept else parts[0]


def _pairs(x: Any, widths: Any) -> list[tuple[int, Any, Any]]:
    """Each padded axis with its widths, which PyTorch lists from the last axis."""
    return [(x.ndim - 1 - i // 2, widths[i], widths[i + 1]) for i in range(0, len(widths), 2)]


@rule("constant_pad_nd", Cast.RESULT)
def pad_constant(x: Any, widths: Any, value: Any = 0) -> Any:
    added: list[Any] = [(0, 0)] * x.ndim
    for axis, before, after in _pairs(x, widths):  # A negative width crops.
        if not (same(first := sym_max(-before, 0), 0) & same(last := sym_max(-after, 0), 0)):
            x = sliced(x, axis, first, x.shape[axis] - last)
        added[axis] = sym_max(before, 0), sym_max(after, 0)
    return xp.pad(x, added, constant_values=value) if x.ndim else x


# For each mode, the element that position i of a padded axis of size n shows, and by how much the
# widest padding falls short of n.
_SOURCES: dict[str, tuple[Function, int | None]] = {
    "reflect": (lambda i, n: n - 1 - abs(n - 1 - abs(i)), 1),
    "replicate": (lambda i, n: xp.clip(i, 0, n - 1), None),
    "circular": (lambda i, n: i % n, 0),
}


def _crops_a_circle(given: dict[str, Any]) -> str | None:
    crops = any(type(width) is int and width < 0 for width in given["pad"])
    return "negative circular padding" if crops and given["mode"] == "circular" else None


@rule("pad", unless=_crops_a_circle)
def _pad(x: Any, widths: Any, mode: str, value: Any = None) -> Any:
    if mode == "constant":
        return pad_constant(x, widths, 0 if value is None else value)
    source, short = _SOURCES[mode]
    for axis, before, after in _pairs(x, widths):
        size = x.shape[axis]
        if short is not None:
            require(sym_max(before, after) <= size - short)
        x = gather.take(x, source(xp.arange(-before, size + after), size), axis)
    return x


rules(
    Cast.NONE,
    {
        "view _unsafe_view reshape": _reshape,
        "view_as reshape_as": lambda x, other: _reshape(x, other.shape),
        "flatten.using_ints ravel": _flatten,
        "unflatten.int": _unflatten,
        "contiguous resolve_conj resolve_neg": lambda x: x,
        "to.dtype|dtype_layout|device|other type_as": lambda x, *rest, dtype: as_dtype(x, dtype),
    },
    undo=lambda result, x: views.reshape(result, x.shape),
)
rule("view_as_complex", undo=lambda result, x: _as_real(result))(_as_complex)
rule("_conj", undo=lambda result, x: xp.conj(result))(xp.conj)
rule("view_as_real", undo=lambda result, x: _as_complex(result))(_as_real)
rules(
    Cast.NONE,
    {
        "alias lift_fresh lift_fresh_copy clone": lambda x: x,
        "_to_copy prims::convert_element_type": lambda x, dtype: as_dtype(x, dtype),
        "copy": lambda x, source: _expand(source, x.shape),
        "detach": lambda x: x.detach(),
        "view.dtype": lambda x, dtype: views.view_dtype(x, dtype),
        "real": xp.real,
        "imag": xp.imag,
        "complex": _complex,
        "polar": lambda size, angle: _complex(size * xp.cos(angle), size * xp.sin(angle)),
        "permute": views.transpose,
        "transpose.int swapaxes swapdims": lambda x, a, b: xp.swapaxes(x, a, b) if x.ndim else x,
        "t numpy_T": lambda x: x.T,
        "mT": lambda x: x.mT,
        "movedim.int|intlist": xp.moveaxis,
        "unsqueeze": lambda x, dim: views.getitem(x, gather.along(dim % (x.ndim + 1), None)),
        "expand_as": lambda x, other: _expand(x, other.shape),
        "unbind.int": lambda x, dim: [select(x, dim, i) for i in range(x.shape[dim])],
        "flip": lambda x, dims: xp.flip(x, tuple(dims)) if x.ndim else x,
        "roll": lambda x, shifts, dims: xp.roll(x, tuple(shifts), tuple(dims) or None),
        "repeat tile": lambda x, repeats: xp.tile(x, tuple(repeats)),
        "tril": xp.tril,
        "triu": xp.triu,
        "reflection_pad1d reflection_pad2d": lambda x, widths: _pad(x, widths, "reflect"),
        "replication_pad1d replication_pad2d": lambda x, widths: _pad(x, widths, "replicate"),
    },
)
rule("stack", Cast.RESULT)(lambda parts, dim: xp.stack(parts, dim))
