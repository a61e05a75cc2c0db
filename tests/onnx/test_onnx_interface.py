"""What a model looks like from outside: names, sizes, state, checks and files."""

import itertools
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg
import opreg.numpy as xp
from opreg.onnx import _files
from tests.onnx.models import FAILURES, Model, exported, session_of

pytestmark = pytest.mark.peer

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def floats(*shape):
    return opreg.abstract(shape, np.float32)


def shapes(ports):
    return {
        port.name: [d.dim_param or d.dim_value for d in port.type.tensor_type.shape.dim]
        for port in ports
    }


def test_a_dense_layer_is_the_nodes_that_a_reader_expects():
    weight, bias = opreg.tensor(X.T), opreg.tensor(X[:, 0])
    model = exported(lambda x: np.maximum(x @ weight - bias, 0), floats("batch", 4))
    assert model.operators == ["MatMul", "Sub", "Max"]
    assert shapes(model.graph.input) == {"x": ["batch", 4]}
    assert shapes(model.graph.output) == {"output": ["batch", 3]}
    assert [(each.domain, each.version) for each in model.proto.opset_import] == [("", 26)]
    assert {each.name for each in model.graph.initializer} >= {"p0", "p1"}
    assert model.graph.node[0].doc_string.startswith("test_onnx_interface.py:")
    assert_array_equal(model(X[:2])[0], np.maximum(X[:2] @ X.T - X[:, 0], 0))


@pytest.mark.parametrize(
    ("fn", "operators"),
    [
        (lambda x: -x, ["Neg"]),
        (lambda x: np.round(x), ["Round"]),
        (lambda x: np.clip(x, 0, 6), ["Clip"]),
        (lambda x: x.mean(axis=1, keepdims=True), ["ReduceMean"]),
        (lambda x: x.sum(), ["ReduceSum"]),
        (lambda x: x.T.copy(), ["Transpose"]),
        (lambda x: x[1:, ::-2], ["Slice"]),
        (lambda x: x[np.array([[2, -1]])], ["Gather"]),
        (lambda x: x, ["Identity"]),
        (lambda x: (np.linalg.pinv(x), np.exp(x))[1], ["Exp"]),
        (lambda x: np.exp(x) + np.exp(x), ["Exp", "Add"]),
    ],
)
def test_uses_onnxs_own_operator(fn, operators):
    model = exported(fn, X)
    assert model.operators == operators
    assert_allclose(model(X)[0], fn(X), rtol=1e-6)


def test_nests_give_names_and_numbers_are_outputs():
    def fn(batch, scale, mode):
        x = batch["x"] * scale
        return {"y": [x, x], "rows": x.shape[0], "label": mode, "none": None, "three": 3}

    model = exported(fn, {"x": X, "unused": X}, 2.0, "train", dynamic=True)
    assert model.inputs == ["batch['x']", "batch['unused']", "scale"]
    assert model.outputs == [
        "output['y'][0]",
        "output['y'][1]",
        "output['rows']",
        "output['three']",
    ]
    first, second, rows, three = model(X[:2], X, 0.5)
    assert_array_equal(first, X[:2] * 0.5, strict=True)
    assert_array_equal(second, first)
    assert (rows.shape, rows.dtype, rows, three) == ((), np.int64, 2, 3)


def test_names_do_not_collide():
    weight = opreg.tensor(X)
    model = exported(
        lambda output, p0, add, const: output + p0 + add + const + weight + 1, *[X] * 4
    )
    assert model.inputs == ["output", "p0", "add", "const"]
    assert_array_equal(model(X, 2 * X, 3 * X, 4 * X)[0], 11 * X + 1)


def test_written_inputs_are_extra_outputs():
    def step(cache, row, at):
        cache[at] = row
        return cache.sum(axis=0)

    model = exported(step, X, X[0].copy(), np.int64(0))
    assert model.outputs == ["output", "cache.new"]
    cache = X.copy()
    total, new = model(cache, -X[0], np.int64(-2))
    assert_array_equal(total, step(cache, -X[0], -2))
    assert_array_equal(new, cache)
    with pytest.raises(FAILURES):
        model(X, X[0], np.int64(3))


def test_a_written_parameter_is_state_that_starts_at_its_present_value():
    total = opreg.tensor(X[0])

    def add(x):
        total[...] += x

    model = exported(add, X[0])
    assert model.outputs == ["p0.new"]
    (state,) = model(X[1])
    assert_array_equal(state, X[0] + X[1])
    assert_array_equal(model(X[2], p0=state)[0], X.sum(axis=0))
    assert_array_equal(total.numpy(), X[0])


def test_sizes_that_the_data_decides():
    def fn(x, count):
        chosen = x[x > 4]
        return chosen, xp.zeros((chosen.shape[0] * 2, count.item())), x.max().item() / 2

    model = exported(fn, X, np.int64(1), dynamic=True)
    for x, count in ((X, 2), (X[:1], 0)):
        for got, want in zip(model(x, count), fn(xp.asarray(x), np.int64(count)), strict=True):
            assert_array_equal(got, np.asarray(want), strict=True)
    with pytest.raises(FAILURES):
        model(X, -1)


INTEGER_FORMS = [
    lambda a, b: (a + b, a - b, a * b, -a, abs(a), a & b, a | b, a ^ b, a**3, b ** abs(a)),
    lambda a, b: (a // b, a % b, a / b, a // 3, a % -3),
    lambda a, b: (a == b, a < b, a <= b, (a < 0) & (b < 0), (a < 0) | (b < 0), (a < b) + 1),
]
FLOAT_FORMS = [
    lambda a, b: (a + b, a - b, a * b, -a, abs(a), a < b, a == 2),
    lambda a, b: (a / b, a // b, a % b),
    lambda a, b: (math.floor(a), math.ceil(a), math.trunc(a), round(a)),
    lambda a, b: (a**b,),
]


@pytest.mark.parametrize(
    ("fn", "values"),
    [(fn, (-7, -1, 0, 2, 9)) for fn in INTEGER_FORMS]
    + [(fn, (-7.5, -2.0, -0.0, 0.0, 0.1, 2.5, math.inf, math.nan)) for fn in FLOAT_FORMS],
)
def test_symbolic_numbers_compute_as_pythons_do(fn, values):
    model = exported(fn, values[4], values[4], dynamic=True)
    for a in values:
        for b in values:
            try:
                wanted = [+each for each in fn(a, b) if not isinstance(each, complex) or 1 / 0]
            except (ArithmeticError, ValueError):
                with pytest.raises(FAILURES):
                    model(a, b)
            else:
                got = [+each.item() for each in model(a, b)]
                assert got == pytest.approx(wanted, rel=1e-15, nan_ok=True), (a, b)
                zeros = [(x, y) for x, y in zip(got, wanted, strict=True) if y == 0]
                assert all(repr(x) == repr(y) for x, y in zeros), (a, b)


def test_a_number_that_its_dtype_cannot_hold_fails():
    model = exported(lambda x, n: x + n, np.zeros(1, np.int8), 1, dynamic=True)
    assert model(np.zeros(1, np.int8), -128)[0] == -128
    for n in (128, -129):
        with pytest.raises(FAILURES, match="does not fit int8"):
            model(np.zeros(1, np.int8), n)


def test_a_size_is_solved_from_an_expression():
    n = floats("n").shape[0]
    model = exported(lambda x: xp.arange(x.shape[0] // 2), floats(2 * n + 1))
    assert_array_equal(model(np.zeros(7, np.float32))[0], [0, 1, 2])
    with pytest.raises(FAILURES, match="axis 0 of x must be"):
        model(np.zeros(6, np.float32))


def branching(x):
    return x + 1 if x.shape[0] > 2 else x - 1


def requiring(x):
    opreg.require(x.sum() > 0)
    return x + 1


@pytest.mark.parametrize(
    ("fn", "examples", "dynamic", "bad", "message"),
    [
        (branching, [X], True, [X[:2]], r"test_onnx_interface.py:\d+ assumed"),
        (requiring, [X], False, [-X], r"the requirement .* at test_onnx_interface.py:\d+"),
        (lambda x: x + 1, [floats(opreg.Dim("n", min=2), 4)], False, [X[:1]], "at least 2"),
        (lambda x: x + 1, [floats(opreg.Dim("n", max=3), 4)], False, [X.repeat(2, 0)], "at most 3"),
        (
            lambda x, y: x + 1 + 0 * y.sum(),
            [floats("n", 4)] * 2,
            False,
            [X, X[:1]],
            "axis 0 of y must be n",
        ),
    ],
)
def test_a_run_fails_where_the_graph_refuses(fn, examples, dynamic, bad, message):
    graph = opreg.capture(fn, dynamic=dynamic)(*examples)
    model, unchecked = Model(graph), Model(graph, checks=False)
    assert_array_equal(model(*[X] * len(bad))[0], X + 1)
    with pytest.raises((opreg.GuardError, opreg.RequirementError)):
        graph(*bad)
    with pytest.raises(FAILURES, match=message):
        model(*bad)
    assert set(unchecked.operators) <= {"Add", "Mul", "ReduceSum"}
    assert_array_equal(unchecked(*bad)[0], bad[0] + 1)


def test_a_size_that_a_guard_pins_is_a_fixed_dimension():
    model = exported(lambda x: x @ X.T, X, dynamic=True)
    assert shapes(model.graph.input) == {"x": ["x_0", 4]}
    assert model.operators == ["MatMul"]


def test_a_joint_graph_exports_its_custom_gradient():
    with opreg.Library("onnxjoint") as library:
        op = library.define("snap(Tensor x) -> Tensor")
        op.impl("Composite")(lambda x: np.rint(x))
        op.impl("Autograd")(lambda ctx, grad: grad)
        weight = opreg.tensor(X / 5, requires_grad=True)
        model = exported(lambda x: opreg.grad((op(weight) * x).sum(), [weight])[0], X)
    assert_array_equal(model(X)[0], X)


def test_export_is_repeatable_and_hidden_from_modes():
    seen = []

    class Log(opreg.Mode):
        def dispatch(self, op, args, kwargs):
            seen.append(op)
            return op(*args, **kwargs)

    weight = opreg.tensor(X, requires_grad=True)
    graph = opreg.capture(lambda x: np.median(x[x > 1]) + weight, dynamic=True)(X)
    with Log(), opreg.no_grad():
        data = Model(graph).data
    assert seen == []
    assert Model(graph).data == data


@opreg.custom_op("onnxtest::opaque(Tensor x) -> Tensor")
def opaque(x):
    return x + 1


opaque.impl_abstract(lambda x: np.empty_like(x))


@opreg.custom_op("onnxtest::log(Tensor x) -> ()")
def log(x):
    print(x)


@opreg.custom_op("onnxtest::untraceable(Tensor x) -> Tensor", key="Composite")
def untraceable(x):
    return x if x.sum() > 0 else -x


untraceable.impl_abstract(lambda x: np.empty_like(x))


def overlapping(x, y):
    x += 1
    return y * 2


@pytest.mark.parametrize(
    ("fn", "examples", "message"),
    [
        (lambda x: opaque(x), [X], r"onnxtest::opaque, called at .*py:\d+, has no Composite"),
        (lambda x: untraceable(x), [X], r"onnxtest::untraceable, called at .*py:\d+, has a Comp"),
        (lambda x: (log(x), x), [X], r"onnxtest::log, called at .*py:\d+, has an effect"),
        (lambda x: x * 2, [X.astype(np.longdouble)], r"opreg::multiply, called at .* float128"),
        (lambda x, y: x, [X, X * 1j], "the argument y needs the dtype complex64"),
        (abs, [opreg.abstract(("n",), np.complex64)], "opreg::absolute, called at .* complex64"),
        (lambda x: x.size, [opreg.abstract(("n",), np.longdouble)], "the argument x needs"),
        (lambda x: None, [X], "returns and writes no array"),
        (overlapping, [X[:2], X[1:]], "y shares memory with x"),
        (overlapping, [X, X], "y shares memory with x"),
        (lambda x, w=floats(4): x + w, [X], "has no data"),  # noqa: B008
    ],
)
def test_a_refusal_names_its_cause_and_leaves_the_path_alone(fn, examples, message, tmp_path):
    graph, path = opreg.capture(fn)(*examples), tmp_path / "model.onnx"
    with pytest.raises(opreg.ExportError, match=message):
        opreg.onnx.export(graph, path)
    assert not list(tmp_path.iterdir())
    path.write_text("old")
    with pytest.raises(opreg.ExportError):
        opreg.onnx.export(graph, path)
    assert path.read_text() == "old"


def test_bad_arguments(tmp_path):
    graph = opreg.capture(np.exp)(X)
    with pytest.raises(opreg.CallError, match="takes a Graph"):
        opreg.onnx.export(np.exp, tmp_path / "model.onnx")
    with pytest.raises(opreg.CallError, match="takes a path"):
        opreg.onnx.export(graph, None)
    with pytest.raises(FileNotFoundError):
        opreg.onnx.export(graph, tmp_path / "absent" / "model.onnx")


@pytest.fixture
def too_large(monkeypatch):
    """A graph whose weights a message cannot hold, and its result for X."""
    monkeypatch.setattr(_files, "MAX_MESSAGE", 20_000)
    rng = np.random.default_rng(0)
    a, b = rng.random((4, 999), np.float32), rng.random((5, 999), np.float32).T
    held = opreg.tensor(a)
    return opreg.capture(lambda x: (x @ held @ b).reshape(-1))(X), (X @ a @ b).reshape(-1)


def test_weights_past_the_limit_go_to_a_second_file(too_large, tmp_path):
    graph, want = too_large
    (tmp_path / "made").mkdir()
    for _ in range(2):
        opreg.onnx.export(graph, tmp_path / "made" / "model.onnx")
    folder = (tmp_path / "made").rename(tmp_path / "moved")
    assert sorted(os.listdir(folder)) == ["model.onnx", "model.onnx.data"]
    assert (folder / "model.onnx").stat().st_size < 2000
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    assert_allclose(session_of(folder / "model.onnx").run(None, {"x": X})[0], want, rtol=1e-5)


@pytest.mark.parametrize("written", [0, 1])
def test_a_failed_write_leaves_both_files_as_they_were(written, too_large, tmp_path, monkeypatch):
    files = itertools.count()

    def full_disk(descriptor):
        if next(files) == written:
            raise OSError(28, "No space left on device")

    for name in ("model.onnx", "model.onnx.data"):
        (tmp_path / name).write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        opreg.onnx.export(too_large[0], tmp_path / "model.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old", "old"]


def test_onnx_loads_only_for_an_export_and_its_absence_names_the_extra():
    script = """
import sys, opreg
assert "opreg.onnx" not in sys.modules
export = opreg.onnx.export
assert "onnx" not in sys.modules
sys.modules["onnx"] = None
try:
    export(None, "model.onnx")
except opreg.OpregError as error:
    print(isinstance(error, ImportError), error)
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.stdout.startswith("True") and "opreg[onnx]" in done.stdout, done.stderr
