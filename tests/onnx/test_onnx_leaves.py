"""Leaves as nodes of their own domain, and their bodies as functions."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg
import opreg.numpy as xp
from tests.onnx.models import exported

pytestmark = pytest.mark.peer

X = np.arange(12, dtype=np.float32).reshape(3, 4)
BATCH = opreg.abstract(("batch", 4), np.float32)


class Dense:
    def __init__(self, weight, gain=1):
        self.weight, self.gain = opreg.tensor(weight), gain

    def __call__(self, x):
        return x @ self.weight * self.gain


def dense(weight, gain=1):
    return opreg.leaf("onnxchip::dense", Dense(weight, gain))


def attributes(node):
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def test_a_module_is_one_node_with_its_parameters_as_inputs():
    first, second = dense(X.T), dense(X)
    model = exported(lambda x: second(np.tanh(first(x))), BATCH)
    assert [(node.domain, node.op_type, list(node.input)) for node in model.graph.node] == [
        ("onnxchip", "dense", ["x", "p0"]),
        ("", "Tanh", ["dense"]),
        ("onnxchip", "dense", ["tanh", "p1"]),
    ]
    assert [(each.domain, each.name) for each in model.proto.functions] == [("onnxchip", "dense")]
    x = X[:2] / 100
    assert_allclose(model(x)[0], np.tanh(x @ X.T) @ X, rtol=1e-5)
    assert_allclose(model.by_reference(x)[0], np.tanh(x @ X.T) @ X, rtol=1e-5)


def test_bodies_that_differ_are_overloads_of_one_name():
    layers = dense(X.T, 2), dense(X.T, 3), dense(X.T, 2)
    model = exported(lambda x: [layer(x) for layer in layers], BATCH)
    assert [node.overload for node in model.graph.node] == ["", "1", ""]
    assert [attributes(node) for node in model.graph.node] == [{"gain": n} for n in (2, 3, 2)]
    assert_array_equal(model(X), [X @ X.T * n for n in (2, 3, 2)])


def test_constants_are_attributes_and_symbolic_numbers_are_inputs():
    def pool(x, rows, scale, axes, mode="sum", extra=None):
        return getattr(x[:rows], mode)(axis=axes) * scale

    leaf = opreg.leaf("onnxchip::pool", pool)
    model = exported(lambda x: leaf(x, x.shape[0] - 1, 0.1, (0,)), BATCH)
    node = model.graph.node[-1]
    found = attributes(node)
    assert onnx.numpy_helper.to_array(found.pop("scale")).item() == 0.1
    assert found == {"axes": [0], "mode": b"sum"}
    assert len(node.input) == 2
    assert_allclose(model(X)[0], X[:2].sum(axis=0) * 0.1)


def test_a_body_learns_a_product_of_sizes_from_its_input():
    fold = opreg.leaf(
        "onnxchip::fold", lambda x: x.reshape(-1, 2) + xp.arange(x.size // 2)[:, None]
    )
    model = exported(lambda x: fold(x.reshape(-1, 4)), opreg.abstract(("a", "b", 4), np.int64))
    x = np.arange(24).reshape(2, 3, 4)
    assert_array_equal(model(x)[0], x.reshape(-1, 2) + np.arange(12)[:, None])


def test_leaves_nest_and_write():
    inner = dense(X.T)

    def step(total, x):
        total += inner(x)
        return x * 2, x.sum()

    outer = opreg.leaf("onnxother::step", step)
    total = np.ones((3, 3), np.float32)
    model = exported(lambda total, x: outer(total, x), total, X)
    assert model.operators == ["step"]
    assert {each.name for each in model.proto.functions} == {"step", "dense"}
    for got, want in zip(model(total, X), (X * 2, X.sum(), total + X @ X.T), strict=True):
        assert_array_equal(got, want)


def test_a_body_with_no_form_in_onnx_leaves_a_typed_node_for_the_runtime():
    def positives(x):
        return np.array([value for value in np.asarray(x).flat if value > 0], x.dtype)

    untraceable = opreg.leaf("onnxchip::positives", positives)
    untraceable.impl_abstract(lambda x: xp.empty((opreg.dynamic_size(),), x.dtype))
    inverse = opreg.leaf("onnxchip::inverse", lambda x: np.linalg.inv(x))

    def fn(x):
        found = untraceable(inverse(x))
        return found + xp.arange(found.shape[0], dtype=x.dtype)

    x = np.float32([[2, 0], [1, 4]])
    model = exported(fn, x)
    assert model.operators[:2] == ["inverse", "positives"]
    assert not model.proto.functions
    assert {each.name for each in model.graph.value_info} == {"inverse", "positives"}

    def kernel(name, compute):
        members = {"op_domain": "onnxchip", "_run": lambda self, x: (compute(x),)}
        return type(name, (onnx.reference.op_run.OpRun,), members)

    kernels = [kernel("inverse", np.linalg.inv), kernel("positives", positives)]
    runtime = onnx.reference.ReferenceEvaluator(model.proto, new_ops=kernels)
    assert_array_equal(runtime.run(None, {"x": x})[0], [0.5, 1.25])


def test_an_unused_leaf_leaves_nothing():
    layer = dense(X.T)
    model = exported(lambda x: (layer(x), -x)[1], X)
    assert model.operators == ["Neg"]
    assert not model.proto.functions and len(model.proto.opset_import) == 1


def test_refusals(tmp_path):
    noisy = opreg.leaf("onnxchip::noisy", lambda x: x + 1, effectful=True)
    configured = opreg.leaf("onnxchip::configured", lambda x, options: x * options["gain"])
    for fn, message in (
        (lambda x: noisy(x), r"onnxchip::noisy, called at .*:\d+, has an effect"),
        (lambda x: configured(x, {"gain": 2}), r"configured, called at .* takes a dict as options"),
    ):
        with pytest.raises(opreg.ExportError, match=message):
            opreg.onnx.export(opreg.capture(fn)(X), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
