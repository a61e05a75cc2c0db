"""Sorting, and what rests on an order: ranks, running extremes, distinct values and counts."""

from __future__ import annotations

from typing import Any

import numpy as np

import opreg.numpy as xp
from opreg._core.accumulation import as_dtype
from opreg._nn.defining import held
from opreg._ops import gather
from opreg._ops.basics import require
from opreg.torch._importer.rules.table import Cast, Function, rule, rules

_INDEX = np.dtype(np.int64)


def _order(x: Any, dim: int, descending: bool) -> Any:
    """Stable in both directions, with NaN as the largest value."""
    x = held(xp.atleast_1d(x))
    if not descending:
        return xp.argsort(x, axis=dim, stable=True)
    return x.shape[dim] - 1 - xp.flip(xp.argsort(xp.flip(x, dim), axis=dim, stable=True), dim)


@rule("sort")
def _sort(x: Any, dim: int, descending: bool) -> Any:
    order = _order(x, dim, descending)
    return xp.take_along_axis(xp.atleast_1d(x), order, dim), order


@rule("topk")
def _topk(x: Any, k: Any, dim: int, descending: bool, is_sorted: bool) -> Any:
    x = xp.atleast_1d(x)
    require(k >= 0)
    require(k <= x.shape[dim])
    order = _order(x, dim, descending)[gather.along(dim % x.ndim, slice(k))]
    return xp.take_along_axis(x, order, dim), order


def _picked(x: Any, places: Any, dim: int, keepdim: bool) -> Any:
    found = xp.take_along_axis(x, places, dim), places
    return found if keepdim else [xp.squeeze(each, dim) for each in found]


def _ranked(x: Any, rank: Any, dim: int) -> Any:
    return _order(x, dim, False)[gather.along(dim % x.ndim, slice(rank, rank + 1))]


@rule("kthvalue")
def _kth(x: Any, k: Any, dim: int, keepdim: bool) -> Any:
    x = xp.atleast_1d(x)
    require(k >= 1)
    require(k <= x.shape[dim])
    return _picked(x, _ranked(x, k - 1, dim), dim, keepdim)


@rule("median.dim")
def _median(x: Any, dim: int, keepdim: bool) -> Any:
    """The lower of two middle values, or the first NaN."""
    nans = xp.isnan(x := xp.atleast_1d(x))
    require(x.shape[dim] >= 1)
    middle = _ranked(x, (x.shape[dim] - 1) // 2, dim)
    first_nan = xp.argmax(nans, dim, keepdims=True)
    return _picked(x, xp.where(xp.any(nans, dim, keepdims=True), first_nan, middle), dim, keepdim)


def _running(extreme: np.ufunc) -> Function:
    """Of equal values, and of NaNs, the last so far wins. It alone gets the gradient."""

    def running(x: Any, dim: int) -> Any:
        values = held(x := xp.atleast_1d(x))
        leads = (values == extreme.accumulate(values, dim)) | xp.isnan(values)
        counts = xp.indices(x.shape, sparse=True)[dim]
        return _picked(x, np.maximum.accumulate(xp.where(leads, counts, 0), dim), dim, True)

    return running


def _asked(results: Any, wants_inverse: bool, wants_counts: bool) -> Any:
    pairs = zip(results, (True, wants_inverse, wants_counts), strict=True)
    return [result if wanted else xp.zeros(0, _INDEX) for result, wanted in pairs]


@rule("_unique2")
def _unique(x: Any, is_sorted: bool, *wants: bool) -> Any:
    return _asked(xp.unique(x, False, True, True, equal_nan=False), *wants)


@rule("unique_consecutive", unless=lambda given: None if given["dim"] is None else "a dim")
def _unique_consecutive(x: Any, wants_inverse: bool, wants_counts: bool, dim: None) -> Any:
    flat, places = xp.ravel(x), xp.arange(x.size)
    leads = (places == 0) | (flat != gather.take(flat, xp.maximum(places - 1, 0), 0))
    (starts,) = xp.nonzero(leads)
    counts = xp.concat([starts, xp.full(1, x.size)])[1:] - starts
    results = gather.take(flat, starts, 0), xp.cumsum(leads).reshape(x.shape) - 1, counts
    return _asked(results, wants_inverse, wants_counts)


@rule("histc", Cast.WORKING)
def _histogram(x: Any, bins: int, low: Any, high: Any) -> Any:
    x = held(xp.ravel(x))
    if low == high:
        low, high = xp.min(x), xp.max(x)
        low, high = xp.where(low == high, low - 1, low), xp.where(low == high, high + 1, high)
    inside = (x >= low) & (x <= high)
    places = as_dtype((xp.where(inside, x, low) - low) * bins / (high - low), _INDEX)
    ones = as_dtype(inside, _INDEX)
    return gather.scatter_add(xp.zeros(bins, _INDEX), xp.minimum(places, bins - 1), ones, 0)


rules(
    Cast.NONE,
    {
        "sort.stable": lambda x, stable, dim, descending: _sort(x, dim, descending),
        "argsort": _order,
        "argsort.stable": lambda x, stable, dim, descending: _order(x, dim, descending),
        "median": lambda x: _median(xp.ravel(x), 0, False)[0],
        "cummax": _running(np.maximum),
        "cummin": _running(np.minimum),
    },
)
