"""Conversion, and the stand-ins of the dtypes for which ATen has few kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor

from opreg.torch import _private
from opreg.torch._aten.gradients import may_be_differentiated, with_gradient

_UNSIGNED_ZERO: Final = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_FLOAT8: Final = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, *_UNSIGNED_ZERO)
# Each holds all values of its key, but for uint64, whose upper half wraps around.
STAND_INS: Final = {
    **dict.fromkeys((torch.uint16, torch.uint32, torch.uint64), torch.int64),
    **dict.fromkeys(_FLOAT8, torch.float32),
}
NARROW: Final = frozenset((torch.float16, torch.bfloat16, *_FLOAT8))
SIGN_BIT: Final = -(2**63)

_BITS: Final = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PAST_E4M3FN: Final = 464.0  # Halfway from its largest value to the next power of two's step.


def kind(dtype: torch.dtype) -> str:
    """One of "b", "i", "f" and "c", or "U" for uint64, the one integer that int64 cannot hold."""
    if dtype.is_complex or dtype.is_floating_point:
        return "c" if dtype.is_complex else "f"
    return {torch.bool: "b", torch.uint64: "U"}.get(dtype, "i")


def stand_in(dtype: torch.dtype) -> torch.dtype:
    return STAND_INS.get(dtype, dtype)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    if kind(dtype) in "iU":
        return torch.int64
    return torch.float32 if dtype in NARROW else dtype


def is_compiling() -> bool:
    """Whether the ops go to a compiler, and not into a program that people and tools read."""
    return _private.has_proxy_mode() and not torch.compiler.is_exporting()


def buffered(x: Tensor) -> Tensor:
    """For a value that is about to be written somewhere.

    Inductor drops a `clone`, and then copies a view straight over the memory that it shows. What it
    must compute, it computes first.
    """
    if not _private.has_proxy_mode():
        return x
    return torch.where(torch.ones((), dtype=torch.bool, device=x.device), x, x)


def doubled(x: Tensor) -> Tensor:
    """In double precision, on the devices that have it."""
    if x.device.type == "mps":
        return cast(x, torch.complex64 if x.is_complex() else torch.float32)
    return cast(x, torch.complex128 if x.is_complex() else torch.float64)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """NumPy's `astype`, with no copy in the same dtype."""
    if x.dtype is dtype:
        return x
    if x.is_complex() and not dtype.is_complex:
        return x != 0 if dtype is torch.bool else cast(x.real.clone(), dtype)
    if x.dtype in _UNSIGNED_ZERO:  # Their one NaN has the sign bit, and ATen makes it signal.
        x = x.float()
        x = torch.where(x.isnan(), -torch.nan, x)
    elif x.dtype in _FLOAT8:
        x = x.float()
    if dtype in NARROW and x.dtype is torch.float64:
        x = _rounded_to_odd(x)
    # For what these two cannot hold ATen gives the nearest value, and ml_dtypes NaN.
    if dtype is torch.float8_e4m3fn:
        x = x.float()
        x = torch.where(x.abs() > _PAST_E4M3FN, torch.nan, x)
    elif dtype is torch.float8_e8m0fnu:
        x = x.float()
        x = torch.where(x > 0, x, torch.nan)
    return _narrowed(x, dtype) if dtype.itemsize < 8 and is_compiling() else x.to(dtype)


def _narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Inductor leaves out a conversion to a half, and that of a range to a small integer."""
    if kind(dtype) == "i" and kind(x.dtype) in "iU" and dtype.itemsize <= x.itemsize:
        return x.long().bitwise_and(256**dtype.itemsize - 1).to(dtype)
    if dtype not in (torch.float16, torch.bfloat16):
        return x.to(dtype)
    bits = x.detach().to(dtype).view(torch.int16)
    rounded = torch.maximum(bits, bits).view(dtype)
    if not x.is_floating_point():
        return rounded
    return torch.where(x.isfinite(), with_gradient(rounded, x).to(dtype), x.to(dtype))


def _rounded_to_odd(x: Tensor) -> Tensor:
    """A float32 that rounds on as `x` would. ATen goes by the nearest one, and so rounds twice."""
    near = x.float()
    held, exact = near.detach(), x.detach().abs()
    bits, size = held.view(torch.int32), held.double().abs()
    odd = torch.where(exact > size, bits + 1, bits - 1).view(torch.float32)
    must_move = ((bits & 1) == 0) & (exact != size) & (size < torch.inf)
    return near - torch.where(must_move, held - odd, 0)


def filled(shape: Any, value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if dtype.is_complex:  # Inductor cannot write down a complex number that is not finite.
        parts = (filled(shape, part, dtype.to_real(), device) for part in (value.real, value.imag))
        return torch.complex(*parts)
    return torch.full(shape, value, dtype=dtype, device=device)


def ordered(x: Tensor) -> Tensor:
    """Values in the order of `x`, in a dtype that ATen can compare."""
    if x.dtype is torch.uint64:
        return x.to(torch.int64) ^ SIGN_BIT
    return cast(x, torch.uint8 if x.dtype is torch.bool else stand_in(x.dtype))


def unordered(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Undoes `ordered`."""
    return cast(x ^ SIGN_BIT if dtype is torch.uint64 else x, dtype)


def moving(fn: Callable[..., Tensor], *arrays: Tensor) -> Tensor:
    """`fn` of arrays of one dtype, whose elements it only moves."""
    dtype = arrays[0].dtype
    if dtype not in STAND_INS:
        return fn(*arrays)
    if dtype.is_floating_point and may_be_differentiated(*arrays):
        return fn(*[x.float() for x in arrays]).to(dtype)
    return fn(*[x.view(_BITS[dtype.itemsize]) for x in arrays]).view(dtype)


def repeating(fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """As `moving`, where elements may repeat, so that the backward adds."""
    if x.dtype in NARROW and may_be_differentiated(x):
        return fn(x.float()).to(x.dtype)
    return moving(fn, x)


def by_parts(fn: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For sums of complex numbers. ATen multiplies a term by 1 + 0j, which spreads an infinity."""

    def rule(*arrays: Any) -> Tensor:
        return torch.complex(fn(*[x.real for x in arrays]), fn(*[x.imag for x in arrays]))

    return rule
