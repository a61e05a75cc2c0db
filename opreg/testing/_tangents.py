"""An op's tangents at one point, against finite differences, a backward and each other."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg._core import Array, Device, Tensor, is_floating
from opreg._core.schema_info import info_of, tensors_in
from opreg._transforms.autograd.tape import functional_outputs
from opreg._transforms.jvp import jvp
from opreg.numpy._tensor import tensor
from opreg.testing._cases import Case
from opreg.testing._gradients import (
    Differences,
    Moves,
    Slope,
    Verdict,
    inner_epsilon,
    random_direction,
)
from opreg.testing._memory import first_of
from opreg.testing._running import Run
from opreg.testing._values import Rng, widened


def push_forward(case: Case, moves: Moves, device: Device) -> list[Array]:
    """The tangent of each floating output, by `jvp`."""
    info = info_of(case.op)

    def call(*tensors: Tensor) -> list[Tensor]:
        values = case.values_on(device, tensors)
        args, kwargs = info.split(values)
        outputs = tensors_in(functional_outputs(info, values, case.op(*args, **kwargs)))
        return [output for output in outputs if is_floating(output.dtype)]

    primals = [tensor(array, device=device) for array in case.arrays]
    tangents = [
        tensor(np.asarray(moves[k]).astype(array.dtype), device=device) if k in moves else None
        for k, array in enumerate(case.arrays)
    ]
    return [widened(tangent.numpy()) for tangent in jvp(call, primals, tangents)[1]]


class Tangents:
    """`push` gives the tangents of the floating outputs of `run`, for those of its arguments."""

    def __init__(
        self,
        run: Run,
        push: Callable[[Moves], list[Array]],
        evaluate: Callable[[Case], Run | None],
        rng: Rng,
    ) -> None:
        self.run, self.case, self.push, self.rng = run, run.case, push, rng
        self.differences = Differences(run, evaluate, rng)
        arrays = (output for output in run.outputs if output.kind != "value")
        self.names = [output.name for output in arrays if is_floating(output.value.dtype)]
        # A power of two that is far from 1, and whose products stay in the dtype's range.
        self.far = 2.0**16 if self.differences.eps < 1e-4 else 4.0

    def random_moves(self, ks: Sequence[int]) -> Moves:
        return {k: random_direction(self.case.arrays[k], self.rng) for k in ks}

    def judge(self, ks: Sequence[int]) -> Verdict:
        """Along random directions, and for one tensor by elements if those do not settle it."""
        overall = [(m, *self._along(m)) for m in (self.random_moves(ks) for _ in range(2))]
        if all(agrees for _, agrees, _ in overall):
            return Verdict(True)
        proven, array = False, self.case.arrays[ks[0]]
        for at in self.differences.elements(np.zeros(array.shape)) if len(ks) == 1 else ():
            moves: Moves = {ks[0]: random_direction(array, self.rng, at)}
            agrees, slope = self._along(moves)
            proven |= agrees
            if slope is not None:
                place = f"for element {list(at)}" if at else "for its one element"
                text = self._show(moves, slope, place, moves[ks[0]].sum())
                return Verdict(False, text, not slope.numeric, is_located=True)
        moves, _, slope = overall[0]
        if slope is not None and overall[1][2] is not None:
            text = self._show(moves, slope, "along a random direction", 1)
            return Verdict(False, text, not slope.numeric)
        return Verdict(proven)

    def _along(self, moves: Moves, only: int | None = None) -> tuple[bool, Slope | None]:
        """`only` is the position of the one output to look at."""
        differences = copy.copy(self.differences)
        weights = [w * (only in (None, j)) for j, w in enumerate(differences.weights)]
        differences.weights = weights
        terms = _terms(weights, self.push(moves))
        if not differences.is_finite and not np.isfinite(terms).all():
            return False, None
        tolerance = (differences.rtol + max(8 * differences.blur, 1e-7)) * _norm(terms)
        return differences.compare(
            moves, lambda taken: float(_terms(weights, self.push(taken)).sum()), tolerance
        )

    def _show(self, moves: Moves, slope: Slope, place: str, length: float) -> str:
        name = "the outputs"
        for j in range(len(self.names)):
            if (own := self._along(moves, j)[1]) is not None:
                name, slope = self.names[j], own
                break
        analytic, numeric = slope.analytic / length + 0, slope.numeric / length + 0
        return (
            f"{place} it gives a weighted sum of {name} the slope {analytic:.6g}, where finite "
            f"differences give {numeric:.6g}"
        )

    def nonlinearity(self, ks: Sequence[int]) -> str | None:
        """A law of linear maps that the tangents break."""
        one, two = self.random_moves(ks), self.random_moves(ks)
        own, other = self.push(one), self.push(two)
        alone = [self.push({k: one[k]}) for k in ks] if len(ks) > 1 else [own]
        # The words, a factor, the tangents before it, and outputs that should add up to theirs.
        laws: list[tuple[str, float, Moves, list[list[Array]]]] = [
            ("tangents of zero", 1, {k: 0 * one[k] for k in ks}, []),
            *((f"tangents times {f:g}", f, one, [own]) for f in (-1, self.far, 1 / self.far)),
            ("a sum of two tangents", 1, {k: one[k] + two[k] for k in ks}, [own, other]),
            ("the tangents of all arguments at once", 1, one, alone),
        ]
        for words, factor, moves, parts in laws:
            for j, got in enumerate(self.push({k: factor * moves[k] for k in ks})):
                terms = [part[j] for part in parts]
                wanted = np.asarray(sum(terms, np.zeros(got.shape)))
                allowed = self._allowed(sum(map(_largest, [own[j], *terms])), one, [own[j]])
                off = np.where(self.differences.weights[j] != 0, np.abs(got / factor - wanted), 0)
                off = np.where(np.isfinite(off), off, 0)
                if (off > allowed).any() and (wrong := off > allowed + self._noise(one, j)).any():
                    at = first_of(wrong)
                    place = f" at {list(at)}" if at else ""
                    return (
                        f"for {words} it gives {self.names[j]} the tangent {got[at]:.6g}{place}, "
                        f"where a linear one gives {factor * wanted[at] + 0:.6g}"
                    )
        return None

    def _noise(self, moves: Moves, j: int) -> float:
        """How far a few units in the last place of the tangents move those of one output."""
        eps, base = self.differences.eps, self.push(moves)[j]
        nudged = (
            {k: m * (1 + eps * self.rng.choice([-2, -1, 1, 2], m.shape)) for k, m in moves.items()}
            for _ in range(4)
        )
        return 8 * max(_largest(self.push(each)[j] - base) for each in nudged)

    def _allowed(self, scale: float, moves: Moves, results: Sequence[Array]) -> float:
        """The rounding in a tangent of this scale, or in terms that cancel to zero."""
        eps = max(self.differences.eps, *map(inner_epsilon, results))
        return max(1e-4, 16 * eps) * scale + 4 * eps * max(map(_largest, moves.values()))

    def mismatch(self, k: int, gradient: Array) -> str | None:
        """How the tangents differ from a gradient of the weighted sum, along two directions."""
        for _ in range(2):
            moves = self.random_moves([k])
            tangents = self.push(moves)
            forward = _terms(self.differences.weights, tangents)
            backward = _terms([moves[k]], [gradient])
            scale = _norm(forward) + _norm(backward)
            allowed = self._allowed(scale, moves, [*tangents, gradient])
            if not allowed < abs(forward.sum() - backward.sum()) < math.inf:
                return None
        return (
            "along a random direction it gives a weighted sum of the outputs the slope "
            f"{forward.sum() + 0:.6g}, where the backward gives {backward.sum() + 0:.6g}"
        )


def _terms(weights: Sequence[Array], values: Sequence[Array]) -> Array:
    pairs = zip(weights, values, strict=True)
    return np.concatenate([np.where(w != 0, w * value, 0).ravel() for w, value in pairs])


def _norm(terms: Array) -> float:
    return float(np.linalg.norm(terms[np.isfinite(terms)]))


def _largest(array: Any) -> float:
    return float(np.abs(array)[np.isfinite(array)].max(initial=0))
