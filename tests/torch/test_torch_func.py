"""Opaque ops under torch.func and `forward_ad`. The oracle is the same function in torch's ops."""

import itertools

import numpy as np
import pytest
import torch
from torch import func, vmap
from torch.autograd import forward_ad
from torch.testing import assert_close

import opreg
from tests.torch.func_ops import FIRST_ORDER, KINDS, REVERSE, TRANSFORMS, reference
from tests.torch.torch_runners import compiled, export

pytestmark = pytest.mark.peer

NAMES = (f"func_{i}" for i in itertools.count())
X = torch.linspace(-1, 1.5, 6, dtype=torch.float64).view(2, 3)
W = torch.tensor([0.5, -2.0, 1.5], dtype=torch.float64)


@pytest.fixture
def define():
    torch.compiler.reset()
    with opreg.Library(next(NAMES)) as library:

        def define(schema="f(Tensor x) -> Tensor", **impls):
            names = ("arrays", "axes", "effectful", "autocast")
            op = library.define(
                schema, **{name: impls.pop(name) for name in names if name in impls}
            )
            for key, fn in impls.items():
                library.impl(op, key)(fn)
            return op

        yield define


@pytest.mark.parametrize("kind", KINDS)
def test_every_transform(kind):
    for name, transform in TRANSFORMS.items():
        if name != "linearize" or "opaque" in kind:  # It is slow, and a graph like any other.
            found, expected = (transform(f, X, W) for f in (KINDS[kind], reference))
            assert_close(found, expected, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("kind", FIRST_ORDER)
def test_a_backward_with_no_derivative_gives_gradients_and_refuses_the_rest(kind):
    op = FIRST_ORDER[kind]
    for transform in REVERSE.values():
        assert_close(transform(op, X, W), transform(reference, X, W))
    for name in ("jvp", "forward_ad", "hessian"):
        with pytest.raises(opreg.GradientError, match='"JVP"'):
            TRANSFORMS[name](op, X, W)
    with pytest.raises(opreg.GradientError, match="Autograd impl"):
        TRANSFORMS["grad twice"](op, X, W)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [("opaque_backward", "inductor"), ("torch_axes", "aot_eager"), ("opaque_vmap", "eager")],
)
def test_compiled(kind, backend):
    names = ("vmap of vmap", "per-sample gradients", "hessian", "forward_ad")

    def run(op, x, w):
        return [TRANSFORMS[name](op, x, w) for name in names]

    torch.compiler.reset()
    assert_close(compiled(run, backend)(KINDS[kind], X, W), run(reference, X, W))


def test_the_torch_op_and_an_exported_program():
    op = KINDS["torch_axes"]
    program = export(vmap(op, (0, None)), (X, W))
    for module in (program.module(), program.run_decompositions().module()):
        assert_close(module(X * 2, W), reference(X * 2, W))
    for fn in (torch.ops.func.torch_axes, export(op, (X, W)).module()):
        for name in ("grad", "jacfwd", "forward_ad"):
            assert_close(TRANSFORMS[name](fn, X, W), TRANSFORMS[name](reference, X, W))


def test_a_call_from_the_kernel_of_another_op():
    with torch.library._scoped_library("func_outer", "DEF") as library:
        library.define("f(Tensor x, Tensor w) -> Tensor")
        library.impl("f", lambda x, w: KINDS["axes"](x, w) * 1, "CompositeImplicitAutograd")
        for name in ("per-sample gradients", "hessian", "grad of vmap"):
            found = TRANSFORMS[name](torch.ops.func_outer.f, X, W)
            assert_close(found, TRANSFORMS[name](reference, X, W))


def test_a_batching_kernel_of_another_library_wins(define):
    op = define(CPU=lambda x: x * 2)
    with torch.library._scoped_library(op.name.partition("::")[0], "FRAGMENT") as library:
        library.impl("f", lambda x: torch.zeros(3, dtype=torch.float64), "FuncTorchBatched")
        assert not vmap(op)(X).any()


# Batching.


@pytest.mark.parametrize("arrays", ["numpy", "torch"])
def test_with_axes_a_batch_is_one_call(define, arrays):
    calls = []

    def scores(q, k):
        calls.append(
            all(t.is_contiguous() if arrays == "torch" else t.flags.c_contiguous for t in [k])
        )
        return q @ k.swapaxes(-1, -2)

    schema, axes = "f(Tensor q, Tensor k) -> Tensor", "b [s] [d], b [t] [d] -> b [s] [t]"
    op = define(schema, arrays=arrays, axes=axes, CPU=scores)
    q, k = torch.randn(256, 2, 3, 4), torch.randn(2, 5, 4)
    cases = [(lambda f, at=at: vmap(f, (at, None)), q.movedim(0, at), k) for at in range(4)]
    cases += [
        (lambda f: vmap(f, (None, 0)), k, q),
        (lambda f: vmap(vmap(f, (0, None)), (None, 0)), q[:16], q[16:32]),
        (lambda f: compiled(vmap(vmap(f, (0, None)), (1, None))), q.view(16, 16, 2, 3, 4), k),
    ]
    for transform, *args in cases:
        expected = transform(lambda q, k: q @ k.mT)(*args)
        calls.clear()
        assert_close(transform(op)(*args), expected)
        assert calls == [True]


def test_the_backward_of_a_merged_batch_is_one_call(define):
    calls = []
    slope = define(
        "g(Tensor g, Tensor x) -> Tensor",
        axes="..., ... -> ...",
        CPU=lambda g, x: (calls.append(x.shape), g * np.cos(x))[1],
    )
    op = define(axes="... -> ...", CPU=np.sin, Autograd=lambda ctx, g: slope(g, ctx.inputs.x))
    x = torch.randn(256, 2)
    assert_close(vmap(func.grad(lambda x: op(x).sum()))(x), x.cos())
    assert_close(func.grad(lambda x: vmap(op)(x).sum())(x), x.cos())
    assert calls == [(256, 2)] * 2


@pytest.mark.parametrize("arrays", ["numpy", "torch"])
@pytest.mark.parametrize("way", [lambda fn: fn, compiled])
@pytest.mark.parametrize("finish", [lambda dw: dw, abs])
def test_a_sum_in_that_backward_is_merged_unless_it_is_read(define, arrays, way, finish):
    calls = []

    def gradients(g, x, w):
        calls.append(g.shape)
        return g * w, (g * x).reshape(-1, 3).sum(0)

    def backward(ctx, grad):
        dx, dw = both(grad, ctx.inputs.x, ctx.inputs.w)
        return dx, finish(dw)

    schema = "g(Tensor g, Tensor x, Tensor w) -> (Tensor, Tensor)"
    both = define(schema, axes="... [d], ... [d], [d] -> ... [d], + [d]", CPU=gradients)
    schema, axes = "f(Tensor x, Tensor w) -> Tensor", "... [d], [d] -> ... [d]"
    op = define(schema, arrays=arrays, axes=axes, CPU=lambda x, w: x * w, Autograd=backward)
    x, w = X.repeat(2, 1).view(2, 2, 3).requires_grad_(), W.clone().requires_grad_()
    way(vmap(vmap(op, (0, None)), (0, None)))(x, w).sum().backward()
    assert_close((x.grad, w.grad), (W.expand(2, 2, 3), finish(x).sum((0, 1))))
    assert finish is abs or calls == [(2, 2, 3)]


@pytest.mark.parametrize("arrays", ["numpy", "torch"])
def test_a_backward_sees_one_element_of_a_merged_batch(define, arrays):
    def clip(ctx, grad):
        return grad / (grad * grad).sum() ** 0.5

    op = define(arrays=arrays, axes="... -> ...", CPU=lambda x: x * 1, Autograd=clip)
    found = func.grad(lambda x: (vmap(op)(x) * X).sum())(X)
    assert_close(found, torch.nn.functional.normalize(X))


def test_a_large_shared_gradient_is_summed_in_parts(monkeypatch):
    monkeypatch.setattr("opreg.torch._mapped._MAX_HELD", 7)
    x, transform = torch.cat([X, X.cos(), X[:1]]), TRANSFORMS["grad of vmap"]
    for kind in ("axes", "torch_writes_with_axes"):
        assert_close(transform(KINDS[kind], x, W), transform(reference, x, W))


def test_a_kernel_with_state_leaves_the_backward_that_calls_it_traced(define):
    calls, namespace = [], define().name.partition("::")[0]

    @opreg.custom_op(f"{namespace}::slope", axes="..., ... -> ...")
    def slope(g: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        calls.append(x.shape)
        out = torch.empty_like(x)
        out[...] = g * torch.from_numpy(np.cos(x.numpy()))
        return out

    impls = {"CPU": lambda x: x.sin(), "Autograd": lambda ctx, g: slope(g, ctx.inputs.x)}
    op = define("g(Tensor x) -> Tensor", arrays="torch", axes="... -> ...", **impls)
    x = X.clone().requires_grad_()
    compiled(vmap(op))(x).sum().backward()
    assert_close(x.grad, X.cos())
    assert calls == [(2, 3)]


def test_random_batches_of_an_op_that_writes(define):
    def step(x, table, ys):
        x *= table
        for y in ys:
            y += x.movedim(-1, 0)
        return x.sum(-1).movedim(-1, 0)

    schema = "f(Tensor(a!) x, Tensor table, Tensor(b!)[] ys) -> Tensor"
    op = define(schema, arrays="torch", axes="... s [d], s [d], [d] ... s -> s ...", CPU=step)
    rng = np.random.default_rng(0)

    def permuted(shape):
        order = rng.permutation(len(shape))
        return torch.tensor(rng.random([shape[i] for i in order])).permute(*np.argsort(order))

    for _ in range(100):
        *lead, s, d = rng.integers(1, 4, rng.integers(2, 5)).tolist()
        shapes, levels = [[*lead, s, d], [s, d], [d, *lead, s]], []
        for size in rng.integers(1, 4, rng.integers(1, 3)).tolist():
            dims = [int(rng.integers(len(shape) + 1)) for shape in shapes]
            dims[1] = dims[1] if rng.random() < 0.5 else None
            levels.append(tuple(dims))
            for shape, dim in zip(shapes, dims, strict=True):
                if dim is not None:
                    shape.insert(dim, size)
        given, found = [*map(permuted, shapes)], []
        for f in (op, step):
            fn, args = (lambda x, table, y, f=f: f(x, table, [y])), [x.clone() for x in given]
            for dims in levels:
                fn = vmap(fn, dims)
            found.append((fn(*args), args))
        assert_close(*found)


def test_shapes_that_do_not_fit_axes_are_refused():
    with pytest.raises(opreg.ShapeError, match="the axis d has size 3 in 'x'"):
        vmap(KINDS["axes"], (0, None))(X, W[:1])


def test_a_merged_write_reaches_a_batch_that_is_not_dense(define):
    def shift(x, by):
        x += by
        return x

    op = define("f(Tensor(a!) x, Tensor by) -> Tensor(a!)", axes="s [d], s [d] ->", CPU=shift)
    x, by = torch.zeros(2, 4, 3), torch.randn(4, 2, 3)
    assert torch.equal(vmap(op, (1, 0))(x, by), by) and torch.equal(x.movedim(1, 0), by)
    with pytest.raises(opreg.UnsupportedError, match="writes 'x', which is one tensor"):
        vmap(op, (None, 0))(x[:, 0], by)
    assert torch.equal(x.movedim(1, 0), by)


@pytest.mark.parametrize("arrays", ["numpy", "torch"])
def test_a_vmap_impl_comes_first_and_keeps_the_custom_gradient(define, arrays):
    sizes = []
    op = define(
        arrays=arrays,
        axes="... -> ...",
        CPU=lambda x: x.round(),
        Autograd=lambda ctx, grad: grad * 3,
        Vmap=lambda ctx, x: (sizes.append(ctx.size), x.round())[1],
    )
    assert torch.equal(vmap(op, 1, 1)(X), X.round()) and sizes == [3]
    assert func.grad(lambda x: vmap(op)(x).sum())(X).eq(3).all()
    assert func.jvp(vmap(op), (X,), (X,))[1].equal(X * 3)


def test_a_result_of_a_vmap_impl_is_its_own(define):
    op, x = define(arrays="torch", CPU=torch.clone, Vmap=lambda ctx, x: x), X.clone()
    assert torch.equal(vmap(lambda x: op(x).zero_() + x)(x), X)


def test_a_vmap_impl_that_launches_a_kernel_gives_way_where_it_cannot_run(define):
    def launch(ctx, x):
        return torch.from_numpy(x.numpy() * 2)

    op = define(arrays="torch", CPU=lambda x: x * 2, Fake=torch.empty_like, Vmap=launch)
    for fn in (vmap(op), vmap(vmap(op)), compiled(vmap(op))):
        assert torch.equal(fn(X), X * 2)


@pytest.mark.parametrize("kind", ["axes", "opaque_backward", "opaque_vmap", "writes"])
def test_an_empty_batch(kind):
    for name in ("vmap", "per-sample gradients"):
        found = TRANSFORMS[name](KINDS[kind], X[:0], W)
        assert_close(found, TRANSFORMS[name](reference, X[:0], W))


def test_a_number_result_must_be_the_same_for_all(define):
    op = define("f(Tensor x) -> (Tensor, int)", CPU=lambda x: (x * 2, int((x > 0).sum())))
    assert torch.equal(vmap(lambda x: torch.mul(*op(x)))(X.abs() + 1), (X.abs() + 1) * 6)
    with pytest.raises(opreg.UnsupportedError, match="cannot be stacked"):
        vmap(lambda x: torch.mul(*op(x)))(X)


@pytest.mark.parametrize("way", [lambda fn: fn, compiled])
def test_an_effect_honours_randomness_or_is_refused(define, way):
    counts = itertools.count(1)
    op = define(effectful=True, axes="... -> ...", CPU=lambda x: x * 0 + next(counts))
    x, shared = torch.zeros(3), torch.zeros(())
    assert way(vmap(op, randomness="different"))(x).tolist() == [1, 2, 3]
    assert way(vmap(lambda y: y + op(shared), randomness="different"))(x).tolist() == [4, 5, 6]
    assert way(vmap(lambda y: y + op(shared), randomness="same"))(x).tolist() == [7, 7, 7]
    for fn, randomness in [(op, "same"), (op, "error"), (lambda y: y + op(shared), "error")]:
        with pytest.raises(Exception, match='can only give it randomness="different"'):
            way(vmap(fn, randomness=randomness))(x)
    assert next(counts) == 8


def test_each_level_of_vmap_has_its_own_randomness(define):
    op = define("f(Tensor x, Generator rng) -> Tensor", CPU=lambda x, rng: x + rng.random())
    rng, shared = np.random.default_rng(0), torch.zeros(())
    inner = vmap(lambda y: y + op(shared, rng), randomness="same")
    rows = vmap(inner, randomness="different")(torch.zeros(3, 2))
    assert len(rows.unique()) == 3 and torch.equal(rows[:, 0], rows[:, 1])


# Forward mode.


@pytest.mark.parametrize("arrays", ["numpy", "torch"])
@pytest.mark.parametrize(
    "backward",
    [
        lambda ctx, g: g.clip(-1e6, 1e6),
        lambda ctx, g: g + 1e-3 * ctx.inputs.x,
        lambda ctx, g: g * g,
        lambda ctx, g: g.round(),
        lambda ctx, g: g * (g > 0),
        lambda ctx, g: g / (1 + abs(g).sum()),
        lambda ctx, g: g - g % 1,
    ],
)
def test_a_backward_that_is_not_linear_gives_no_tangent(define, arrays, backward):
    op = define(arrays=arrays, axes="... -> ...", CPU=lambda x: x * 1, Autograd=backward)
    with pytest.raises(opreg.GradientError, match=r'must be linear.*"JVP"'):
        func.jacfwd(op)(W)
    with pytest.raises(opreg.GradientError, match='"JVP"'), forward_ad.dual_level():
        op(forward_ad.make_dual(W, W))
    with pytest.raises(opreg.GradientError, match='"JVP"'):
        opreg.jvp(op, (W.numpy(),), (W.numpy(),))


@pytest.mark.parametrize("arrays", ["numpy", "torch"])
def test_a_backward_may_read_a_list_but_call_no_effect(define, arrays):
    scale, log = [2.0], define("log(Tensor x) -> ()", CPU=print)
    op = define(arrays=arrays, CPU=lambda x: x * 2, Autograd=lambda ctx, g: g * scale[0])
    pushes = [lambda: func.jvp(op, (W,), (W,)), lambda: opreg.jvp(op, (W.numpy(),), (W.numpy(),))]
    for push in pushes:
        assert push()[1].tolist() == (W * 2).tolist()
    op.impl("Autograd", override=True)(lambda ctx, g: log(g) or g * 2)
    for push in pushes:
        with pytest.raises(opreg.GradientError, match="log, which has an effect"):
            push()


def test_a_backward_that_drops_history_gives_no_tangent(define):
    op = define(arrays="torch", CPU=lambda x: x * 2, Autograd=lambda ctx, g: g + g.detach())
    with pytest.raises(opreg.GradientError, match="drops their history"):
        func.jvp(op, (W,), (W,))


@pytest.mark.parametrize("arrays", ["numpy", "torch"])
def test_a_tangent_is_its_own(define, arrays):
    op = define(arrays=arrays, CPU=lambda x: x * 1, JVP=lambda ctx, tangent: tangent)
    assert torch.equal(func.jvp(lambda x: op(x).mul_(2) + x, (W,), (W.clone(),))[1], W * 3)


def test_a_number_takes_no_batch_and_no_tangent():
    def shifted(shift):
        return KINDS["axes"](X, W, shift).sum()

    def scaled(shift):
        return func.grad(lambda scale: scale * shifted(shift))(W[0])

    for transform in (func.jacfwd(shifted), func.jacfwd(scaled), func.grad(scaled)):
        with pytest.raises(opreg.ConversionError, match="Declare that argument as Tensor"):
            transform(W[0])
    with pytest.raises(opreg.ConversionError, match="no batch"):
        vmap(shifted)(W)
    assert func.jacfwd(lambda shift: shifted(shift.detach()))(W[0]) == 0


def test_a_composite_that_draws_gives_no_tangent(define):
    rng = np.random.default_rng(0)
    op = define(Composite=lambda x: x * rng.random())
    with pytest.raises(opreg.GradientError, match="would not do what the forward did"):
        func.jvp(op, (W,), (W,))


def test_a_view_whose_tangent_is_no_view_is_refused(define):
    def same(x):
        return x[...]

    op = define("f(Tensor(a) x) -> Tensor(a)", CPU=same, Abstract=same, Autograd=lambda c, g: -g)
    assert torch.equal(vmap(func.grad(lambda x: op(x).sum()))(X), -torch.ones_like(X))
    assert torch.equal(func.grad(lambda x: vmap(op)(x).sum())(X), -torch.ones_like(X))
    with pytest.raises(opreg.GradientError, match="its tangent must be that view"):
        func.jvp(op, (W,), (W,))


# Gradients.


@pytest.mark.parametrize("is_formula", [False, True])
@pytest.mark.parametrize("off_tape", [torch.no_grad(), torch.autograd.function.once_differentiable])
def test_a_backward_off_the_tape_has_no_second_derivative(define, off_tape, is_formula):
    op = define(arrays="torch", CPU=lambda x: x.sin())
    if is_formula:
        torch.library.register_autograd(
            op.name,
            off_tape(lambda ctx, grad: grad * ctx.saved_tensors[0].cos()),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        )
    else:
        op.impl("Autograd")(off_tape(lambda ctx, grad: grad * ctx.inputs.x.cos()))
    assert_close(func.grad(op)(W[0]), W[0].cos())
    with pytest.raises(opreg.GradientError, match="drops their history"):
        func.grad(func.grad(op))(W[0])


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_a_vectorized_jacobian_passes_a_rule_that_calls_an_op(define, strategy):
    op = define(axes="... -> ...", CPU=lambda x: x * 2, Autograd=lambda ctx, grad: op(grad))
    found = torch.autograd.functional.jacobian(op, W, vectorize=True, strategy=strategy)
    assert_close(found, torch.eye(3, dtype=torch.float64) * 2)


def test_a_tensor_may_outlive_its_transform():
    kept = []
    func.grad(lambda x: kept.append(x * 1) or x.sum())(X)
    assert_close(KINDS["axes"](kept[0], W), reference(X, W))


def test_no_grad_inside_a_transform_holds_for_all_levels():
    def run(f):
        def loss(x):
            with torch.no_grad():
                constant = f(x, W)
            return (constant * f(x, W)).sum()

        return func.jacrev(func.grad(loss))(X)

    assert_close(run(KINDS["opaque_backward"]), run(reference))


@pytest.mark.parametrize("arrays", ["numpy", "torch"])
def test_what_a_backward_reads_must_be_whole(define, arrays):
    op = define(arrays=arrays, CPU=lambda x: x * x, Autograd=lambda c, g: g * 2 * c.inputs.x)
    assert_close(func.grad(lambda x: op(x).mul_(2).sum())(W), W * 4)

    def overwrites(x):
        result = op(y := x * 1)
        y.zero_()
        return result.sum()

    with pytest.raises(opreg.GradientError, match="overwritten"):
        func.grad(overwrites)(W)


@pytest.mark.parametrize("arrays", ["numpy", "torch"])
def test_a_backward_that_overwrites_what_it_saved_serves_each_row(define, arrays):
    def backward(ctx, grad):
        x = ctx.inputs.x
        x *= 2 * grad
        return x

    op = define(arrays=arrays, CPU=lambda x: x * x, Autograd=backward)
    assert_close(func.jacrev(lambda x: op(x * 1))(W), torch.diag(W * 2))


def test_compiled_code_follows_a_new_rule(define):
    op = define(arrays="torch", axes="... -> ...", CPU=lambda x: x * 1)
    fn = compiled(lambda x: (vmap(op)(x), func.jvp(op, (x,), (x,))[1]))
    for n in (2, 3):
        op.impl("Vmap", override=True)(lambda ctx, x, n=n: x * n)
        op.impl("JVP", override=True, arrays="numpy")(lambda ctx, tangent, n=n: tangent * n)
        assert_close(fn(X), (X * n, X * n))
