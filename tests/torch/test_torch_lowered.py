"""A Composite or a backward in NumPy runs as PyTorch's own ops, or else as one opaque call."""

import contextlib
import contextvars
import gc
import itertools
import re
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import opreg
import opreg.torch
from opreg.torch import _lowered

pytestmark = pytest.mark.peer

NAMES = (f"lowered{i}" for i in itertools.count())
EPS = 1e-6
RMS = "rms(Tensor x, Tensor w) -> Tensor"


@pytest.fixture
def define():
    torch.compiler.reset()
    torch.manual_seed(0)
    with opreg.Library(next(NAMES)) as library:

        def define(schema="f(Tensor x) -> Tensor", **impls):
            op = library.define(schema)
            for key, fn in impls.items():
                library.impl(op, key)(fn)
            return op

        yield define


@pytest.fixture
def traces(monkeypatch):
    """An entry for each time that a Composite is traced."""
    made, trace = [], _lowered.trace_composite
    monkeypatch.setattr(_lowered, "trace_composite", lambda *args: made.append(1) or trace(*args))
    return made


def rms(x, w, xp=np):
    return x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + EPS) * w


def in_torch(x, w):
    return rms(x, w, torch)


def inputs(*shape, dtype=torch.float32):
    return [torch.randn(each, dtype=dtype, requires_grad=True) for each in (shape, shape[-1:])]


def with_gradients(fn, *args):
    y = fn(*args)
    return y, *torch.autograd.grad(y.sin().sum(), [x for x in args if x.requires_grad])


class Compiled:
    """A function under `torch.compile`, with the ops of the graphs that a backend gets."""

    def __init__(self, fn, **options):
        self.graphs = []
        backend = aot_autograd(fw_compiler=self._note)
        self.fn = torch.compile(lambda *args: fn(*args), backend=backend, fullgraph=True, **options)

    def _note(self, module, examples):
        self.graphs.append(module.code)
        return torch._functorch.aot_autograd.make_boxed_func(module)

    def __call__(self, *args):
        return self.fn(*args)

    @property
    def opaque(self):
        """The ops that are not PyTorch's own."""
        assert self.graphs
        found = re.findall(r"torch\.ops\.(?:opreg|lowered)\w*\.(\w+)", " ".join(self.graphs))
        return set(found)


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.namespaces = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.namespaces.add(func.namespace)
        return func(*args, **(kwargs or {}))


def cube_backward(ctx, grad):
    return 3 * ctx.inputs.x**2 * grad


CUBE = {"CPU": lambda x: x**3, "Abstract": np.empty_like}


def test_inductor_gets_no_call_of_opreg(define):
    norm, cube = define(RMS, Composite=rms), define(**CUBE, Autograd=cube_backward)
    args = inputs(3, 8)
    fn = torch.compile(lambda x, w: cube(norm(x, w)), fullgraph=True)
    found, (forward, backward) = run_and_get_code(with_gradients, fn, *args)
    assert_close(found, with_gradients(lambda x, w: in_torch(x, w) ** 3, *args))
    calls = r"= torch\.ops\.((?:opreg|lowered)[\w.]+)\("
    assert re.findall(calls, forward) == [f"{cube.name.replace('::', '.')}.default"]
    assert not re.findall(calls, backward)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_composite_is_seen_and_counted_in_each_grad_mode(define, context):
    op = define("dense(Tensor x, Tensor w) -> Tensor", Composite=lambda x, w: np.tanh(x @ w))
    x, w, fn = torch.randn(3, 8), torch.randn(8, 5), Compiled(op)
    with context():
        with FlopCounterMode(display=False) as counter, Seen() as seen:
            y = op(x, w)
        assert_close([y, fn(x, w), op(x, w)], [torch.tanh(x @ w)] * 3)
    assert (counter.get_total_flops(), seen.namespaces, fn.opaque) == (240, {"aten"}, set())


def test_a_composite_takes_all_of_torch_func(define):
    op, (x, w) = define(RMS, Composite=rms), inputs(3, 4, dtype=torch.float64)

    def transformed(f):
        def loss(x):
            return f(x, w).sin().sum()

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), w)).tangent
        return [
            tangent,
            torch.func.jvp(f, (x, w), (x.cos(), w.sin())),
            torch.func.hessian(loss)(x),
            torch.vmap(torch.func.grad(loss))(x),
            torch.vmap(torch.vmap(f, (None, 0)), (1, None))(x.T, x),
            torch.func.functionalize(f)(x, w),
        ]

    assert_close(transformed(op), transformed(in_torch))
    per_sample = Compiled(torch.vmap(torch.func.grad(lambda x: op(x, w).sin().sum())))
    assert_close(per_sample(x.detach()), transformed(in_torch)[3])
    assert not per_sample.opaque and per_sample.graphs[0].count("sqrt.default") == 1


def test_a_composite_and_a_backward_run_on_meta(define):
    norm, cube = define(RMS, Composite=rms), define(**CUBE, Autograd=cube_backward)
    with torch.device("meta"):
        found = with_gradients(lambda x, w: cube(norm(x, w)), *inputs(3, 8))
    assert [(y.is_meta, y.shape) for y in found] == [(True, (3, 8)), (True, (3, 8)), (True, (8,))]


def test_a_composite_is_one_node_until_it_is_decomposed(define):
    op, through = define(RMS, Composite=rms), define(Composite=np.rint, Autograd=lambda c, g: g)

    class Model(torch.nn.Module):
        def forward(self, x, w):
            return through(op(x, w))

    def custom(program):
        return [n.target.name() for n in program.graph.nodes if "lowered" in str(n.target)]

    sizes = ({0: torch.export.Dim("batch")}, None)
    program = torch.export.export(Model(), (torch.ones(3, 4), torch.ones(4)), dynamic_shapes=sizes)
    decomposed = program.run_decompositions()
    assert (custom(program), custom(decomposed)) == ([op.name, through.name], [through.name])
    for rows in (1, 6):
        args = inputs(rows, 4)
        wanted = with_gradients(
            lambda x, w: (y := in_torch(x, w)) + (y.round() - y).detach(), *args
        )
        assert_close(with_gradients(decomposed.module(), *args), wanted)


def test_one_graph_serves_all_sizes(define):
    norm, cube = define(RMS, Composite=rms), define(**CUBE, Autograd=cube_backward)
    fn = Compiled(lambda x, w: cube(norm(x[1:], w)), dynamic=True)
    for shape in [(5, 7), (9, 3), (4, 11)]:
        args = inputs(*shape)
        wanted = with_gradients(lambda x, w: in_torch(x[1:], w) ** 3, *args)
        assert_close(with_gradients(fn, *args), wanted)
    assert (len(fn.graphs), fn.opaque) == (2, {"f"})


def test_a_loop_over_a_size_does_not_pin_what_the_abstract_impl_leaves_free(define):
    op = define(
        Composite=lambda x: np.stack([x[i] * i for i in range(len(x))]), Abstract=np.empty_like
    )
    fn = Compiled(op, dynamic=True)
    for size in (3, 4, 5):
        assert fn(torch.ones(size)).tolist() == list(range(size))
    assert len(fn.graphs) == 1


def test_varying_sizes_and_numbers_cost_few_traces(define, traces):
    op = define(
        "f(Tensor x, int at, float scale) -> Tensor", Composite=lambda x, at, scale: x[at:] * scale
    )
    for step in range(2, 60):
        x = torch.arange(2.0 * step)
        assert_close(op(x, step, 1 / step), x[step:] / step)
    assert len(traces) == 3
    assert op(torch.ones(3), 0, -0.0).signbit().all() and not op(x, 0, 0.0).signbit().any()


def test_a_composite_that_pins_each_number_stops_being_traced(define, traces):
    op = define("f(Tensor x, int n) -> Tensor", Composite=lambda x, n: x * len(range(n)))
    assert [op(torch.ones(()), n).item() for n in range(100)] == list(range(100))
    assert len(traces) < 40
    assert torch.func.grad(op)(torch.ones(()), 1000) == 1000


STATE = SimpleNamespace(scale=1.0, items=[1.0], array=np.ones(1, np.float32))
STATE.tensor = opreg.tensor(STATE.array)
READERS = {
    "attribute": (lambda: STATE.scale, lambda v: setattr(STATE, "scale", v)),
    "list": (lambda: STATE.items[0], lambda v: STATE.items.__setitem__(0, v)),
    "array": (lambda: STATE.array, lambda v: STATE.array.fill(v)),
    "Tensor": (lambda: STATE.tensor, lambda v: STATE.tensor.fill(v)),
}


@pytest.mark.parametrize("kind", READERS)
def test_a_change_in_what_a_composite_reads_is_followed(define, kind):
    read, put = READERS[kind]
    op = define(Composite=lambda x: x * read())
    fn, x = Compiled(op), torch.ones(1, requires_grad=True)
    for value in range(2, 14 if kind == "array" else 4):  # More than Dynamo would compile.
        put(float(value))
        for run in (fn, op):
            y = run(x)
            assert (y, torch.autograd.grad(y, x)[0]) == (value, value)
        assert value > 3 or not fn.opaque


def test_a_backward_follows_a_list_up_to_when_it_runs(define):
    scale = [1.0]
    op = define(**CUBE, Autograd=lambda ctx, grad: grad * scale[0])
    x = torch.ones(1, requires_grad=True)
    for run, value in itertools.product((op, Compiled(op)), (2.0, 3.0)):
        y = run(x)
        scale[0] = value
        assert torch.autograd.grad(y, x)[0] == value
    assert "opaque in a compiled graph, since it reads scale" in op.explain(x)


def test_a_compiled_backward_follows_a_plain_name(define):
    op = define(**CUBE, Autograd=lambda ctx, grad: grad * scale)
    fn, x = Compiled(op), torch.ones(1, requires_grad=True)
    for scale in (2.0, 3.0):
        assert torch.autograd.grad(fn(x), x)[0] == scale
    assert fn.opaque == {"f"}


def test_replacing_an_impl_reaches_compiled_code(define):
    inner = define("inner(Tensor x) -> Tensor", Composite=lambda x: x * 2)
    outer = define("outer(Tensor x) -> Tensor", Composite=lambda x: inner(x) + 1)
    cube = define(**CUBE, Autograd=lambda ctx, grad: outer(grad))
    forward, backward, x = Compiled(outer), Compiled(cube), torch.ones(1, requires_grad=True)

    def results():
        gradients = [torch.autograd.grad(fn(x), x)[0] for fn in (backward, cube)]
        return {y.item() for y in (forward(x.detach()), outer(x), *gradients)}

    assert results() == {3} and not forward.opaque and backward.opaque == {"f"}
    inner.impl("Composite", override=True)(lambda x: x * 3)
    assert results() == {4}
    inner.impl("CPU")(lambda x: x * 4)
    assert results() == {5}
    outer.impl("CPU")(lambda x: x * 9)
    assert results() == {9}


def test_the_caches_on_disk_tell_traces_apart(define):
    from torch._dynamo.utils import counters

    table = np.ones(2000, np.float32)
    op = define(**CUBE, Autograd=lambda ctx, grad: grad * inner(grad))
    inner = define("inner(Tensor x) -> Tensor", Composite=lambda x: x * 0 + frozen[1000])
    x = torch.ones(1, requires_grad=True)
    counters.clear()
    for value in (2, 3, 2):
        torch.compiler.reset()
        table[1000] = value
        frozen = np.frombuffer(table.tobytes(), np.float32)
        assert torch.autograd.grad(torch.compile(lambda x: op(x))(x), x)[0] == value
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def branching(x):
    return x * 2 if x.sum() > 0 else x * 3


def test_a_composite_that_branches_on_data_is_one_call(define):
    op = define(Composite=branching, Abstract=np.empty_like)
    fn = Compiled(op)
    for run, (sign, slope) in itertools.product((op, fn), [(1.0, 2), (-1.0, 3)]):
        x = torch.tensor([sign], requires_grad=True)
        assert (y := run(x), torch.autograd.grad(y, x)[0]) == (sign * slope, slope)
    assert fn.opaque == {"f", "backward"}
    assert torch.vmap(op)(torch.tensor([[1.0], [-1.0]])).tolist() == [[2], [-3]]
    assert op.explain(x).count("as one opaque call, since it needs the data of a tensor") == 2
    assert torch.vmap(torch.func.grad(op))(torch.tensor([1.0, -1.0])).tolist() == [2, 3]


def test_the_effects_of_python_happen_once_in_each_call(define, capsys):
    log, state, rng, x = [], SimpleNamespace(count=0), np.random.default_rng(0), torch.ones(1)

    def count(x):
        state.count += 1
        return x * state.count

    logs = define("logs(Tensor x) -> Tensor", Composite=lambda x: (log.append(1), x * 2)[1])
    prints = define("prints(Tensor x) -> Tensor", Composite=lambda x: (print("hi"), x * 2)[1])
    warns = define("warns(Tensor x) -> Tensor", Composite=lambda x: (warnings.warn("hm"), x)[1])  # noqa: B028
    counts = define("counts(Tensor x) -> Tensor", Composite=count)
    draws = define("draws(Tensor x) -> Tensor", Composite=lambda x: x * rng.random())
    for step, draw in enumerate(np.random.default_rng(0).random(3), 1):
        with pytest.warns(UserWarning, match="hm"):
            assert (logs(x), prints(x), warns(x), counts(x)) == (2, 2, 1, step)
        assert draws(x).item() == pytest.approx(draw)
        assert (len(log), capsys.readouterr().out) == (step, "hi\n")
    assert "since it draws from rng" in draws.explain(x)


def test_a_cache_that_fills_once_is_no_effect(define):
    cache = {}

    def cached(x):
        if "scale" not in cache:
            cache["scale"] = 2.0
        return x * cache["scale"]

    assert torch.func.grad(define(Composite=cached))(torch.ones(())) == 2


@pytest.mark.parametrize("compiles", [False, True])
def test_a_composite_that_writes(define, compiles):
    def append(cache, row, at):
        cache[at] += np.tanh(row)
        return cache.sum(axis=0)

    op = define("append(Tensor(a!) cache, Tensor row, SymInt at) -> Tensor", Composite=append)

    def step(append, cache, row):
        cache = cache * 2
        return append(cache[1:], row, 1) + cache.cos().sum()

    def by_torch(cache, row, at):
        cache[at] += row.tanh()
        return cache.sum(0)

    fn = Compiled(lambda *args: step(op, *args)) if compiles else lambda *args: step(op, *args)
    args = inputs(4, 3)
    assert_close(with_gradients(fn, *args), with_gradients(lambda *a: step(by_torch, *a), *args))
    assert not compiles or not fn.opaque
    caches, rows = torch.zeros(2, 4, 3), torch.ones(2, 3)
    torch.vmap(op, (0, 0, None))(caches, rows, 2)
    assert_close(caches.sum(1), rows.tanh())


@pytest.mark.parametrize("compiles", [False, True])
def test_a_custom_gradient_stays_beside_a_traced_forward(define, compiles):
    def round_in_place(x):
        x[...] = np.rint(x)

    pure = define(Composite=np.rint, Autograd=lambda ctx, grad: grad * 2)
    writes = define("g(Tensor(a!) x) -> ()", Composite=round_in_place, Autograd=lambda c, g: g * 3)

    def both(x):
        writes(y := x * 0.5)
        return y + pure(x)

    fn, x = Compiled(both) if compiles else both, torch.tensor([2.8], requires_grad=True)
    assert (y := fn(x), torch.autograd.grad(y, x)[0]) == (4, 3.5)
    assert not compiles or not fn.opaque
    assert torch.autograd.grad(torch.vmap(pure)(x), x)[0] == 2
    assert torch.func.jvp(both, (x,), (torch.ones(1),)) == (4, 3.5)


def test_a_jvp_impl_is_never_passed_over(define):
    op, x = define(Composite=np.rint, JVP=lambda ctx, tangent: tangent), torch.ones(1)
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(op(forward_ad.make_dual(x, x * 3))).tangent == 3


def test_a_traced_backward_has_second_derivatives(define):
    op = define(**CUBE, Autograd=cube_backward)
    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(op, x)
    y = op(x)
    with Seen() as seen:
        y.sum().backward()
    assert seen.namespaces == {"aten"}
    assert "traced to PyTorch's own ops" in op.explain(x)


def test_a_result_is_the_callers_to_write(define):
    x = torch.randn(3, requires_grad=True)
    y = define(Composite=np.tanh)(x).relu_()
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(x.tanh().relu().sum(), x))
    before = x.detach().clone()
    define("same(Tensor x) -> Tensor", Composite=lambda x: x[:])(x.detach()).zero_()
    ones = define("ones(Tensor x) -> Tensor", Composite=lambda x: np.ones(3))
    ones(x).zero_()
    assert torch.equal(x, before) and ones(x).tolist() == [1, 1, 1]


def test_dtypes_and_errors_stay_numpys(define):
    op = define("f(Tensor x, Tensor w) -> Tensor", Composite=lambda x, w: np.log(x @ w))
    x = torch.ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        assert op(x, x).dtype == torch.float32
    assert op(x, x.int()).dtype == torch.float64
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        op(x, -x)
    with pytest.raises(opreg.ShapeError):
        op(x, torch.ones(3))


def test_a_kernel_with_a_condition_keeps_its_calls(define):
    op = define(Composite=lambda x: x * 2)
    op.impl("CPU", when=lambda x: len(x) == 2)(lambda x: x * 3)
    for run in (op, Compiled(op, dynamic=True)):
        assert [run(torch.ones(n))[0] for n in (2, 3)] == [3, 2]


@pytest.mark.parametrize("size", [1, 5, 1000])
def test_a_table_in_a_composite_survives_decomposition(define, size):
    op = define(Composite=lambda x: x * np.linspace(-1, 0, size, dtype=np.float32))
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: op(x)})()
    program = torch.export.export(model, (torch.ones(size),)).run_decompositions()
    assert_close(program.module()(torch.ones(size)), torch.linspace(-1, 0, size))
    assert ("lowered" in program.graph_module.code) == (size == 1000)


@pytest.mark.parametrize("kernel", [{}, {"CPU": lambda x: x * x * 2}], ids=["alone", "kernel"])
def test_a_compiled_composite_has_the_gradient_of_its_own_forward(define, kernel):
    state = SimpleNamespace(factor=2.0)
    op = define(Composite=lambda x: x * x * state.factor, **kernel)
    fn, x = Compiled(op), torch.ones(1, requires_grad=True)
    first = fn(x)
    state.factor = 5.0
    assert [torch.autograd.grad(y, x)[0] for y in (fn(x), first)] == [10, 4]


def test_a_size_that_is_passed_for_a_float_is_one(define):
    op = define("f(Tensor x, float k) -> Tensor", Composite=lambda x, k: x * k)
    fn = Compiled(torch.vmap(lambda x: op(x, len(x))), dynamic=True)
    assert fn(torch.full((2, 3), 100, dtype=torch.int8))[0].tolist() == [300] * 3


def test_a_compiled_gradient_keeps_its_precision_under_autocast(define):
    op = define(Composite=lambda x: x @ x.T)
    fn, (x, _) = Compiled(op), inputs(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        y = fn(x)
    wanted = with_gradients(lambda x: x @ x.T, x)
    assert_close((y, *torch.autograd.grad(y.sin().sum(), x)), wanted)
    assert not fn.opaque


def test_a_removed_op_is_freed_with_its_traces():
    with opreg.Library(next(NAMES)) as library:
        op = library.define("f(Tensor x) -> Tensor")
        library.impl(op, "Composite")(lambda x: x * 2)
        assert torch.vmap(op)(torch.ones(1)) == 2
    reference = weakref.ref(op)
    del op, library
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("compiles", [False, True])
def test_an_impl_sees_the_callers_context_variables(define, compiles):
    scale = contextvars.ContextVar("scale", default=1.0)
    composite = define(Composite=lambda x: x * scale.get())
    kernel = define("g(Tensor x) -> Tensor", CPU=np.copy, Abstract=lambda x: np.empty_like(x))
    kernel.impl("Autograd")(lambda ctx, grad: grad * scale.get())

    def fn(x):
        return kernel(composite(x))

    run = torch.compile(fn, backend="aot_eager", fullgraph=True) if compiles else fn
    for value in (2.0, 3.0):
        scale.set(value)
        y = run(x := torch.ones((), requires_grad=True))
        assert (y.item(), torch.autograd.grad(y, x)[0].item()) == (value, value**2)


def jittered_cholesky(x):
    try:
        return np.linalg.cholesky(x)
    except np.linalg.LinAlgError:
        return np.linalg.cholesky(x + 2 * np.eye(2))


def clamped_lookup(x):
    with contextlib.suppress(IndexError):
        return x[(x[0] * 9).astype(int)]
    return -x


@pytest.mark.parametrize("fn", [jittered_cholesky, clamped_lookup])
def test_a_composite_that_catches_an_error_of_the_data_is_one_call(define, fn):
    op, x = define(Composite=fn), -torch.eye(2, dtype=torch.float64)
    assert_close(op(x).numpy(), fn(x.numpy()))
    assert "may catch an error" in op.explain(x)


def test_a_handler_beside_plain_arithmetic_is_traced(define):
    def composite(x):
        try:
            return (x * {}["scale"]).sum()
        except KeyError:
            return (x * 2).sum()

    assert "traced to PyTorch's own ops" in define(Composite=composite).explain(torch.ones(2))


def test_a_write_to_a_complex_value_has_a_gradient(define):
    def low_pass(x):
        spectrum = np.fft.rfft(x)
        spectrum[2:] = 0
        return np.fft.irfft(spectrum)

    x = torch.randn(6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(define(Composite=low_pass), x)
