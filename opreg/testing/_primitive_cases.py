"""The calls with which `check_backend` tries each primitive, in one dtype.

A case is a list of arguments with NumPy arrays for the tensors. None asks for what a primitive's
meaning leaves open, or for a subnormal number, which many devices flush to zero.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opreg._core import CPU, Array
from opreg._core.accumulation import is_narrow
from opreg._ops.pointwise import kind

Case = list[Any]
# More than one work group of any size, and no multiple of one. Each primitive gets such a case.
_LONG = 1031
_SHAPES = ((), (0,), (2, 0, 3), (1,), (3, 5), (2, 3, 1, 4), (_LONG,))
_POINTWISE = {
    **dict.fromkeys(["add", "subtract", "multiply", "divide", "fmod", "power"], "iuf"),
    **dict.fromkeys(["maximum", "minimum", "less"], "iuf"),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], "biu"),
    **dict.fromkeys(["left_shift", "right_shift"], "iu"),
    "equal": "biuf",
}
_UNARY = ("floor", "rint", "sqrt", "exp", "log", "sin", "cos", "arctan", "tanh", "erf")
_SPECIAL = (0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 0.5, -0.5, 1.5, 2.5, -2.5, 2, -3, 1e-3)


class Cases:
    """`cases.of("take")` gives none if that primitive does not take the dtype."""

    def __init__(self, dtype: np.dtype[Any], others: Sequence[np.dtype[Any]]) -> None:
        self.dtype, self.kind, self.others = dtype, kind(dtype), others
        self.rng = np.random.default_rng(0)

    def of(self, name: str) -> list[Case]:
        if name in _POINTWISE:
            return list(self._binary(name)) if self.kind in _POINTWISE[name] else []
        if name in _UNARY:
            return list(self._unary(name)) if self.kind == "f" else []
        make: Callable[[], Iterator[Case]] = getattr(self, f"_{name}")
        return list(make())

    def array(self, *shape: int, wide: bool = True) -> Array:
        """With `wide`, integers fill their whole range."""
        if self.kind == "b":
            return np.asarray(self.rng.random(shape) < 0.5)
        if self.kind in "iu":
            info = np.iinfo(self.dtype)
            low, high = (info.min, info.max) if wide else (max(info.min, -9), 9)
            return np.asarray(self.rng.integers(low, high, shape, self.dtype, endpoint=True))
        return np.asarray(self.rng.uniform(-4, 4, shape)).astype(self.dtype)

    def special(self) -> Array:
        if self.kind in "iu":
            info = np.iinfo(self.dtype)
            values = [info.min, info.max, info.max - 1, 0, 1, 2, 7, max(info.min, -1), info.min + 1]
            return np.array([*values, max(info.min, -7)], self.dtype)
        return np.array([False, True] if self.kind == "b" else _SPECIAL).astype(self.dtype)

    def _binary(self, name: str) -> Iterator[Case]:
        pairs = [(self.array(*shape), self.array(*shape)) for shape in _SHAPES]
        pairs.append((self.array(40, wide=False), self.array(40, wide=False)))
        for x, y in [*pairs, np.meshgrid(self.special(), self.special())]:
            if self.kind in "iu" and name in ("divide", "fmod"):
                y = np.where((y == 0) | (y == -1), 3, y)
            elif self.kind in "iu" and (name == "power" or name.endswith("shift")):
                y = y % (8 * self.dtype.itemsize)
            yield [x, np.asarray(y, self.dtype)]

    def _unary(self, name: str) -> Iterator[Case]:
        for shape in _SHAPES:
            x = self.array(*shape)
            yield [np.asarray(abs(x)) if name in ("sqrt", "log") else x]
        yield [self.special()]

    def _where(self) -> Iterator[Case]:
        for shape in _SHAPES:
            yield [np.asarray(self.rng.random(shape) < 0.5), self.array(*shape), self.array(*shape)]
        x = self.special()
        yield [np.arange(x.size) % 2 == 0, x, x[::-1]]

    def _scalar(self) -> Iterator[Case]:
        return ([value, self.dtype, CPU] for value in self.special().tolist())

    def _iota(self) -> Iterator[Case]:
        sizes = (0, 1, 101 if self.dtype.itemsize < 4 else 3 * _LONG)
        return ([size, self.dtype, CPU] for size in (sizes if self.kind != "b" else ()))

    def _convert(self) -> Iterator[Case]:
        for dtype in self.others:
            yield from ([self.array(*shape, wide=False), dtype] for shape in ((), (0, 2)))
            x = self.array(97, 11, wide=kind(dtype) != "f" or dtype.itemsize > 2)
            if self.kind == "f" and kind(dtype) in "iu":  # Only what fits has a meaning.
                yield [abs(x) if kind(dtype) == "u" else x, dtype]
            else:
                yield from ([x, dtype], [self.special(), dtype])

    def _bitcast(self) -> Iterator[Case]:
        for dtype in self.others:
            if dtype.kind != "b" or self.kind == "b":
                yield from ([self.array(_LONG, 16), dtype], [self.array(0, 16), dtype])
            if dtype.itemsize == self.dtype.itemsize and dtype.kind != "b":
                yield [self.array(), dtype]

    def _reshape(self) -> Iterator[Case]:
        for old, new in (((), [1, 1]), ((1,), []), ((0, 3), [2, 0]), ((2, 3, 200), [40, 30])):
            yield [self.array(*old), new]

    def _transpose(self) -> Iterator[Case]:
        for shape in (*_SHAPES, (33, 35)):
            yield [self.array(*shape), [*range(1, len(shape)), 0][: len(shape)]]
        yield [self.array(2, 3, 4, 2, 3), [3, 0, 4, 2, 1]]

    def _broadcast(self) -> Iterator[Case]:
        for old, new in (((), []), ((1,), [0]), ((1,), [_LONG]), ((1, 3, 1), [2, 3, 4])):
            yield [self.array(*old), new]

    def _boxes(self) -> Iterator[tuple[Array, list[int], list[int], list[int]]]:
        yield self.array(), [], [], []
        yield self.array(4, 3), [9, 0], [0, 3], [1, 1]
        yield self.array(1200), [3], [_LONG], [1]
        yield self.array(2, 3, 2, 3, 4), [1, 0, 0, 2, 1], [1, 2, 2, 3, 2], [1, 2, 1, -1, 1]
        yield self.array(5, 7), [0, 0], [5, 7], [1, 1]
        yield self.array(5, 7, 4), [4, 1, 2], [3, 2, 1], [-2, 3, 1]

    def _slice(self) -> Iterator[Case]:
        return (list(box) for box in self._boxes())

    def _update_slice(self) -> Iterator[Case]:
        return ([x, self.array(*sizes), starts, steps] for x, starts, sizes, steps in self._boxes())

    def _concatenate(self) -> Iterator[Case]:
        yield [[self.array(3)], 0]
        yield [[self.array(2, _LONG), self.array(2, 3)], 1]
        yield [[self.array(0, 2), self.array(0, 2)], 0]
        for axis in range(3):
            shapes = [(*(2, 3, 4)[:axis], n, *(2, 3, 4)[axis + 1 :]) for n in (2, 0, 5)]
            yield [[self.array(*shape) for shape in shapes], axis]

    def _take(self) -> Iterator[Case]:
        sizes = (((5,), 0), ((0, 3), 0), ((9,), 300), ((3, 4, 5), 7), ((2 * _LONG,), _LONG))
        for shape, count in sizes:
            for axis, size in enumerate(shape):
                indices = self.rng.integers(0, max(size, 1), count)
                yield [self.array(*shape, wide=self.kind != "f"), indices, axis]
        yield [self.array(4), np.array([1, 4]), 0]  # Out of bounds.

    def _scatter(self) -> Iterator[Case]:
        for x, indices, axis in self._take():
            yield [
                x,
                indices,
                self.array(*x.shape[:axis], len(indices), *x.shape[axis + 1 :]),
                axis,
            ]

    def _scatter_add(self) -> Iterator[Case]:
        yield from self._scatter()
        yield from ([x[:2], np.arange(len(x)) % 2, x, 0] for x in self._many_terms())

    def _many_terms(self) -> Iterator[Array]:
        """For a narrow float, terms whose sum stops growing unless it is kept in float32."""
        if is_narrow(self.dtype):
            yield (self.rng.uniform(1, 2, (8 * _LONG, 2)) / 64).astype(self.dtype)

    def _nonzero(self) -> Iterator[Case]:
        if self.kind == "b":
            yield from ([self.array(size)] for size in (0, 1, 3 * _LONG))
            yield from ([np.full(5, flag)] for flag in (False, True))

    def _reduce_max(self) -> Iterator[Case]:
        for shape, axes in (((), []), ((3, 2), []), ((2, 0), [1]), ((0, 2), [1]), ((_LONG,), [0])):
            yield [self.array(*shape), axes]
        yield [self.array(_LONG, 3), [1]]
        yield from ([self.array(3, 4, 5), axes] for axes in ([0], [1], [2], [0, 2], [0, 1, 2]))
        yield [np.stack(np.meshgrid(self.special(), self.special())), [0]]

    def _reduce_sum(self) -> Iterator[Case]:
        if self.kind != "b":
            yield from self._reduce_max()
            yield from ([x, [0]] for x in self._many_terms())

    def _reduce_prod(self) -> Iterator[Case]:
        for x, axes in self._reduce_max() if self.kind != "b" else ():
            if self.kind == "f" and x.size > 24 and np.isfinite(x).all():
                x = (1 + x / 64).astype(self.dtype)  # Or the product overflows in some orders.
            yield [x | self.dtype.type(1) if self.kind != "f" and x.size > 24 else x, axes]
        if is_narrow(self.dtype):
            yield [(1 + self.array(_LONG, 4) / 64).astype(self.dtype), [0]]

    def _cumsum(self) -> Iterator[Case]:
        return ([x, axes[0]] for x, axes in self._reduce_sum() if len(axes) == 1)

    def _argsort(self) -> Iterator[Case]:
        yield from ([x, axes[0]] for x, axes in self._reduce_max() if len(axes) == 1)
        yield [self.rng.choice(self.special(), (2, 300)), 1]  # Equal ones keep their order.

    def _matmul(self) -> Iterator[Case]:
        sizes = (((), 1, 1, 1), ((), 2, 0, 3), ((0,), 2, 3, 4), ((), 37, 33, 35), ((2, 3), 4, 5, 2))
        for stack, n, k, m in sizes if self.kind != "b" else ():
            yield [self.array(*stack, n, k), self.array(*stack, k, m)]
        yield from ([np.ones_like(x.T, order="C"), x] for x in self._many_terms())
