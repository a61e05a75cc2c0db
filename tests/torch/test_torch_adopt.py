"""`opreg.torch.adopt`: an op of `torch.library` on NumPy's arrays, in graphs and under JAX."""

import itertools

import jax
import numpy as np
import pytest
import torch

import opreg
import opreg.jax
from opreg.torch import adopt
from tests.torch.torch_library_ops import HONEST, MAKERS, Spec, like

pytestmark = pytest.mark.peer

X, Y = np.array([[0.5, -1.0, 2.0]]), np.array([[1.5, 2.0, -0.5]])
WAYS = ["custom_op", "Library"]
_numbers = itertools.count()


def overload(op):
    return getattr(op, "_opoverload", op)


@pytest.fixture(params=WAYS)
def define(request):
    return MAKERS[request.param]


@pytest.fixture
def library():
    with torch.library._scoped_library(f"adopted{next(_numbers)}", "DEF") as library:
        yield library


def test_values_graphs_and_gradients(define):
    op = adopt(define(HONEST["sine"]))
    graph = opreg.capture(op, dynamic=True)(np.ones((4, 5)))
    for run in (op, graph, opreg.compile(op), opreg.vmap(op), jax.jit(opreg.jax.wrap(op))):
        np.testing.assert_allclose(run(X), np.sin(X), rtol=1e-6)
    assert type(op(X)) is np.ndarray

    def slope(x):
        return opreg.vjp(lambda x: op(x).sum(), x)[1](np.float64(1))[0]

    in_jax = jax.jit(jax.grad(lambda x: opreg.jax.wrap(op)(x).sum()))
    for run in (slope, opreg.capture(slope)(Y), in_jax):
        np.testing.assert_allclose(run(X), np.cos(X), rtol=1e-6)
    np.testing.assert_allclose(opreg.jvp(op, (X,), (Y,))[1], np.cos(X) * Y)
    x = opreg.tensor(X, requires_grad=True)
    (first,) = opreg.grad(op(x).sum(), [x], create_graph=True)
    np.testing.assert_allclose(opreg.grad(first.sum(), [x])[0], -np.sin(X))


def test_the_backward_does_not_run_the_kernel_again(define):
    calls = []
    op = adopt(define(Spec(lambda x: calls.append(1) or x.sin(), like, lambda x, g: g * x.cos())))
    x = opreg.tensor(X, requires_grad=True)
    op(x).sum().backward()
    assert len(calls) == 1
    np.testing.assert_allclose(x.grad, np.cos(X))


def test_an_op_that_writes(define):
    op = adopt(define(HONEST["write"]))
    for run in (op, opreg.capture(op)(X.copy(), Y), opreg.compile(op)):
        x = X.copy()
        run(x[:, ::-1], Y)
        assert x.tolist() == (X + Y[:, ::-1]).tolist()
    np.testing.assert_allclose(op.functional(X, Y), X + Y)
    np.testing.assert_allclose(jax.jit(opreg.jax.wrap(op))(X, Y), X + Y)


def test_views_lists_and_sizes_from_data(define):
    x = np.arange(6.0).reshape(3, 2) - 2
    view = adopt(define(HONEST["view"]))(x)
    assert np.shares_memory(view, x) and view.tolist() == x[1:].tolist()
    np.testing.assert_allclose(adopt(define(HONEST["list"]))([X, Y], 2.0), [2 * X, 2 * Y])
    graph = opreg.capture(adopt(define(HONEST["counted"])))(np.ones((3, 2)))
    assert graph(x).tolist() == [1, 2, 3]


def test_pytorch_s_registrations_are_untouched(define):
    given = define(HONEST["sine"])
    target = overload(given)
    before = torch._C._dispatch_dump(target.name()), set(torch._C._dispatch_get_all_op_names())
    op = adopt(given)
    assert op is adopt(target) is adopt(target.overloadpacket) is adopt(target.name()) is adopt(op)
    assert getattr(opreg.ops.planted, op.__name__) is op
    op(X)
    x = torch.tensor(X, requires_grad=True)
    assert type(op(x).grad_fn) is type(given(x).grad_fn)
    exported = torch.export.export(
        type("M", (torch.nn.Module,), {"forward": lambda _, x: op(x)})(), (x,)
    )
    assert [node.target for node in exported.graph.nodes if node.op == "call_function"] == [target]
    torch.testing.assert_close(torch.compile(op, backend="aot_eager", fullgraph=True)(x), x.sin())
    with opreg.checked(), opreg.profile():
        torch.testing.assert_close(torch.autograd.grad(op(x).sum(), x)[0], x.cos())
    assert torch._C._dispatch_dump(target.name()) == before[0]
    assert not [n for n in set(torch._C._dispatch_get_all_op_names()) - before[1] if "planted" in n]


def test_an_op_with_no_fake_or_backward_says_so_until_it_has_them(define):
    given = define(Spec(lambda x: x.sin(), None))
    op = adopt(given)
    with pytest.raises(opreg.MissingKernelError, match="Abstract"):
        opreg.capture(op)(X)
    with pytest.raises(opreg.GradientError, match=op.name):
        op(opreg.tensor(X, requires_grad=True)).sum().backward()
    torch.library.register_fake(given, like)
    np.testing.assert_allclose(opreg.capture(adopt(given))(Y)(X), np.sin(X))


def test_a_kernel_of_opreg_s_goes_before_the_adopted_one(define):
    given = define(HONEST["sine"])
    op = adopt(given)
    op.impl("CPU", arrays="numpy")(lambda x: np.sin(x) + 1)
    np.testing.assert_allclose([op(X), op(torch.tensor(X))], [np.sin(X) + 1] * 2)
    np.testing.assert_allclose(given(torch.tensor(X)), np.sin(X))
    with pytest.raises(opreg.OpCheckError, match=r"\[devices\]"):
        opreg.opcheck(op, (X,))


def test_defaults_keywords_and_a_composite(library):
    library.define("cast(Tensor x, float k=2.0, *, ScalarType? dtype=None) -> (Tensor, Tensor)")
    library.impl(
        "cast", lambda x, k=2.0, dtype=None: ((x * k).to(dtype), x * x), "CompositeImplicitAutograd"
    )
    op = adopt(f"{library.ns}::cast")
    assert op(X, dtype=np.float32)[0].dtype == np.float32
    x = opreg.tensor(X, requires_grad=True)
    sum(op(x, 3.0)).sum().backward()
    np.testing.assert_allclose(x.grad, 3 + 2 * X)


def test_a_schema_that_pytorch_prints_in_another_way(library):
    def fill(x, maybe, many, device=None, other=None):
        for each in (x, maybe, *many):
            each.fill_(7)

    library.define("fill(Tensor! x, Tensor!? y, Tensor![] z, Device d='cpu', Device? e=None) -> ()")
    library.impl("fill", fill, "CPU")
    op, arrays = adopt(f"{library.ns}::fill"), np.zeros((3, 2))
    assert [argument.is_mutable for argument in op.schema.arguments] == [True] * 3 + [False] * 2
    op(arrays[0], arrays[1], [arrays[2]])
    assert (arrays == 7).all()


def test_ops_from_cpp():
    x = opreg.tensor(X, requires_grad=True)
    adopt(torch.ops.aten.silu.default)(x).sum().backward()
    s = 1 / (1 + np.exp(-X))
    np.testing.assert_allclose(x.grad, s + X * s * (1 - s))
    x = opreg.tensor(X, requires_grad=True)
    adopt(torch.ops.aten.mul_.Tensor)(y := x * 1, x)
    y.sum().backward()
    np.testing.assert_allclose(x.grad, 2 * X)
    drawn = adopt(torch.ops.aten.rand_like.default)
    first, second = opreg.compile(lambda x: (drawn(x), drawn(x)))(X)
    assert (first != second).all()


def test_an_op_that_pytorch_defines_anew_is_adopted_anew():
    for k in (2, 3):
        schema = "(Tensor x) -> Tensor"
        given = torch.library.custom_op(
            "readopted::f", lambda x, k=k: x * k, mutates_args=(), schema=schema
        )
        np.testing.assert_allclose(adopt(given)(X), k * X)
        np.testing.assert_allclose(opreg.ops.readopted.f(X), k * X)


def test_an_op_of_opreg_s_is_itself():
    op = MAKERS["opreg"](HONEST["sine"])
    assert adopt(getattr(torch.ops.planted, op.__name__)) is op


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("nowhere::f", "PyTorch has no op"),
        ("sin", "PyTorch has no op"),
        (torch.ops.aten.add, "torch.ops.aten.add.Tensor"),
        (torch.sin, "expected a torch op"),
    ],
)
def test_what_is_no_op(given, message):
    with pytest.raises(opreg.OpregError, match=message):
        adopt(given)
