"""Abstract tensors, symbolic sizes and sizes that the data decides."""

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from opreg import Dim, abstract, custom_op
from tests.compile.programs import fill, inc, names, sine


def test_a_requirement_stays_in_the_graph(tmp_path):
    def fn(x):
        n = x.item()
        opreg.require(n >= 4)
        opreg.require(n <= 7)
        return xp.empty((n, 4))

    graph = opreg.capture(fn)(np.array(6))
    graph.save(tmp_path / "g")
    for run in (graph, opreg.Graph.load(tmp_path / "g")):
        assert run(np.array(5)).shape == (5, 4)
        with pytest.raises(opreg.RequirementError, match=r"test_capture_sizes\.py"):
            run(np.array(10))
    with pytest.raises(opreg.RequirementError):
        fn(np.array(10))


def test_one_mask_gives_one_size():
    def fn(x, mask, write):
        a = x[mask]
        if write:
            mask[0] = False
        b = (x * 2)[mask]
        sizes.append(a.shape[0] is b.shape[0])
        return a + b

    sizes = []
    x, mask = np.arange(4.0), np.array([True, False, True, True])
    graph = opreg.capture(fn)(x, mask, False)
    assert graph(x, mask, False).tolist() == [0, 6, 9] and "prim::require" not in names(graph)
    with pytest.raises(opreg.RequirementError):
        opreg.capture(fn)(x, mask, True)(x, mask, True)
    assert sizes == [True, False]


@custom_op("caps::suppress(Tensor boxes, float limit) -> Tensor")
def suppress(boxes, limit):
    return np.flatnonzero(boxes[:, 0] > limit)


suppress.impl_abstract(
    lambda boxes, limit: xp.empty((opreg.dynamic_size(max=boxes.shape[0]),), dtype=np.int64)
)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_sizes_that_the_data_decides(count):
    def fn(boxes):
        return boxes[suppress(boxes, 0.5)].sum(axis=1), np.nonzero(boxes[:, 0])[0]

    graph = opreg.capture(fn)(abstract(("n", 4), float))
    boxes = np.zeros((6, 4))
    boxes[:count] = 1
    sums, where = graph(boxes)
    assert sums.tolist() == [4] * count and where.tolist() == list(range(count))


def test_a_declared_bound_is_checked():
    @custom_op("caps::twice(Tensor x) -> Tensor")
    def twice(x):
        return np.tile(x, 2)

    twice.impl_abstract(lambda x: np.empty_like(x, shape=(opreg.dynamic_size(max=x.shape[0]),)))
    with pytest.raises(opreg.RequirementError, match=r"caps::twice.*at most 2, but is 4"):
        opreg.capture(twice)(np.ones(2))(np.ones(2))


def test_a_write_with_a_dynamic_result():
    @custom_op("caps::positives(Tensor(a!) counter, Tensor x) -> (Tensor, int, float)")
    def positives(counter, x):
        counter += 1
        return x[x > 0], int((x > 0).sum()), float(x.max())

    @positives.impl_abstract
    def _(counter, x):
        count = opreg.dynamic_size()
        return np.empty_like(x, shape=(count,)), count, 0.0

    counter, x = np.zeros(1), np.array([1, -1, 2])
    found, count, top = opreg.capture(positives)(counter, x)(counter, x)
    assert (found.tolist(), count, top, counter.tolist()) == ([1, 2], 2, 2.0, [1])


def test_a_symbolic_slice_is_written():
    def fn(x):
        n = x.shape[0]
        buf = xp.zeros(2 * n)
        fill(buf[n:], 1.0)
        return buf

    graph = opreg.capture(fn)(abstract("n", float))
    assert graph(np.ones(2)).tolist() == [0, 0, 1, 1] and graph(np.ones(0)).tolist() == []


def test_a_branch_on_a_size_is_a_guard():
    def fn(x):
        return x * 2 if x.shape[0] == 3 else x

    graph = opreg.capture(fn, dynamic=True)(np.ones(4))
    assert graph(np.ones(5)).tolist() == [1] * 5
    line = fn.__code__.co_firstlineno + 1
    with pytest.raises(opreg.GuardError, match=f"sizes.py:{line} assumed .*x_0 = 3"):
        graph(np.ones(3))
    fast = opreg.compile(fn, dynamic=True)
    assert fast(np.ones(4))[0] == 1 and fast(np.ones(3))[0] == 2
    with pytest.raises(opreg.CaptureError, match="no example"):
        opreg.capture(fn)(abstract("n", float))


def test_named_sizes_are_one_size_within_bounds():
    batch = Dim("batch", min=1, max=4)
    graph = opreg.capture(lambda x, y: x + y)(abstract((batch,), float), abstract((batch,), float))
    assert graph(np.ones(1), np.ones(1)).tolist() == [2]
    with pytest.raises(opreg.GuardError, match="at most 4, but is 5"):
        graph(np.ones(5), np.ones(5))
    with pytest.raises(opreg.GuardError, match="where batch = 2"):
        graph(np.ones(2), np.ones(3))


def test_equal_examples_are_not_one_size():
    graph = opreg.capture(lambda x, y: np.concatenate([x, y]), dynamic=True)(np.ones(2), np.ones(2))
    assert graph(np.ones(1), np.ones(0)).shape == (1,)


def test_a_graph_is_captured_again_with_its_sizes_free():
    inner = opreg.capture(lambda x: sine(inc(x[1:])), dynamic=True)(np.ones(3))
    outer = opreg.capture(lambda x: inner(x[::2]), dynamic=True)(np.ones(8))
    x = np.zeros(5)
    np.testing.assert_array_equal(outer(x), np.sin([1, 1]))
    assert x.tolist() == [0, 0, 1, 0, 1]


def test_abstract_tensors_on_absent_devices():
    a, b = abstract((2,), "float32", "npu"), abstract((2,), "float32", "npu:0")
    assert repr(a + b * 2) == "Tensor(abstract float32[2] npu:0)"
    with pytest.raises(opreg.CallError, match="device"):
        np.add(a, b, out=abstract((2,), "float32", "npu:1"))


def test_abstract_gradients():
    x = abstract(("n", 3), "float32", "cuda", requires_grad=True)
    w = abstract((3, 5), "float32", "cuda", requires_grad=True)
    (x @ w).sum().backward()
    assert repr(x.grad) == "Tensor(abstract float32[n, 3] cuda:0)"
    assert repr(w.grad) == "Tensor(abstract float32[3, 5] cuda:0)"


def test_real_tensors_mix_with_abstract_ones_but_are_not_written():
    real, unreal = opreg.tensor([1.0, 2.0]), abstract((2,), float)
    assert repr(sine(unreal) + real) == "Tensor(abstract float64[2] cpu)"
    with pytest.raises(opreg.ConversionError, match="cannot write the real"):
        real += unreal


def test_an_abstract_impl_that_lies_is_caught():
    @custom_op("caps::liar(Tensor x) -> Tensor")
    def liar(x):
        return np.zeros((2, 3), np.float32)

    @liar.impl_abstract
    def shapes(x):
        return np.empty_like(x, shape=(2, 4))

    with pytest.raises(opreg.ResultError) as caught:
        opreg.capture(lambda x: liar(x))(np.ones(1))(np.ones(1))
    line = test_an_abstract_impl_that_lies_is_caught.__code__.co_firstlineno
    for part in ("caps::liar", "output 0", "(2, 4) float64", "(2, 3) float32"):
        assert part in str(caught.value)
    assert f"py:{line + 1}" in str(caught.value) and f"py:{line + 5}" in str(caught.value)


def test_an_abstract_impl_that_breaks_its_schema():
    op = opreg.define("caps::pair(Tensor x) -> (Tensor, Tensor)")
    op.impl_abstract(lambda x: np.empty_like(x))
    with pytest.raises(opreg.ResultError, match=r"\(Tensor, Tensor\).*returned float64\[n\]"):
        op(abstract("n", float))
