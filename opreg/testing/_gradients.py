"""Holds an op's derivatives against finite differences.

A gradient is wrong only where the differences can be believed: they settle as the step shrinks,
agree from the left and the right, and stand above the rounding of the outputs. So a kink, a jump
or a narrow dtype may leave a gradient unproven, and never makes it a fault.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from opreg._core import Array, Device, is_floating, needs_grad
from opreg._core.schema_info import info_of, tensors_in
from opreg._ops.basics import copy
from opreg._transforms.autograd import grad
from opreg._transforms.autograd.tape import functional_outputs
from opreg.numpy._tensor import tensor
from opreg.testing._agreement import coarsest
from opreg.testing._cases import Case
from opreg.testing._running import Run
from opreg.testing._values import (
    Rng,
    epsilon,
    is_constant,
    is_symmetric,
    span,
    triangle_of,
    widened,
)

_STEPS: Final = (1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 4e-3, 1.6e-2, 6e-2, 0.2)
_MOST_ELEMENTS: Final = 24  # That are probed one by one.
# A direction for some of a case's tensors, by their positions.
Moves = Mapping[int, Array]


class Tape:
    """One call on Tensors, ready for any number of backwards."""

    def __init__(self, case: Case, wanted: Sequence[int], device: Device) -> None:
        op, info = case.op, info_of(case.op)
        made = [
            tensor(a, device=device, requires_grad=k in wanted) for k, a in enumerate(case.arrays)
        ]
        self.leaves = {k: made[k] for k in wanted}
        pairs = zip(made, case.slots, strict=True)
        given = [copy(t) if s.at in info.written_at else t for t, s in pairs]
        values = case.values_on(device, given)
        args, kwargs = info.split(values)
        outputs = tensors_in(functional_outputs(info, values, op(*args, **kwargs)))
        self.outputs = [output for output in outputs if is_floating(output.dtype)]
        self.device = device

    def gradients(self, weights: Sequence[Array] | None = None) -> dict[int, Array]:
        weights = weights or [np.ones(output.shape) for output in self.outputs]
        live = [(y, w) for y, w in zip(self.outputs, weights, strict=True) if needs_grad(y)]
        if not live:
            return {k: np.zeros(leaf.shape) for k, leaf in self.leaves.items()}
        given = [tensor(w, dtype=y.dtype, device=self.device) for y, w in live]
        found = grad([y for y, _ in live], list(self.leaves.values()), given)
        return {k: widened(g.numpy()) for k, g in zip(self.leaves, found, strict=True)}


def float_outputs(run: Run) -> list[Array]:
    arrays = (output.value for output in run.outputs if output.kind != "value")
    return [array for array in arrays if is_floating(array.dtype)]


def in_float64(case: Case) -> Case:
    arrays = [widened(a) if is_floating(a.dtype) else a for a in case.arrays]
    is_wide = all(new.dtype == old.dtype for new, old in zip(arrays, case.arrays, strict=True))
    return case if is_wide else case.derive("in float64", arrays)


def jittered(case: Case, wanted: Sequence[int], rng: Rng) -> Case:
    """The case moved a little, within its range, off the ties and kinks that examples sit on."""
    arrays = list(case.arrays)
    for k in wanted:
        array = arrays[k]
        wide, (low, high) = widened(array), span(array)
        move = random_direction(array, rng) * max(0.01, 4 * epsilon(array.dtype))
        if is_constant(array) or not is_symmetric(array):
            inward = np.where(wide - low < high - wide, 1, -1)
            move = np.where((wide + move < low) | (wide + move > high), inward * np.abs(move), move)
        arrays[k] = np.asarray(wide + move).astype(array.dtype)
    return case.derive("moved slightly", arrays)


def _sizes(array: Array) -> Array:
    """How far each element can be said to have moved by 100%."""
    sizes = np.nan_to_num(np.abs(widened(array)), nan=0, posinf=0)
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 10.0
    # Values far from zero that lie close together vary on the scale of their spread.
    low, high = span(array)
    near = np.maximum(high - low, sizes * min(1, 1e4 * epsilon(array.dtype)))
    return np.asarray(np.minimum(np.maximum(sizes, 0.1 * typical), near))


def random_direction(array: Array, rng: Rng, only: tuple[int, ...] | None = None) -> Array:
    """A random move of all elements, or of one. A symmetric or triangular matrix stays so."""
    signs = rng.choice([-1, 1], array.shape) * rng.uniform(0.25, 1, array.shape)
    if only is not None:
        signs = np.zeros(array.shape)
        signs[only] = 1
    move = np.where(np.isfinite(widened(array)), signs * _sizes(array), 0)
    if is_symmetric(array):
        move = (move + move.mT) / 2
    cut = triangle_of(array)
    return np.asarray(move if cut is None else cut(move))


class Slope(NamedTuple):
    """A central difference, and the same by the impl."""

    step: float
    numeric: float
    analytic: float
    bend: float  # The slope to the right less that to the left.
    noise: float

    @property
    def residual(self) -> float:
        return self.numeric - self.analytic


class Verdict(NamedTuple):
    is_proven: bool
    wrong: str | None = None
    is_flat: bool = False  # The function did not move at all, as it would not if it rounds first.
    is_located: bool = False  # One element was found to be wrong.


class Differences:
    """The slopes of a weighted sum of the outputs."""

    def __init__(self, run: Run, evaluate: Callable[[Case], Run | None], rng: Rng) -> None:
        self.case, self.evaluate, self.rng = run.case, evaluate, rng
        outputs = float_outputs(run)
        self.eps = max(coarsest([*outputs, *run.case.arrays]), 1e-12)
        self.blur = max(self.eps, *map(inner_epsilon, outputs))
        self.base = [widened(output) for output in outputs]
        self.is_finite = all(np.isfinite(y).all() for y in self.base)
        choices = [-1.5, -1.25, -1, -0.75, -0.5, 0.5, 0.75, 1, 1.25, 1.5]  # Exact in any dtype.
        self.weights = [
            np.where(np.isfinite(y), rng.choice(choices, y.shape), 0) for y in self.base
        ]
        best = self.blur ** (1 / 3)
        steps = [step for step in _STEPS if 2 * self.blur <= step <= 4 * best]
        self.steps = sorted(steps, key=lambda step: abs(math.log(step / best)))
        self.rtol = 1e-5 if self.blur < 1e-9 else 1e-3 if self.blur < 1e-5 else 16 * self.blur

    def judge(self, k: int, gradient: Array) -> Verdict:
        """Along random directions, and then one element at a time if those do not settle it."""
        array = self.case.arrays[k]
        broken = ~np.isfinite(gradient)
        if broken.any() and not self.is_finite:
            return Verdict(False)
        directions = (random_direction(array, self.rng) for _ in range(2))
        overall = [] if broken.any() else [self._along(k, gradient, d) for d in directions]
        if overall and all(agrees for agrees, _ in overall):
            return Verdict(True)
        proven = False
        for at in self.elements(gradient):
            direction = random_direction(array, self.rng, at)
            agrees, slope = (
                self._along(k, gradient, direction) if direction.any() else (False, None)
            )
            proven |= agrees
            if slope is not None:
                numeric = slope.numeric / direction.sum()
                analytic = slope.analytic / direction.sum()
                place = f" at {list(at)}" if at else ""
                text = f"{analytic + 0:.6g}{place}, where finite differences give {numeric + 0:.6g}"
                return Verdict(False, text, not numeric, is_located=True)
        for _, slope in overall if all(slope is not None for _, slope in overall) else ():
            assert slope is not None
            text = f"{slope.analytic:.6g} along a random direction"
            return Verdict(
                False,
                f"{text}, where finite differences give {slope.numeric:.6g}",
                not slope.numeric,
            )
        return Verdict(proven)

    def elements(self, gradient: Array) -> Iterator[tuple[int, ...]]:
        """The places to probe one by one."""
        size, broken = gradient.size, np.flatnonzero(~np.isfinite(gradient))
        some = self.rng.choice(size, min(size, _MOST_ELEMENTS), replace=False)
        # The largest is there for a sparse gradient, whose few elements chance would miss.
        places = [*broken[:4], 0, size - 1, *some, np.abs(gradient).argmax()]
        for i in dict.fromkeys(map(int, places)):
            yield tuple(map(int, np.unravel_index(i, gradient.shape)))

    def _along(self, k: int, gradient: Array, direction: Array) -> tuple[bool, Slope | None]:
        finite = np.nan_to_num(gradient, nan=0, posinf=0, neginf=0)
        floor = max(8 * self.blur, 1e-7) * np.abs(finite).max() * np.linalg.norm(direction.ravel())
        tolerance = self.rtol * np.linalg.norm((finite * direction).ravel()) + floor

        def analytic(moves: Moves) -> float:
            return float((gradient * moves[k])[moves[k] != 0].sum())

        return self.compare({k: direction}, analytic, tolerance)

    def compare(
        self, moves: Moves, analytic: Callable[[Moves], float], tolerance: float
    ) -> tuple[bool, Slope | None]:
        """Whether the slopes agree, and else the one that proves `analytic` wrong, if any."""
        slopes = []
        for step in self.steps:
            if (slope := self._slope(moves, analytic, step)) is not None:
                if abs(slope.residual) <= tolerance:
                    return True, None
                slopes.append(slope)
        slopes.sort()
        doubts = [(_doubt(*pair), pair[0]) for pair in itertools.pairwise(slopes)]
        if not doubts:
            return False, None
        doubt, best = min(doubts)
        off = abs(best.residual) if math.isfinite(best.analytic) else math.inf
        smaller = (s for s in slopes if s.step < best.step)
        leeway = min(off, abs(best.numeric)) / 4
        if any(abs(s.numeric - best.numeric) > 4 * s.noise + leeway for s in smaller):
            return False, None
        if best.numeric and doubt > abs(best.numeric) / 4 and not 30 * doubt < off < math.inf:
            return False, None
        if off > 3 * doubt + tolerance:
            return False, best
        return doubt <= 0.05 * abs(best.numeric), None

    def _slope(self, moves: Moves, analytic: Callable[[Moves], float], step: float) -> Slope | None:
        points, sides = [], []
        for sign in (1, -1):
            arrays = list(self.case.arrays)
            for k, direction in moves.items():
                moved = widened(arrays[k]) + sign * step * direction
                arrays[k] = np.asarray(moved).astype(arrays[k].dtype)
            run = self.evaluate(self.case.derive("", arrays))
            outputs = [] if run is None else [widened(y) for y in float_outputs(run)]
            if [y.shape for y in outputs] != [y.shape for y in self.base]:
                return None
            points.append({k: widened(arrays[k]) for k in moves})
            sides.append(
                [
                    np.where(w != 0, w * (y - y0), 0)
                    for w, y, y0 in zip(self.weights, outputs, self.base, strict=True)
                ]
            )
        right, left = (sum(float(part.sum()) for part in side) / step for side in sides)
        # The directions as the dtype has rounded the steps.
        taken = {
            k: np.where(direction != 0, (points[0][k] - points[1][k]) / (2 * step), 0)
            for k, direction in moves.items()
        }
        if not math.isfinite(right + left) or not any(each.any() for each in taken.values()):
            return None
        terms = [
            np.abs(np.where(w != 0, w * y, 0)) for w, y in zip(self.weights, self.base, strict=True)
        ]
        changed = [t[(a != 0) | (b != 0)] for t, a, b in zip(terms, *sides, strict=True)]
        size = math.sqrt(sum(float((part**2).sum()) for part in changed))
        size = size or max(float(part.max(initial=0)) for part in terms)
        noise = self.blur * size / step / 2
        return Slope(step, (right - left) / 2, analytic(taken), right + left, noise)


def _doubt(small: Slope, large: Slope) -> float:
    """How far the difference at the smaller of two steps may be from the derivative."""
    is_finite = math.isfinite(small.analytic)
    apart = small.residual - large.residual if is_finite else small.numeric - large.numeric
    # A smooth function bends in proportion to the step. What is left is a kink.
    kink = small.bend - large.bend * small.step / large.step
    return abs(apart) + abs(kink) + small.noise


def inner_epsilon(output: Array) -> float:
    """The precision that a kernel has worked in, going by the bits that its output uses."""
    values: Any = widened(output).ravel()[:4096]
    values = values[np.isfinite(values) & (values != np.rint(values))]
    digits = (np.abs(np.frexp(values)[0]) * 2.0**53).astype(np.int64)
    used = int(np.bitwise_or.reduce(digits, initial=0))
    length = 53 - ((used & -used).bit_length() - 1) if used else 53
    return (
        2.0**-23
        if 11 < length <= 24
        else 2.0**-10
        if 8 < length <= 11
        else 2.0**-7
        if 5 < length <= 8
        else 0.0
    )
