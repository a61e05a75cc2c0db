"""Looks for inputs that reach what the derived ones did not: a `when`, or a declared write."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, Final

import numpy as np

from opreg._core import Array
from opreg._core.abstract_eval import as_dtype
from opreg._core.impls import Impl
from opreg._core.schema_info import info_of, leaves
from opreg._schema.model import without_optional
from opreg.testing._cases import Case
from opreg.testing._deriving import mixed_signs, resized, sizes_of
from opreg.testing._values import Rng, is_inexact, may_index

_SIZES: Final = (*range(2, 10), 12, 16, 17, 24, 32, 33, 48, 64, 96, 128, 256, 512, 1024, 4096, 1, 0)
_LARGE: Final = (1 << 14, 1 << 17, 1 << 20)
_DTYPES: Final = ("float32", "float64", "float16", "int32", "int64", "int8", "uint8", "int16")
_MOST_ELEMENTS: Final = 1 << 23


def constants_of(fn: Any) -> list[Any]:
    """The numbers and strings in a function's code, where its thresholds and modes are."""
    code = getattr(fn, "__code__", None)
    if code is None:
        return []
    found: list[Any] = [getattr(fn, "__defaults__", None)]
    found += [fn.__globals__.get(name) for name in code.co_names]
    for cell in fn.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # A variable that has no value yet.
            continue
    codes = [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
        found += [list(c) if isinstance(c, frozenset) else c for c in each.co_consts]
    small = [v for v in found if not isinstance(v, (list, tuple, dict)) or len(v) < 32]
    return list(dict.fromkeys(leaves(small, (int, float, str))))[:32]


def other_scalars(case: Case, constants: Sequence[Any]) -> Iterator[Case]:
    """One argument changed at a time: a number, a flag, a string, or an optional tensor."""
    info = info_of(case.op)
    for i, declared in enumerate(info.types):
        kind, value = without_optional(declared).kind, case.values[i]
        ints = [n for c in constants if type(c) is int and abs(c) <= 4096 for n in (c, c + 1)]
        floats = [float(c) for c in constants if type(c) in (int, float)]
        options: list[Any] = []
        if kind in ("bool", "SymBool"):
            options = [True, False]
        elif kind in ("int", "SymInt"):
            options = [*ints, 0, 1, 2, 3, 4, 8, -1]
        elif kind in ("float", "Scalar"):
            options = [*floats, 0.0, 1.0, 0.5, 2.0, -1.0]
        elif kind == "str":
            options = [c for c in constants if type(c) is str and len(c) < 32]
        for option in dict.fromkeys(options):
            if option != value:
                yield case.assign(i, option)
        changes = []
        if declared.kind == "Optional" and value is not None:
            changes.append(case.assign(i, None))
        elif declared.kind == "Optional" and kind == "Tensor" and case.arrays:
            first = case.arrays[0]
            shapes = dict.fromkeys([first.shape, first.shape[-1:]])
            changes += [case.assign(i, np.ones(shape, first.dtype)) for shape in shapes]
        for changed in changes:
            yield changed.derive("", layouts=("C",) * len(changed.arrays))


def write_provokers(
    case: Case, constants: Sequence[Any], rng: Rng, careful: bool
) -> Iterator[Case]:
    """Inputs on which a write that the others left without effect might change something."""
    written = info_of(case.op).written_at
    arrays = [
        _scrambled(slot.value, rng) if slot.at in written and not careful else slot.value
        for slot in case.slots
    ]
    case = mixed_signs(case, rng).derive("", judged=frozenset())
    yield case.derive("scrambled", arrays)
    values = [True if type(value) is bool else value for value in case.values]
    yield case.derive("all flags true", values=values)
    for changed in other_scalars(case, constants):
        if not careful or list(map(_int_or_none, changed.values)) == list(
            map(_int_or_none, case.values)
        ):
            yield changed


def _int_or_none(value: Any) -> int | None:
    return value if type(value) is int else None


def _scrambled(array: Array, rng: Rng) -> Array:
    if array.dtype.kind not in "biu":
        return array
    return np.asarray(rng.integers(-120, 120, array.shape)).astype(array.dtype)


def inputs_for(
    impl: Impl, row: Sequence[Impl], case: Case, rng: Rng, careful: bool
) -> Iterator[Case]:
    """Inputs like `case` that get this kernel, out of a row of kernels with `when`."""
    constants = [c for each in row for c in constants_of(each.declared.when)]
    near = [c + step for c in constants if type(c) is int and c > 1 for step in (0, 1, -1, c)]
    targets = list(dict.fromkeys([*near, *_SIZES, *_LARGE]))
    sizes = sizes_of(case)
    changes: list[Mapping[int, int]] = [{}]
    for target in targets:
        changes += [{size: target} for size in sizes[:6] if size != target]
        changes += [{size: target for size in sizes if size != 1}] * (len(sizes) > 1)
    dtypes, scalars = list(_other_dtypes(case, row)), list(other_scalars(case, constants))
    forms = [case, *dtypes, *scalars, *_other_ranks(case)]
    both = (each for typed in dtypes for each in other_scalars(typed, constants))
    pairs = itertools.chain(
        ((form, changes[0]) for form in forms),
        ((form, change) for form in forms for change in changes[1:]),
        ((form, changes[0]) for form in both),
    )
    for form, change in itertools.islice(pairs, 6000):
        shapes = [tuple(change.get(n, n) for n in array.shape) for array in form.arrays]
        if sum(map(math.prod, shapes)) > _MOST_ELEMENTS:
            continue
        # Untouched zeros cost no memory, and a predicate looks at no data.
        sketch = form.holding(
            [np.zeros(s, a.dtype) for s, a in zip(shapes, form.arrays, strict=True)]
        )
        args, kwargs = info_of(case.op).split(sketch)
        if next((each for each in row if _holds(each.when, args, kwargs)), None) is impl:
            yield from resized(form, change, rng, careful) if change else [form]


def _holds(when: Callable[..., Any] | None, args: Any, kwargs: Any) -> bool:
    try:
        return when is None or bool(when(*args, **kwargs))
    except Exception:
        return False


def _other_dtypes(case: Case, row: Sequence[Impl]) -> Iterator[Case]:
    """The data in other dtypes. Indices and masks stay, unless they are all there is."""
    whens = [impl.declared.when for impl in row]
    words = {w for when in whens for w in getattr(getattr(when, "__code__", None), "co_names", ())}
    words |= {c for when in whens for c in constants_of(when) if type(c) is str}
    names = [*_DTYPES, "complex64", "complex128", "bool", "uint16", "uint32", "uint64"]
    names += [word for word in sorted(words) if word.startswith(("bfloat16", "float8_e"))]
    data = [
        is_inexact(a.dtype) or (a.dtype.kind in "iu" and not may_index(a, case.arrays))
        for a in case.arrays
    ]
    for name in names:
        try:
            dtype = as_dtype(name)
        except TypeError:
            continue
        pairs = zip(case.arrays, data, strict=True)
        arrays = [a.astype(dtype) if is_data or not any(data) else a for a, is_data in pairs]
        if any(new.dtype != old.dtype for new, old in zip(arrays, case.arrays, strict=True)):
            yield case.derive(f"in {dtype}", arrays)


def _other_ranks(case: Case) -> Iterator[Case]:
    top = max((array.ndim for array in case.arrays), default=0)
    ways: dict[str, Callable[[Array], Array]] = {
        "with an axis more": lambda a: np.stack([a, a]),
        "with two axes more": lambda a: np.stack([np.stack([a, a])] * 3),
        "with an axis less": lambda a: a[0, ...] if a.ndim and a.size else a,
        "flattened": np.ravel,
    }
    for label, change in ways.items():
        yield case.derive(label, [change(a) if a.ndim == top else a for a in case.arrays])
