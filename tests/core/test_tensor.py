"""`Tensor` as a handle, modes, and Composite kernels."""

import contextvars
import copy
import pickle
import threading

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from opreg import custom_op


@custom_op("core::double(Tensor x) -> Tensor")
def double(x):
    return x * 2


class Log(opreg.Mode):
    def __init__(self, seen, label=""):
        self.seen, self.label = seen, label

    def dispatch(self, op, args, kwargs):
        self.seen.append(self.label + op.name)
        return op(*args, **kwargs)


def test_tensor_copies_and_asarray_wraps():
    data = np.zeros(2)
    copied, wrapped = opreg.tensor(data), xp.asarray(data)
    data[0] = 1
    assert (copied.tolist(), wrapped.tolist()) == ([0, 0], [1, 0])
    assert wrapped.numpy() is data and copied.device == opreg.Device("cpu")


def test_bare_arrays_in_give_bare_arrays_out():
    assert type(double(np.ones(1))) is np.ndarray
    assert type(double(opreg.tensor([1]))) is opreg.Tensor


def test_an_element_is_an_immutable_copy():
    x = opreg.tensor([1.0, 2.0])
    first = alias = x[0]
    first += 5
    x[0] = 9
    alias[None][0] = 3
    assert (first.item(), alias.item(), x.tolist()) == (6, 1, [9, 2])


def test_numbers():
    assert (int(opreg.tensor(2.5)), float(opreg.tensor(2)), bool(opreg.tensor([0]))) == (
        2,
        2,
        False,
    )
    assert [10, 11][opreg.tensor(1)] == 11 and f"{opreg.tensor(0.5):.2f}" == "0.50"
    with pytest.raises(ValueError, match="ambiguous"):
        bool(opreg.tensor([1, 2]))
    with pytest.raises(TypeError):
        range(opreg.tensor(1.5))


def test_printing():
    tensor = opreg.tensor([1.0, 2.0], dtype="float32", requires_grad=True)
    assert repr(tensor) == "Tensor([1., 2.], dtype=float32, requires_grad=True)"
    abstract = opreg.abstract(("batch", 10**9), "bfloat16", "npu:1")
    assert str(abstract) == "Tensor(abstract bfloat16[batch, 1000000000] npu:1)"


def test_pickle_and_copy():
    tensor = opreg.tensor([1.0], requires_grad=True)
    for clone in (pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor), copy.copy(tensor)):
        assert clone.requires_grad and clone.tolist() == [1]
        assert not np.shares_memory(clone.detach().numpy(), tensor.detach().numpy())


@pytest.mark.parametrize("shape", [(-1,), (1.5,), (True,), ("not a name",)])
def test_bad_abstract_sizes(shape):
    with pytest.raises(opreg.OpregError):
        opreg.abstract(shape, float)


def test_a_tensor_cannot_hide_in_any():
    op = opreg.define("core::any(Tensor t, Any x) -> int")
    op.impl("CPU")(lambda t, x: 0)
    with pytest.raises(opreg.CallError, match="'x' holds a Tensor"):
        op(opreg.tensor(1), [opreg.tensor(1)])


def test_modes_nest_and_end():
    seen = []
    with Log(seen, "outer "), Log(seen, "inner "):
        assert double(np.ones(1)) == [2]
    double(np.ones(1))
    assert seen == ["inner core::double", "outer core::double"]


def test_a_mode_may_answer_for_itself():
    class Zeros(opreg.Mode):
        def dispatch(self, op, args, kwargs):
            return np.zeros(1)

    x = opreg.tensor([1.0])
    with Zeros():
        result = x + x
    assert type(result) is opreg.Tensor and result.tolist() == [0]


def test_a_kernel_runs_outside_all_modes():
    @custom_op("core::outer(Tensor x) -> Tensor")
    def outer(x):
        return double(x)

    seen = []
    with Log(seen):
        outer(np.ones(1))
    assert seen == ["core::outer"]


def test_a_mode_is_seen_in_copied_contexts_until_it_exits():
    seen = []
    with Log(seen):
        context = contextvars.copy_context()
        for target in (lambda: double(np.ones(1)), lambda: context.run(double, np.ones(1))):
            thread = threading.Thread(target=target)
            thread.start(), thread.join()
    assert context.run(double, np.ones(1)) == [2]
    assert seen == ["core::double"]


def test_a_mode_sees_the_calls_of_a_graph():
    graph = opreg.capture(lambda x: np.sin(x))(np.ones(1))
    seen = []
    with Log(seen):
        assert graph(np.zeros(1)) == [0]
    assert seen == ["opreg::sin"]


def test_a_composite_serves_where_there_is_no_kernel():
    kinds = []

    @custom_op("core::shift(Tensor x, Tensor(a!) count) -> (Tensor, Tensor)", key="Composite")
    def shift(x, count):
        kinds.append(type(x))
        count += 1
        return x + np.arange(2) + xp.ones(2), x

    x, count = np.zeros(2), np.zeros(1)
    shifted, same = shift(x, count)
    assert type(shifted) is np.ndarray and shifted.tolist() == [1, 2] and count == [1]
    assert not np.shares_memory(same, x) and kinds == [opreg.Tensor]
    shifted, _ = shift(opreg.abstract((2,), float, "npu"), opreg.abstract((1,), float, "npu"))
    assert repr(shifted) == "Tensor(abstract float64[2] npu:0)"
    assert len(opreg.capture(shift)(x, count).nodes) == 1


def test_mixed_devices_are_named():
    op = opreg.define("core::both(Tensor x, Tensor y) -> Tensor")
    with pytest.raises(opreg.CallError, match="'x' on npu:0, 'y' on cpu"):
        op(opreg.abstract((1,), float, "npu"), np.ones(1))
