"""A Composite or a backward in torch gives its eager results, whether or not it is traced."""

import itertools
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import opreg
from tests.torch.torch_runners import RUNNERS, compiled

pytestmark = pytest.mark.peer

WAYS = pytest.mark.parametrize("way", ["eager", "aot_eager"])
NAMES = (f"traced{i}" for i in itertools.count())


@pytest.fixture
def define():
    torch.compiler.reset()
    with opreg.Library(next(NAMES)) as library:

        def define(schema="f(Tensor x) -> Tensor", saves=None, effectful=False, **impls):
            op = library.define(schema, arrays="torch", effectful=effectful)
            for key, fn in impls.items():
                library.impl(op, key, saves=saves if key == "Autograd" else None)(fn)
            return op

        yield define


PLAIN = {"Default": lambda x: x * 1, "Fake": lambda x: torch.empty_like(x)}


def gradient(fn):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    return torch.autograd.grad(fn(x).sum(), x)[0].tolist()


def test_a_compiled_composite_follows_state_and_a_new_kernel(define):
    state = SimpleNamespace(scale=2)
    op = define(Composite=lambda x: x * state.scale)
    fn, x = compiled(lambda x: op(x)), torch.ones(1)
    assert fn(x) == 2
    state.scale = 5
    assert fn(x) == 5
    op.impl("CPU")(lambda x: x * 3)
    assert fn(x) == 3


def test_a_compiled_composite_keeps_its_effect_and_its_table(define):
    calls, table, x = [], torch.tensor([2.0]), torch.ones(1)
    counted = define(effectful=True, Composite=lambda x: (calls.append(1), x * 2)[1])
    scaled = define("g(Tensor x) -> Tensor", Composite=lambda x: x * table)
    fn = compiled(lambda x: scaled(counted(x)))
    assert fn(x) == 4
    calls.clear()
    table += 1
    assert (fn(x), fn(x), len(calls)) == (6, 6, 2)


@WAYS
def test_a_backward_that_catches_errors_or_reads_the_clock(define, way, capsys):
    def careful(ctx, grad):
        try:
            return grad * float(ctx.inputs.x.detach().max())
        except Exception:
            return grad

    op = define(**PLAIN, Autograd=careful)
    assert gradient(RUNNERS[way](lambda x: op(x))) == [2, 2]
    clock = define("g(Tensor x) -> Tensor", **PLAIN, Autograd=lambda c, g: g * (time.time() % 1))
    loud = define("h(Tensor x) -> Tensor", **PLAIN, Autograd=lambda c, g: (print("back"), g)[1])
    fn = RUNNERS[way](lambda x: loud(clock(x)))
    assert gradient(fn) != gradient(fn)
    assert capsys.readouterr().out == "back\nback\n"


def _augmented(ctx, grad):
    grad *= 2
    return grad


@WAYS
@pytest.mark.parametrize(
    "backward", [lambda c, g: g.mul_(2), lambda c, g: torch.mul(g, 2, out=g), _augmented]
)
def test_a_backward_may_write_its_gradient(define, way, backward):
    op = define(**PLAIN, Autograd=backward)
    assert gradient(RUNNERS[way](lambda x: (op(x) + x) * torch.ones(2))) == [3, 3]
    x = opreg.tensor([1.0, 2.0], requires_grad=True)
    assert opreg.grad(((op(x) + x) * np.ones(2)).sum(), x)[0].tolist() == [3, 3]


def test_a_backward_in_place_leaves_opreg_s_tensors_alone(define):
    op = define(**PLAIN, Autograd=lambda ctx, grad: ctx.inputs.x.mul_(2 * grad))
    x = opreg.tensor([1.0, 2.0], requires_grad=True)
    assert (opreg.grad(op(x).sum(), x)[0].tolist(), x.tolist()) == ([2, 4], [1, 2])


@WAYS
def test_what_was_not_saved_is_a_tensor_with_a_shape(define, way):
    def backward(ctx, grad):
        x = ctx.inputs.x
        assert torch.is_tensor(x) and x.is_floating_point() and (len(x), x.ndim) == (2, 1)
        return grad.view_as(x).expand_as(x).type_as(x).to(x) + torch.ones_like(ctx.outputs[0])

    op = define(saves=[], **PLAIN, Autograd=backward)
    assert gradient(RUNNERS[way](lambda x: op(x))) == [2, 2]
    for i, read in enumerate([lambda x: x.data_ptr(), lambda x: x.T, lambda x: x.to("cpu"), op]):
        schema = f"g{i}(Tensor x) -> Tensor"
        bad = define(schema, [], **PLAIN, Autograd=lambda c, g, read=read: read(c.inputs.x))
        with pytest.raises(opreg.GradientError, match="Add 'x' to `saves`"):
            gradient(bad)


def test_a_fake_with_another_shape_or_number_is_refused(define):
    longer = define(Default=lambda x: x.repeat(2), Fake=PLAIN["Fake"])
    with pytest.raises(opreg.ResultError, match=r"float32\[4\], but .* float32\[2\]"):
        compiled(lambda x: longer(x) + 1)(torch.ones(2))
    count = define(
        "count(Tensor x) -> (Tensor, int)",
        Default=lambda x: (x, int(x.sum())),
        Fake=lambda x: (x, 0),
    )
    fn = compiled(lambda x: torch.mul(*count(x)))
    assert fn(torch.zeros(2)).tolist() == [0, 0]
    with pytest.raises(opreg.ResultError, match="new_dynamic_size"):
        fn(torch.ones(2))


def test_a_graph_with_no_array_in_a_call_runs_under_a_mode(define):
    op = define(
        "steps(int n) -> Tensor", Default=lambda n: torch.arange(n), Fake=lambda n: torch.arange(n)
    )
    graph = opreg.capture(lambda x: x + op(3))(np.ones(3))
    with opreg.Mode():
        assert graph(np.ones(3)).tolist() == [1, 2, 3]
