"""What a Composite reads through its closure: it gets its gradient, and a backward sees it as the
forward did, or else the call is refused."""

import importlib
import itertools
import random
import time
import types
import weakref

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from opreg import GradientError

X = [3.0, 4.0]
SCALE = 2.0


def leaf(data):
    return opreg.tensor(data, dtype=float, requires_grad=True)


@pytest.fixture
def make():
    names = (f"op{i}" for i in itertools.count())
    with opreg.Library("closed") as library:

        def make(composite, kernel=None, backward=None, extra=""):
            op = library.define(f"{next(names)}(Tensor x{extra}) -> Tensor")
            op.impl("Composite")(composite)
            op.impl_abstract(lambda x, *_: np.empty_like(x))
            if kernel is not None:
                op.impl("CPU")(kernel)
            if backward is not None:
                op.impl("Autograd")(backward)
            return op

        yield make


def twice(x, *_):
    return x * 2


class Layer:
    def __init__(self, w):
        self.weights = {"w": w}

    def __call__(self, x):
        return x * self.weights["w"]


HOLDERS = {
    "cell": lambda make, w: lambda x: x * w,
    "default": lambda make, w: lambda x, *, w=w: x * w,
    "object": lambda make, w: (lambda layer: lambda x: layer(x))(Layer(w)),
    "computed": lambda make, w: (lambda half: lambda x: x * half + x * w / 2)(w / 2),
    "inner op": lambda make, w: (lambda op: lambda x: op(x))(make(lambda x: x * w, twice)),
    "op by name": lambda make, w: make(lambda x: x * w) and (lambda x: opreg.ops.closed.op0(x)),
    "graph": lambda make, w: (lambda g: lambda x: g(x))(opreg.capture(Layer(w))(np.ones(2))),
    "needs data": lambda make, w: lambda x: x * w if x.sum() > 0 else x,
}


@pytest.mark.parametrize("given", [np.array, opreg.tensor, leaf])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_closed_over_tensor_gets_its_gradient_beside_a_kernel(make, holder, given):
    w = leaf([2.0, 2.0])
    op = make(HOLDERS[holder](make, w), twice)
    assert opreg.grad((op(given(X)) + w).sum(), w)[0].tolist() == [4, 5]


def test_the_kernel_runs_where_no_gradient_is_hidden(make):
    w, calls = opreg.tensor([2.0, 2.0]), []
    op = make(lambda x, cut: x * (w.detach() if cut else w), None, None, ", bool cut")
    op.impl("CPU")(lambda x, cut: calls.append(1) or x * 2)
    x = leaf(X)
    assert opreg.grad(op(x, False).sum(), x)[0].tolist() == [2, 2]
    w.requires_grad = True
    assert type(op(np.array(X), True)) is np.ndarray
    with opreg.no_grad():
        op(x, False)
    assert len(calls) == 3
    assert op(np.array(X), False).requires_grad and len(calls) == 3


def test_a_name_that_is_bound_to_a_tensor_later(make):
    w = 2.0
    op = make(lambda x: x * w, twice)
    assert op(np.array(X)).tolist() == [6, 8]
    w = leaf(2.0)
    assert opreg.grad(op(np.array(X)).sum(), w)[0].item() == 7


@pytest.mark.parametrize("kernel", [None, twice])
def test_an_autograd_impl_cannot_serve_a_closed_over_tensor(make, kernel):
    w, x = leaf([2.0, 2.0]), leaf(X)
    op = make(lambda x: x * w, kernel, lambda ctx, g: g * 7)
    total = (op(x) + w).sum()
    assert opreg.grad(total, x)[0].tolist() == [7, 7]
    for run in (total.backward, lambda: opreg.grad(total, w)):
        with pytest.raises(GradientError, match="closed::op0 closes over"):
            run()
    with pytest.raises(GradientError, match="closed::op0 closes over"):
        opreg.capture(lambda x: opreg.grad((op(x) + w).sum(), w))(x)
    assert opreg.grad(op(np.array(X)).sum(), w)[0].tolist() == X


def test_a_closed_over_gradient_cannot_go_into_a_bare_array():
    w, out = leaf([2.0]), np.zeros(1)
    with opreg.Library("closed") as library:
        op = library.define("fill(Tensor(a!) out) -> ()")
        op.impl("Composite")(lambda out: np.copyto(out, w))
        with pytest.raises(opreg.ConversionError, match="a bare array"):
            op(out)
    assert out.tolist() == [0]


def overwritten(tensor):
    def change():
        with opreg.no_grad():
            tensor[...] = 9

    return lambda x: x * tensor, change


def through(array, held):
    return lambda x: x * held, lambda: array.fill(9)


def lent_later():
    tensor = opreg.tensor([2.0, 2.0])
    return lambda x: x * tensor, lambda: tensor.numpy().fill(9)


def rebound():
    scale = 2.0

    def change():
        nonlocal scale
        scale = 9.0

    return lambda x: x * scale, change


def attribute():
    config = types.SimpleNamespace(scale=2.0)
    return lambda x: x * config.scale, lambda: setattr(config, "scale", 9.0)


def item():
    scales = [2.0]
    return lambda x: x * scales[0], lambda: scales.__setitem__(0, 9.0)


def in_globals():
    globals()["SCALE"] = 2.0
    return lambda x: x * SCALE, lambda: globals().update(SCALE=9.0)


# Each gives a Composite that doubles, and a function after which it does not.
CHANGES = {
    "tensor": lambda: overwritten(opreg.tensor([2.0, 2.0])),
    "array": lambda: through(array := np.full(2, 2.0), array),
    "wrapped array": lambda: through(array := np.full(2, 2.0), xp.asarray(array)),
    "lent tensor": lent_later,
    "cell": rebound,
    "attribute": attribute,
    "item": item,
    "global": in_globals,
}
NUMBERS = {"cell", "attribute", "item", "global"}


def on_the_tape(op, between):
    x = leaf(X)
    total = op(x).sum()
    between()
    return opreg.grad(total, x)[0].tolist()


def in_torch(op, between, prepare=lambda fn: fn):
    import torch

    importlib.import_module("opreg.torch")
    x = torch.tensor(X, requires_grad=True)
    total = prepare(lambda x: op(x).sum())(x)
    between()
    total.backward()
    return x.grad.tolist()


def in_compiled_torch(op, between):
    import torch

    torch.compiler.reset()
    return in_torch(op, between, lambda fn: torch.compile(fn, backend="aot_eager", fullgraph=True))


def in_jax(op, between, prepare=lambda fn: fn):
    import jax

    import opreg.jax

    total, pull = jax.vjp(prepare(lambda x: opreg.jax.wrap(op)(x).sum()), np.float32(X))
    jax.block_until_ready((total, pull))
    between()
    return pull(np.float32(1))[0].tolist()


def in_jitted_jax(op, between):
    import jax

    try:
        return in_jax(op, between, jax.jit)
    except jax.errors.JaxRuntimeError as error:  # XLA passes on only the text.
        raise GradientError(str(error)) from None


def in_a_joint_graph(op, between):
    def gradient(x):
        return opreg.grad(op(x).sum(), x)[0]

    return opreg.capture(gradient)(leaf(X))(np.array(X)).tolist()


BRIDGES = [
    pytest.param(host, marks=pytest.mark.peer)
    for host in (in_torch, in_compiled_torch, in_jax, in_jitted_jax)
]


@pytest.mark.parametrize("host", [on_the_tape, *BRIDGES])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_before_the_backward_does_not_reach_it(make, name, host):
    composite, change = CHANGES[name]()
    op = make(composite, twice)
    assert host(op, lambda: None) == [2, 2]
    if host is in_compiled_torch and name in NUMBERS:  # It is compiled with the forward.
        assert host(op, change) == [2, 2]
    else:
        with pytest.raises(GradientError, match="has changed since the forward"):
            host(op, change)
    assert host(op, lambda: None) == [9, 9]


@pytest.mark.parametrize("host", [on_the_tape, *BRIDGES[:1], *BRIDGES[2:]])
def test_a_later_forward_does_not_hide_a_change(make, host):
    composite, change = item()
    op = make(composite, twice)
    with pytest.raises(GradientError, match="has changed since the forward"):
        host(op, lambda: change() or host(op, lambda: None))


def test_a_closed_over_leaf_that_is_overwritten(make):
    composite, change = overwritten(leaf([2.0, 2.0]))
    with pytest.raises(GradientError, match="overwritten"):
        on_the_tape(make(composite, twice), change)


def test_a_joint_graph_that_writes_what_the_composite_reads(make):
    composite, change = overwritten(opreg.tensor([2.0, 2.0]))
    op = make(composite, twice)
    with pytest.raises(GradientError, match="has changed since the forward"):
        opreg.capture(lambda x: opreg.grad((op(x).sum(), change())[0], x))(leaf(X))


def test_an_opaque_argument_that_changes(make):
    config, x = types.SimpleNamespace(scale=2.0), leaf(X)
    total = make(lambda x, config: x * config.scale, twice, None, ", Any config")(x, config).sum()
    assert opreg.grad(total, x)[0].tolist() == [2, 2]
    config.scale = 9.0
    with pytest.raises(GradientError, match="scale, and that has changed"):
        opreg.grad(total, x)


def counting():
    state = types.SimpleNamespace(steps=0)

    def composite(x):
        state.steps += 1
        return x * state.steps

    return composite


def dropout(rng):
    return lambda x: x * (rng.random(2) < 0.5)


VARYING = {
    "generator": lambda: dropout(np.random.default_rng(0)),
    "global generator": lambda: lambda x: x * np.random.rand(),
    "random": lambda: lambda x: x * random.random(),
    "unseeded": lambda: lambda x: x * np.random.default_rng().random(),
    "clock": lambda: lambda x: x * time.time(),
    "iterator": lambda: (lambda steps: lambda x: x * next(steps))(itertools.count()),
    "counter": counting,
}


@pytest.mark.parametrize("host", [on_the_tape, in_a_joint_graph, *BRIDGES])
@pytest.mark.parametrize("name", VARYING)
def test_a_composite_that_would_not_repeat_itself_is_refused(make, name, host):
    with pytest.raises(GradientError, match="would not do what the forward did"):
        host(make(VARYING[name](), twice), lambda: None)


@pytest.mark.parametrize("host", [in_a_joint_graph, *BRIDGES])
def test_dropout_with_no_kernel_is_refused(make, host):
    with pytest.raises(GradientError, match="draws from rng"):
        host(make(dropout(np.random.default_rng(0))), lambda: None)


def test_dropout_on_the_tape_keeps_its_mask(make):
    x = leaf(X)
    y = make(dropout(np.random.default_rng(0)))(x)
    assert opreg.grad(y.sum(), x)[0].tolist() == (y / x).tolist() == [0, 1]


def test_a_refused_backward_leaves_the_generator_alone(make):
    rng = np.random.default_rng(0)
    with pytest.raises(GradientError):
        on_the_tape(make(dropout(rng), twice), lambda: None)
    assert rng.random() == np.random.default_rng(0).random()


def test_a_write_to_a_closed_over_tensor_is_not_repeated(make):
    count = opreg.tensor([0.0])

    def composite(x):
        count[...] += 1
        return x * 2

    with pytest.raises(GradientError, match=r"would write a .* that it closes over"):
        on_the_tape(make(composite, twice), lambda: None)
    assert count.tolist() == [0]


@pytest.mark.parametrize("host", [on_the_tape, in_a_joint_graph, *BRIDGES])
def test_caches_logs_and_seeded_draws_are_fine(make, host):
    cache, log, unused = {}, [], np.random.default_rng(0)

    def composite(x):
        log.append(x.shape)
        if x.ndim not in cache:
            cache[x.ndim] = 2 + 0 * np.random.default_rng(1).random()
        return x * (cache[x.ndim] if x.ndim else unused.random())

    for kernel in (twice, None):
        assert host(make(composite, kernel), lambda: log.append(unused.random())) == [2, 2]


@pytest.mark.parametrize("host", [on_the_tape, *BRIDGES])
def test_an_autograd_impl_follows_what_it_reads(make, host):
    scales = [2.0]
    op = make(lambda x: x * scales[0], twice, lambda ctx, g: g * scales[0])
    assert host(op, lambda: scales.__setitem__(0, 9.0)) == [9, 9]


@pytest.mark.parametrize("host", BRIDGES)
@pytest.mark.parametrize("kernel", [None, twice])
def test_a_bridge_refuses_to_drop_a_closed_over_gradient(make, kernel, host):
    w = opreg.tensor([2.0, 2.0], dtype=np.float32, requires_grad=True)
    with pytest.raises(GradientError, match=r"closes over a .* that needs a gradient"):
        host(make(lambda x: x * w, kernel), lambda: None)
    assert host(make(lambda x: x * w.detach(), kernel), lambda: None) == [2, 2]


@pytest.mark.parametrize("kernel", [None, twice])
@pytest.mark.parametrize("given", [np.array, opreg.tensor, leaf])
@pytest.mark.parametrize("prepare", [opreg.compile, opreg.functionalize])
def test_a_closed_over_tensor_gets_its_gradient_through_a_graph(make, kernel, given, prepare):
    w = leaf([2.0, 2.0])
    op = make(lambda x: x * w, kernel)
    fn = prepare(lambda x: np.exp(op(x) * 0) * op(x))
    with opreg.no_grad():
        assert fn(given(X)).tolist() == [6, 8]
    for _ in range(2):
        assert opreg.grad((fn(given(X)) + w).sum(), w)[0].tolist() == [4, 5]


@pytest.mark.parametrize("given", [np.array, leaf])
def test_a_kernel_cannot_read_a_tensor_that_needs_a_gradient(given):
    w = leaf([2.0, 2.0])
    with opreg.Library("closed") as library:
        op = library.define("scale(Tensor x, Tensor y) -> Tensor")
        op.impl("CPU")(lambda x, y: x * y * w.numpy())
        with pytest.raises(opreg.ConversionError, match="needs a gradient"):
            op(given(X), np.ones(2))


@pytest.mark.parametrize(
    ("pack", "use"),
    [
        (lambda w: types.SimpleNamespace(w=w), lambda x, model: x * model.w),
        (lambda w: lambda x: x * w, lambda x, activation: activation(x)),
    ],
)
def test_a_tensor_behind_an_opaque_argument_gets_its_gradient(make, pack, use):
    w, op = leaf([2, 2]), make(use, twice, extra=", Any other")
    assert opreg.grad(op(leaf(X), pack(w)).sum(), w)[0].tolist() == X


def test_a_tensor_behind_a_proxy_or_the_name_of_an_op_gets_its_gradient(make):
    model = type("Model", (), {})()
    w = model.w = leaf([2, 2])
    proxy, name = weakref.proxy(model), make(lambda x: x * w).name
    for composite in (lambda x: x * proxy.w, lambda x: opreg.ops[name](x)):
        assert opreg.grad(make(composite, twice)(leaf(X)).sum(), w)[0].tolist() == X


@pytest.mark.parametrize("is_inner", [False, True])
def test_a_composite_that_is_replaced_before_the_backward_is_refused(make, is_inner):
    x, replaced = leaf(X), make(twice, twice)
    y = (make(lambda x: replaced(x), twice) if is_inner else replaced)(x)
    replaced.impl("Composite", override=True)(lambda x: x * 9)
    with pytest.raises(GradientError, match=f"registration of {replaced.name}.*has changed"):
        y.sum().backward()
