"""A backward that runs the body of a leaf again does what the forward did, or raises."""

import itertools

import numpy as np
import pytest

import opreg

_names = (f"recomputed::leaf{i}" for i in itertools.count())


class Scale:
    def __init__(self):
        self.factor, self.mask = 2.0, np.ones(2)
        self.w = opreg.tensor([1.0, 1.0], requires_grad=True)

    def __call__(self, x):
        return x * self.w * self.factor * self.mask


def leaf_of(fn):
    return opreg.leaf(next(_names), fn)


def with_kernel(layer):
    made = leaf_of(layer)
    made.impl("CPU")(lambda x, w: x * w * layer.factor * layer.mask)
    return made


def ones():
    return opreg.tensor([1.0, 1.0], requires_grad=True)


def joint(made):
    def step(x):
        y = made(x)
        return y, opreg.grad(y.sum(), x)[0]

    return step


CHANGES = pytest.mark.parametrize(
    "change", [lambda layer: setattr(layer, "factor", 5.0), lambda layer: layer.mask.fill(2.5)]
)


@CHANGES
def test_a_change_before_the_backward_is_refused(change):
    made, x = with_kernel(layer := Scale()), ones()
    y = made(x)
    change(layer)
    with pytest.raises(opreg.GradientError, match="changed since the forward"):
        y.sum().backward()
    made(x).sum().backward()
    assert x.grad.tolist() == layer.w.grad.tolist() == [5, 5]


@CHANGES
def test_a_change_inside_a_joint_graph_is_refused(change):
    def step(x):
        made = leaf_of(layer := Scale())
        y = made(x)
        change(layer)
        return opreg.grad(y.sum(), x)[0]

    with pytest.raises(opreg.OpregError):
        opreg.capture(step)(ones())


@CHANGES
def test_a_compiled_joint_graph_follows_a_change(change):
    step = opreg.compile(joint(leaf_of(layer := Scale())))
    assert [each.tolist() for each in step(ones())] == [[2, 2]] * 2
    change(layer)
    assert [each.tolist() for each in step(ones())] == [[5, 5]] * 2


@CHANGES
def test_a_captured_joint_graph_refuses_a_change(change):
    graph = opreg.capture(joint(leaf_of(layer := Scale())))(ones())
    change(layer)
    with pytest.raises(opreg.GuardError):
        graph(ones())


@CHANGES
def test_a_forward_graph_follows_a_change(change):
    graph, x = opreg.capture(leaf_of(layer := Scale()))(ones()), ones()
    change(layer)
    graph(x).sum().backward()
    assert x.grad.tolist() == [5, 5]


def test_parameters_may_change_between_steps():
    made = with_kernel(layer := Scale())
    graph = opreg.capture(joint(made))(ones())
    for expected in (4, 8):
        with opreg.no_grad():
            layer.w *= 2
        for step in (joint(made), graph):
            assert step(ones())[1].tolist() == [expected] * 2


def test_the_tensors_that_it_holds_are_saved_with_each_call():
    count = opreg.tensor([1.0, 1.0])

    def body(x):
        count[...] += 1
        return x * count.copy()

    made, x = leaf_of(body), ones()
    made.impl("CPU")(lambda x, count: x * np.add(count, 1, out=count))
    (made(x) + made(x)).sum().backward()
    assert x.grad.tolist() == [5, 5] and count.tolist() == [3, 3]


def test_a_parameter_may_be_replaced_before_the_backward():
    made, x = with_kernel(layer := Scale()), ones()
    y = made(x)
    layer.w = layer.w.detach() * 7
    y.sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_a_body_that_counts_is_not_run_again():
    class Counts:
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return x * self.calls

    made = leaf_of(Counts())
    made.impl_abstract(lambda x: np.empty_like(x))
    with pytest.raises(opreg.GradientError, match=r"changes self\.calls"):
        made(ones()).sum().backward()


def dropout():
    rng = np.random.default_rng(0)
    return leaf_of(lambda x: x * rng.random(2)), rng


def test_a_body_that_draws_is_not_run_again():
    made, rng = dropout()
    made.impl("CPU")(lambda x: x * rng.random(2))
    with pytest.raises(opreg.GradientError, match="would not do what the forward did"):
        made(ones()).sum().backward()


@pytest.mark.parametrize("trace", [lambda fn: opreg.capture(fn)(ones()), opreg.compile])
def test_a_body_that_draws_has_no_joint_graph(trace):
    with pytest.raises(opreg.GradientError, match="would not do what the forward did"):
        trace(joint(dropout()[0]))(ones())
