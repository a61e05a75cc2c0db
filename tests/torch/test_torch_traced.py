"""Sizes, argument types and caches under torch.compile and torch.export."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim

import opreg
from opreg import custom_op
from opreg.torch._packed import replays as known
from tests.bridges.ops import append, positives, scale_, shift, wave
from tests.torch.torch_runners import RUNNERS, compiled, export

pytestmark = pytest.mark.peer

ROOT = Path(__file__).parents[2]
SEEN = []


@custom_op("traced::fold(Tensor x, Tensor y, int extra) -> Tensor", key="Composite")
def fold(x, y, extra):
    joined = np.concatenate([x + y, x[::2]])
    return np.concatenate([joined, opreg.numpy.ones((extra, x.shape[1]), dtype=x.dtype)])


@custom_op("traced::by_parity(Tensor x) -> Tensor", key="Composite")
def by_parity(x):
    return x[:2] if x.shape[0] % 2 else x[:3]


@custom_op("traced::pairs(Tensor x) -> (Tensor, Tensor, Tensor)")
def pairs(x):
    return x[x > 0], np.flatnonzero(x > 0), np.repeat(x[x > 0], 2)


@pairs.impl("Abstract")
def _(x):
    n = opreg.dynamic_size(max=x.shape[0])
    like = np.empty_like
    return like(x, shape=(n,)), like(x, np.int64, shape=(n,)), like(x, shape=(2 * n,))


@custom_op(
    "traced::kinds(Tensor self, Tensor[]? more, int[2] pad=1, *, ScalarType? dtype=long, "
    "Scalar from=2, str mode='a', float[]? steps=None, Any extra=None, Generator? rng=None, "
    "Device? device=None, bool flag=False) -> (Tensor, Tensor?, float, bool)"
)
def kinds(self, more, pad, **options):
    SEEN.append((more and len(more), pad, options))
    return self.astype(options["dtype"]), more[0] * 2 if more else None, 0.25, True


@kinds.impl("Abstract")
def _(self, more, pad, **options):
    return np.empty_like(self, options["dtype"]), more[0] if more else None, 0.0, False


@custom_op("traced::awkward(Tensor x) -> (Tensor, Tensor, Tensor, Tensor)")
def awkward(x):
    return x.T.copy().T, (x + 0)[::-1], np.append(x[0, :1], x)[1:].reshape(x.shape), x


@awkward.impl("Abstract")
def _(x):
    return tuple(np.empty_like(x) for _ in range(4))


@custom_op("traced::steps(int n, Device device) -> Tensor", key="Composite")
def steps(n, device):
    return opreg.numpy.arange(n)


@pytest.fixture(autouse=True)
def _fresh():
    SEEN.clear()
    torch.compiler.reset()


@pytest.fixture
def lib():
    with opreg.Library("scratch") as library:
        yield library


def test_sizes_are_not_pinned():
    def fn(x, y):
        return wave(fold(x, y, x.shape[1])).sum(1)

    shapes = ({0: Dim("n", min=3), 1: Dim("m", min=2)},) * 2
    examples = torch.ones(5, 3), torch.ones(5, 3)
    programs = [export(fn, examples, dynamic_shapes=shapes, strict=s) for s in (False, True)]
    fast = compiled(fn, dynamic=True)
    fast(torch.ones(7, 5, requires_grad=True), torch.ones(7, 5))
    for shape in [(5, 3), (8, 2), (4, 4)]:
        x, y = torch.randn(shape, requires_grad=True), torch.randn(shape)
        expected = 2 * torch.cat([x + y, x[::2], torch.ones(shape[1], shape[1])]).sin().sum(1)
        gradient = torch.autograd.grad(expected.sum(), x)
        for run in (fast, *[program.module() for program in programs]):
            with torch.compiler.set_stance("fail_on_recompile"):
                result = run(x, y)
            torch.testing.assert_close(result, expected)
            torch.testing.assert_close(torch.autograd.grad(result.sum(), x), gradient)


def test_a_position_is_not_pinned():
    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(lambda cache, row, at: append(cache, row, at), counter, dynamic=True)
    cache = torch.zeros(6, 2)
    for at in range(2, 6):
        fast(cache, torch.full((2,), at * 1.0), at)
    assert (cache[:, 0].tolist(), counter.frame_count) == ([0, 0, 2, 3, 4, 5], 1)


def test_a_branch_in_an_impl_is_a_guard():
    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(lambda x: by_parity(x) + 1, counter, dynamic=True)
    assert [len(fast(torch.ones(n))) for n in (5, 7, 6, 8, 9)] == [2, 2, 3, 3, 2]
    assert counter.frame_count == 2


@pytest.mark.parametrize("way", ["aot_eager", "export", "strict export"])
def test_sizes_from_data_flow_on(way):
    def fn(x):
        kept, places, twice = pairs(x)
        return positives(wave(kept * places)), twice

    for values in ([1.0, -1, 2, 0.5], [-1.0, -1, -1, -1], [-1.0, 1, -1, -1]):
        x = torch.tensor(values)
        torch.testing.assert_close(RUNNERS[way](fn)(x), fn(x))


def test_export_knows_the_bound_of_a_size_from_data():
    program = export(positives, [torch.ones(5)])
    assert [(r.lower, r.upper) for r in program.range_constraints.values()] == [(0, 5)]


@pytest.mark.parametrize("way", RUNNERS)
def test_arguments_and_results_of_every_kind(way):
    rng = np.random.default_rng(0)
    given = {"mode": "b", "steps": [0.5], "extra": {"k": (1, [None])}, "flag": True, "from": 1j}

    def fn(x):
        first = kinds(x, None)
        second = kinds(x, [x], (2, 3), dtype=torch.float64, rng=rng, device=x.device, **given)
        third = kinds(self=x, more=[], dtype=np.int8)
        return first[:2], second[0], second[1] * second[2], third[0]

    (first, nothing), second, product, third = RUNNERS[way](fn)(torch.ones(2))
    assert [t.dtype for t in (first, second, third)] == [torch.int64, torch.float64, torch.int8]
    assert (nothing, product.tolist()) == (None, [0.5, 0.5])
    defaults = dict.fromkeys(["steps", "extra", "rng", "device"]) | {"mode": "a", "flag": False}
    special = {"dtype": np.float64, "rng": rng, "device": opreg.Device("cpu")}
    assert (None, [1, 1], defaults | {"dtype": np.int64, "from": 2}) in SEEN
    assert (1, [2, 3], given | special) in SEEN


def test_inductor_gets_results_laid_out_as_it_expects():
    def fn(x, half):
        return [y * 2 for y in awkward(x)], steps(3, x.device) + 1, shift([half], half)[0] + 1

    x, half = torch.arange(6.0).reshape(2, 3), torch.full((2,), 3, dtype=torch.bfloat16)
    results, counted, shifted = compiled(fn, "inductor")(x, half)
    torch.testing.assert_close(results, [x * 2, x.flip(0) * 2, x * 2, x * 2])
    assert (counted.tolist(), shifted.tolist(), shifted.dtype) == ([1, 2, 3], [13, 13], half.dtype)
    assert x.flatten().tolist() == [0, 1, 2, 3, 4, 5]


def test_a_dtype_that_the_fake_denies_is_refused(lib):
    widen = lib.define("widen(Tensor x) -> Tensor")
    lib.impl("widen", "CPU")(lambda x: x * np.float64(2))
    lib.impl("widen", "Abstract")(lambda x: np.empty_like(x))
    with pytest.raises(opreg.ResultError, match=r"returned float64\[\d\], but .* told float32"):
        compiled(lambda x: widen(x) + 1)(torch.ones(2))


def test_a_missing_abstract_impl_is_named(lib):
    bare = lib.define("bare(Tensor x) -> Tensor")
    lib.impl("bare", "CPU")(lambda x: x + 1)
    for way in ("aot_eager", "export"):
        with pytest.raises(Exception, match="scratch::bare has no Abstract impl"):
            RUNNERS[way](lambda x: bare(x))(torch.ones(2))


def test_ops_by_name_as_attributes_and_by_themselves():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.op = wave

        def forward(self, x):
            return self.op(x) + opreg.ops.table.wave(x) + opreg.ops["table::wave"](x, scale=1)

    x = torch.randn(3)
    torch.testing.assert_close(compiled(Layer())(x), 5 * x.sin())
    torch.testing.assert_close(compiled(wave)(x), 2 * x.sin())
    form = scale_.functional
    torch.testing.assert_close(compiled(lambda x: form(x, x))(x), x * x)


def test_numpy_calls_in_compiled_code_reach_the_real_kernel():
    @torch.compile(backend="aot_eager")
    def fn(x, array):
        total = x
        for _ in range(2):  # A break in a loop makes Dynamo give up this frame.
            total = total + torch.from_numpy(wave(array)) + kinds(x, None)[0]
        return total + torch.from_numpy(steps(2, "cpu"))

    assert fn(torch.ones(2), np.zeros(2)).tolist() == [3, 4]


def test_meta_tensors_and_other_tracers():
    from torch.fx.experimental.proxy_tensor import make_fx

    meta = fold(torch.empty(4, 2, device="meta"), torch.empty(4, 2, device="meta"), 1)
    assert (meta.shape, meta.is_meta) == ((7, 2), True)
    with pytest.raises(opreg.UnsupportedError, match="size depends on data"):
        positives(meta)
    x, y = torch.zeros(2, 3), torch.randn(2, 3)
    for traced in (make_fx(lambda x: wave(x))(x), torch.func.functionalize(wave), torch.vmap(wave)):
        torch.testing.assert_close(traced(y), 2 * y.sin())


def test_compiled_code_follows_overrides(lib):
    op = lib.define("changing(Tensor x) -> Tensor")
    lib.impl("changing", "CPU")(lambda x: x * 2)
    lib.impl("changing", "Abstract")(lambda x: np.empty_like(x))
    lib.impl("changing", "Autograd", saves=[])(lambda ctx, grad: 2 * grad)
    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(lambda x: op(x) + 1, counter)

    def run():
        x = torch.full((2,), 5.0, requires_grad=True)
        y = fast(x)
        y.sum().backward()
        return y.tolist(), x.grad.tolist()

    assert run() == ([11, 11], [2, 2])
    with opreg.Library("scratch") as over:
        over.impl("changing", "CPU", override=True)(lambda x: x * 3)
        assert (run(), counter.frame_count) == (([16, 16], [2, 2]), 1)
        over.impl("changing", "Autograd", override=True)(lambda ctx, grad: grad * ctx.inputs.x)
        assert run() == ([16, 16], [5, 5])
    assert run() == ([11, 11], [2, 2])


MODULE = """
import numpy as np
import opreg

DTYPE = np.{dtype}

@opreg.custom_op("reloaded::op(Tensor x{more}) -> Tensor")
def op(x, *rest):
    return (x * {factor}).astype(DTYPE)

def like(x):
    return np.empty_like(x, DTYPE)

@op.impl("Abstract")
def _(x, *rest):
    return like(x)

@op.impl("Autograd")
def _(ctx, grad):
    return {factor} * grad
"""


def test_torchs_disk_cache_hides_no_reload(tmp_path, monkeypatch):
    from torch._dynamo.utils import counters

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(factor, dtype="float32", more=""):
        source = MODULE.format(factor=factor, dtype=dtype, more=more)
        (tmp_path / "reloaded_ops.py").write_text(source)
        importlib.invalidate_caches()
        module = importlib.reload(importlib.import_module("reloaded_ops"))
        torch.compiler.reset()  # Only the disk remembers, as in a new process.
        counters.clear()
        x = torch.ones(2, requires_grad=True)
        y = compiled(lambda x: module.op(x), "inductor")(x)
        y.backward(torch.ones_like(y))
        return (
            y[0].item(),
            y.dtype,
            x.grad[0].item(),
            counters["aot_autograd"]["autograd_cache_hit"],
        )

    assert run(2) == (2, torch.float32, 2, 0)
    assert run(3) == (3, torch.float32, 3, 0)  # The backward is built in.
    assert run(2) == (2, torch.float32, 2, 1)
    assert run(4, "float64") == (4, torch.float64, 4, 0)
    assert run(5, "float64", ", int n=0") == (5, torch.float64, 5, 0)


def step(cache, x):
    append(cache, wave(x), 1)
    return shift([cache], None)[0]


def test_a_saved_program_loads_in_another_process(tmp_path):
    torch.export.save(export(step, [torch.zeros(2, 1), torch.ones(1)]), tmp_path / "step.pt2")
    script = (
        "import sys, torch, opreg.torch, tests.bridges.ops\n"
        "module = torch.export.load(sys.argv[1]).module()\n"
        "print(module(torch.ones(2, 1), torch.tensor([torch.pi / 2])).tolist())"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "step.pt2"],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == "[[1.0], [4.0]]", done.stderr


def test_a_node_leads_back_to_its_op():
    program = export(step, [torch.zeros(2, 1), torch.ones(1)])

    def replays(program):
        return [replay for node in program.graph.nodes if (replay := known.get(node.target))]

    cache, row = opreg.tensor([[0.0], [0.0]]), opreg.tensor([7.0])
    graph = opreg.torch.from_exported(program.run_decompositions())
    assert [node.op.original for node in graph.nodes if not node.op.original._builtin] == [
        *(wave, append, shift)
    ]
    _, writing, _ = replays(program)
    assert (writing(cache, row, 0), cache.tolist()) == (None, [[7], [0]])
