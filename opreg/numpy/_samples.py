"""Covariances and histograms, as short compositions of other functions."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from opreg._core import Tensor
from opreg._core.accumulation import FLOAT32, is_narrow, working_dtype
from opreg._errors import CallError, ShapeError
from opreg._ops.shapes import as_size
from opreg._symbolic import expect, sym_max
from opreg.numpy import _reductions
from opreg.numpy._conversion import asarray, tensor_of
from opreg.numpy._creation import linspace, ones_like, zeros_like
from opreg.numpy._cumulative import diff
from opreg.numpy._diagonals import diagonal
from opreg.numpy._dtypes import as_dtype, cast, kind, result_type
from opreg.numpy._elementwise import clip, where
from opreg.numpy._joining import concat
from opreg.numpy._manipulation import atleast_2d, ravel, squeeze
from opreg.numpy._operands import INT64, as_arrays, beside, is_sequence
from opreg.numpy._protocols import implements, unsupported
from opreg.numpy._sorting import searchsorted
from opreg.numpy._transcendental import sqrt

__all__ = ["corrcoef", "cov", "digitize", "histogram"]


def _check(condition: Any, problem: str) -> None:
    """A condition on data stays in a graph as an assertion."""
    expect(condition.item(), lambda: ShapeError(problem))


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    *,
    dtype: Any = None,
) -> Tensor:
    """The covariances of variables. For one variable it is 0-d, which guards their count."""
    given = as_arrays([m] if y is None else [m, y])
    if any(each.ndim > 2 for each in given):
        raise ShapeError("cov needs vectors or matrices.")
    dtype = result_type(*given, np.float64) if dtype is None else as_dtype(dtype)
    rows = [cast(atleast_2d(each), working_dtype(dtype)) for each in given]
    if not rowvar:
        flips = (given[0].ndim != 1, y is not None and rows[1].shape[0] != 1)
        rows = [each.T if flip else each for each, flip in zip(rows, flips, strict=False)]
    x = concat(rows) if y is not None else rows[0]
    x = x - x.mean(1, keepdims=True)
    freedom = sym_max(x.shape[1] - (int(not bias) if ddof is None else as_size(ddof)), 0)
    return asarray(squeeze(cast(x @ x.T.conj() / freedom, dtype)))


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Tensor:
    if dtype is not None and is_narrow(dtype := as_dtype(dtype)):
        return corrcoef(x, y, rowvar, dtype=FLOAT32).astype(dtype)
    c: Tensor = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    spread: Tensor = sqrt(diagonal(c).real)
    c = c / spread[:, None] / spread
    if kind(c.dtype) != "c":
        return clip(c, -1, 1)  # type: ignore[no-any-return]
    c.real, c.imag = clip(c.real, -1, 1), clip(c.imag, -1, 1)
    return c


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Tensor:
    """The bin of each value. `bins` may rise or fall."""
    x, edges = as_arrays([x, bins])
    if "c" in (kind(x.dtype), kind(edges.dtype)):
        raise CallError("digitize needs real values.")
    if edges.ndim != 1:
        raise ShapeError(f"digitize needs a vector of bins, not shape {edges.shape}.")
    rises, falls = (
        ~_reductions.any(op(edges[1:], edges[:-1])) for op in (operator.lt, operator.gt)
    )
    _check(rises | falls, "digitize needs bins that only rise or only fall.")
    places = searchsorted(where(rises, edges, edges[::-1]), x, "left" if right else "right")
    return where(rises, places, edges.size - places)[()]


def _even_edges(x: Tensor, count: Any, limits: Any) -> Tensor:
    expect(count >= 1, lambda: ShapeError(f"histogram needs at least one bin, not {count}."))
    low, high = limits if limits is not None else (x.min(), x.max()) if x.size else (0, 1)
    dtype = result_type(low, high, x)
    dtype = dtype if kind(dtype) == "f" else result_type(dtype, np.float64)
    # NumPy spaces them in the precision of the limits.
    low, high = (cast(beside(x, each), result_type(low, high, 1.0)) for each in (low, high))
    widen = cast(low == high, low.dtype) / 2
    edges: Tensor = linspace(low - widen, high + widen, count + 1, dtype=dtype)
    _check(
        _reductions.all(edges[:-1] < edges[1:]),
        "histogram needs a finite range with room for its bins.",
    )
    return edges


@implements(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Tensor, Tensor]:
    """The count in each bin, and the edges. `bins` is a count, or the edges themselves."""
    given = next((each for each in (a, bins, weights) if isinstance(each, Tensor)), None)
    samples = tensor_of(a) if given is None else beside(given, a)
    if isinstance(bins, str) or kind(samples.dtype) == "c":
        raise unsupported("numpy.histogram of complex values, or with a named rule for `bins`,")
    x = ravel(cast(samples, np.dtype(np.uint8)) if samples.dtype == np.bool_ else samples)
    if is_sequence(bins):
        edges = asarray(beside(x, bins))
        if edges.ndim != 1:
            raise ShapeError(f"histogram needs a vector of bins, not shape {edges.shape}.")
        _check(~_reductions.any(edges[:-1] > edges[1:]), "histogram needs bins that rise.")
    else:
        edges = _even_edges(x, as_size(bins), range)
    if weights is None:
        weights = ones_like(x, dtype=INT64)
    else:
        weights = beside(x, weights)
        for have, want in zip(
            (weights.ndim, *weights.shape), (samples.ndim, *samples.shape), strict=False
        ):
            expect(have == want, lambda: ShapeError("histogram needs a weight for each value."))
    # One more bin on each side takes what lies outside. The last bin holds its upper edge.
    places = where(x == edges[-1], edges.size - 1, searchsorted(edges, x, "right"))
    totals = zeros_like(weights, shape=(edges.size + 1,))
    np.add.at(totals, places, ravel(weights))
    counts = totals[1:-1].copy()
    if density:
        counts = counts / cast(diff(edges), np.dtype(np.float64)) / counts.sum()
    return counts, edges
