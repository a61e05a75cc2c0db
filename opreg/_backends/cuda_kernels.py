"""The kernels of the built-in ops on CuPy.

An op is listed only where CuPy's function means what NumPy's does. CuPy departs in corners: it
wraps an index that is out of bounds, lets any of equal indices win, and takes some integer
functions through floats. Such an op has a kernel of its own here, or runs by its Composite.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opreg._core import Op
from opreg._core.accumulation import as_dtype, widened, working_dtype
from opreg._core.memory.layout import phantom, span_of
from opreg._core.memory.overlap import overlaps_itself
from opreg._core.memory.views import Path
from opreg._core.registry import lookup
from opreg._errors import IndexingError, LinAlgError

Kernel = Callable[..., Any]


def _names(namespace: str, text: str) -> set[str]:
    return {f"{namespace}::{name}" for name in text.split()}


# Their CPU kernels take CuPy's arrays, through methods or NumPy's protocols.
_AS_ON_CPU = _names(
    "prim",
    "transpose reshape broadcast slice detach convert bitcast update_slice nonzero concatenate",
) | _names("opreg", "reshape_copy contiguous getitem view_dtype complex_part flatnonzero")
_TRANSFORMS = _names("opreg", "fft ifft rfft irfft hfft ihfft")
_SOLVERS = _names("opreg", "inv det slogdet eigh eigvalsh svd svdvals qr pinv lstsq")
# The same, for floating arguments of one dtype.
_AS_ON_CPU_FOR_FLOATS = _names("opreg", "matmul")
# The same, for complex arguments, which no Composite takes.
_AS_ON_CPU_FOR_COMPLEX = _names("opreg", "dot max min argmax argmin round var std searchsorted")

# Ufuncs that are right for any dtype, and those that are for floats. The primitives ask for no
# shift or division that C leaves open, so theirs are right too.
_UFUNCS = frozenset(
    "add subtract multiply negative absolute maximum minimum equal not_equal less less_equal "  # noqa: SIM905
    "greater greater_equal logical_and logical_or logical_xor logical_not bitwise_and "
    "bitwise_or bitwise_xor invert".split()
)
_FLOAT_UFUNCS = frozenset(
    "divide power fmod square reciprocal sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos "  # noqa: SIM905
    "tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh hypot floor ceil "
    "trunc rint isnan isinf isfinite signbit copysign".split()
)
_PRIMITIVE_UFUNCS = _UFUNCS | _FLOAT_UFUNCS | {"left_shift", "right_shift"}


class Kernels:
    """A method that is named for an op is its kernel: `prim_take`, `opreg_solve`."""

    def __init__(self, cupy: Any) -> None:
        self.cp = cupy

    def choose(self, op: Op, dtypes: list[np.dtype[Any]]) -> Kernel | None:
        # The first record is opreg's own CPU kernel, whatever a user has put above it.
        name, on_cpu = op.name, op._records[0].fn  # type: ignore[union-attr]
        namespace, _, short = name.partition("::")
        kinds = {dtype.kind for dtype in dtypes}
        if own := getattr(self, f"{namespace}_{short}", None):
            return own  # type: ignore[no-any-return]
        if name in _AS_ON_CPU or namespace == "ufunc":
            return on_cpu
        if name in _TRANSFORMS:
            return partial(self._transform, short, on_cpu)
        if name == "opreg::where" and dtypes[1] == dtypes[2]:
            return self.prim_where
        if name in _SOLVERS:
            return partial(self._solve, name, on_cpu)
        if namespace == "prim" and short in _PRIMITIVE_UFUNCS:
            return getattr(self.cp, short)  # type: ignore[no-any-return]
        if isinstance(on_cpu, np.ufunc):
            return self._ufunc(on_cpu, dtypes)
        if name in _AS_ON_CPU_FOR_FLOATS and kinds <= {"b", "f"} and "f" in kinds:
            return on_cpu if dtypes[-1] == dtypes[-2] and dtypes[-1].kind == "f" else None
        return on_cpu if name in _AS_ON_CPU_FOR_COMPLEX and "c" in kinds else None

    def _ufunc(self, ufunc: np.ufunc, dtypes: list[np.dtype[Any]]) -> Kernel | None:
        """CuPy's ufunc on operands that are cast first, so that the promotion is NumPy's."""
        loop = ufunc.resolve_dtypes((*dtypes, *[None] * ufunc.nout))
        name, kind = ufunc.__name__, loop[0].kind
        listed = name in _UFUNCS or (name in _FLOAT_UFUNCS and kind == "f")
        if not (listed or kind == "c") or ufunc.nout > 1 or len(set(loop[: ufunc.nin])) > 1:
            return None
        function = getattr(self.cp, name)

        def kernel(*operands: Any) -> Any:
            if name.startswith("logical_"):
                return function(*[x.astype(np.bool_, copy=False) for x in operands])
            result = function(*[x.astype(loop[0], copy=False) for x in operands])
            return result.astype(loop[-1], copy=False)

        return kernel

    def _solve(self, name: str, kernel: Kernel, *values: Any) -> Any:
        # By default CuPy answers a singular matrix with NaN.
        with importlib.import_module("cupyx").errstate(linalg="raise"):
            try:
                return kernel(*values)
            except np.linalg.LinAlgError as error:
                ours = isinstance(error, LinAlgError)
                raise (error if ours else LinAlgError(f"{name}: {error}")) from None

    def _transform(self, name: str, kernel: Kernel, x: Any, n: int, axis: int, norm: str) -> Any:
        if not x.size:
            return self.cp.asarray(kernel(np.empty(x.shape, x.dtype), n, axis, norm))
        if name in ("irfft", "hfft") and x.dtype.kind == "c":
            # NumPy ignores the imaginary part of the terms that must be real. cuFFT needs it zero.
            x = x.copy()
            real_terms = slice(0, 1) if n % 2 else slice(0, n // 2 + 1, n // 2)
            x.imag[(*[slice(None)] * axis, real_terms)] = 0
        return kernel(x, n, axis, norm)

    def opreg_solve(self, a: Any, b: Any) -> Any:
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])  # CuPy's solve does not broadcast.
        a, b = (self.cp.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b))
        return self._solve("solve", self.cp.linalg.solve, a, b)

    def opreg_cholesky(self, a: Any, upper: bool) -> Any:
        factor = partial(self._solve, "cholesky", self.cp.linalg.cholesky)
        return factor(a.swapaxes(-1, -2)).swapaxes(-1, -2) if upper else factor(a)

    def prim_scalar(self, value: Any, dtype: Any, device: Any) -> Any:
        return self.cp.asarray(np.array(value, dtype))

    def prim_iota(self, size: int, dtype: Any, device: Any) -> Any:
        return self.cp.arange(size).astype(dtype, copy=False)

    def opreg_empty(self, shape: Any, dtype: Any, device: Any) -> Any:
        return self.cp.empty(tuple(shape), dtype)

    def opreg_copy(self, x: Any, order: str) -> Any:
        if (
            order != "strides"
            or not x.size
            or overlaps_itself(phantom(x.shape, x.dtype, x.strides))
        ):
            return x.copy()
        nbytes, first = span_of(x.shape, x.strides, x.itemsize)
        memory = self.cp.empty(nbytes, np.uint8)[first : first + x.itemsize].view(x.dtype)
        result = self.cp.lib.stride_tricks.as_strided(memory, x.shape, x.strides)
        result[...] = x
        return result

    def opreg_restride(self, x: Any, shape: Any, moves: Any, start: Any, writeable: bool) -> Any:
        strides = [sum(m * s for m, s in zip(move, x.strides, strict=True)) for move in moves]
        corner = x[(*[slice(first, None) for first in start], ...)]
        return self.cp.lib.stride_tricks.as_strided(corner, shape, strides)

    def opreg_assign(self, x: Any, value: Any, path: Path) -> None:
        copies = []
        for op, args in path:
            view = self.choose(op, [x.dtype])(x, *args)  # type: ignore[misc]
            if op._may_copy and not self.cp.may_share_memory(view, x):
                copies.append((x, view))
            x = view
        value = value.astype(x.dtype, copy=self.cp.may_share_memory(x, value))
        x[...] = value.reshape(value.shape[max(value.ndim - x.ndim, 0) :])
        for parent, view in reversed(copies):
            parent[...] = view.reshape(parent.shape)

    def prim_where(self, condition: Any, x: Any, y: Any) -> Any:
        # CuPy has no loop for bfloat16 here, and answers in float32.
        return self.cp.where(condition, x, y).astype(x.dtype, copy=False)

    def prim_divide(self, x: Any, y: Any) -> Any:
        if x.dtype.kind not in "iu":
            return self.cp.divide(x, y)
        floor = self.cp.floor_divide(x, y)
        rounded_down = (floor * y != x) & ((x < 0) != (y < 0))
        return floor + rounded_down.astype(x.dtype)

    def prim_fmod(self, x: Any, y: Any) -> Any:
        return x - self.prim_divide(x, y) * y if x.dtype.kind in "iu" else self.cp.fmod(x, y)

    def prim_power(self, x: Any, y: Any) -> Any:
        if x.dtype.kind not in "iu":
            return self.cp.power(x, y)
        if y.size and int(y.min()) < 0:
            raise ValueError("Integers to negative integer powers are not allowed.")
        result, one = self.cp.ones(x.shape, x.dtype), self.cp.ones((), x.dtype)
        for _ in range(int(y.max()).bit_length() if y.size else 0):
            result = self.cp.where((y & one).astype(np.bool_), result * x, result)
            x, y = x * x, y >> one
        return result

    def prim_erf(self, x: Any) -> Any:
        erf = importlib.import_module("cupyx.scipy.special").erf
        wide = x if x.dtype.itemsize > 2 else x.astype(np.float32)
        return erf(wide).astype(x.dtype, copy=False)

    def prim_matmul(self, x: Any, y: Any) -> Any:
        if not x.size or not y.size:
            return self.cp.zeros((*x.shape[:-1], y.shape[-1]), x.dtype)
        return self.cp.matmul(x, y).astype(x.dtype, copy=False)

    def prim_reduce_sum(self, x: Any, axes: Any) -> Any:
        if not axes:
            return x + self.cp.zeros((), x.dtype)
        return as_dtype(x.sum(tuple(axes), working_dtype(x.dtype)), x.dtype)

    def prim_reduce_prod(self, x: Any, axes: Any) -> Any:
        return as_dtype(x.prod(tuple(axes), working_dtype(x.dtype)), x.dtype) if axes else x.copy()

    def prim_reduce_max(self, x: Any, axes: Any) -> Any:
        if not x.size:
            on_host = lookup("prim::reduce_max").kernel("CPU")
            return self.cp.asarray(on_host(np.empty(x.shape, x.dtype), axes))
        return x.max(tuple(axes)) if axes else x.copy()

    def prim_cumsum(self, x: Any, axis: int) -> Any:
        # CuPy has no scan of bfloat16, so that is converted first.
        wide = widened(x)
        return as_dtype(wide.cumsum(axis, wide.dtype), x.dtype) if x.size else x.copy()

    def prim_argsort(self, x: Any, axis: int) -> Any:
        if not x.size:
            return self.cp.empty(x.shape, np.int64)
        if x.dtype.kind == "f":  # A radix sort would tell zeros apart, and NaNs, by their bits.
            nan = self.cp.full((), np.nan, x.dtype)
            x = self.cp.where(self.cp.isnan(x), nan, x + self.cp.zeros((), x.dtype))
        return x.copy().argsort(axis).astype(np.int64, copy=False)

    def prim_take(self, x: Any, indices: Any, axis: int) -> Any:
        _check_range(indices, x.shape[axis])
        shape = (*x.shape[:axis], indices.size, *x.shape[axis + 1 :])
        return self.cp.empty(shape, x.dtype) if 0 in shape else x.take(indices, axis)

    def prim_scatter(self, x: Any, indices: Any, updates: Any, axis: int) -> Any:
        _check_range(indices, x.shape[axis])
        result = x.copy()
        self.opreg_index_put(result, [indices], axis, updates)
        return result

    def opreg_index_put(self, x: Any, indices: Any, axis: int, value: Any) -> None:
        picks = np.broadcast_shapes(*[index.shape for index in indices])
        before, after, count = x.shape[:axis], x.shape[axis + len(indices) :], math.prod(picks)
        if not count:
            return
        flat, places = [], self.cp.zeros(count, np.int64)
        for index, size in zip(indices, x.shape[axis:], strict=False):
            index = self.cp.broadcast_to(index, picks).astype(np.int64).reshape(count)
            _check_range(index, size, -size)
            flat.append(self.cp.where(index < 0, index + size, index))
            places = places * size + flat[-1]
        if x.size:
            last = self._last_of_each(places)
            rows = self.cp.broadcast_to(value, (*before, *picks, *after))
            key = (*[slice(None)] * axis, *[index.take(last) for index in flat])
            x[key] = rows.reshape((*before, count, *after)).take(last, axis)

    def _last_of_each(self, places: Any) -> Any:
        """The positions in `places` whose value does not come again."""
        order = places.argsort()
        ranked = places.take(order)
        ends = self.cp.concatenate([ranked[:-1] != ranked[1:], self.cp.ones(1, np.bool_)])
        return order.take(ends.nonzero()[0])

    def prim_scatter_add(self, x: Any, indices: Any, updates: Any, axis: int) -> Any:
        _check_range(indices, x.shape[axis])
        if x.dtype.kind == "c":
            result = x.copy()
            result.real[...] = self.prim_scatter_add(x.real, indices, updates.real, axis)
            result.imag[...] = self.prim_scatter_add(x.imag, indices, updates.imag, axis)
            return result
        # The hardware adds atomically in few dtypes. Integers wrap around alike in any width.
        wide = np.uint64 if x.dtype.kind in "biu" else np.promote_types(x.dtype, np.float32)
        total = x.astype(wide)
        if updates.size:
            self.cp.add.at(total, (*[slice(None)] * axis, indices), updates.astype(wide))
        return total.astype(x.dtype, copy=False)


def _check_range(indices: Any, size: int, lowest: int = 0) -> None:
    if indices.size and not lowest <= int(indices.min()) <= int(indices.max()) < size:
        raise IndexingError(f"An index is out of bounds for an axis of size {size}.")
