"""`check_backend`: holds a device's kernel for each primitive against the CPU's."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

import opreg.numpy as xp
from opreg._backends import Backend, get_backend
from opreg._backends.routing import run_own_kernel
from opreg._backends.transfers import download, upload
from opreg._context import using
from opreg._core import CPU, Array, Device, Op, Tensor, hooks
from opreg._core.abstract_eval import as_dtype
from opreg._core.accumulation import FLOAT32, is_narrow
from opreg._core.describe import describe
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import CallError, IndexingError
from opreg._ops.basics import REQUIRE
from opreg._ops.pointwise import kind
from opreg._ops.writes import UPDATE_SLICE
from opreg._passes.decomposition import primitives
from opreg.testing._primitive_cases import Case, Cases

Verdict = Literal["right", "wrong", "missing"]

_USUAL = ("bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))
_USUAL += ("float16", "float32", "float64")
_MAX_SHOWN = 20
# How far a floating result may be off, in units in the last place. All others are exact.
_ULPS = {
    **dict.fromkeys(["divide", "sqrt"], 4),
    **dict.fromkeys(["power", "exp", "log", "sin", "cos", "arctan", "tanh", "erf"], 16),
    "reduce_prod": 64,
}
# These add in any order, so their error is measured against the sum of the terms' magnitudes.
_SUMS = {"reduce_sum", "cumsum", "scatter_add", "matmul"}
_ANY_ZERO = {"maximum", "minimum", "reduce_max", *_SUMS}


@dataclass(frozen=True)
class BackendReport:
    """What `check_backend` found. It is true if all is right, and prints as a table.

    `results` has "right", "wrong" or "missing" by a primitive's name and a dtype's, such as
    `("prim::add", "float32")`. `details` says what went wrong, by the same keys.
    """

    device: Device
    results: dict[tuple[str, str], Verdict]
    details: dict[tuple[str, str], str]

    @property
    def passed(self) -> bool:
        return all(verdict == "right" for verdict in self.results.values())

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        names = dict.fromkeys(name for name, _ in self.results)
        dtypes = dict.fromkeys(dtype for _, dtype in self.results)
        rows = [["", *dtypes]]
        rows += [[name, *(self.results.get((name, d), "-") for d in dtypes)] for name in names]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        verdicts = list(self.results.values())
        counts = ", ".join(f"{verdicts.count(v)} {v}" for v in ("right", "wrong", "missing"))
        faults = [f"{name}, {dtype}: {text}" for (name, dtype), text in self.details.items()]
        faults[_MAX_SHOWN:] = ["The rest are in `details`."] * (len(faults) > _MAX_SHOWN)
        return "\n".join([*lines, f"{self.device}: {counts}", *faults])


class _Wrong(Exception):
    pass


def check_backend(name: Device | str, *, dtypes: Iterable[Any] | None = None) -> BackendReport:
    """Tries the device's own kernel for each primitive and dtype, with no fallback.

    `dtypes` are by default the backend's, or else NumPy's bool, integers and real floats. The rows
    "transfer" and "write_slice" are for the backend's methods.
    """
    device, backend = Device(name), get_backend(name)
    given = dtypes if dtypes is not None else _USUAL if backend.dtypes is None else backend.dtypes
    tried = [dtype for dtype in map(as_dtype, given) if kind(dtype) in "biuf"]
    if not tried:
        raise CallError("check_backend needs a bool, integer or real floating dtype to try")
    tried.sort(key=lambda dtype: ("biuf".index(kind(dtype)), dtype.itemsize))
    checker = _Checker(backend, device)
    rows: list[tuple[str, str, Callable[[Case], bool]]] = [("transfer", "where", checker.transfer)]
    for op in primitives():
        if op._tensor_rule is None and op is not REQUIRE:
            rows.append((op.name, op.name.removeprefix("prim::"), partial(checker.primitive, op)))
    if backend._overrides("write_slice"):
        rows.append(("write_slice", "update_slice", checker.write_slice))
    report = BackendReport(device, {}, {})
    held = [dtype for dtype in tried if backend._holds(dtype)]
    with using(stack=None), np.errstate(all="ignore"):
        for row, source, check in rows:
            for dtype in tried:
                if cases := Cases(dtype, held).of(source):
                    _judge(report, (row, dtype.name), check, cases if dtype in held else None)
    return report


def _judge(
    report: BackendReport,
    key: tuple[str, str],
    check: Callable[[Case], bool],
    cases: list[Case] | None,
) -> None:
    report.results[key] = "right" if cases else "missing"
    for case in cases or ():
        try:
            if not check(case):
                report.results[key] = "missing"
        except Exception as error:
            text = str(error) if type(error) is _Wrong else f"{type(error).__name__}: {error}"
            shown = map_leaves(describe, case, np.ndarray)
            report.results[key] = "wrong"
            report.details[key] = f"on ({', '.join(map(str, shown))}): {text}"
            return


class _Checker:
    """Each check raises for a fault, and gives False if no kernel takes its case."""

    def __init__(self, backend: Backend, device: Device) -> None:
        self.backend, self.device = backend, device

    def _uploaded(self, case: Case) -> Case:
        def move(value: Any) -> Any:
            return self.device if value is CPU else upload(value, self.device)

        return map_leaves(move, case, (np.ndarray, Device))  # type: ignore[no-any-return]

    def transfer(self, case: Case) -> bool:
        for array in (case[1], case[1].T):
            _compare("transfer", download(upload(array, self.device)), array, [])
        return True

    def primitive(self, op: Op, case: Case) -> bool:
        arrays = leaves(case, np.ndarray)
        if not all(self.backend._holds(array.dtype) for array in arrays):
            return False
        values = self._uploaded(case)
        try:
            want = np.asarray(op.kernel("CPU")(*case))
        except IndexingError:
            return self._refuses(op, values)
        result = run_own_kernel(self.backend, op, values, self.device)
        if result is NotImplemented:
            return False
        name = op.name.removeprefix("prim::")
        _compare(name, download(result), want, case)
        self._unchanged(values, arrays, "it changed an argument")
        if self.backend._overrides("write_slice") and want.size and not info_of(op).has_views:
            other = upload(np.asarray(want == 0).astype(want.dtype), self.device)._buffer
            self.backend.write_slice(result._buffer, other, [0] * want.ndim, [1] * want.ndim)
            self._unchanged(values, arrays, "its result shares memory with an argument")
        return True

    def _refuses(self, op: Op, values: Case) -> bool:
        try:
            result = run_own_kernel(self.backend, op, values, self.device)
            if result is NotImplemented:
                return False
            download(result)  # An asynchronous device may report it only now.
        except Exception:
            return True
        raise _Wrong("an index is out of bounds, which must raise IndexError")

    def write_slice(self, case: Case) -> bool:
        x, update, starts, steps = self._uploaded(case)
        if update.size:
            self.backend.write_slice(
                hooks.driver.buffer_of(x), hooks.driver.buffer_of(update), starts, steps
            )
        _compare("write_slice", download(x), UPDATE_SLICE.kernel("CPU")(*case), case)
        return True

    def _unchanged(self, values: Case, arrays: list[Array], fault: str) -> None:
        for tensor, array in zip(leaves(values, Tensor), arrays, strict=True):
            if not np.array_equal(download(tensor), array, equal_nan=kind(array.dtype) == "f"):
                raise _Wrong(fault)


def _compare(name: str, got: Array, want: Array, case: Case) -> None:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise _Wrong(f"it gave {describe(got)} in place of {describe(want)}")
    right = np.asarray(got == want)
    if kind(want.dtype) == "f":
        mine, theirs = got.astype(np.float64), want.astype(np.float64)
        if name not in _ANY_ZERO:
            right = right & (np.signbit(mine) == np.signbit(theirs))
        near = (abs(mine - theirs) <= _tolerance(name, want, case)) & (mine != theirs)
        right = right | (near & np.isfinite(theirs)) | (np.isnan(mine) & np.isnan(theirs))
    if not right.all():
        at = np.unravel_index(np.argmin(right), want.shape)
        operands = [a[at].item() for a in case if getattr(a, "shape", None) == want.shape]
        source = f", from {operands}," if operands and len(operands) == len(case) else ""
        raise _Wrong(f"element {list(map(int, at))}{source} is {got[at]}, but must be {want[at]}")


def _tolerance(name: str, want: Array, case: Case) -> Any:
    info = xp.finfo(want.dtype)
    eps = float(info.eps)
    if is_narrow(want.dtype) and (name in _SUMS or name == "reduce_prod"):
        # The error of a float32 result, and then one rounding, which may fall to the other side.
        step = np.maximum(eps * abs(want.astype(np.float64)), float(info.smallest_subnormal))
        return _tolerance(name, want.astype(FLOAT32), case) + step
    if name in _SUMS:
        op = next(op for op in primitives() if op.name == f"prim::{name}")
        terms = [abs(a).astype(float) if _is_float(a) else a for a in case]
        return 8 * eps * op.kernel("CPU")(*terms)
    # In a narrow float, that many units would accept nearly anything.
    ulps = _ULPS.get(name, 0) / (4 if want.itemsize < 4 else 1)
    return ulps * eps * abs(want.astype(np.float64))


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and kind(value.dtype) == "f"
