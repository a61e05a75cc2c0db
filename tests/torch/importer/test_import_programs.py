"""All of a program but its ATen ops: sizes, state, structure, opreg's own ops, and refusals."""

import collections
import dataclasses
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import opreg
from opreg.torch import from_exported
from tests.bridges import ops
from tests.torch.importer.harness import array, assert_close, decomposed, export

pytestmark = pytest.mark.peer

either_form = pytest.mark.parametrize(
    "form", [lambda p: p, lambda p: p.run_decompositions()], ids=["exported", "functional"]
)


def ones(*shape):
    return np.ones(shape, np.float32)


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


@pytest.mark.parametrize("form", [lambda p: p, reloaded], ids=["exported", "reloaded"])
def test_ranges_and_derived_sizes_are_guards(form):
    n = Dim("n", min=3, max=8)
    examples = torch.ones(9), torch.ones(4)
    graph = from_exported(
        form(export(lambda x, y: x[1::2] + y, *examples, dynamic=[{0: 2 * n + 1}, {0: n}]))
    )
    assert graph(ones(17), ones(8)).tolist() == [2] * 8
    for sizes in ((5, 2), (19, 9), (10, 4), (9, 5)):
        with pytest.raises(opreg.GuardError):
            graph(*map(ones, sizes))


@pytest.mark.parametrize("strict", [False, True])
def test_a_branch_on_a_size_is_a_guard(strict):
    def fn(batch):
        x = batch["x"][0]
        return x + 1 if x.shape[0] % 3 == 1 or x.shape[1] > 9 else x - 1

    sizes = [{"x": [{0: Dim.AUTO, 1: Dim.AUTO}]}]
    graph = from_exported(export(fn, {"x": [torch.ones(5, 2)]}, dynamic=sizes, strict=strict))
    assert not graph({"x": [ones(6, 3)]}).any()
    for shape in ((7, 3), (6, 10)):
        with pytest.raises(opreg.GuardError):
            graph({"x": [ones(*shape)]})


def test_numbers_among_the_inputs_and_results():
    def fn(x, count, scale, mode):
        return x.repeat(count) * scale, x.shape[0] + count, mode, None

    sizes = [{0: Dim.DYNAMIC}, Dim.DYNAMIC, None, None]
    graph = from_exported(export(fn, torch.ones(2), 3, 0.5, "fast", dynamic=sizes))
    assert_close(graph(ones(4), 5, 0.5, "fast"), fn(torch.ones(4), 5, 0.5, "fast"))
    with pytest.raises(opreg.GuardError, match=r"constant 0\.5"):
        graph(ones(4), 5, 0.25, "fast")


@either_form
def test_data_dependent_sizes_and_assertions(form):
    def fn(x, count):
        n = count.item()
        torch._check(n >= 2)
        torch._check(n <= 4)
        torch._assert_async(x.sum() < 50, "too large")
        return x[x > 0].repeat(n), x[:n]

    graph = from_exported(form(export(fn, torch.ones(5), torch.tensor(2))))
    for each in (graph, decomposed(graph)):
        for x in (torch.tensor([1.0, -1, 2, -2, 3]), -torch.ones(5)):
            assert_close(each(array(x), np.array(3)), fn(x, torch.tensor(3)))
        for x, count in ((ones(5), 5), (ones(5), 1), (ones(5) * 10, 3)):
            with pytest.raises(opreg.RequirementError):
                each(x, np.array(count))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.register_buffer("cache", torch.zeros(4, 3), persistent=False)
        self.offset = torch.arange(3.0)

    def forward(self, x, at, log):
        self.cache.index_copy_(0, at, self.norm(x).detach()[:1] + self.offset)
        log.view(-1)[1:] += self.cache.sum()
        return self.cache * self.norm.running_var + self.norm.num_batches_tracked


@either_form
def test_written_buffers_and_inputs(form):
    model, log = Stateful().train(), torch.zeros(2, 2)
    graph = from_exported(form(export(model, torch.randn(5, 3), torch.tensor([0]), log.clone())))
    ours = array(log)
    for step in range(3):  # The graph has state of its own, or each step would count twice.
        x, at = torch.randn(5, 3), torch.tensor([step])
        assert_close(graph(array(x), array(at), ours), model(x, at, log))
        assert_close(ours, log)
    state = dict(model.named_parameters()) | dict(model.named_buffers())
    names = [s.target for s in form(export(model, x, at, log)).graph_signature.input_specs]
    assert_close([p.numpy() for p in graph.parameters], [state[n] for n in names if n in state])


def test_a_cache_is_written_with_no_copy():
    def step(cache, at, row):
        cache.index_copy_(0, at, row)
        cache[0] += 1
        return cache.sum()

    graph = from_exported(export(step, torch.zeros(9, 2), torch.tensor([1]), torch.ones(1, 2)))
    assert graph.copies() == []
    assert graph(cache := ones(9, 2), np.array([4]), ones(1, 2) * 3) == cache.sum() == 24


def test_tied_parameters_are_one_and_views_of_a_buffer_stay_views():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
            self.second.weight = self.first.weight
            self.register_buffer("whole", torch.zeros(4))
            self.register_buffer("part", self.whole[1:3])

        def forward(self, x):
            self.whole.add_(1)
            return self.second(self.first(x)) + self.part

    model, x = Tied(), torch.ones(2)
    graph = from_exported(export(model, x))
    assert [p.shape for p in graph.parameters] == [(2, 2), (4,), (2,)]
    for _ in range(2):
        assert_close(graph(array(x)), model(x))


def test_a_result_shares_memory_only_where_pytorchs_does():
    graph = from_exported(export(lambda x: (x.clone(), x.flip(0), x[1:]), torch.ones(3)))
    results = graph(x := ones(3))
    assert [np.shares_memory(result, x) for result in results] == [False, False, True]


def test_no_grad_and_autocast_blocks():
    def fn(x):
        with torch.no_grad():
            scale, kept = x.sum(), x.clone()
        with torch.autocast("cpu", torch.bfloat16):
            low = F.linear(x, x[None])
        return x * scale * kept, low

    graph = from_exported(export(fn, torch.ones(2)))
    assert_close(graph(np.array([1, 2], np.float32)), fn(torch.tensor([1.0, 2])))
    x = opreg.tensor([1, 2], dtype=np.float32, requires_grad=True)
    assert opreg.grad([graph(x)[0].sum()], [x])[0].tolist() == [3, 6]


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Result:
    best: object
    rest: object
    unset: object = None


class Bag:
    def __init__(self, total):
        self.total = total


torch.export.register_dataclass(Result)
torch.utils._pytree.register_pytree_node(
    Bag,
    lambda bag: ([bag.total], ["total"]),
    lambda values, _: Bag(*values),
    flatten_with_keys_fn=lambda bag: (
        [(torch.utils._pytree.GetAttrKey("total"), bag.total)],
        ["total"],
    ),
)


def test_the_models_own_structure():
    class Model(nn.Module):
        def forward(self, pair, *, z, a):
            return Result((pair.left - pair.right).max(0), {"bag": Bag(z - a[0])})

    x = torch.tensor([1.0, 5])
    examples = {"z": x + 1, "a": [x + 2]}
    graph = from_exported(torch.export.export(Model(), (Pair(x, x + 3),), examples))
    for each in (graph, pickle.loads(pickle.dumps(graph))):
        result = each(a=[ones(2)], z=ones(2) * 3, pair=Pair(array(x), ones(2)))
        assert type(result) is Result
        assert (result.best.values, result.best.indices, result.unset) == (4, 1, None)
        assert result.rest["bag"]["total"].tolist() == [2, 2]


def test_a_saved_graph_runs_where_there_is_no_torch(tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.GELU(), nn.LayerNorm(4), nn.Linear(4, 2))
    graph = from_exported(export(model, torch.ones(2, 1, 6, 6), dynamic=[{0: Dim.DYNAMIC}]))
    graph.save(tmp_path / "model.opreg")
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "import numpy as np, opreg\n"
        "assert 'opreg._nn' not in sys.modules\n"
        "graph = opreg.Graph.load(sys.argv[1] + '/model.opreg')\n"
        "np.save(sys.argv[1] + '/result.npy', graph(np.ones((3, 1, 6, 6), np.float32)))\n"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path], check=True, cwd=Path(__file__).parents[3]
    )
    assert_close(np.load(tmp_path / "result.npy"), model(torch.ones(3, 1, 6, 6)))


@either_form
def test_opregs_own_ops_come_back_as_themselves(form):
    def fn(x, cache):
        ops.append(cache, ops.wave(x, 3.0), 1)
        return ops.scale_(cache.view(-1), cache.sum()) + 1

    sizes = [{0: Dim.DYNAMIC}, {1: Dim.DYNAMIC}]
    graph = from_exported(form(export(fn, torch.ones(3), torch.ones(2, 3), dynamic=sizes)))
    custom = [node.op.original for node in graph.nodes if node.op.name.startswith("table::")]
    assert custom == [ops.wave, ops.append, ops.scale_]
    tensors = torch.randn(5), torch.randn(2, 5)
    arrays = [array(tensor) for tensor in tensors]
    assert_close([graph(*arrays), arrays], [fn(*tensors), tensors])


@either_form
def test_effects_keep_their_order(form):
    seen = []
    with opreg.Library("imported") as library:
        note = library.define("note(Tensor x) -> ()")
        note.impl("CPU")(lambda x: seen.append(x.item()))

        def fn(x):
            note(x + 1)
            note(x + 2)
            return x * 2

        graph = from_exported(form(export(fn, torch.ones(1))))
        assert seen == []
        assert graph(ones(1)).tolist() == [2]
    assert seen == [2, 3]


def test_a_composite_op_of_pytorch_is_opened_on_the_layout_that_it_was_traced_with():
    def corner(x):
        picked = x.contiguous().as_strided([x.shape[0]], [x.shape[1]])
        return torch.addcmul(picked, x[:, 1], x[:, 0])

    with torch.library._scoped_library("theirs", "DEF") as library:
        library.define("corner(Tensor x) -> Tensor")
        library.impl("corner", corner, "CompositeImplicitAutograd")
        sizes = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
        program = export(lambda x: torch.ops.theirs.corner(x.t()), torch.ones(3, 4), dynamic=sizes)
        assert "theirs.corner" in str(program.graph)
        graph = from_exported(program)
    x = torch.randn(5, 6)
    assert_close(graph(array(x)), corner(x.t()))


def test_nodes_name_the_models_lines():
    class Model(nn.Module):
        def forward(self, x):
            return x.exp()

    (node,) = from_exported(export(Model(), torch.ones(2))).nodes
    assert node.source == f"{__file__}:{Model.forward.__code__.co_firstlineno + 1}"


def test_one_error_lists_every_unsupported_op():
    def fn(x):
        x = F.dropout(x + torch.rand(2, 2), 0.5) + torch.rand(2, 2)
        return (
            torch.fft.rfft(x).abs(),
            torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
            x.erfinv(),
        )

    with pytest.raises(opreg.UnsupportedError) as caught:
        from_exported(export(fn, torch.ones(2, 2)))
    lines = str(caught.value).splitlines()[1:-1]
    assert [line.partition(" (")[0].strip() for line in lines] == [
        "aten.dropout.default with train=True: export the model in eval mode",
        "aten.erfinv.default",
        "aten.fft_rfft.default",
        "aten.rand.default",
        "cond",
    ]
    assert "2 calls" in lines[3]


def test_what_is_no_program_or_has_no_weights_is_refused():
    with pytest.raises(opreg.CallError, match=r"torch\.export\.export"):
        from_exported(nn.ReLU())
    program = export(nn.Linear(2, 2, device="meta"), torch.ones(2, device="meta"))
    with pytest.raises(opreg.UnsupportedError, match="weight has no data"):
        from_exported(program)


def test_the_layers_refuse_what_does_not_fit():
    layers = opreg.ops.opreg
    for x in (ones(2, 3), opreg.abstract((2, 3), np.float32)):
        with pytest.raises(opreg.ShapeError, match=r"linear: weight must have shape \(4, 3\)"):
            layers.linear(x, ones(4, 2), None)
        with pytest.raises(opreg.ShapeError, match="kernel must fit"):
            layers.max_pool(x, [4], [1], [0], [1], False)
        with pytest.raises(opreg.CallError, match="integer positions"):
            layers.grouped_linear(x, ones(1, 4, 3), ones(1))
        with pytest.raises(opreg.CallError, match="does not take int32"):
            layers.softmax(x.astype(np.int32), 0)


def test_a_size_that_would_turn_a_written_copy_into_a_view_is_guarded():
    def seen(x):
        x.t().reshape(-1).add_(1)
        return x * 1

    def unseen(x):
        return (x * 2).t().reshape(-1).add_(1)

    guarded, free = (
        from_exported(export(fn, torch.ones(4, 3), dynamic=[{0: Dim("n")}]))
        for fn in (seen, unseen)
    )
    assert_close(guarded(ones(5, 3)), seen(torch.ones(5, 3)))
    with pytest.raises(opreg.GuardError):
        guarded(ones(1, 3))
    assert_close(free(ones(1, 3)), unseen(torch.ones(1, 3)))
