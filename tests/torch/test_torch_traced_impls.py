"""A Composite or a backward in torch gives its eager results, whether or not it is traced."""

import functools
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
    counted = define(
        effectful=True, Composite=lambda x: (calls.append(1), x * 2)[1], Fake=PLAIN["Fake"]
    )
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


@WAYS
def test_a_backward_reads_state_when_it_runs_and_seeds_its_draws(define, way):
    def mask(x):
        with torch.random.fork_rng():
            torch.manual_seed(3)
            return torch.rand(x.shape)

    state = {"scale": 2.0}
    scaled = define(**PLAIN, Autograd=lambda ctx, grad: grad * state["scale"])
    masked = define("g(Tensor x) -> Tensor", **PLAIN, Autograd=lambda ctx, grad: grad * mask(grad))
    x = torch.ones(2, requires_grad=True)
    y = RUNNERS[way](lambda x: masked(scaled(x)))(x)
    state["scale"] = 5.0
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 5 * mask(x))


def test_a_write_never_skips_the_backward_of_a_view(define):
    op = define("f(Tensor(a) x) -> Tensor(a)", Default=lambda x: x[:], Autograd=lambda c, g: -g)
    assert gradient(lambda x: op(x * 1)) == [-1, -1]
    with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
        gradient(lambda x: op(x * 1).mul_(2))


def test_a_kernel_cannot_give_an_array_other_memory(define):
    op = define("f(Tensor(a!) x) -> ()", Default=lambda x: (x.set_(x * 2), None)[1])
    with pytest.raises(opreg.ResultError, match=r"copy_\(\)"):
        op(np.ones(2))


def test_vmap_gives_the_randomness_that_was_asked_or_refuses(define):
    op = define(Default=lambda x: x + torch.rand(x.shape))
    x = torch.zeros(3, 1)
    assert len(torch.vmap(op, randomness="different")(x).unique()) == 3
    assert len(torch.vmap(lambda y: y + op(x[0]), randomness="same")(x).unique()) == 1
    for randomness in ("same", "error"):
        with pytest.raises(opreg.UnsupportedError, match='randomness="different"'):
            torch.vmap(op, randomness=randomness)(x)


DROPOUT = torch.nn.Sequential(torch.nn.Dropout())


def _attend(x, rate=0.5):
    heads = [x[None, :, None]] * 3
    return torch.nn.functional.scaled_dot_product_attention(*heads, dropout_p=rate).flatten()


def test_vmap_takes_a_dropout_of_zero(define):
    op, x = define(Default=lambda x: _attend(x, 0.0)), torch.rand(2, 3)
    assert torch.equal(torch.vmap(op)(x)[1], _attend(x[1], 0.0))


@pytest.mark.parametrize("kernel", [lambda x: DROPOUT(x), _attend])
def test_two_draws_are_two_nodes(define, kernel):
    op, x = define(Default=kernel, Fake=PLAIN["Fake"]), torch.ones(40)
    assert compiled(lambda x, w: (op(x) - op(x)) * w)(x, x.clone().requires_grad_()).any()


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_composite_leaves_no_fake_in_a_cache(define, by_hand):
    def kept(n):
        if n not in known:
            known[n] = torch.arange(float(n))
        return known[n]

    known = {}
    table = kept if by_hand else functools.cache(lambda n: torch.arange(float(n)))
    op, x = define(Composite=lambda x: x * table(len(x))), torch.ones(2)
    with pytest.raises(opreg.MissingKernelError, match="impl_abstract"):
        opreg.capture(op)(np.ones(2))
    assert torch.compile(lambda x: op(x), backend="aot_eager")(x).tolist() == [0, 1]
    assert type(table(2)) is torch.Tensor


def _recomputing(ctx, grad):
    with torch.enable_grad():
        x = ctx.inputs.x.detach().requires_grad_()
        return torch.autograd.grad(x**3, x, grad)[0]


@pytest.mark.parametrize("backward", [_recomputing, lambda ctx, grad: grad.detach() * 2])
def test_a_backward_that_drops_history_gives_no_zero_tangent(define, backward):
    with pytest.raises(opreg.GradientError, match="drops their history"):
        opreg.jvp(define(**PLAIN, Autograd=backward), (np.ones(2),), (np.ones(2),))


def test_a_backward_that_needs_plain_sizes_compiles_for_any(define):
    op = define(**PLAIN, Autograd=lambda ctx, grad: grad * float(np.sqrt(grad.shape[0])))
    fn, x = compiled(lambda x: op(x), dynamic=True), torch.ones(4, requires_grad=True)
    assert torch.autograd.grad(fn(x).sum(), x)[0].tolist() == [2] * 4


def test_a_compiled_composite_follows_pytorch_s_settings(define, monkeypatch):
    op = define(Composite=lambda x: x * (2 if torch.backends.cudnn.benchmark else 5))
    fn = compiled(lambda x: op(x))
    assert fn(torch.ones(1)) == 5
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert fn(torch.ones(1)) == 2


def test_an_impl_may_be_a_function_of_torch_s_own(define):
    once = torch.autograd.function.once_differentiable(lambda ctx, grad: grad * 3)
    op = define(**PLAIN, Autograd=once)
    silu = define("g(Tensor x) -> Tensor", Composite=torch.nn.functional.silu)
    expected = [3 * slope for slope in gradient(torch.nn.functional.silu)]
    assert gradient(compiled(lambda x: silu(op(x)))) == pytest.approx(expected)
