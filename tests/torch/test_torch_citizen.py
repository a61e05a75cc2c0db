"""An op among PyTorch's own: layouts, effects, and what PyTorch's tools register on it."""

import gc
import io
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import pattern_matcher
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.experimental import register_sharding
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

import opreg
from tests.torch.torch_runners import RUNNERS, calls_in, compiled, export

pytestmark = pytest.mark.peer

BOTH = pytest.mark.parametrize("arrays", ["numpy", "torch"])
XP = {"numpy": np, "torch": torch}
NAMES = (f"citizen{i}" for i in range(1000))


@pytest.fixture
def define():
    """Each test has its own namespace, as PyTorch's tables of rules cannot forget an op."""
    torch.compiler.reset()
    with opreg.Library(next(NAMES)) as library:

        def define(schema, arrays, kernel, fake=None, backward=None, **options):
            op = library.define(schema, arrays=arrays, **options)
            library.impl(op, "CPU")(kernel)
            if op.schema.returns:
                library.impl(op, "Abstract")(fake or (lambda x, *_: XP[arrays].empty_like(x)))
            if backward:
                library.impl(op, "Autograd")(backward)
            return op

        yield define


def torch_op(op):
    namespace, name = op.name.split("::")
    return getattr(getattr(torch.ops, namespace), name).default


def inductor(fn):
    return compiled(fn, "inductor")


@BOTH
def test_a_result_in_fortran_order_reaches_a_consumer_of_raw_memory(define, arrays):
    def fortran(x):
        return np.asfortranarray(x) * 1 if arrays == "numpy" else x.T.contiguous().T

    def fake(x):
        return np.empty(x.shape, x.dtype, order="F") if arrays == "numpy" else fortran(x)

    def memory(x):
        return x.as_strided([x.numel()], [1]).clone()

    make = define("make(Tensor x) -> Tensor", arrays, fortran, fake)
    read = define("read(Tensor x) -> Tensor", "torch", memory, lambda x: x.new_empty(x.numel()))
    x = torch.arange(6.0).reshape(2, 3)
    for run in (RUNNERS["eager"], inductor):
        assert run(lambda x: read(make(x)))(x).tolist() == [0, 3, 1, 4, 2, 5]


@BOTH
@pytest.mark.parametrize("way", ["eager", "aot_eager", "inductor"])
def test_reshape_of_a_transposed_result_is_a_copy(define, arrays, way):
    double = define("double(Tensor x) -> Tensor", arrays, lambda x: x * 2)

    def fn(x):
        y = double(x.T)
        y.reshape(-1).add_(1)
        return y

    assert RUNNERS[way](fn)(torch.ones(2, 3)).unique().tolist() == [2]


@BOTH
def test_two_backwards_each_have_their_effect(define, arrays):
    calls = []
    log = define("log(Tensor x) -> ()", arrays, lambda x: calls.append(1), effectful=True)
    op = define(
        "op(Tensor x) -> Tensor", arrays, lambda x: x * 1, None, lambda c, g: (log(g), g)[1]
    )
    x = torch.ones(2, requires_grad=True)
    inductor(lambda x: (op(x) + op(x)).sum())(x).backward()
    assert (len(calls), x.grad.tolist()) == (2, [2, 2])


def _dropout(define, source):
    def draw(x, rng=None):
        return torch.rand(x.shape, generator=own if source == "effect" else rng) < 0.5

    own = torch.Generator().manual_seed(0)
    schema = f"mask(Tensor x{', Generator? rng=None' * (source in ('none', 'argument'))}) -> Tensor"
    fake = lambda x, *_: torch.empty_like(x, dtype=torch.bool)  # noqa: E731
    mask = define(schema, "torch", draw, fake, effectful=source == "effect")
    return lambda x: x * mask(x, *[own] * (source == "argument"))


@pytest.mark.parametrize("way", ["eager", "aot_eager"])
@pytest.mark.parametrize("source", ["default", "none", "argument", "effect"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_has_the_forward_s_mask_or_refuses(define, source, way, reentrant):
    dropout, x = _dropout(define, source), torch.ones(64, requires_grad=True)
    run = torch.compile(backend=way) if way != "eager" else RUNNERS[way]
    try:
        y = run(lambda x: checkpoint(dropout, x, use_reentrant=reentrant))(x)
        y.sum().backward()
    except Exception as error:
        assert source in ("argument", "effect")
        assert "checkpoint" in str(error) and "::mask" in str(error)
    else:
        assert 0 < y.sum() < 64 and torch.equal(x.grad, y)


def test_a_compiler_does_not_merge_two_draws(define):
    op = define("noisy(Tensor x) -> Tensor", "torch", lambda x: x + torch.rand_like(x))
    x = torch.ones(8, requires_grad=True)
    assert inductor(lambda x: x * (op(x.detach()) - op(x.detach())))(x).any()


@pytest.mark.parametrize("key", ["Composite", "Autograd"])
def test_torch_s_own_functions_and_dtypes_leave_an_impl_open_to_the_compiler(key):
    def smooth(x, power=1):
        return torch.nn.functional.silu(torch.einsum("i->i", x.to(torch.float32))) ** power

    def keep(graph, _):
        nodes.extend(str(node.target) for node in graph.graph.nodes)
        return make_boxed_func(graph)

    nodes, x = [], torch.ones(2, requires_grad=True)
    with opreg.Library("opened") as library:
        op = library.define("smooth(Tensor x) -> Tensor", arrays="torch")
        library.impl(op, "Composite")(smooth if key == "Composite" else lambda x: x * 1)
        if key == "Autograd":
            library.impl(op, key)(lambda ctx, grad: smooth(grad))
        compiled(lambda x: op(x), aot_autograd(fw_compiler=keep))(x).sum().backward()
    assert "aten.silu.default" in nodes


@BOTH
@pytest.mark.parametrize("form", ["cond", "while_loop"])
def test_an_effect_in_control_flow_runs_or_is_refused(define, arrays, form):
    calls = []
    log = define("log(Tensor x) -> ()", arrays, lambda x: calls.append(1), effectful=True)

    def body(x):
        log(x)
        return (x + 1,)

    def fn(x):
        if form == "cond":
            return torch.cond(x.sum() > 0, body, lambda x: (x - 1,), (x,))
        return torch.while_loop(lambda x: x.sum() < 2, body, (x,))

    try:
        inductor(fn)(torch.ones(1))
    except Exception as error:
        assert "::log" in str(error) and "effect" in str(error)
    else:
        assert calls == [1]


@BOTH
def test_a_write_to_a_temporary_in_cond(define, arrays):
    def bump(x):
        x += 1

    op = define("bump(Tensor(a!) x) -> ()", arrays, bump)

    def branch(x):
        y = x * 2
        op(y)
        return y

    fn = inductor(lambda x: torch.cond(x.sum() > 0, branch, lambda x: x * 3, (x,)))
    assert [fn(torch.tensor([v])).item() for v in (1.0, -1.0)] == [3, -3]


@BOTH
def test_inductor_does_not_write_a_table_that_the_kernel_keeps(define, arrays):
    table = XP[arrays].ones(4, dtype=XP[arrays].float32)
    op = define("table(Tensor x) -> Tensor", arrays, lambda x: table)
    fn = inductor(lambda x: op(x) + x)
    assert [fn(torch.ones(4)).tolist() for _ in range(3)] == [[2] * 4] * 3
    assert table.tolist() == [1] * 4


@BOTH
def test_an_inductor_pattern_matches(define, arrays):
    act = define("act(Tensor x) -> Tensor", arrays, lambda x: x * 2)
    quant = define("quant(Tensor x) -> Tensor", arrays, lambda x: x + 1)
    fused = define("fused(Tensor x) -> Tensor", arrays, lambda x: x * 2 + 100)
    patterns = pattern_matcher.PatternMatcherPass()
    pattern_matcher.register_replacement(
        lambda x: torch_op(quant)(torch_op(act)(x)),
        lambda x: torch_op(fused)(x),
        [torch.ones(2)],
        pattern_matcher.fwd_only,
        patterns,
    )
    with torch._inductor.config.patch(post_grad_custom_post_pass=patterns.apply):
        assert inductor(lambda x: quant(act(x)))(torch.ones(2)).tolist() == [102, 102]


@pytest.mark.slow
def test_aot_inductor_writes_a_row_of_a_cache_in_place(define, tmp_path):
    addresses = []

    def put(cache, row):
        addresses.append(cache.data_ptr())
        cache[1] = row

    op = define("put(Tensor(a!) cache, Tensor row) -> ()", "torch", put)
    cache, row = torch.zeros(4, 2), torch.ones(2)
    program = export(lambda cache, row: (op(cache, row), row + 1)[1], (cache, row))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "a.pt2"))
    torch._inductor.aoti_load_package(path)(cache, row)
    assert (addresses, cache.sum(1).tolist()) == ([cache.data_ptr()], [0, 2, 0, 0])


@BOTH
@pytest.mark.parametrize("decomposed", [False, True])
def test_a_saved_program_outlives_a_new_argument_with_a_default(arrays, decomposed):
    def scale(x, by=2.0):
        x *= by

    saved, x = io.BytesIO(), torch.ones(2)
    with opreg.Library("growing") as library:
        op = library.define("scale(Tensor(a!) x) -> ()", arrays=arrays)
        library.impl(op, "CPU")(scale)
        program = export(lambda x: (op(x), x + 1)[1], [x])
        torch.export.save(program.run_decompositions() if decomposed else program, saved)
    with opreg.Library("growing") as library:
        op = library.define("scale(Tensor(a!) x, float by=2.0) -> ()", arrays=arrays)
        library.impl(op, "CPU")(scale)
        assert (torch.export.load(saved).module()(x).tolist(), x.tolist()) == ([3, 3], [2, 2])


@BOTH
@pytest.mark.parametrize("way", ["eager", "inductor", "export"])
def test_an_autocast_rule(define, arrays, way):
    op = define("double(Tensor x) -> Tensor", arrays, lambda x: x + x)
    op(torch.ones(1))
    torch.library.register_autocast(torch_op(op), "cpu", torch.float16)

    def fn(x):
        with torch.autocast("cpu"):
            return op(x), x + op(x)

    assert RUNNERS[way](fn)(torch.ones(2))[0].dtype == torch.float16
    assert op(torch.ones(2)).dtype == torch.float32


@BOTH
@pytest.mark.parametrize("way", ["eager", "aot_eager", "export"])
def test_a_flop_formula(define, arrays, way):
    op = define("double(Tensor x) -> Tensor", arrays, lambda x: x + x)
    register_flop_formula(torch_op(op).overloadpacket)(lambda x, out_shape: 7 * x[0])
    x = torch.ones(3)
    fn = export(op, [x]).module() if way == "export" else op
    if way == "aot_eager":  # A mode keeps Dynamo from compiling, so it counts what Dynamo made.
        graphs = []
        compiled(lambda x: op(x), lambda graph, _: graphs.append(graph) or graph)(x)
        (fn,) = graphs
    with FlopCounterMode(display=False) as counter:
        fn(x)
    assert counter.get_total_flops() == 21


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@BOTH
@pytest.mark.parametrize("way", ["eager", "aot_eager", "export"])
def test_a_sharding_rule(define, mesh, arrays, way):
    op = define("double(Tensor x) -> Tensor", arrays, lambda x: x + x)
    register_sharding(torch_op(op))(lambda x: [([Shard(0)], [Shard(0)]), ([Replicate()],) * 2])
    x = distribute_tensor(torch.ones(4), mesh, [Shard(0)])
    fn = export(op, [torch.ones(4)]).module() if way == "export" else RUNNERS[way](lambda x: op(x))
    y = fn(x)
    assert (y.placements, y.to_local().tolist()) == ((Shard(0),), [2] * 4)


@BOTH
def test_the_profiler_has_rows_for_a_call_and_its_backward(define, arrays):
    op = define("double(Tensor x) -> Tensor", arrays, lambda x: x + x, None, lambda ctx, g: g + g)
    x = torch.ones(2, requires_grad=True)
    op(x).sum().backward()
    with torch.profiler.profile() as profile:
        op(x).sum().backward()
        op(x.detach())
    counts = {row.key: row.count for row in profile.key_averages()}
    assert (counts[op.name], counts[f"{op.name}Backward"]) == (2, 1)


@BOTH
def test_fx_and_jit_tracing_and_a_huge_integer(define, arrays):
    def fake(x, n):
        return XP[arrays].empty_like(x)

    op = define("add(Tensor x, int n) -> Tensor", arrays, lambda x, n: x + float(n), fake)
    graph = torch.fx.symbolic_trace(lambda x: op(x, x.shape[0]))
    assert torch_op(op) in [node.target for node in graph.graph.nodes]
    assert graph(torch.zeros(3)).tolist() == [3] * 3
    assert torch.jit.trace(lambda x: op(x, 2), torch.zeros(2))(torch.ones(1)).tolist() == [3]
    with pytest.raises(opreg.OpregError, match=r"jit\.trace"):
        torch.jit.trace(lambda x: op(x, x.shape[0]), torch.zeros(2))
    x = torch.zeros(1)
    assert op(x, 2**63).item() == torch.compile(lambda x: op(x, 2**63))(x).item() == 2**63
    with pytest.raises(Exception, match="64-bit integers"):
        compiled(lambda x: op(x, 2**64))(x)


@BOTH
def test_a_subclass_a_resize_and_a_backward_that_overwrites_what_it_saved(define, arrays):
    class Marked(torch.Tensor):
        pass

    def backward(ctx, grad):
        x = ctx.inputs.x
        x *= 2 * grad
        return x

    op = define("square(Tensor x) -> Tensor", arrays, lambda x: x * x, None, backward)
    assert type(op(torch.ones(2).as_subclass(Marked))) is Marked
    assert op(torch.ones(2)).resize_(100)[:2].tolist() == [1, 1]
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    op(x + 1).sum().backward()
    assert x.grad.tolist() == [4, 6]


@BOTH
@pytest.mark.parametrize("way", ["export", "strict export", "decomposed export"])
def test_a_program_holds_the_op_by_its_own_name(define, arrays, way):
    op = define("double(Tensor x) -> Tensor", arrays, lambda x: x + x)
    program = export(lambda x: op(x), [torch.ones(2)], strict="strict" in way)
    program = program.run_decompositions() if "decomposed" in way else program
    assert calls_in(program) == [f"{op.name.replace('::', '.')}.default"]


def test_a_name_that_pytorch_has_is_never_replaced():
    theirs = torch.library.Library("taken", "FRAGMENT")
    theirs.define("foo(Tensor x) -> Tensor")
    theirs.impl("foo", torch.neg, "CPU")
    x = torch.ones(1)
    with opreg.Library("taken") as library:
        op = library.define("foo(Tensor x) -> Tensor", arrays="torch")
        library.impl(op, "Default")(lambda x: x * 2)
        found = [f(x).item() for f in (op, torch.ops.opreg_taken.foo, torch.ops.taken.foo)]
        assert found == [2, 2, -1]
        assert "torch.ops.opreg_taken.foo" in op.explain(x)
    assert torch.ops.taken.foo(x).item() == -1


def test_a_new_backward_in_torch_reaches_code_that_was_compiled(define):
    op = define("op(Tensor x) -> Tensor", "torch", torch.clone, None, lambda ctx, g: g * 2)
    fn, x = inductor(lambda x: op(x).sum()), torch.ones(1, requires_grad=True)
    assert torch.autograd.grad(fn(x), x)[0].item() == 2
    op.impl("Autograd", override=True)(lambda ctx, g: g * 3)
    assert torch.autograd.grad(fn(x), x)[0].item() == 3
    torch.compiler.reset()  # Now only the caches on disk know the old ones.
    op.impl("Autograd", override=True)(lambda ctx, g: g * 4)
    assert torch.autograd.grad(fn(x), x)[0].item() == 4


def test_a_removed_op_is_collected():
    with opreg.Library("fleeting") as library:
        reference = weakref.ref(library.define("f(Tensor x) -> Tensor", arrays="torch"))
        library.impl("f", "Default")(lambda x: x + 1)
        assert torch.ops.fleeting.f(torch.ones(1)) == 2
    gc.collect()
    assert reference() is None
