"""`opreg.torch.custom_op` against `torch.library.custom_op`: the same source, made by each."""

import contextlib
import functools
import itertools
import logging
import warnings

import numpy as np
import pytest
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import opreg
import opreg.torch
from tests.torch.custom_op_table import DIFFERENTIABLE, TABLE, like_first, save_inputs
from tests.torch.torch_runners import RUNNERS, calls_in, compiled, export

pytestmark = pytest.mark.peer

MAKERS = {"theirs": torch.library.custom_op, "ours": opreg.torch.custom_op}
NUMBERS = itertools.count()


def decorators(name=None):
    """PyTorch's and opreg's, for one name in two namespaces."""
    name = name or f"op{next(NUMBERS)}"
    return [functools.partial(make, f"{side}::{name}") for side, make in MAKERS.items()]


@functools.cache
def pair(name):
    return [TABLE[name](decorator) for decorator in decorators(name)]


@pytest.fixture(params=MAKERS)
def custom_op(request):
    """A test that takes this states what PyTorch does, and holds opreg to that."""
    return functools.partial(MAKERS[request.param], f"{request.param}::op{next(NUMBERS)}")


@pytest.fixture
def ours():
    return decorators()[1]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def inputs():
    values = torch.arange(12.0).reshape(2, 2, 3).cos() * 2
    return values[0].clone(), values[1].clone()


def vector(requires_grad=False):
    return torch.tensor([1.0, -2.0, 3.0], requires_grad=requires_grad)


def listed(result):
    return list(result) if isinstance(result, tuple) else [result]


def outcome(fn, args):
    """The results, and then the arguments, which may have been written."""
    return [*listed(fn(*args)), *args]


def weighted(results):
    """A sum with another weight for each result that has a gradient."""
    return sum((i + 1) * (y * y).sum() for i, y in enumerate(results) if "float" in str(y.dtype))


def gradients(fn, needs=(True, True)):
    args = [x.requires_grad_(need) for x, need in zip(inputs(), needs, strict=True)]
    weighted(listed(fn(*args))).backward()
    return [x.grad for x in args]


def same(actual, expected):
    torch.testing.assert_close(actual, expected)


def packet_of(op):
    namespace, name = op._qualname.split("::")
    return getattr(getattr(torch.ops, namespace), name)


def doubled(x: Tensor) -> Tensor:
    return 2 * x


# The table.


@pytest.mark.parametrize("name", TABLE)
def test_schema_tags_values_writes_and_versions(name):
    expected, actual = (outcome(fn, inputs()) for fn in pair(name))
    same(actual, expected)
    assert [x._version > 0 for x in actual[-2:]] == [x._version > 0 for x in expected[-2:]]
    theirs, ours = (getattr(getattr(torch.ops, side), name).default for side in MAKERS)
    assert str(ours._schema) == str(theirs._schema).replace("theirs::", "ours::")
    assert ours.tags == theirs.tags


@pytest.mark.parametrize("runner", ["aot_eager", "decomposed export"])
@pytest.mark.parametrize("name", TABLE)
def test_traced(name, runner):
    theirs, ours = pair(name)
    same(outcome(RUNNERS[runner](ours), inputs()), outcome(theirs, inputs()))


@pytest.mark.parametrize("name", TABLE)
def test_an_exported_program_has_the_same_nodes(name):
    theirs, ours = (calls_in(export(fn, inputs())) for fn in pair(name))
    assert ours == [target.replace("theirs.", "ours.") for target in theirs]
    assert f"ours.{name}.default" in ours


@pytest.mark.parametrize("runner", ["inductor", "strict export"])
def test_a_chain_of_them(runner):
    names = [
        "keyword_only",
        "constants",
        "tags",
        "writes",
        "writes_a_list",
        "inplace_tag",
        "out_tag",
    ]

    def chain(side):
        fns = [pair(name)[side] for name in names]
        return lambda x, y: tuple(result for fn in fns for result in listed(fn(x, y)))

    same(outcome(RUNNERS[runner](chain(1)), inputs()), outcome(chain(0), inputs()))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients(name):
    theirs, ours = pair(name)
    for needs in ((True, False), (False, True), (True, True)):
        same(gradients(ours, needs), gradients(theirs, needs))
    same(gradients(compiled(ours)), gradients(theirs))
    same(gradients(RUNNERS["export"](ours)), gradients(theirs))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_second_derivatives(name):
    def hessian(fn):
        return torch.autograd.functional.hessian(lambda *xs: weighted(listed(fn(*xs))), inputs())

    theirs, ours = pair(name)
    same(hessian(ours), hessian(theirs))


@pytest.mark.parametrize("name", [name for name in TABLE if name != "size_from_data"])
def test_meta_tensors(name):
    expected, actual = (outcome(fn, [x.to("meta") for x in inputs()]) for fn in pair(name))
    assert [(y.shape, y.stride(), y.dtype) for y in actual] == [
        (y.shape, y.stride(), y.dtype) for y in expected
    ]


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("name", TABLE)
def test_on_numpy_arrays(name, is_captured):
    theirs, ours = pair(name)
    if is_captured:
        ours = opreg.capture(ours)(*[x.numpy() for x in inputs()])
    actual = outcome(ours, [x.numpy() for x in inputs()])
    for array, tensor in zip(actual, outcome(theirs, inputs()), strict=True):
        assert isinstance(array, np.ndarray)
        np.testing.assert_allclose(array, tensor.numpy(), rtol=1e-6, strict=True)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_on_numpy_arrays(name):
    theirs, ours = pair(name)

    def backward(*args):
        return opreg.vjp(lambda *xs: weighted(listed(ours(*xs))), *args)[1](np.float32(1))

    arrays = [x.numpy() for x in inputs()]
    for fn in (backward, opreg.capture(backward)(*arrays)):
        same(list(map(torch.tensor, fn(*arrays))), gradients(theirs))


def test_pytorchs_opcheck_passes_a_right_op_and_fails_a_wrong_one(custom_op):
    op = custom_op(doubled, mutates_args=())
    op.register_fake(like_first)
    op.register_autograd(lambda ctx, grad: 2 * grad)
    assert {*torch.library.opcheck(op, (vector(True),)).values()} == {"SUCCESS"}
    op.register_fake(lambda x: x.new_empty(5))
    with pytest.raises(Exception, match="test_faketensor failed"):
        torch.library.opcheck(op, (vector(),))


# Definitions.


def test_it_has_what_libraries_read_of_a_definition(custom_op):
    op = custom_op(doubled, mutates_args=(), tags=torch.Tag.pointwise)
    assert isinstance(op, torch._library.custom_ops.CustomOpDef)
    assert op._opoverload is packet_of(op).default
    assert f"{op._namespace}::{op._name}" == custom_op.args[0]
    assert (op._schema, op._tags) == ("(Tensor x) -> Tensor", (torch.Tag.pointwise,))
    assert (op._init_fn, op._abstract_fn, op._backward_fn, op._vmap_fn) == (doubled, *[None] * 3)
    op.register_fake(like_first)
    op.register_autograd(print, setup_context=save_inputs)
    op.register_vmap(repr)
    found = op._abstract_fn, op._backward_fn, op._setup_context_fn, op._vmap_fn
    assert found == (like_first, print, save_inputs, repr)


def test_a_second_definition_replaces_the_first(custom_op):
    custom_op(doubled, mutates_args=())
    op = custom_op(lambda x, k: x + k, mutates_args=(), schema="(Tensor x, int k) -> Tensor")
    same([op(vector(), 3), packet_of(op)(vector(), 3)], [vector() + 3] * 2)


def test_overloads_share_a_packet(custom_op):
    op = custom_op(doubled, mutates_args=())
    schema = "(Tensor x, Tensor y) -> Tensor"
    custom_op.func(f"{custom_op.args[0]}.two", torch.mul, mutates_args=(), schema=schema)
    same(
        [packet_of(op)(vector()), packet_of(op)(vector(), vector())], [2 * vector(), vector() ** 2]
    )


def keyword_tensor(x: Tensor, *, y: list[Tensor]) -> Tensor: ...


def no_arguments() -> Tensor:
    return torch.ones(2)


@pytest.mark.parametrize(
    ("fn", "options", "error", "phrase"),
    [
        (keyword_tensor, {}, NotImplementedError, "kwarg-only Tensor args"),
        (doubled, {"mutates_args": ["y"]}, ValueError, "{'y'} in mutates_args were not found"),
        (doubled, {"mutates_args": "x"}, ValueError, "the string 'unknown'"),
        (doubled, {"schema": "(Tensor(a!) x) -> ()"}, ValueError, "the op mutates {'x'}"),
        (doubled, {"schema": "(Foo x) -> ()"}, RuntimeError, "unknown type"),
        (doubled, {"device_types": "gpu"}, RuntimeError, "Expected one of cpu, cuda"),
        (doubled, {"tags": torch.Tag.inplace}, ValueError, "torch.Tag.inplace requires"),
        (lambda x: x, {}, ValueError, "must have a type annotation"),
        (no_arguments, {"device_types": "cpu"}, ValueError, "Functions without tensor inputs"),
    ],
)
def test_a_bad_definition(custom_op, fn, options, error, phrase):
    with pytest.raises(error, match=phrase):
        custom_op(fn, **{"mutates_args": (), **options})


@pytest.mark.parametrize(
    ("hint", "default", "given"),
    [
        (Tensor, None, torch.ones(1)),
        (int, None, 2),
        (int, True, 2),
        (int, 0.5, 2),
        (bool, 0, True),
        (bool | None, 1, False),
        (float, 1, 2.5),
        (torch.device, "cpu", torch.device("meta")),
        (torch.dtype, torch.bfloat16, torch.qint8),
    ],
)
def test_the_kernel_gets_its_own_default_even_if_that_does_not_fit(custom_op, hint, default, given):
    seen = []

    @custom_op(mutates_args=())
    def op(x: Tensor, a: hint = default) -> Tensor:
        seen.append(a)
        return x + 1

    def twice(x):
        return op(x), op(x, given)

    op.register_fake(like_first)
    twice(vector())
    compiled(twice, "eager")(vector())
    assert repr(seen) == repr([default, given] * 2)


@pytest.mark.parametrize("kind", ["object", "name", "overload"])
def test_the_functions_of_torch_library_take_it(custom_op, kind):
    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    op = custom_op(doubled, mutates_args=(), device_types="cuda")
    target = {"object": op, "name": custom_op.args[0], "overload": op._opoverload}[kind]
    torch.library.register_kernel(target, "cpu", lambda x: 3 * x)
    torch.library.register_fake(target)(lambda x: x.new_empty(7))
    torch.library.register_autograd(target, lambda ctx, grad: 5 * grad)
    torch.library.register_vmap(target, lambda info, dims, x: (11 * x, dims[0]))
    torch.library.register_autocast(target, "cpu", torch.float16)
    torch.library.register_torch_dispatch(target, Mode, lambda mode, f, _, args, kw: f(*args) + 1)
    x = vector(True)
    same(torch.autograd.grad(op(x).sum(), x)[0], torch.full((3,), 5.0))
    same(torch.vmap(op)(vector()), 11 * vector())
    with FakeTensorMode():
        assert op(torch.ones(2)).shape == (7,)
    with torch.autocast("cpu"):
        same(op(vector()), 3 * vector().half())
    with Mode():
        result = op(vector())
    same(result, 3 * vector() + 1)


def test_set_kernel_enabled(custom_op, caplog, monkeypatch):
    monkeypatch.setattr(
        logging.getLogger("torch._library.custom_ops"), "handlers", [caplog.handler]
    )
    op = custom_op(doubled, mutates_args=())
    op.register_kernel("cpu", lambda x: 3 * x)
    with contextlib.suppress(ZeroDivisionError), op.set_kernel_enabled("cpu", False):
        with op.set_kernel_enabled("cpu"):
            same(op(vector()), 3 * vector())
        same(op(vector()), 2 * vector())
        raise ZeroDivisionError
    with op.set_kernel_enabled("gpu", False):
        same(op(vector()), 3 * vector())
    assert "no kernel was registered" in caplog.text


def test_an_effect_is_not_dropped(custom_op):
    seen = []
    op = custom_op(
        lambda x: seen.append(1) or x + 1, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(like_first)
    op.register_effect(torch._library.effects.EffectType.ORDERED)
    compiled(lambda x: (op(x), x * 2)[1])(vector())
    assert seen == [1]


# Calls.


def test_arguments_are_converted_as_the_dispatcher_does(custom_op):
    seen = []

    @custom_op(mutates_args=())
    def op(x: Tensor, a: int, b: float, c: bool, d: list[int], e: torch.device) -> Tensor:
        seen.append((x is None, a, b, c, d, e))
        return torch.ones(1)

    op(vector(), True, 2, 1, (1, 2), "cpu")
    op(None, torch.tensor([1]), torch.tensor(2), True, torch.Size([1, 2]), "cpu")
    converted = (1, 2.0, True, [1, 2], torch.device("cpu"))
    assert repr(seen) == repr([(False, *converted), (True, *converted)])


@pytest.mark.parametrize("args", [(2.0,), (vector(), "a"), (vector(), 1.5), (vector(), 1, 1)])
def test_a_bad_call(custom_op, args):
    op = custom_op(lambda x, k=1: x + k, mutates_args=(), schema="(Tensor x, int k=1) -> Tensor")
    with pytest.raises(RuntimeError, match=r"Declaration: \w+::op"):
        op(*args)


@pytest.mark.parametrize(
    ("returns", "kernel", "expected"),
    [
        ("(Tensor, Tensor)", lambda x: (x + 1, None), (vector() + 1, None)),
        ("Tensor[]", lambda x: (x + 1,), [vector() + 1]),
        ("((Tensor))", lambda x: (x + 1,), (vector() + 1,)),
        ("(int, float, bool)", lambda x: (x.sum().int(), 1, x.any()), (2, 1.0, True)),
    ],
)
def test_results_are_converted_as_the_dispatcher_does(custom_op, returns, kernel, expected):
    op = custom_op(kernel, mutates_args=(), schema=f"(Tensor x) -> {returns}")
    assert repr(op(vector())) == repr(expected)


@pytest.mark.parametrize(
    ("schema", "tags", "kernel", "phrase"),
    [
        ("(Tensor x) -> Tensor", (), lambda x: x, "may not alias"),
        ("(Tensor x) -> Tensor", (), lambda x: x[1:], "may not alias"),
        ("(Tensor(a!) x) -> Tensor", (), lambda x: x.add_(1), "may not alias"),
        ("(Tensor x) -> (Tensor, Tensor)", (), lambda x: (x + 1,) * 2, "may not alias"),
        ("(Tensor x) -> Tensor", (), lambda x: x.numpy() + 1, "Tensor"),
        ("(Tensor(a!) x) -> Tensor(a!)", torch.Tag.inplace, doubled, "return its first argument"),
        ("(Tensor(a!) x) -> Tensor(a!)", torch.Tag.inplace, print, "return its first argument"),
        ("(*, Tensor(a!) x) -> Tensor(a!)", torch.Tag.out, doubled, "its mutable keyword-only"),
    ],
)
def test_a_bad_result(custom_op, schema, tags, kernel, phrase):
    op = custom_op(
        lambda x: kernel(x), mutates_args=["x"] * ("!" in schema), schema=schema, tags=tags
    )
    with pytest.raises(RuntimeError, match=phrase):
        op(x=vector())


def test_a_missing_fake_is_an_error_and_no_graph_break(custom_op):
    op = custom_op(doubled, mutates_args=())
    for fn, x in ((op, vector().to("meta")), (torch.compile(op, backend="eager"), vector())):
        with pytest.raises(RuntimeError, match=r"no fake impl.*doubled\.register_fake"):
            fn(x)


def test_a_device_argument_chooses_the_kernel(custom_op):
    @custom_op(mutates_args=(), device_types="cpu")
    def op(n: int, device: torch.device) -> Tensor:
        return torch.arange(n, device=device)

    op.register_fake(lambda n, device: torch.empty(n, dtype=torch.int64, device=device))
    same([op(2, "cpu"), compiled(lambda: op(2, device="cpu"))()], [torch.arange(2)] * 2)
    with pytest.raises(RuntimeError, match="does not have a kernel registered for cuda"):
        op(2, "cuda")


def test_no_arguments_at_all(custom_op):
    same(custom_op(no_arguments, mutates_args=())(), torch.ones(2))


def test_a_device_without_a_kernel(custom_op):
    with pytest.raises(NotImplementedError, match=r"(?i)cpu"):
        custom_op(doubled, mutates_args=(), device_types="cuda")(vector())


def test_subclasses_and_sparse_tensors(custom_op):
    op = custom_op(doubled, mutates_args=())
    result = op(TwoTensor(vector(), -vector()))
    same([result.a, -result.b, op(vector().to_sparse()).to_dense()], [2 * vector()] * 3)


def test_unknown_writes_take_tensors_that_could_not_be_written(custom_op):
    @custom_op(mutates_args="unknown")
    def op(x: Tensor, y: Tensor) -> Tensor:
        return x * y

    with torch.inference_mode():
        frozen = torch.ones(3)
    weight = torch.ones(3, requires_grad=True)
    for y in (frozen, torch.ones(1).expand(3), weight, weight[:]):
        same([op(vector(), y), op(vector(True) * 1, y)], [vector()] * 2)
    assert weight.is_leaf


def test_a_fake_for_a_tagged_write_gets_a_warning(custom_op):
    schema = "(Tensor(a!) x) -> Tensor(a!)"
    op = custom_op(torch.neg_, mutates_args=["x"], schema=schema, tags=torch.Tag.inplace)
    with pytest.warns(UserWarning, match="fake registration .* is unnecessary"):
        op.register_fake(lambda x: x)


# Autograd.


def test_what_a_backward_sees(custom_op):
    seen = []

    @custom_op(mutates_args=())
    def op(x: Tensor, ys: list[Tensor], k: float = 2.0, *, m: int = 3) -> tuple[Tensor, Tensor]:
        return x * k, x * m

    def setup(ctx, inputs, keyword_only_inputs, output):
        seen.append((type(inputs), inputs[2], keyword_only_inputs, torch.is_grad_enabled()))
        ctx.set_materialize_grads(False)

    def backward(ctx, first, second):
        seen.append((ctx.needs_input_grad, second))
        return (first, [None, None], None)[: len(ctx.needs_input_grad)]

    op.register_autograd(backward, setup_context=setup)
    op(vector(), [])
    with torch.no_grad():
        op(vector(True), [])
    op(vector(True), [vector(), vector(True)])[0].sum().backward()
    op(vector(), [vector(True), vector()], 4, m=5)[0].sum().backward()
    assert seen == [
        (tuple, 2.0, {"m": 3}, False),
        ((True, [False, True]), None),
        (tuple, 4.0, {"m": 5}, False),
        ((False, [True, False], False), None),
    ]


@pytest.mark.parametrize(
    ("backward", "phrase"),
    [
        (lambda ctx, grad: [grad, grad], "incorrect number|same structure"),
        (lambda ctx, grad: ([grad, grad], grad, grad), "incorrect number|same structure|non-None"),
        (lambda ctx, grad: ([grad], grad), "same structure"),
        (lambda ctx, grad: (grad, grad), "same structure"),
        (lambda ctx, grad: (None, grad), "same structure"),
        (lambda ctx, grad: ([grad, grad], grad[:2]), "invalid gradient"),
        (None, "no autograd formula"),
    ],
)
def test_a_bad_backward(custom_op, backward, phrase):
    @custom_op(mutates_args=())
    def op(xs: list[Tensor], y: Tensor) -> Tensor:
        return sum(xs) + y

    if backward is not None:
        op.register_autograd(backward)
    result = op([vector(True), vector(True)], vector(True))
    with pytest.raises(RuntimeError, match=phrase):
        result.sum().backward()


def test_a_write_is_seen_by_a_backward_that_saved_the_tensor(custom_op):
    op = custom_op(lambda x: x.numpy().fill(0), mutates_args=["x"], schema="(Tensor(a!) x) -> ()")
    y = vector()
    result = vector(True) * y
    op(y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    with pytest.raises(RuntimeError, match="non-functional operator"):
        op.register_autograd(lambda ctx: None)


def test_a_write_leaves_a_parameter_a_leaf_and_a_buffer_without_history(custom_op):
    @custom_op(mutates_args=["x"])
    def op(x: Tensor, step: Tensor) -> None:
        x.sub_(step)

    parameter, buffer = vector(True), vector()
    op(parameter, torch.ones(3))
    op(buffer, parameter)
    same([parameter, buffer], [vector() - 1, torch.ones(3)])
    assert parameter.is_leaf
    assert not buffer.requires_grad


def test_a_returned_write_never_loses_a_gradient_silently(custom_op):
    schema = "(Tensor(a!) x, Tensor y) -> Tensor(a!)"
    op = custom_op(Tensor.add_, mutates_args=["x"], schema=schema, tags=torch.Tag.inplace)
    y = vector(True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        (op(vector(), y) + y).sum().backward()
    schema = "(Tensor x, *, Tensor(a!) out) -> Tensor(a!)"
    op = custom_op(torch.sin, mutates_args=["out"], schema=schema, tags=torch.Tag.out)
    with pytest.raises(RuntimeError, match="don't support automatic differentiation"):
        op(y, out=vector())


def test_the_view_that_a_subclass_gives_is_a_view_to_autograd(custom_op):
    op = custom_op(lambda x: x[:], mutates_args=(), schema="(Tensor(a) x) -> Tensor(a)")
    op.register_torch_dispatch(TwoTensor, lambda cls, func, types, args, kwargs: args[0].a[:])
    op.register_autograd(
        lambda ctx, grad: TwoTensor(grad.clone(), torch.zeros_like(grad)),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "_is_pure_view", True),
    )
    leaf = TwoTensor(vector(), vector(), requires_grad=True)
    base = leaf.clone()
    view = op(base)
    assert view._base is base
    view.mul_(2)
    base.sum().backward()
    same([leaf.grad.a, leaf.grad.b], [torch.full((3,), 2.0), torch.ones(3)])


def test_compiled_autograd(custom_op):
    op = custom_op(doubled, mutates_args=())
    op.register_autograd(lambda ctx, grad: 5 * grad)
    x = vector(True)
    loss = op(x).sum()
    with torch._dynamo.compiled_autograd._enable(functools.partial(compiled, backend="eager")):
        loss.backward()
    same(x.grad, torch.full((3,), 5.0))


# Batching and autocast.


def weighted_sum(xs: list[Tensor], k: float = 2.0, *, shift: float = 0.0) -> tuple[Tensor, Tensor]:
    return xs[0] + k * xs[1] + shift, torch.ones(2)


def with_vmap_rule(custom_op):
    op, seen = custom_op(weighted_sum, mutates_args=()), []
    op.register_fake(lambda xs, *args, **kwargs: (xs[0] + xs[1], xs[0].new_empty(2)))
    op.register_autograd(lambda ctx, grad, _: [grad, 2 * grad])
    op.register_vmap(print)

    @op.register_vmap
    def _(info, in_dims, xs, k=2.0, *, shift=0.0):
        seen.append((info.batch_size, in_dims))
        (dims,) = in_dims  # `k` has its default, so it has no entry.
        pairs = zip(xs, dims, strict=True)
        last = [x[..., None] if dim is None else x.movedim(dim, -1) for x, dim in pairs]
        total, ones = op(last, k, shift=shift)
        return (total, ones), (total.ndim - 1, None)

    return lambda x, y: op([x, y], shift=1.0), seen


@pytest.mark.parametrize("in_dims", [(0, 0), (1, 1), (1, None)])
def test_vmap(in_dims):
    (theirs, expected), (ours, seen) = map(with_vmap_rule, decorators())
    x, y = inputs()
    y = y[:, 0] if in_dims[1] is None else y
    result = torch.vmap(theirs, in_dims)(x, y)
    same(torch.vmap(ours, in_dims)(x, y), result)
    assert seen == expected != []
    arrays = opreg.vmap(ours, in_dims)(x.numpy(), y.numpy())
    same(tuple(map(torch.tensor, arrays)), result)
    assert len(seen) == 2


def test_vmap_nested_compiled_and_differentiated():
    theirs, ours = (torch.vmap(torch.vmap(with_vmap_rule(each)[0])) for each in decorators())
    same(compiled(ours)(*inputs()), theirs(*inputs()))
    same(gradients(ours), gradients(theirs))


def test_vmap_loops_without_a_rule(custom_op):
    with warnings.catch_warnings(action="ignore"):
        same(torch.vmap(custom_op(doubled, mutates_args=()))(vector()), 2 * vector())


@pytest.mark.parametrize("runner", ["eager", "aot_eager"])
def test_autocast(custom_op, runner):
    seen = []

    @custom_op(mutates_args=())
    def op(xs: list[Tensor]) -> Tensor:
        seen.append([x.dtype for x in xs])
        return xs[0] @ xs[0]

    op.register_fake(lambda xs: xs[0] @ xs[0])
    op.register_autograd(lambda ctx, grad: [grad.expand(3), None, None])
    op.register_autocast("cpu", torch.float16)
    op.register_autocast("cuda", torch.float32)
    fn = RUNNERS[runner](op)
    xs = [vector(True), vector().double(), vector().int()]
    with torch.autocast("cpu"):
        result = fn(xs)
    result.backward()
    same([result, fn(xs), xs[0].grad], [torch.tensor(14).half(), torch.tensor(14.0), torch.ones(3)])
    assert seen == [[first, torch.float64, torch.int32] for first in (torch.half, torch.float)]
    with pytest.raises(ValueError, match="does not support autocast"):
        op.register_autocast("meta", torch.float16)


def test_without_a_rule_the_kernel_runs_under_autocast(custom_op):
    op = custom_op(lambda x: x @ x.T, mutates_args=(), schema="(Tensor x) -> Tensor")
    with torch.autocast("cpu"):
        assert op(inputs()[0]).dtype == torch.bfloat16


# Each difference, where PyTorch gives a wrong result, loses data or refuses.


def test_autocast_keeps_a_write_takes_keywords_and_follows_the_last_rule(ours):
    @ours(mutates_args=["out"])
    def op(x: Tensor, out: Tensor, *, k: int) -> None:
        out.copy_(k * x)

    op.register_autocast("cpu", torch.float16)
    op.register_autocast("cpu", torch.bfloat16)
    x, out = vector() / 7, torch.zeros(3)
    with torch.autocast("cpu"):
        op(x, out, k=2)
    same(out, (2 * x.bfloat16()).float())


def test_no_backward_passes_a_write_as_if_it_had_not_happened(ours):
    op = ours(lambda x: x.numpy().fill(0), mutates_args=["x"], schema="(Tensor(a!) x) -> ()")
    y = vector(True) * 1
    op(y)
    with pytest.raises(opreg.GradientError, match="no autograd formula"):
        y.sum().backward()


def test_a_tangent_is_not_taken_for_zero(ours):
    with pytest.raises(opreg.GradientError, match="no tangent passes"):
        torch.func.jvp(ours(doubled, mutates_args=()), (vector(),), (vector(),))


def test_a_list_with_none_has_gradients(ours):
    @ours(mutates_args=())
    def op(xs: list[Tensor | None], axes: list[int]) -> Tensor:
        return 2 * xs[1]

    op.register_autograd(lambda ctx, grad: ([None, 2 * grad], None))
    x = vector(True)
    op([None, x], []).sum().backward()
    same(x.grad, torch.full((3,), 2.0))
    op.register_autograd(lambda ctx, grad: (None, None))
    assert torch.autograd.grad(op([None, x], []).sum(), x, allow_unused=True) == (None,)


def test_an_alias_through_numpy_is_copied(ours):
    op = ours(lambda x: torch.from_numpy(x.numpy()), mutates_args=(), schema="(Tensor x) -> Tensor")
    x = vector()
    with warnings.catch_warnings(action="ignore"):
        op(x).zero_()
    same(x, vector())


def test_compiled_code_does_not_trust_a_fake_of_another_dtype(ours):
    op = ours(Tensor.double, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(like_first)
    assert op(vector()).dtype == torch.float64
    with pytest.raises(opreg.ResultError, match=r"returned float64\[\d\], but .* told float32"):
        compiled(op)(vector())


def test_a_kernel_gets_the_value_that_was_passed_for_a_default(ours):
    op = ours(lambda x, k=3: k * x, mutates_args=(), schema="(Tensor x, int k=2) -> Tensor")
    same(op(vector(), 2), 2 * vector())


def test_an_op_with_no_result_and_no_write_is_an_effect(ours):
    seen = []
    op = ours(lambda x: seen.append(1), mutates_args=(), schema="(Tensor x) -> ()")
    op.register_fake(lambda x: None)
    compiled(lambda x: op(x) or x + 1)(vector())
    assert seen == [1]


def test_a_failed_definition_leaves_the_earlier_one(ours):
    op = ours(doubled, mutates_args=())
    with pytest.raises(ValueError, match="the op mutates nothing"):
        ours(torch.neg, mutates_args=["x"], schema="(Tensor x) -> Tensor")
    same([op(vector()), packet_of(op)(vector())], [2 * vector()] * 2)


def test_the_name_of_an_op_of_pytorchs_is_not_taken():
    theirs = torch.library.custom_op("theirs::taken", doubled, mutates_args=())
    schema = "(Tensor x) -> Tensor"
    opreg.torch.custom_op("theirs::taken", torch.neg, mutates_args=(), schema=schema)
    same([theirs(vector()), torch.ops.opreg_theirs.taken(vector())], [2 * vector(), -vector()])
