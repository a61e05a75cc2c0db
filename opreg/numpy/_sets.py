"""Unique elements, and membership."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opreg._core import Tensor, abstract_tensor, call, define_builtin, memo
from opreg._ops import reductions as prims
from opreg._ops.gather import nonzero, scatter, take, with_size
from opreg._ops.shapes import normalize_axis
from opreg._symbolic import Size, data_symbol, sym_min
from opreg.numpy import _reductions
from opreg.numpy._arithmetic import maximum
from opreg.numpy._conversion import asarray, tensor_of
from opreg.numpy._creation import arange, full
from opreg.numpy._dtypes import cast, kind
from opreg.numpy._floats import isnan
from opreg.numpy._joining import concat
from opreg.numpy._manipulation import moveaxis, ravel, reshape
from opreg.numpy._placement import beside
from opreg.numpy._products import pair
from opreg.numpy._protocols import implements, unsupported
from opreg.numpy._reducing import BOOL, INDEX, has_nans
from opreg.numpy._sorting import lexsort, searchsorted, sort

__all__ = [
    "intersect1d",
    "isin",
    "setdiff1d",
    "union1d",
    "unique",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
]


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _groups(
    x: Tensor, order: Tensor, differ: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The runs of equal items along the first axis, once they are put in a stable `order`."""
    items = take(x, order, 0)
    places = arange(x.shape[0], dtype=INDEX, device=x.device)
    leads = (places == 0) | differ(items, take(items, maximum(places - 1, 0), 0))
    starts = nonzero(leads)
    group = prims.cumsum(cast(leads, INDEX), 0) - 1
    edges = concat([starts, full((1,), x.shape[0], dtype=INDEX, device=x.device)])
    inverse = scatter(group, order, group, 0)
    return take(items, starts, 0), take(order, starts, 0), inverse, edges[1:] - starts


def _unique_composite(x: Tensor, equal_nan: bool) -> Any:
    def differ(a: Tensor, b: Tensor) -> Tensor:
        return (a != b) & ~isnan(b) if equal_nan and has_nans(x) else a != b

    flat = reshape(x, (x.size,))
    values, first, inverse, counts = _groups(flat, prims.argsort(flat, 0), differ)
    return values, first, reshape(inverse, x.shape), counts


def _values_abstract(x: Tensor, equal_nan: bool) -> Tensor:
    facts, key = memo(x), ("unique", equal_nan)
    if key not in facts:
        total = x.size
        least = sym_min(total, 1)
        known = isinstance(total, int) and total <= 1
        facts[key] = total if known else data_symbol(min=least, max=total)
    count: Size = facts[key]
    return abstract_tensor((count,), x.dtype, x.device)


def _all_abstract(x: Tensor, equal_nan: bool) -> Any:
    values = _values_abstract(x, equal_nan)
    shapes = values.shape, x.shape, values.shape
    return values, *(abstract_tensor(shape, INDEX, x.device) for shape in shapes)


def _unique_cpu(x: Any, equal_nan: bool, sorted: bool) -> Any:
    return np.unique(x, equal_nan=equal_nan) if sorted or equal_nan else np.unique_values(x)


UNIQUE = define_builtin(
    "opreg::unique(Tensor x, bool equal_nan, bool sorted) -> Tensor",
    cpu=_unique_cpu,
    abstract=lambda x, equal_nan, sorted: _values_abstract(x, equal_nan),
    composite=lambda x, equal_nan, sorted: _unique_composite(x, equal_nan)[0],
)
UNIQUE_ALL = define_builtin(
    "opreg::unique_all(Tensor x, bool equal_nan) "
    "-> (Tensor values, Tensor indices, Tensor inverse, Tensor counts)",
    cpu=lambda x, equal_nan: np.unique(x, True, True, True, equal_nan=equal_nan),
    abstract=_all_abstract,
    composite=_unique_composite,
)


def _unique_slices(x: Tensor, axis: int) -> tuple[Tensor, ...]:
    """It sorts by each element of a slice in turn, so it pins the size of a slice."""
    x = moveaxis(x, axis, 0)
    rows = prims.merge_last(x, range(1, x.ndim))
    keys = [rows[:, column] for column in range(rows.shape[1])]
    order = lexsort(keys[::-1]) if keys else arange(x.shape[0], device=x.device)
    values, *rest = _groups(rows, order, lambda a, b: _reductions.any(a != b, 1))
    values = reshape(values, with_size(x.shape, 0, values.shape[0]))
    return moveaxis(values, 0, axis), *rest


@implements(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    x, wanted = tensor_of(ar), (True, return_index, return_inverse, return_counts)
    axis = None if axis is None else normalize_axis(axis, x.ndim)
    if axis is not None and x.ndim > 1:
        with beside((x,)):
            parts = _unique_slices(x, axis)
    elif any(wanted[1:]):
        parts = call(UNIQUE_ALL, x, bool(equal_nan))
    elif equal_nan and not sorted and has_nans(x):
        raise unsupported("numpy.unique with sorted=False and equal_nan=True on floats")
    else:
        return call(UNIQUE, x, bool(equal_nan) and has_nans(x), bool(sorted))
    chosen = tuple(part for part, is_wanted in zip(parts, wanted, strict=True) if is_wanted)
    return chosen if len(chosen) > 1 else chosen[0]


@implements(np.unique_all)
def unique_all(x: Any, /) -> UniqueAllResult:
    return UniqueAllResult(*call(UNIQUE_ALL, tensor_of(x), False))


@implements(np.unique_counts)
def unique_counts(x: Any, /) -> UniqueCountsResult:
    found = unique_all(x)
    return UniqueCountsResult(found.values, found.counts)


@implements(np.unique_inverse)
def unique_inverse(x: Any, /) -> UniqueInverseResult:
    found = unique_all(x)
    return UniqueInverseResult(found.values, found.inverse_indices)


@implements(np.unique_values)
def unique_values(x: Any, /) -> Tensor:
    result: Tensor = call(UNIQUE, tensor_of(x), False, False)
    return result


def _isin_composite(x: Tensor, members: Tensor) -> Tensor:
    members = reshape(members, (members.size,))
    possible = x == x
    if {kind(x.dtype), kind(members.dtype)} == {"i", "u"}:
        # Their common dtype may be a float, which would round. Only what both hold can match.
        possible = (x >= 0) & (x < 2**63)
        members = cast(members, np.dtype(np.uint64))
        x = cast(x, members.dtype)
    members = sort(members)
    return possible & (searchsorted(members, x, "right") > searchsorted(members, x))


ISIN = define_builtin(
    "opreg::isin(Tensor x, Tensor members) -> Tensor",
    cpu=lambda x, members: np.isin(x, members),
    abstract=lambda x, members: abstract_tensor(x.shape, BOOL, x.device),
    composite=_isin_composite,
    nondifferentiable=True,
)


@implements(np.isin)
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """`assume_unique` is a promise, of which no use is made."""
    found: Tensor = call(ISIN, *pair(element, test_elements))
    return asarray(~found) if invert else found


@implements(np.union1d)
def union1d(ar1: Any, ar2: Any) -> Tensor:
    return unique(concat(pair(ar1, ar2), axis=None))  # type: ignore[no-any-return]


@implements(np.intersect1d)
def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Tensor:
    both = sort(concat([unique(each) for each in pair(ar1, ar2)]))
    return both[:-1][both[1:] == both[:-1]]


@implements(np.setdiff1d)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Tensor:
    x, members = pair(ar1, ar2)
    x = ravel(x) if assume_unique else unique(x)
    return x[isin(x, members, invert=True)]
