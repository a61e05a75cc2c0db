"""A backward reads what its forward saw, whatever is written through a bare array in between."""

import collections
import tracemalloc

import numpy as np
import pytest

import opreg
import opreg.numpy as xp


def leaf(data):
    return opreg.tensor(data, dtype=float, requires_grad=True)


@pytest.fixture
def library():
    with opreg.Library("saved") as library:
        yield library


PRODUCTS = {
    "einsum": lambda buffer, w: np.einsum("ij,j->i", buffer, w),
    "transposed": lambda buffer, w: w @ buffer.T,
    "wrapped": lambda buffer, w: w * xp.asarray(buffer)[0],
}


@pytest.mark.parametrize("prepare", [lambda fn: fn, opreg.compile, opreg.functionalize])
@pytest.mark.parametrize("name", PRODUCTS)
def test_one_buffer_for_each_batch(name, prepare):
    w, buffer, loss, product = leaf([1.0, 1.0]), np.empty((1, 2)), 0, prepare(PRODUCTS[name])
    for batch in ([[1, 2]], [[3, 4]]):
        buffer[...] = batch
        loss = loss + product(buffer, w).sum()
    assert opreg.grad(loss, w)[0].tolist() == [4, 6]


@pytest.mark.parametrize("name", PRODUCTS)
def test_one_buffer_inside_a_joint_graph(name):
    def gradient(w):
        buffer = np.array([[1.0, 2.0]])
        loss = PRODUCTS[name](buffer, w).sum()
        buffer[...] = 9
        return opreg.grad(loss, w)[0]

    assert opreg.capture(gradient)(leaf([1.0, 1.0]))(np.ones(2)).tolist() == [1, 2]


def test_a_mask_that_is_inverted():
    w, mask = leaf([1.0, 2.0]), np.array([True, False])
    total = w.sum(where=mask)
    np.logical_not(mask, out=mask)
    assert opreg.grad(total, w)[0].tolist() == [1, 0]


@pytest.mark.parametrize("size", [3, 3000])
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("share", [lambda t: t.numpy(), np.asarray, np.from_dlpack])
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[::-1]])
def test_a_write_through_the_array_of_a_tensor(size, early, share, view):
    data = np.arange(float(size))
    w, x = leaf(np.ones(size)), view(opreg.tensor(data))
    array = share(x) if early else None
    total = (w * x).sum()
    (array if early else share(x))[...] = -1
    assert x[0].item() == -1
    np.testing.assert_array_equal(opreg.grad(total, w)[0], view(data))


def test_a_write_to_an_input_and_an_output_keeps_second_derivatives():
    w = leaf([0.5])
    y = np.exp(w * w)
    w.detach().numpy()[...] = y.detach().numpy()[...] = 7
    (first,) = opreg.grad(y, w, create_graph=True)
    assert first.item() == pytest.approx(np.exp(0.25))
    assert opreg.grad(first, w)[0].item() == pytest.approx(3 * np.exp(0.25))


def test_a_write_through_opreg_is_still_refused_after_a_loan():
    w, x = leaf([1.0]), opreg.tensor([2.0])
    y = w * x
    x.numpy()
    x += w
    with pytest.raises(opreg.GradientError, match="overwritten"):
        y.backward()


def test_a_write_through_a_second_tensor_on_the_same_array():
    w, data = leaf([1.0]), np.array([2.0])
    y = w * xp.asarray(data)
    xp.asarray(data)[...] = 9
    assert opreg.grad(y, w)[0].tolist() == [2]


def test_an_output_in_wrapped_memory():
    w, data = leaf([0.0]), np.zeros(1)
    y = np.exp(w, out=xp.asarray(data)) * 1
    data[...] = 9
    assert opreg.grad(y, w)[0].tolist() == [1]


def test_a_bare_argument_of_a_composite(library):
    op = library.define("product(Tensor x, Tensor k) -> Tensor")
    op.impl("Composite")(lambda x, k: x * k[::-1])
    w, k = leaf([1.0, 1.0]), np.array([2.0, 3.0])
    y = op(w, k).sum()
    k[...] = 9
    assert opreg.grad(y, w)[0].tolist() == [3, 2]


@pytest.mark.parametrize(("kind", "make"), [("float[]", list), ("Any", list), ("Any", np.array)])
def test_arguments_that_are_no_tensors(library, kind, make):
    op = library.define(f"scale(Tensor x, {kind} k) -> Tensor")
    op.impl("CPU")(lambda x, k: x * k[0])
    op.impl("Autograd")(lambda ctx, g: g * ctx.inputs.k[0])
    w, k = leaf([1.0]), make([2.0])
    y = op(w, k)
    k[0] = 9.0
    assert opreg.grad(y, w)[0].tolist() == [2]


def test_lists_of_indices_and_axes():
    w, key, axes = leaf([[1.0, 2.0], [3.0, 4.0]]), [0, 0], [1, 0]
    y = w.transpose(axes)[key].sum()
    key[:], axes[:] = [1, 1], [0, 1]
    assert opreg.grad(y, w)[0].tolist() == [[2, 0], [2, 0]]


def allocated_by(work):
    tracemalloc.start()
    try:
        kept = work()  # noqa: F841
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_copies_are_few_and_small():
    h, matrix = leaf(np.ones(300)), np.eye(300)
    assert allocated_by(lambda: [h @ matrix for _ in range(20)]) < 2 * matrix.nbytes
    rows = np.broadcast_to(np.ones(300), (300, 300))
    assert allocated_by(lambda: h @ rows) < matrix.nbytes / 10
    own = leaf(matrix)
    assert own.detach().numpy().trace() == 300  # That array is gone again, and cannot write.
    assert allocated_by(lambda: h @ own.T) < matrix.nbytes / 10


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.defaultdict])
def test_a_dict_among_the_arguments_is_as_the_forward_saw_it(kind):
    with opreg.Library("saved") as library:
        op = library.define("scaled(Tensor x, Any settings) -> Tensor")
        op.impl("CPU")(lambda x, settings: x * settings["scale"][0])
        op.impl("Autograd")(lambda ctx, grad: grad * ctx.inputs.settings["scale"][0])
        x, settings = opreg.tensor(1.0, requires_grad=True), kind()
        settings["scale"] = [2.0]
        y = op(x, settings)
        settings["scale"][0] = 9.0
        assert opreg.grad(y, x)[0].item() == 2
