"""The conformance kit passes right backends, and finds each planted fault."""

import numpy as np
import pytest

import opreg
from opreg.testing import check_backend
from tests.backends.devices import Pure, Sealed, Thrifty, installed


def test_a_right_backend_passes_every_primitive_that_needs_a_kernel():
    with installed(Thrifty()):
        report = check_backend("thrifty")
    assert report and report.passed and not report.details
    hosted = {"prim::detach", "prim::item", "prim::require", "prim::with_gradient"}
    names = {op.name for op in opreg.primitives()} - hosted | {"transfer", "write_slice"}
    assert {name for name, _ in report.results} == names
    assert ("prim::add", "uint16") in report.results and ("prim::add", "bool") not in report.results


def test_narrow_floats():
    with installed(Pure()):
        report = check_backend("pure", dtypes=["bfloat16", "int64", "bool"])
    assert report, report


def test_what_is_missing_is_not_hidden_by_the_fallback():
    with installed(Pure(), without=["erf"], cpu_fallback=True, dtypes=["float32", "int64", "bool"]):
        report = check_backend("pure", dtypes=["float32", "float64"])
    missing = {key for key, verdict in report.results.items() if verdict == "missing"}
    assert {key for key in missing if key[1] == "float32"} == {("prim::erf", "float32")}
    assert ("prim::add", "float64") in missing and not report
    assert str(report).splitlines()[0].split() == ["float32", "float64"]


def first_wins(x, indices, updates, axis):
    return opreg.ops.prim.scatter(x, indices[::-1], np.flip(updates, axis), axis)


def in_place(x, y):
    x += y
    return x.copy()


def lazy_tail(x):
    result = np.exp(x)
    result.reshape(-1)[1024:] = 0
    return result


FAULTS = [
    ("maximum", "float32", np.fmax),
    ("divide", "int32", np.floor_divide),
    ("fmod", "int64", lambda x, y: np.fmod(1.0 * x, y).astype(x.dtype)),
    ("rint", "float32", lambda x: np.floor(x + 0.5)),
    ("exp", "float64", lambda x: np.exp(x.astype("f4")).astype("f8")),
    ("exp", "float32", lazy_tail),
    ("tanh", "float32", lambda x: 1 - 2 / (np.exp(2 * x) + 1)),
    ("subtract", "float32", lambda x, y: -(y - x)),
    ("add", "int32", in_place),
    ("less", "int32", lambda x, y: (x < y).astype("i1")),
    ("argsort", "float32", lambda x, axis: np.flip(np.argsort(-x, axis, kind="stable"), axis)),
    ("scatter", "int32", first_wins),
    ("take", "int32", lambda x, indices, axis: x.take(indices, axis, mode="clip")),
    ("reduce_max", "float32", lambda x, axes: x.max(tuple(axes))),
    ("reduce_sum", "int32", lambda x, axes: x.sum(tuple(axes))),
    ("matmul", "float32", lambda x, y: (x.astype("f2") @ y.astype("f2")).astype("f4")),
    ("convert", "float32", lambda x, dtype: x.astype(dtype, copy=False)[...]),
]


@pytest.mark.parametrize(
    ("name", "dtype", "kernel"), FAULTS, ids=[f"{f[0]}-{f[1]}" for f in FAULTS]
)
def test_a_planted_fault_is_found(name, dtype, kernel):
    with installed(Thrifty()) as backend, opreg.Library("prim") as prim:
        prim.impl(name, "thrifty", override=True)(backend.kernel(kernel))
        report = check_backend("thrifty", dtypes=[dtype])
    assert [key for key, v in report.results.items() if v != "right"] == [(f"prim::{name}", dtype)]
    assert f"prim::{name}, {dtype}: on (" in str(report)


def test_faults_in_the_methods_are_found():
    with installed(Thrifty(), write_slice=lambda *args: None):
        assert list(check_backend("thrifty", dtypes=["int64"]).details) == [
            ("write_slice", "int64")
        ]
    with installed(Pure(), upload=lambda array, index: Sealed(array * 0)):
        assert check_backend("pure", dtypes=["int64"]).results["transfer", "int64"] == "wrong"


def test_a_kernel_that_runs_only_one_work_group_is_wrong():
    def one_group(kernel):
        def run(*args):
            result = np.array(kernel(*args), order="C")
            result.reshape(-1)[1024:] = 0
            return result

        return run

    class OneGroup(Pure):
        def primitive(self, op):
            return self.kernel(one_group(op.kernel("CPU")))

    with installed(OneGroup()):
        results = check_backend("pure", dtypes=["bool", "int64", "float32"]).results
    wrong = {name for (name, _), verdict in results.items() if verdict == "wrong"}
    assert {name for name, _ in results} - wrong == {"transfer", "prim::scalar"}
