"""`to_module` under torch.compile and torch.export, held against the graph on NumPy."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import opreg
from opreg.torch import from_exported, to_module

pytestmark = pytest.mark.peer

Pair = collections.namedtuple("Pair", "first second")
SCALE = np.array([1.0, 2.0, 3.0])


@dataclasses.dataclass
class Batch:
    x: object
    mode: str


@opreg.custom_op("module_compiled::bump(Tensor(a!) x, Tensor y) -> ()")
def bump(x, y):
    x += y


@opreg.custom_op("module_compiled::through(Tensor x) -> Tensor", key="Composite")
def through(x):
    return np.rint(x)


through.impl("Autograd")(lambda ctx, grad: grad * 3)


@opreg.custom_op("module_compiled::positive(Tensor x) -> Tensor")
def positive(x):
    return x[x > 0]


positive.impl_abstract(lambda x: np.empty_like(x, shape=(opreg.dynamic_size(max=x.size),)))


def rows(count):
    return np.linspace(-2, 2, 3 * count).reshape(count, 3)


def writes(x, cache, weight):
    cache[1] = x[0]
    cache[np.array([0, 0])] = x[:2]
    bump(cache[2], x[1])
    cache[(x > 0).sum() % 2] += 1
    return cache[1:], x.T, x[::-1], np.diagonal(x[:3])


def overwrites_what_the_backward_reads(x, cache, weight):
    y = cache * cache * weight
    cache[0] = y[1] + x[0]
    with opreg.no_grad():
        y[0] = 7
    return [np.sin(y * SCALE)]


def data_decides(x, cache, weight):
    count = (x > 0).sum().item()
    opreg.require(count > 0)
    ones = np.ones_like(x, shape=(count,))
    return x[x > 0] * weight[0], x[x < 0].sum() * weight, ones, positive(cache), count


def custom_gradient(x, cache, weight):
    return [through(x * weight) * x]


def graph_of(fn):
    weight = opreg.tensor(SCALE, requires_grad=True)
    graph = opreg.capture(lambda x, cache: fn(x, cache, weight), dynamic=True)(rows(5), rows(6))
    return opreg.decompose(graph) if fn is custom_gradient else graph


def assert_agrees(call, module, graph, count):
    """In results, writes and the gradient."""
    arrays = [opreg.tensor(rows(n)) for n in (count, count + 1)]
    tensors = [torch.tensor(rows(n)) for n in (count, count + 1)]
    want, got = [*graph(*arrays), *arrays], [*call(*tensors), *tensors]
    for ours, theirs in zip(got, want, strict=True):
        is_array = isinstance(theirs, opreg.Tensor)
        assert_close(ours, torch.tensor(theirs.detach().numpy().copy()) if is_array else theirs)
    if graph.parameters:
        losses = [sum(y.sum() for y in ys if hasattr(y, "sum")) for ys in (got, want)]
        (ours,) = torch.autograd.grad(losses[0], list(module.parameters()))
        assert_close(ours.numpy(), opreg.grad(losses[1], graph.parameters)[0].numpy())


def assert_compiles_once(fn, backend):
    module = to_module(graph := graph_of(fn))
    compiled = torch.compile(module, backend=backend, fullgraph=True, dynamic=True)
    assert_agrees(compiled, module, graph, 5)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_agrees(compiled, module, graph, 8)


@pytest.mark.parametrize("fn", [data_decides, custom_gradient])
def test_one_compile_serves_all_sizes(fn):
    assert_compiles_once(fn, "aot_eager")


@pytest.mark.parametrize("fn", [writes, overwrites_what_the_backward_reads])
def test_inductor_keeps_the_writes(fn):
    assert_compiles_once(fn, "inductor")


def test_inductor_divides_by_a_symbolic_size():
    def fn(x):
        return (opreg.numpy.arange(2 * x.shape[0]) - 3) // (x.shape[0] - 1)

    module = to_module(opreg.capture(fn, dynamic=True)(rows(5)))
    got = torch.compile(module, fullgraph=True, dynamic=True)(torch.tensor(rows(5)))
    assert got.tolist() == [(i - 3) // 4 for i in range(10)]


def test_graphs_that_differ_in_a_constant_share_no_cache():
    x = torch.ones(100, dtype=torch.float64)
    for table in (np.arange(100.0), -np.arange(100.0)):
        module = to_module(opreg.capture(lambda x: x * table)(x.numpy()))  # noqa: B023
        assert_close(torch.compile(module, fullgraph=True)(x).numpy(), table)


def test_more_modules_compile_than_one_function_could():
    for step in range(torch._dynamo.config.recompile_limit + 1):
        module = to_module(opreg.capture(lambda x: x + step)(np.zeros(1, int)))  # noqa: B023
        assert torch.compile(module, backend="eager", fullgraph=True)(torch.tensor([0])) == step


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "fn", [writes, overwrites_what_the_backward_reads, data_decides, custom_gradient]
)
def test_it_exports_with_dynamic_sizes(fn, strict):
    graph, examples = graph_of(fn), (torch.tensor(rows(5)), torch.tensor(rows(6)))
    shapes = {"x": {0: Dim.DYNAMIC}, "cache": {0: Dim.DYNAMIC}}
    program = torch.export.export(to_module(graph), examples, dynamic_shapes=shapes, strict=strict)
    namespaces = {getattr(node.target, "namespace", "aten") for node in program.graph.nodes}
    assert namespaces <= {"aten", "module_compiled"}
    module = program.module()
    assert_agrees(module, module, graph, 8)
    with opreg.no_grad():
        again, want = (each(rows(7), rows(8)) for each in (from_exported(program), graph))
    for ours, theirs in zip(tree_leaves(again), want, strict=True):
        np.testing.assert_allclose(ours, theirs)


def test_nests_compile():
    def fn(batch, *, pair):
        return {"y": Batch(batch.x * pair.first, batch.mode), "size": Pair(batch.x.shape[0], None)}

    graph = opreg.capture(fn, dynamic=True)(Batch(rows(4), "a"), pair=Pair(SCALE, 2))
    compiled = torch.compile(to_module(graph), backend="aot_eager", fullgraph=True)
    got = compiled(Batch(torch.tensor(rows(5)), "a"), pair=Pair(torch.tensor(SCALE), 3))
    assert (type(got["y"]), got["y"].mode, got["size"]) == (Batch, "a", Pair(5, None))
    assert_close(got["y"].x.numpy(), rows(5) * SCALE)


def test_compiled_code_keeps_the_guards():
    def fn(a, b):
        a += 1
        return a + b

    module = to_module(opreg.capture(fn)(rows(2), rows(2)))
    compiled, both = torch.compile(module, backend="aot_eager"), torch.tensor(rows(3))
    compiled(both[1:].clone(), both[:2].clone())
    for arguments, problem in [((both[1:], both[:2]), "overlaps"), ((both, both + 1), "must be")]:
        with pytest.raises(opreg.GuardError, match=problem):
            compiled(*arguments)
    assert_close(both.numpy(), rows(3))


def test_compiled_code_follows_a_leafs_new_kernel():
    double = opreg.leaf("module_compiled::double", lambda x: x * 2)
    compiled = torch.compile(to_module(opreg.capture(double)(SCALE)), backend="aot_eager")
    assert_close(compiled(torch.tensor(SCALE)).numpy(), SCALE * 2)
    double.impl("CPU")(lambda x: x * 3)
    assert_close(compiled(torch.tensor(SCALE)).numpy(), SCALE * 3)


def overlapping_writes(a, b, c, d, e, f):
    a[1:] = a[:-1]
    b[:, 1:] = b[:, :-1].copy()
    c[1:] = c[:-1] * 1
    d[...] = d.T
    np.add.at(e, np.arange(1, len(e)), e[:-1])
    f[np.arange(1, len(f))] = f[:-1]


@pytest.mark.parametrize("needs_grad", [False, True])
def test_inductor_reads_a_value_before_it_writes_over_it(needs_grad):
    """It takes rows longer than a vector to show the fault."""
    arrays = [np.arange(1600.0).reshape(40, 40) for _ in range(6)]
    module = to_module(opreg.capture(overlapping_writes)(*arrays))
    tensors = [torch.tensor(x, requires_grad=needs_grad) * 1 for x in arrays]
    torch.compile(module, fullgraph=True)(*tensors)
    overlapping_writes(*arrays)
    assert_close(tensors, [*map(torch.tensor, arrays)])


def test_a_compiled_backward_reads_a_written_argument_as_it_was():
    def fn(a, b, c, weight):
        a @= weight
        y, old = np.sin(b + 1), c.copy()
        b[...], c[...] = y, 7
        return y, old

    module = to_module(opreg.capture(fn)(rows(4), rows(4), rows(4), rows(3)))

    def model(a, b, c, weight):
        y, old = module(a, b, c, weight)
        return y + old @ weight

    def gradients(run):
        leaves = [torch.tensor(rows(n), requires_grad=True) for n in (4, 4, 4, 3)]
        a, b, c, weight = (leaf * 1 for leaf in leaves)
        return torch.autograd.grad((run(a, b, c, weight) + a + b).sum(), leaves)

    assert_close(gradients(torch.compile(model, fullgraph=True)), gradients(model))


def test_an_export_keeps_a_custom_gradient_that_its_example_did_not_need():
    graph = opreg.decompose(opreg.capture(lambda x: through(x) + x)(SCALE))
    x = torch.tensor(SCALE)
    program = torch.export.export(to_module(graph), (x,)).module()
    program(x.requires_grad_()).sum().backward()
    assert x.grad.tolist() == [4, 4, 4]


def stops_gradients(x):
    y = x * 2
    with opreg.no_grad():
        y[0] = 7
        square = x * x
    return y * square + x


def writes_a_row_thrice(x):
    y = x * 2
    y[np.array([0, 0, 0])] = x[1:]
    return y + 1


def exported(graph, x, is_grad_enabled):
    with torch.set_grad_enabled(is_grad_enabled):
        return torch.export.export(to_module(graph), (torch.tensor(x),))


@pytest.mark.parametrize("fn", [stops_gradients, writes_a_row_thrice])
def test_an_export_for_inference_has_the_graphs_gradient(fn):
    program = exported(opreg.capture(fn)(rows(4)), rows(4), is_grad_enabled=False)
    ours, theirs = (make(rows(4), requires_grad=True) for make in (torch.tensor, opreg.tensor))
    program.module()(ours).sum().backward()
    assert_close(ours.grad.numpy(), opreg.grad(fn(theirs).sum(), [theirs])[0].numpy())


@pytest.mark.parametrize(
    ("fn", "is_grad_enabled"),
    [
        (lambda x: through(x) + x, False),
        (lambda x: abs(np.linalg.svd(x)[0]), True),
        (lambda x: x.view(np.float32) + x.sum(), True),
    ],
)
def test_an_export_refuses_a_gradient_that_it_lacks(fn, is_grad_enabled):
    x = rows(4) ** 3
    program = exported(opreg.decompose(opreg.capture(fn)(x)), x, is_grad_enabled)
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
    y = program.module()(torch.tensor(x, requires_grad=True))
    assert_close(y.detach().numpy(), np.asarray(fn(x)))
    with pytest.raises(RuntimeError, match="floor_divide is not implemented"):
        y.sum().backward()


def test_a_view_of_overlapping_arguments_is_left_to_the_eager_module():
    def fn(whole, part):
        whole += 1
        return part[:-1]

    def arguments(base):
        return base[1:].reshape(6, 6).T, base[:12].reshape(2, 6).T

    array, tensor = np.arange(37.0), torch.arange(37.0, dtype=torch.float64)
    module = to_module(opreg.capture(fn)(*arguments(array.copy())))
    got = torch.compile(module, backend="aot_eager")(*arguments(tensor))
    assert_close([got.numpy(), tensor.numpy()], [fn(*arguments(array)), array])
