"""A kernel that stays whole gets its operands in the memory order that they have eagerly."""

import numpy as np
import pytest

import opreg

X = np.random.default_rng(0).normal(size=(4, 6))
PROGRAMS = {
    "a stretched row": lambda x: np.where(True, x[0], x[:, :1]),
    "a tile": lambda x: np.tile(x[0], (3, 1)),
    "a row that fills": lambda x: filled(np.empty_like(x), x[0]),
    "a row that fills a transpose": lambda x: filled(np.empty_like(x.T), x[:, 0]),
    "a transpose that fills": lambda x: filled(opreg.numpy.zeros((6, 4)), x.T),
    "zeros like a transpose": lambda x: np.zeros_like(x.T),
    "the transpose of those": lambda x: np.zeros_like(x.T).T,
    "gathered columns": lambda x: x[:, [0, 2, 2]],
    "a product": lambda x: np.einsum("ij,kj->ki", x, x[:3]),
    "a padded transpose": lambda x: np.pad(x.T, 1),
    "a rolled transpose": lambda x: np.roll(x.T, 1, axis=0),
    "running products": lambda x: np.cumprod(x.T, axis=1),
    "sorted columns": lambda x: np.sort(x, axis=0),
    "a median": lambda x: np.median(x[:3], axis=0),
    "a later result": lambda x: np.exp(filled(np.empty_like(x), x[0])) + 1,
}


def filled(out, value):
    out[...] = value
    return out


@pytest.fixture
def looks(make):
    def kernel(x):
        return np.array([x.flags.c_contiguous, x.flags.f_contiguous])

    return make(
        "looks(Tensor x) -> Tensor", CPU=kernel, Abstract=lambda x: opreg.numpy.empty(2, bool)
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_kept_kernel_sees_the_eager_order(looks, name, dynamic):
    def fn(x):
        y = PROGRAMS[name](x)
        return looks(y), y

    graph = opreg.decompose(opreg.capture(fn, dynamic=dynamic)(X))
    graph.verify()
    assert {node.op for node in graph.nodes} <= {looks, *opreg.primitives()}
    for got, want in zip(graph(X), fn(opreg.tensor(X)), strict=True):
        np.testing.assert_allclose(got, want.numpy())


def test_a_kernel_inside_a_composite_sees_it_too(make, looks):
    spread = make(
        "spread(Tensor x) -> Tensor", Composite=lambda x: filled(np.empty_like(x), x[0]).T
    )
    outer = make("outer(Tensor x) -> Tensor", Composite=lambda x: looks(spread(x)))
    assert opreg.decompose(opreg.capture(outer)(X))(X).tolist() == outer(X).tolist()


def test_c_order_costs_no_guard_and_no_size(looks):
    graph = opreg.capture(lambda x: looks(filled(np.empty_like(x), x[0])), dynamic=True)(X)
    assert opreg.decompose(graph)(np.ones((7, 9))[::2]).tolist() == [True, False]


def test_another_order_holds_only_for_the_examples_layout(looks):
    graph = opreg.decompose(opreg.capture(lambda x: looks(np.zeros_like(x.T)))(X))
    assert graph(X).tolist() == [False, True]
    with pytest.raises(opreg.GuardError):
        graph(np.asfortranarray(X))


def test_an_operand_that_is_in_order_costs_no_node(looks):
    graph = opreg.decompose(opreg.capture(lambda x: looks(np.tanh(x.T)))(X))
    assert [node.op.name for node in graph.nodes] == ["prim::transpose", "prim::tanh", "low::looks"]
