"""Discrete Fourier transforms. Each 1-d transform is one opaque op, with no decomposition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg._core import Tensor, abstract_tensor, call, define_builtin
from opreg._core.facts import UNARY_LINEAR
from opreg._errors import CallError, ShapeError
from opreg._ops.gather import with_size
from opreg._ops.reductions import check_axes
from opreg._ops.shapes import as_shape, as_size, normalize_axis
from opreg._symbolic import Size, expect
from opreg.numpy._conversion import astype, tensor_of
from opreg.numpy._creation import arange
from opreg.numpy._dtypes import isdtype
from opreg.numpy._elementwise import where
from opreg.numpy._protocols import implements
from opreg.numpy._reducing import finish, probe
from opreg.numpy._repeating import roll

__all__ = ["fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn"]
__all__ += ["ifftshift", "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn"]

Transform = Callable[..., Tensor]


def _public(name: str, function: Transform) -> Transform:
    function.__name__ = function.__qualname__ = name
    # By name, because NumPy loads its fft module only when it is first used.
    return implements(f"numpy.fft.{name}")(function)


def _along_one(name: str, *, half_in: bool = False, half_out: bool = False) -> Transform:
    """`half_in` and `half_out` say which side holds only one half of a symmetric spectrum."""

    def abstract(x: Tensor, n: Size, axis: int, norm: str) -> Tensor:
        check_axes(name, x, (axis,))
        if norm not in ("backward", "ortho", "forward"):
            raise ShapeError(f"norm must be 'backward', 'ortho' or 'forward', not {norm!r}.")
        expect(n >= 1, lambda: ShapeError(f"{name} needs at least one point, but got n={n}."))
        dtype = probe(getattr(np.fft, name), x.dtype, n=2)
        return abstract_tensor(
            with_size(x.shape, axis, n // 2 + 1 if half_out else n), dtype, x.device
        )

    def kernel(x: Any, n: int, axis: int, norm: str) -> Any:
        if not x.shape[axis]:  # Given no points at all, NumPy's irfft reads beyond its input.
            x = np.zeros(with_size(x.shape, axis, 1), x.dtype)
        return getattr(np.fft, name)(x, n, axis, norm)

    op = define_builtin(
        f"opreg::{name}(Tensor x, SymInt n, int axis, str norm) -> Tensor",
        cpu=kernel,
        abstract=abstract,
        linear=UNARY_LINEAR,
    )

    def function(
        a: Any, n: Any = None, axis: int = -1, norm: str | None = None, out: Any = None
    ) -> Tensor:
        x = tensor_of(a)
        axis = normalize_axis(axis, x.ndim)
        if n is None:
            n = 2 * (x.shape[axis] - 1) if half_in else x.shape[axis]
        return finish(call(op, x, as_size(n), axis, "backward" if norm is None else norm), out)

    return _public(name, function)


fft = _along_one("fft")
ifft = _along_one("ifft")
rfft = _along_one("rfft", half_out=True)
irfft = _along_one("irfft", half_in=True)
hfft = _along_one("hfft", half_in=True)
ihfft = _along_one("ihfft", half_out=True)


def _lengths(x: Tensor, s: Any, axes: Sequence[int] | None) -> list[tuple[Any, int]]:
    """For each axis to transform: its number of points, or None, and the axis."""
    if axes is None:
        axes = range(x.ndim) if s is None else range(-len(s), 0)
    if s is None:
        return [(None, axis) for axis in axes]
    if len(s) != len(axes):
        raise ShapeError(f"s and axes must be equally long, but got {s} and {axes}.")
    return [
        (x.shape[normalize_axis(axis, x.ndim)] if type(n) is int and n == -1 else n, axis)
        for n, axis in zip(as_shape(s), axes, strict=True)
    ]


def _along_many(name: str, last: Transform, others: Transform) -> Transform:
    """`last` is for the last of the axes. It comes first, unless it is what leaves the spectrum."""

    def function(
        a: Any,
        s: Any = None,
        axes: Sequence[int] | None = (-2, -1) if name.endswith("2") else None,
        norm: str | None = None,
        out: Any = None,
    ) -> Tensor:
        x = tensor_of(a)
        lengths = _lengths(x, s, axes)
        if not lengths:
            if last is others and out is None:
                return x
            raise ShapeError(f"{name} needs at least one axis to transform.")
        steps = [*((others, *each) for each in lengths[:-1]), (last, *lengths[-1])]
        for transform, n, axis in steps if last is irfft else reversed(steps):
            x = transform(x, n, axis, norm)
        return finish(x, out)

    return _public(name, function)


fftn, fft2 = _along_many("fftn", fft, fft), _along_many("fft2", fft, fft)
ifftn, ifft2 = _along_many("ifftn", ifft, ifft), _along_many("ifft2", ifft, ifft)
rfftn, rfft2 = _along_many("rfftn", rfft, fft), _along_many("rfft2", rfft, fft)
irfftn, irfft2 = _along_many("irfftn", irfft, ifft), _along_many("irfft2", irfft, ifft)


def _frequencies(steps: Tensor, n: Size, d: Any, dtype: Any) -> Tensor:
    expect(n >= 1, lambda: ShapeError(f"Frequencies need at least one point, but got n={n}."))
    if dtype is not None and not isdtype(dtype, "real floating"):
        raise CallError(f"Frequencies need a real floating dtype, not {dtype}.")
    result = steps * (1.0 / (n * d))
    return result if dtype is None else astype(result, dtype)


def fftfreq(n: Any, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    n = as_size(n)
    steps = arange(n, device=device)
    return _frequencies(where(steps < (n + 1) // 2, steps, steps - n), n, d, dtype)


def rfftfreq(n: Any, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    n = as_size(n)
    return _frequencies(arange(n // 2 + 1, device=device), n, d, dtype)


def _shifted(a: Any, axes: Any, sign: int) -> Tensor:
    x = tensor_of(a)
    listed = range(x.ndim) if axes is None else as_shape(axes)
    axes = tuple(normalize_axis(axis, x.ndim) for axis in listed)
    return roll(x, tuple(sign * (x.shape[axis] // 2) for axis in axes), axes)


@implements("numpy.fft.fftshift")
def fftshift(x: Any, axes: int | Sequence[int] | None = None) -> Tensor:
    return _shifted(x, axes, 1)


@implements("numpy.fft.ifftshift")
def ifftshift(x: Any, axes: int | Sequence[int] | None = None) -> Tensor:
    return _shifted(x, axes, -1)
