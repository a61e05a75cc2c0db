"""All that handles op calls has one shape, and one more of it changes nothing."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opreg
from opreg._context import using
from opreg._core.interpreter import Interpreter
from opreg._core.stack import current_stack
from opreg._transforms.autograd.nodes import Call
from tests.transforms.ops import cube, scale_

X = np.array([0.5, -1.5])


class Passing(Interpreter):
    """It only passes calls on, and lists them."""

    def __init__(self, parent):
        super().__init__(parent)
        self.seen = []

    def process(self, op, info, values, device, hint=None):
        self.seen.append(op.name)
        return super().process(op, info, values, device, hint)


@contextlib.contextmanager
def passing():
    with using(stack=(top := Passing(current_stack()))):
        yield top


def names_on_the_stack():
    top, names = current_stack(), []
    while top is not None:
        names.append(type(top).__name__)
        assert isinstance(top, Interpreter)
        top = top.parent
    return names


def test_transforms_chain():
    class Watching(opreg.Mode):
        def dispatch(self, op, args, kwargs):
            return op(*args, **kwargs)

    def innermost(x):
        with Watching():
            return " ".join(names_on_the_stack()[1:])

    def fn(xs):
        return opreg.vmap(lambda x: opreg.jvp(innermost, (x,), (x,))[0])(xs)

    assert opreg.capture(fn)(X)(X) == (
        "Tape Functionalize JVP Tape Functionalize Batch Tape Functionalize Record"
    )


def test_a_call_is_taped_once_under_an_interpreter_that_passes_it_on():
    x = opreg.tensor(X, requires_grad=True)
    with passing() as top:
        y = np.sin(x)
        assert top.seen == ["opreg::sin"]
        y.sum().backward()
    node, _ = y._edge
    assert type(node) is Call
    assert node.edges[0][0] is x._edge[0]
    assert_allclose(x.grad.numpy(), np.cos(X))


def test_backward_under_functionalize_sets_the_gradient_of_every_leaf():
    given, closed_over = (opreg.tensor(X, requires_grad=True) for _ in range(2))

    def step(x):
        own = opreg.tensor([2.0, 3.0], requires_grad=True)
        y = np.sin(x)
        scale_(y, closed_over * own)
        y.sum().backward()
        return own.grad, x.grad

    of_own, of_given = opreg.functionalize(step)(given)
    assert_allclose(of_own.numpy(), np.sin(X) * X)
    assert_allclose(closed_over.grad.numpy(), np.sin(X) * [2, 3])
    for found in (of_given, given.grad):
        assert_allclose(found.numpy(), np.cos(X) * X * [2, 3])


TRANSFORMS = [
    opreg.vmap,
    lambda fn: lambda x: opreg.jvp(fn, (x,), (x,)),
    lambda fn: lambda x: opreg.vjp(fn, x),
]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_backward_under_other_transforms_points_to_grad(transform):
    w = opreg.tensor(X, requires_grad=True)
    with pytest.raises(opreg.GradientError, match=r"Use opreg\.grad"):
        transform(lambda x: (x * w).sum().backward())(X)
    assert w.grad is None


def with_views_and_writes(x):
    y, own = cube(x).reshape(-1, 1), np.zeros(2)
    y[1:] += 1
    own[0] = y[y > 0].sum()
    return own


@pytest.mark.parametrize("transform", [opreg.functionalize, *TRANSFORMS])
def test_the_arguments_are_freed_with_no_help_from_the_collector(transform):
    x = np.outer(X, X).copy() - 1
    alive = weakref.ref(x)
    gc.disable()
    try:
        transform(with_views_and_writes)(x)
        del x
        assert alive() is None
    finally:
        gc.enable()


@opreg.custom_op("stacked::backwards(Tensor(a) x) -> Tensor(a)")
def backwards(x):
    return x[..., ::-1]


@opreg.custom_op("stacked::bump(Tensor(a!) x) -> (Tensor(a!), Tensor)")
def bump(x):
    x += 1
    return x, x * 2


backwards.impl("Autograd")(lambda ctx, grad: grad[..., ::-1])
bump.impl("Autograd")(lambda ctx, fresh, written: 2 * fresh + written)


@pytest.mark.parametrize("transform", [opreg.functionalize, *TRANSFORMS])
def test_an_op_that_aliases_needs_no_abstract_impl_until_its_view_is_written(transform):
    def fn(x):
        same, doubled = bump(x * 1)
        same += 1
        return backwards(same) + doubled

    x = np.outer(X, [1, 2, 3])
    found = transform(fn)(x)
    assert_allclose(found[0] if type(found) is tuple else found, fn(x))
    with pytest.raises(opreg.CaptureError, match="has no Abstract impl"):
        transform(lambda x: backwards(x).fill(0))(x)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_an_argument_that_is_written_must_not_be_closed_over_too(transform):
    whole = np.ones((3, 2))
    last = whole[2]

    def fn(x):
        x += 1
        return x + last.sum()

    with pytest.raises(opreg.CaptureError, match="and as last"):
        transform(fn)(whole)
    assert (whole == 1).all()
    transform(fn)(whole[:2])
    assert whole[:, 0].tolist() == [2, 2, 1]


class Cached:
    def __init__(self):
        self.cache, self.row = np.zeros((3, 2)), np.ones(2)

    def step(self, cache):
        cache += self.row


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_an_attribute_that_the_function_never_names_may_be_its_argument(transform):
    model = Cached()
    transform(model.step)(model.cache)
    assert (model.cache == 1).all()
