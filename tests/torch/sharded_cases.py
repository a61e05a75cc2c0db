"""What each rank runs for test_torch_sharding.py. The oracle is PyTorch on whole tensors."""

import collections
import contextlib
import datetime
import itertools
import os
import sys
import traceback
import warnings
from multiprocessing.connection import Connection

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication, register_sharding
from torch.distributed.tensor.placement_types import _StridedShard
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.testing import assert_close

import opreg
import opreg.torch
from tests.bridges import ops
from tests.bridges.ops import arrays_in, map_arrays
from tests.torch.torch_runners import RUNNERS, compiled

R, S, P = Replicate(), Shard, Partial()
SEEN = []  # The shape of the first argument in each call of a kernel.
mesh = None


def serve(store, *descriptors):
    """Forks the ranks, so that they share the imports. Each answers a case with what it raised."""
    global mesh
    size = len(descriptors)
    rank = next((rank for rank in range(1, size) if not os.fork()), 0)
    pipes = [Connection(int(each)) for each in descriptors]
    pipe = pipes.pop(rank)
    pipes.clear()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    mesh = dist.init_device_mesh("cpu", (size,))
    with contextlib.suppress(EOFError):
        while True:
            name, args = pipe.recv()
            torch.manual_seed(0)
            SEEN.clear()
            try:
                globals()[name](*args)
                pipe.send("")
            except BaseException:
                pipe.send(f"on rank {rank}:\n{traceback.format_exc()}")
    os._exit(0)


@contextlib.contextmanager
def collectives():
    """Counts those that reach the process group, so also from compiled code."""
    counts = collections.Counter()
    with torch.autograd.profiler.profile() as profile:
        yield counts
    for event in profile.function_events:
        if event.name.startswith("c10d::"):
            counts[event.name.removeprefix("c10d::").strip("_").partition("_")[0]] += 1


def spread(tensor, *placements, on=None):
    """A DTensor that is `tensor`. A Partial has a different part on each rank."""
    on = on or mesh
    parts = [R if each.is_partial() else each for each in placements]
    local = distribute_tensor(tensor.detach().clone(), on, parts, src_data_rank=None).to_local()
    for dim, placement in enumerate(placements):
        if placement.is_partial():
            rank = on.get_local_rank(dim)
            local = torch.ones_like(local) if rank else local - (on.size(dim) - 1)
    stride = tensor.contiguous().stride()
    return DTensor.from_local(local, on, placements, shape=tensor.shape, stride=stride)


def whole(values):
    return map_arrays(lambda x: x.full_tensor() if isinstance(x, DTensor) else x, values)


def with_gradients(fn, *args):
    leaves = [x.requires_grad_() for x in arrays_in(args)]
    outputs = arrays_in(fn(*args))
    return outputs, torch.autograd.grad(outputs, leaves, [y.detach().cos() for y in outputs])


def agree(fn, oracle, args, placements, on=None):
    """Gives the results, the gradients, and the collectives that it took to get both."""
    feed = iter(each if isinstance(each, tuple) else (each,) for each in placements)
    given = map_arrays(lambda x: spread(x, *next(feed), on=on), args)
    with collectives() as counts:
        found = with_gradients(fn, *given)
    assert all(isinstance(x, DTensor) for x in arrays_in(found))
    assert_close(whole(found), with_gradients(oracle, *args), atol=1e-5, rtol=1e-4)
    return *found, counts


def placed(tensors):
    return [x.placements[0] for x in tensors]


# Each has only a kernel, `axes`, and a backward that is another such op.


def define(arrays):
    xp, library = {"numpy": np, "torch": torch}[arrays], opreg.Library(f"sharded_{arrays}")

    def op(schema, axes):
        def add(kernel):
            made = library.define(f"{kernel.__name__}{schema}", arrays=arrays, axes=axes)
            library.impl(made, "CPU")(kernel)
            return made

        return add

    def mean(x):
        return x.sum(-1)[..., None] / x.shape[-1]

    def weights(q, k):
        scores = xp.exp(q @ k.mT)
        return scores / scores.sum(-1)[..., None]

    @op("(Tensor x, Tensor w, float eps) -> Tensor", "... [d], [d] -> ... [d]")
    def rms(x, w, eps):
        SEEN.append(tuple(x.shape))
        return x * w / xp.sqrt(mean(x * x) + eps)

    @op(
        "(Tensor g, Tensor x, Tensor w, float eps) -> (Tensor, Tensor)",
        "... [d], ... [d], [d] -> ... [d], + [d]",
    )
    def rms_grad(g, x, w, eps):
        SEEN.append(tuple(g.shape))
        scale = 1 / xp.sqrt(mean(x * x) + eps)
        unit = x * scale
        return scale * (g * w - unit * mean(g * w * unit)), (g * unit).reshape(-1, len(w)).sum(0)

    qkv = "b h [s] [d], b h [t] [d], b h [t] [e]"

    @op("(Tensor q, Tensor k, Tensor v) -> Tensor", f"{qkv} -> b h [s] [e]")
    def attend(q, k, v):
        SEEN.append(tuple(q.shape))
        return weights(q, k) @ v

    @op(
        "(Tensor g, Tensor q, Tensor k, Tensor v) -> (Tensor, Tensor, Tensor)",
        f"b h [s] [e], {qkv} -> {qkv}",
    )
    def attend_grad(g, q, k, v):
        SEEN.append(tuple(q.shape))
        p, pull = weights(q, k), g @ v.mT
        scores = p * (pull - (p * pull).sum(-1)[..., None])
        return scores @ k, scores.mT @ q, p.mT @ g

    @library.impl(rms, "Autograd", saves=["x", "w"])
    def _(ctx, grad):
        return rms_grad(grad, ctx.inputs.x, ctx.inputs.w, ctx.inputs.eps)

    @library.impl(attend, "Autograd", saves=["q", "k", "v"])
    def _(ctx, grad):
        return attend_grad(grad, ctx.inputs.q, ctx.inputs.k, ctx.inputs.v)

    return rms, attend


RMS, ATTEND = {}, {}
for arrays in ("numpy", "torch"):
    RMS[arrays], ATTEND[arrays] = define(arrays)


def rms(x, w):
    return RMS["numpy"](x, w, 0.5)


def plain_rms(x, w):
    return torch.rms_norm(x, w.shape, w, 0.5)


def blocks(way, dims):
    """Both ops, for each of `dims` sharded and each kind of kernel, in one graph."""
    cases = list(itertools.product(dims, RMS))

    def fn(*groups):
        pairs = zip(cases, groups, strict=True)
        return [ATTEND[kind](RMS[kind](q, w, 0.5), k, v) for (_, kind), (q, k, v, w) in pairs]

    def oracle(*groups):
        attend = torch.nn.functional.scaled_dot_product_attention
        return [attend(plain_rms(q, w), k, v, scale=1) for q, k, v, w in groups]

    groups = [[*(torch.randn(4, 6, 2, 8) / 2 for _ in "qkv"), torch.randn(8)] for _ in cases]
    given = [each for dim, _ in cases for each in [S(dim)] * 3 + [R]]
    return agree(RUNNERS[way](fn), oracle, groups, given)


def batch_and_heads(way):
    ys, grads, counts = blocks(way, [0, 1])
    assert not counts, counts
    assert placed(ys) == [S(0), S(0), S(1), S(1)]
    assert placed(grads) == [each for y in ys for each in [*y.placements * 3, P]]
    assert collections.Counter(SEEN) == {(2, 6, 2, 8): 8, (4, 3, 2, 8): 8}


def an_axis_in_brackets(way):
    args = [torch.randn(2, 4), torch.randn(4)]
    _, _, counts = agree(RUNNERS[way](rms), plain_rms, args, [R, S(0)])
    assert counts["allgather"], counts
    assert SEEN == [(2, 4)] * 2


def placements_of_all_kinds(way):
    """Compiled, only those where the ranks differ."""
    fn, rank, strided = RUNNERS[way](rms), dist.get_rank(), _StridedShard(0, split_factor=2)
    for rows, given, result, shard in [
        (1, [S(0), R], S(0), None if rank else (1, 4)),
        (3, [S(0), R], S(0), (2 - rank, 4)),
        (4, [S(0), S(0)], S(0), (2, 4)),
        (4, [P, R], R, (4, 4)),
        (4, [S(0), P], S(0), (2, 4)),
        (4, [S(1), S(0)], R, (4, 4)),
        (8, [strided, R], strided, (4, 4)),
    ][: None if way == "eager" else 1]:
        SEEN.clear()
        torch.compiler.reset()
        ys, _, _ = agree(fn, plain_rms, [torch.randn(rows, 4), torch.randn(4)], given)
        assert (placed(ys), SEEN) == ([result], [shard] * 2 if shard else []), (given, SEEN)


def operands_that_differ():
    args = [torch.randn(2, 4, 3, 2) for _ in "qkv"]
    attend, oracle = ATTEND["numpy"], ATTEND["torch"]
    ys, _, counts = agree(attend, oracle, args, [R, S(1), R])
    assert placed(ys) == [S(1)] and not counts
    assert placed(agree(attend, oracle, args, [S(0), S(1), S(1)])[0]) == [S(1)]


def an_empty_shard_with_no_abstract_impl():
    op = opreg.define("sharded::twice(Tensor x) -> Tensor", axes="n [d] -> n [e]")
    op.impl("CPU")(lambda x: np.tile(x, 2))
    assert_close(whole(op(spread(x := torch.randn(1, 3), S(0)))), x.tile(2))


def meshes():
    args = [torch.randn(4, 3), torch.randn(3)]
    for shape in ((1, 2), (2, 1)):
        grid = dist.init_device_mesh("cpu", shape)
        ys, grads, counts = agree(rms, plain_rms, args, [(S(0), S(0)), (R, R)], grid)
        assert (ys[0].placements, grads[1].placements, counts) == ((S(0), S(0)), (P, P), {})
    alone = dist.DeviceMesh("cpu", [0])
    y = rms(*(distribute_tensor(x.detach(), alone, [R]) for x in args))
    assert y.shape == (4, 3) and y.to_local().numel() == (0 if dist.get_rank() else 12)


def dynamic_sizes():
    fn, w = compiled(rms, dynamic=True), torch.randn(4)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (6, 10):
            assert not agree(fn, plain_rms, [torch.randn(rows, 4), w], [S(0), R])[2]


@opreg.custom_op(
    "sharded::tile(Tensor[] xs, Tensor? bias, int[][] times, *, Tensor gain) -> Tensor[]",
    axes="n [d], [d], n -> n [e]",
)
def tile(xs, bias, times, *, gain):
    return [np.tile((x if bias is None else x + bias) * gain[:, None], times[0][0]) for x in xs]


@tile.impl("Abstract")
def _(xs, bias, times, *, gain):
    return [np.empty_like(x, shape=(len(x), x.shape[1] * times[0][0])) for x in xs]


def lists_keywords_and_numbers(way):
    """Compiled, this is the packed form."""
    x, gain = torch.randn(4, 3), torch.randn(4)
    for n, bias, mode in ((1, None, torch.no_grad), (2, x[0], torch.inference_mode)):
        fn = RUNNERS[way](lambda xs, bias, gain, n=n: tile(xs, bias, [[n]], gain=gain))
        torch.compiler.reset()
        with mode():
            xs = [spread(x, S(0)), spread(-x, R)]
            ys = fn(xs, bias if bias is None else spread(bias, S(0)), spread(gain, R))
            wanted = [((y + (0 if bias is None else bias)) * gain[:, None]) for y in (x, -x)]
            assert placed(ys) == [S(0)] * 2
            assert_close(whole(ys), [y.tile(n) for y in wanted])


def plain_rope(x, table):
    return x * table.cos() + x.flip(-1) * table.sin()


def writes(way):
    def on_a_copy(x, table):
        ops.rope_(x := x * 1, table)
        return x

    x, table = torch.randn(3, 4, 2), torch.randn(4, 2)
    cases = [[S(2), R], [S(0), R], [S(1), S(0)], [R, S(0)], [P, R]]
    for given in cases[: None if way == "eager" else 1]:
        torch.compiler.reset()
        target, turns = spread(x, given[0]), spread(table, given[1])
        with collectives() as counts:
            RUNNERS[way](ops.rope_)(target, turns)
        assert placed([target]) == given[:1] and bool(counts) == (given[0] not in (S(0), S(1)))
        assert_close(whole(target), plain_rope(x, table).detach())
        agree(RUNNERS[way](on_a_copy), plain_rope, [x, table], given)


def clipping(name, arrays, backward):
    op = opreg.define(f"sharded::{name}(Tensor x) -> Tensor", arrays=arrays, axes="... -> ...")
    op.impl("CPU")(lambda x: x * 1)
    op.impl("Autograd", saves=[])(backward)
    return op


def clip_by_parts(ctx, grad):
    clipped = torch.empty_like(grad)
    for row in range(len(grad)):
        clipped[row].copy_(grad[row] / grad.square().sum().sqrt())
    return clipped


CLIPS = [
    clipping("traced", "numpy", lambda ctx, g: g / np.sqrt(np.sum(g * g * np.ones(3, g.dtype)))),
    clipping("opaque", "numpy", lambda ctx, g: g / np.linalg.norm(np.frombuffer(g.tobytes(), "f"))),
    clipping("in_torch", "torch", lambda ctx, g: g * torch.ones(3) / g.square().sum().sqrt()),
    clipping("by_item", "torch", lambda ctx, g: g / g.square().sum().item() ** 0.5),
    clipping("by_memory", "torch", lambda ctx, g: g / float(np.linalg.norm(g.numpy()))),
    clipping("by_parts", "torch", clip_by_parts),
]


def backwards_that_need_the_whole(way):
    x = torch.randn(4, 3)
    fn = RUNNERS[way](lambda *xs: [op(x) for op, x in zip(CLIPS, xs, strict=True)])
    _, grads = with_gradients(fn, *[spread(x, S(0)) for _ in CLIPS])
    assert_close(whole(grads), [x.cos() / x.cos().norm()] * len(CLIPS))
    assert placed(grads[:3]) == [S(0), R, S(0)]


@opreg.custom_op(
    "sharded::double(Tensor(a!) out, Tensor x) -> ()", arrays="torch", axes="..., ... ->"
)
def double(out, x):
    out.copy_(2 * x)


def by_a_write(ctx, grad):
    double(out := torch.empty_like(grad), grad)
    return out.reshape_as(ctx.inputs.x) / 2


def a_backward_that_writes():
    op = clipping("by_a_write", "torch", by_a_write)
    _, grads, counts = agree(op, torch.clone, [torch.randn(4, 3)], [S(0)])
    assert placed(grads) == [S(0)] and not counts


def second_derivatives():
    def slope(op):
        return lambda x: torch.autograd.grad(op(x), x, x, create_graph=True)

    args = [torch.randn(4, 3)]
    agree(slope(ops.wave), slope(lambda x: 2 * x.sin()), args, [S(0)])


def under_torch_func():
    x, w = torch.randn(4, 2, 3), torch.randn(3)
    given = spread(x, S(0)), spread(w, R)
    for transform in (
        lambda op: torch.vmap(op, (1, None)),
        lambda op: torch.func.grad(lambda x, w: op(x, w).sin().sum()),
    ):
        assert_close(whole(transform(rms)(*given)), transform(plain_rms)(x, w))
    slope = torch.func.grad(lambda x: CLIPS[1](x).sum())
    assert_close(whole(slope(given[0])), torch.full_like(x, x.numel() ** -0.5))


ramp = opreg.define("sharded::ramp(Tensor x) -> Tensor")


@ramp.impl("Composite")
def _(x):
    y = x * np.arange(x.shape[1], dtype=x.dtype)
    y[0] = 1
    return y


@opreg.custom_op("sharded::tail", key="Composite", axes="... [d] -> ... [d]")
def tail(x: torch.Tensor) -> torch.Tensor:
    y = x * torch.arange(x.shape[-1])
    y[..., 1:] *= 3
    return y


def a_traced_composite(way):
    def oracle(x):
        return torch.cat([torch.ones(1, 3), x[1:] * torch.arange(3)])

    x = torch.randn(4, 3)
    agree(RUNNERS[way](ramp), oracle, [x], [S(0)])
    for placement in (S(0), S(1)):
        torch.compiler.reset()  # PyTorch fails on an uneven shard of a symbolic size.
        agree(RUNNERS[way](tail), tail.kernel("Composite"), [x], [placement])


@opreg.custom_op("sharded::noise(Tensor(a!) x) -> Tensor", effectful=True, axes="... -> ...")
def noise(x):
    SEEN.append(x.shape)
    x[...] = np.random.default_rng(dist.get_rank()).random(x.shape)
    return -x


def an_effect_runs_whole_and_the_ranks_agree(way):
    y = RUNNERS[way](noise)(x := spread(torch.zeros(4), S(0)))
    wanted = torch.tensor(np.random.default_rng(0).random(4)).float()
    assert_close([whole(x), y.to_local()], [wanted, -wanted])
    assert SEEN == [(4,)]


def a_users_rule_wins():
    op = clipping("overruled", "numpy", lambda ctx, grad: grad)
    x = spread(torch.randn(4, 2), S(0))
    assert placed([op(x)]) == [S(0)]
    register_sharding(torch.ops.sharded.overruled.default)(lambda x: [([S(1)], [S(1)])])
    assert placed([op(x)]) == [S(1)]
    agree(op, torch.clone, [torch.randn(4, 2)], [S(0)])
    torch.library.register_torch_dispatch(op.name, DTensor, lambda *call: -call[3][0])
    assert_close(whole(op(x)), -whole(x))


def refusals():
    x, w = torch.randn(4, 4), torch.randn(4)
    with pytest.raises(opreg.ShapeError, match=r"the axis d has size 4 in 'x', of shape \(4, 4\)"):
        rms(spread(x, S(0)), spread(w[:3], R))
    with pytest.raises(opreg.CallError, match="argument 'w' is a plain tensor"):
        rms(spread(x, S(0)), w)
    with implicit_replication():
        assert_close(whole(rms(spread(x, S(0)), w)), plain_rms(x, w))
    with pytest.raises(opreg.CallError, match="argument 'w' is on another mesh"):
        rms(spread(x, S(0)), spread(w, R, R, on=dist.init_device_mesh("cpu", (1, 2))))
    target = spread(x, S(1))
    with pytest.raises(opreg.UnsupportedError, match="overlaps another"):
        ops.rope_(target, target.view(4, 4))
    assert_close(whole(target), x)
    false = opreg.define("sharded::false(Tensor x) -> Tensor", axes="n -> n")
    false.impl("CPU")(lambda x: np.zeros(4))
    false.impl("Abstract")(lambda x: np.empty_like(x, float, shape=4))
    with pytest.raises(opreg.ResultError, match="axis n"):
        false(spread(w, S(0)))


def table_row(name, way):
    (row,) = [row for row in ops.ROWS if row.name == name]
    if row.op is ops.cube:
        ops.load_native()
    args = row.args()
    free = [S(0), R] if row.op._axes else [S(0)] * 3
    given = map_arrays(lambda x: spread(torch.tensor(x), free.pop(0)).requires_grad_(), args)

    def fn(*args):
        args = [x * 1 if i in row.written else x for i, x in enumerate(args)]
        results = row.op(*args)
        return [args[i] for i in row.written] or arrays_in(results)

    if name == "a view":
        with pytest.raises(Exception, match="returns a view"):
            RUNNERS[way](fn)(*given)
        return
    ops.LOG.clear()
    torch.compiler.reset()
    with collectives() as counts:
        found, wanted = RUNNERS[way](fn)(*given), row.outputs(*args)
    assert not (row.op._axes and counts)
    assert_close(whole(found), [*map(torch.tensor, wanted)])
    if not found:
        assert [("seen", args[0].tolist())] == ops.LOG
        return
    weights = ops.weights(wanted)
    seeds = [spread(torch.tensor(w), *y.placements) for w, y in zip(weights, found, strict=True)]
    if name == "a data-dependent size" and way != "eager":  # PyTorch compares the DTensors' shapes.
        with pytest.raises(GuardOnDataDependentSymNode):
            torch.autograd.grad(found, arrays_in(given), seeds)
        return
    grads = torch.autograd.grad(found, arrays_in(given), seeds)
    wanted = [torch.tensor(x).float() for x in row.gradients(args, weights)]
    assert_close(whole(grads), wanted, atol=1e-4, rtol=1e-4)


if __name__ == "__main__":
    serve(*sys.argv[1:])
