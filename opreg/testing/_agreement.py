"""Whether two runs give the same values, up to what rounding can explain."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from opreg._core import Array
from opreg._core.results import native
from opreg.testing._cases import Case, fingerprint, show
from opreg.testing._memory import changed_elements, first_of, show_elements
from opreg.testing._open_orders import OPEN_ORDERS
from opreg.testing._running import Output, Run
from opreg.testing._values import Rng, epsilon, is_inexact, widened

_NUDGES: Final = 12
# Repeats a run on another case, and gives None if that is rejected.
Attempt = Callable[[Run, Case], Run | None]


def numbers_of(output: Output) -> Array | None:
    """An output as an array, unless it is some other object."""
    if isinstance(output.value, np.ndarray):
        return output.value
    try:
        array = np.asarray(output.value)
    except (ValueError, TypeError):
        return None
    return array if array.dtype.kind in "biufcU" else None


def _form(run: Run) -> list[Any]:
    arrays = [(output, numbers_of(output)) for output in run.outputs]
    return [
        (o.name, None if a is None else (a.shape, o.kind == "value" or native(a.dtype)))
        for o, a in arrays
    ]


def _pairs(first: Run, second: Run) -> list[tuple[str, Array, Array]]:
    if (settle := OPEN_ORDERS.get(first.case.op.name)) is not None:
        one, two = (settle(run.outputs[0].value, *run.case.values) for run in (first, second))
        return [(first.outputs[0].name, one, two)]
    found = (
        (a.name, numbers_of(a), numbers_of(b))
        for a, b in zip(first.outputs, second.outputs, strict=True)
    )
    return [(name, a, b) for name, a, b in found if a is not None and b is not None]


def coarsest(arrays: Sequence[Array]) -> float:
    return max((epsilon(a.dtype) for a in arrays if is_inexact(a.dtype)), default=0.0)


def _terms(case: Case, result: Array) -> float:
    """About how many elements of an argument go into one of the result."""
    return max([1.0, *(array.size / max(result.size, 1) for array in case.arrays)])


def _scale(array: Array) -> float:
    sizes = np.abs(widened(array))
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def _beyond(a: Array, b: Array, allowed: Any, finite_only: bool) -> Array:
    """The elements that differ by more than is allowed."""
    if not (is_inexact(a.dtype) and is_inexact(b.dtype)):
        return np.asarray((a != b) & (np.asarray(allowed) == 0))
    a, b = widened(a), widened(b)
    close = (a == b) | (np.isnan(a) & np.isnan(b)) | (np.abs(a - b) <= allowed) | np.isinf(allowed)
    return np.asarray(~close & (np.isfinite(a) & np.isfinite(b) if finite_only else True))


def _show(name: str, a: Array, b: Array, mask: Array) -> str:
    at = first_of(mask)
    return f"{name} differs in {show_elements(mask)}: {b[at]!s} against {a[at]!s}"


def _other_form(first: Run, second: Run) -> str:
    a, b = (", ".join(show(output.value) for output in run.outputs) for run in (first, second))
    return f"the outputs are ({b}) against ({a})"


def misfit(first: Run, second: Run) -> str | None:
    """How the outputs of `second` differ from those of `first` in count, shape or dtype."""
    return None if _form(first) == _form(second) else _other_form(first, second)


def drift(first: Run, second: Run) -> str | None:
    """How a second run of one impl differs, by more than threads that add in another order do."""
    if _form(first) != _form(second):
        return _other_form(first, second)
    for name, a, b in _pairs(first, second):
        if a.dtype == b.dtype and a.dtype.kind != "U" and not changed_elements(a, b).any():
            continue
        allowed = _reordering_error(first.case, a) if is_inexact(a.dtype) else 0.0
        if (mask := _beyond(a, b, allowed, False)).any():
            return _show(name, a, b, mask)
    return None


def _reordering_error(case: Case, result: Array) -> float:
    eps, terms = epsilon(result.dtype), _terms(case, result)
    summed = [_scale(a) for a in case.arrays if is_inexact(a.dtype) and a.size > result.size]
    units = 1 if eps > 1e-4 else 4 * math.sqrt(terms)
    return units * eps * max([_scale(result), *(scale * math.sqrt(terms) for scale in summed)])


def draws_alike(first: Run, second: Run) -> bool:
    """Whether both runs left each generator in the same state."""
    return bool(fingerprint(first.changed_values) == fingerprint(second.changed_values))


def disagreement(first: Run, second: Run, attempt: Attempt, rng: Rng) -> str | None:
    """How the outputs of `second` differ from those of `first`, on the same values.

    A difference is rounding if it is a few units in the last place, if nudging the inputs by as
    little moves the outputs as far, or if it is small and goes away in float64.
    """
    # Outside its domain, and on no elements, one formula may give NaN where another does not.
    finite_only = first.case.wild or not all(array.size for array in first.case.arrays)
    if _form(first) != _form(second):
        nudged = (run for _ in range(_NUDGES) for run in _nudged(first, second, attempt, rng))
        forms = _form(first), _form(second)
        is_on_edge = any(run is not None and _form(run) != forms[side] for side, run in nudged)
        return None if is_on_edge else _other_form(first, second)
    pairs = _pairs(first, second)
    if all(a.tobytes() == b.tobytes() and a.dtype == b.dtype for _, a, b in pairs):
        return None
    base = [_tolerance(first.case, a) for _, a, _ in pairs]
    moves: list[Any] = [0.0] * len(pairs)

    def unexplained() -> str | None:
        for (name, a, b), tolerance, move in zip(pairs, base, moves, strict=True):
            if (mask := _beyond(a, b, tolerance + 4 * move, finite_only)).any():
                return _show(name, a, b, mask)
        return None

    if (problem := unexplained()) is None or not coarsest(first.case.arrays):
        return problem
    for _ in range(_NUDGES):
        for side, run in _nudged(first, second, attempt, rng):
            if run is not None and _form(run) == _form(first):
                for i, (_, old, new) in enumerate(_pairs((first, second)[side], run)):
                    moves[i] = np.maximum(moves[i], _distance(old, new))
        if (problem := unexplained()) is None:
            return None
    return None if _agree_when_wide(first, second, attempt) else problem


def _tolerance(case: Case, result: Array) -> float:
    if not is_inexact(result.dtype):
        return 0.0
    eps = coarsest([result, *case.arrays])
    units = 2 if eps > 1e-2 else 4 if eps > 1e-4 else 16 + 2 * math.sqrt(_terms(case, result))
    return max(units * eps, 1e-11) * _scale(result)


def _distance(old: Array, new: Array) -> Array:
    if not is_inexact(old.dtype):
        return np.asarray(old != new, float)
    old, new = widened(old), widened(new)
    same = (old == new) | (np.isnan(old) & np.isnan(new))
    return np.where(same, 0, np.nan_to_num(np.abs(old - new), nan=np.inf, posinf=np.inf))


def _nudged(first: Run, second: Run, attempt: Attempt, rng: Rng) -> list[tuple[int, Run | None]]:
    """Both runs again, with each input moved a few units in the last place up, and then down."""
    arrays = first.case.arrays
    steps = [rng.choice([-2, -1, 1, 2], array.shape) for array in arrays]
    runs = []
    for sign in (1, -1):
        moved = [
            np.asarray(widened(a) * (1 + sign * step * epsilon(a.dtype))).astype(a.dtype)
            if is_inexact(a.dtype)
            else a
            for a, step in zip(arrays, steps, strict=True)
        ]
        for side, run in enumerate((first, second)):
            runs.append((side, attempt(run, run.case.derive("", moved))))
    return runs


def _agree_when_wide(first: Run, second: Run, attempt: Attempt) -> bool:
    """A long sum drifts one way, and a narrow dtype overflows, which no nudge shows."""
    case = first.case
    eps = coarsest(case.arrays)
    if eps < 1e-15:
        return False
    for _, a, b in _pairs(first, second):
        allowed = _terms(case, a) * eps * _scale(a) + 16 * eps if is_inexact(a.dtype) else 0.0
        if _beyond(a, b, allowed, finite_only=eps > 1e-4 or case.wild).any():
            return False
    arrays = [widened(a) if is_inexact(a.dtype) else a for a in case.arrays]
    one, two = (
        attempt(run, run.case.derive("", arrays, layouts=_layouts(run))) for run in (first, second)
    )
    if one is None or two is None or _form(one) != _form(two):
        return False
    return not any(
        _beyond(a, b, 1e-9 * (_scale(a) + 1e-6) if is_inexact(a.dtype) else 0.0, case.wild).any()
        for _, a, b in _pairs(one, two)
    )


def _layouts(run: Run) -> tuple[str, ...]:
    return run.case.layouts or ("C",) * len(run.case.arrays)
