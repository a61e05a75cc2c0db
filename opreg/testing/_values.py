"""New values for an array, which keep what a kernel may be relying on in the example's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg._core import Array, is_floating

Rng = np.random.Generator


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "c" or is_floating(dtype)


def epsilon(dtype: np.dtype[Any]) -> float:
    if dtype.kind in "fc":
        return max(float(np.finfo(dtype).eps), 2.0**-52)
    import ml_dtypes

    return float(ml_dtypes.finfo(dtype).eps)


def widened(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def span(array: Array) -> tuple[float, float]:
    """The range of its finite values. One value alone stands for those from its half up to it."""
    wide = widened(array)
    parts = np.stack([wide.real, wide.imag]) if array.dtype.kind == "c" else wide
    finite = parts[np.isfinite(parts)]
    if not finite.any():
        return 0.0, 1.0
    low, high = float(finite.min()), float(finite.max())
    return (low, high) if low < high else (min(low, low / 2), max(low, low / 2))


def is_constant(array: Array) -> bool:
    return not array.size or bool((array == array.flat[0]).all())


def is_indicator(array: Array) -> bool:
    return not is_constant(array) and bool(np.isin(widened(array), (0, 1)).all())


def is_square(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and shape[-1] == shape[-2] > 1


def is_symmetric(array: Array) -> bool:
    if not is_square(array.shape) or is_constant(array):
        return False
    wide, tolerance = widened(array), 8 * epsilon(array.dtype)
    return bool(np.abs(wide - wide.mT.conj()).max() <= tolerance * np.abs(wide).max())


def triangle_of(array: Array) -> Any:
    """`np.tril` or `np.triu` if that leaves the array as it is, else None."""
    if not is_square(array.shape) or is_constant(array):
        return None
    wide = widened(array)
    return next((cut for cut in (np.tril, np.triu) if (cut(wide) == wide).all()), None)


def is_sorted(array: Array) -> bool:
    if not array.ndim or array.dtype.kind == "c" or is_constant(array):
        return False
    return array.shape[-1] > 1 and bool((array[..., 1:] >= array[..., :-1]).all())


def is_permutation(array: Array) -> bool:
    if array.dtype.kind not in "iu" or not array.ndim or array.shape[-1] < 2 or not array.size:
        return False
    return bool((np.sort(array) == np.arange(array.shape[-1])).all())


def may_index(array: Array, arrays: Sequence[Array]) -> bool:
    """Whether its values could be positions in, or lengths of, the call's arrays."""
    if array.dtype.kind not in "iu" or not array.size:
        return False
    reach = max(max(a.size, *a.shape, 1) for a in arrays)
    return -reach <= int(array.min()) and int(array.max()) <= reach


def resampled(array: Array, shape: tuple[int, ...]) -> Array:
    """Its nearest elements, so that order, range and both ends of each axis stay."""
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, (old, new) in enumerate(zip(array.shape, shape, strict=True)):
        if old != new:
            array = array.take(np.rint(np.linspace(0, old - 1, new)).astype(np.intp), axis)
    return array


def drawn(
    array: Array, shape: tuple[int, ...], rng: Rng, within: tuple[float, float] | None = None
) -> Array:
    """Random values like the array's, by default in its range."""
    if array.dtype.kind in "iu" and array.size:
        values = rng.integers(array.min(), array.max(), shape, array.dtype.type, endpoint=True)
        if array.all():  # It may be a divisor.
            values = np.where(values == 0, array.max(), values)
        return np.asarray(np.sort(values) if is_sorted(array) else values, array.dtype)
    if not is_inexact(array.dtype):
        return resampled(array, shape)
    low, high = within or span(array)
    # One from each part of the range, so that even a few values cover it.
    count = math.prod(shape)
    parts = (rng.permutation(count) + rng.random(count)).reshape(shape) / max(count, 1)
    values = np.asarray(low + (high - low) * parts)
    if array.dtype.kind == "c":
        values = values + 1j * (low + (high - low) * rng.random(shape))
    wide = widened(array)
    if not is_constant(array) and values.size:
        if within is None and (wide == np.rint(wide)).all():
            values = np.rint(values)
        values = _shaped_like(array, values)
    return np.asarray(values).astype(array.dtype)


def _shaped_like(array: Array, values: Array) -> Array:
    """The values made symmetric, triangular, sorted or normalised, as the array is."""
    cut, symmetric = triangle_of(array), is_symmetric(array)
    if is_square(values.shape) and (cut or symmetric):
        values = cut(values) if cut else values
        values = (values + values.mT.conj()) / 2 if symmetric else values
        # A strong diagonal keeps the matrix invertible, and positive definite.
        size = values.shape[-1]
        return values + np.eye(size) * (size + 1) * np.abs(values).max()  # type: ignore[no-any-return]
    wide = widened(array)
    if array.dtype.kind != "c" and (wide >= 0).all() and np.allclose(wide.sum(-1), 1, 1e-2):
        values = (np.abs(values) + 1e-3) / (np.abs(values) + 1e-3).sum(-1, keepdims=True)
    return np.sort(values) if is_sorted(array) else values
