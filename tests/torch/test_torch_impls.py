"""Impls in torch, for every key, on torch tensors and on opreg's own values."""

import subprocess
import sys
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import opreg
import opreg.jax
from opreg import custom_op
from tests.torch.torch_runners import RUNNERS, compiled

pytestmark = pytest.mark.peer

SEEN = []


@custom_op("intorch::gate(Tensor x, Tensor y, float k=2.0) -> Tensor", arrays="torch")
def gate(x, y, k):
    SEEN.append((x, y))
    return k * torch.sin(x) * y


@gate.impl_abstract
def _(x, y, k):
    return torch.empty_like(x)


@gate.impl("Autograd", saves=["x", "y"])
def _(ctx, grad):
    x, y, k = ctx.inputs.x, ctx.inputs.y, ctx.inputs.k
    return k * grad * torch.cos(x) * y, k * grad * torch.sin(x) if ctx.needs_grad.y else None


@custom_op("intorch::scale_", mutates_args=["x"])
def scale_(x: torch.Tensor, by: torch.Tensor) -> None:
    x.mul_(by)


@scale_.impl("Autograd", saves=["x", "by"])
def _(ctx, grad):
    return grad * ctx.inputs.by, grad * ctx.inputs.x


@custom_op("intorch::soft(Tensor x) -> Tensor", key="Composite", arrays="torch")
def soft(x):
    return torch.nn.functional.softplus(x) * x


@custom_op("intorch::raw(Tensor x) -> Tensor", arrays="torch")
def raw(x):
    return x * x


@raw.impl_abstract
def _(x):
    return torch.empty_like(x)


@raw.impl("Autograd")
def _(ctx, grad):
    """It reads memory, as a Triton kernel does."""
    return torch.from_numpy(2 * grad.detach().numpy() * ctx.inputs.x.detach().numpy())


@custom_op("intorch::positives(Tensor x) -> (Tensor, Tensor)", arrays="torch")
def positives(x):
    return x[x > 0], torch.cat([x, x[1:]])


@positives.impl_abstract
def _(x):
    count = torch.library.get_ctx().new_dynamic_size()
    return x.new_empty(count), x.new_empty(2 * x.shape[0] - 1)


@custom_op("intorch::noise(Tensor x, Generator? rng=None) -> Tensor", arrays="torch")
def noise(x, rng):
    return x + torch.rand(x.shape, generator=rng)


@noise.impl_abstract
def _(x, rng):
    return torch.empty_like(x)


@pytest.fixture(autouse=True)
def _fresh():
    SEEN.clear()
    torch.compiler.reset()


@pytest.fixture
def lib():
    with opreg.Library("scratch") as library:
        yield library


def define(lib, schema, **impls):
    op = lib.define(schema, arrays="torch")
    for key, fn in impls.items():
        lib.impl(op, key)(fn)
    return op


def like(x, *_):
    return torch.empty_like(x)


X, Y = np.array([0.5, -1.0, 2.0]), np.array([1.5, 2.0, -0.5])
# Each op with its value and its gradients, by hand.
CASES = {
    "gate": (gate, (X, Y), 2 * np.sin(X) * Y, (2 * np.cos(X) * Y, 2 * np.sin(X))),
    "scale_": (lambda x, y: (z := x * 1, scale_(z, y))[0], (X, Y), X * Y, (Y, X)),
    "soft": (soft, (X,), np.logaddexp(0, X) * X, (np.logaddexp(0, X) + X / (1 + np.exp(-X)),)),
    "raw": (raw, (X,), X * X, (2 * X,)),
}


def all_cases(*inputs):
    feed = iter(inputs)
    return [fn(*[next(feed) for _ in range(count)]) for fn, count in FUNCTIONS]


FUNCTIONS = [(fn, len(args)) for fn, args, *_ in CASES.values()]
INPUTS = [x for _, args, *_ in CASES.values() for x in args]
VALUES = [value for *_, value, _ in CASES.values()]
GRADIENTS = [gradient for *_, found in CASES.values() for gradient in found]


@pytest.mark.parametrize("way", [way for way in RUNNERS if "decomposed" not in way])
def test_values_and_gradients_in_pytorch(way):
    inputs = [torch.tensor(x, requires_grad=True) for x in INPUTS]
    outputs = RUNNERS[way](all_cases)(*inputs)
    np.testing.assert_allclose([y.detach() for y in outputs], VALUES)
    np.testing.assert_allclose(torch.autograd.grad(sum(outputs).sum(), inputs), GRADIENTS)


def loss_gradients(*inputs):
    inputs = [opreg.numpy.asarray(x) for x in inputs]
    return opreg.vjp(lambda *xs: sum(all_cases(*xs)).sum(), *inputs)[1](np.float64(1))


WAYS = {
    "eager": lambda fn: fn,
    "graph": lambda fn: opreg.capture(fn)(*INPUTS),
    "dynamic graph": lambda fn: opreg.capture(fn, dynamic=True)(*[np.tile(x, 2) for x in INPUTS]),
    "compile": opreg.compile,
}


@pytest.mark.parametrize("way", WAYS)
def test_values_and_gradients_on_numpy_arrays(way):
    outputs = WAYS[way](all_cases)(*INPUTS)
    assert {type(y) for y in outputs} == {np.ndarray}
    np.testing.assert_allclose(outputs, VALUES)
    np.testing.assert_allclose(WAYS[way](loss_gradients)(*INPUTS), GRADIENTS)


def test_a_graph_with_a_backward_is_saved_and_compiled_once(tmp_path, captures):
    opreg.capture(loss_gradients)(*INPUTS).save(tmp_path / "joint.opreg")
    np.testing.assert_allclose(opreg.Graph.load(tmp_path / "joint.opreg")(*INPUTS), GRADIENTS)
    fast = opreg.compile(all_cases)
    for _ in range(3):
        fast(*INPUTS)
    assert len(captures) == 1


@pytest.mark.parametrize("name", ["gate", "soft", "raw"])
def test_under_jax(name):
    op, args, value, gradients = CASES[name]
    fn, args = opreg.jax.wrap(op), [x.astype(np.float32) for x in args]
    np.testing.assert_allclose(jax.jit(fn)(*args), value, rtol=1e-5)
    found = jax.jit(jax.grad(lambda xs: fn(*xs).sum()))(args)
    np.testing.assert_allclose(found, gradients, rtol=1e-5)


@pytest.mark.parametrize("name", ["gate", "scale_", "soft"])
def test_the_defaults_of_jvp_and_vmap_and_second_derivatives(name):
    fn, args, value, gradients = CASES[name]
    _, tangent = opreg.jvp(fn, args, [np.ones(3)] * len(args))
    np.testing.assert_allclose(tangent, sum(gradients))
    np.testing.assert_allclose(opreg.vmap(fn)(*[np.stack([x, x]) for x in args]), [value] * 2)
    inputs = [torch.tensor(x, requires_grad=True) for x in args]
    assert torch.autograd.gradgradcheck(fn, inputs)
    ours = [opreg.tensor(x, requires_grad=True) for x in args]
    slope = opreg.grad(fn(*ours).sum(), ours, create_graph=True)[0]
    theirs = torch.autograd.grad(fn(*inputs).sum(), inputs, create_graph=True)[0]
    expected = torch.autograd.grad(theirs.sum(), inputs[-1])[0]
    np.testing.assert_allclose(opreg.grad(slope.sum(), ours[-1:])[0], expected)


def test_a_backward_that_reads_memory_has_no_second_derivative():
    x = torch.ones(2, requires_grad=True)
    (slope,) = torch.autograd.grad((raw(x) + x * x).sum(), x, create_graph=True)
    assert slope.tolist() == [4, 4]
    with pytest.raises(opreg.GradientError, match="intorch::raw reads its tensors' memory"):
        slope.sum().backward()
    x = opreg.tensor([1.0], requires_grad=True)
    (slope,) = opreg.grad(raw(x).sum(), [x], create_graph=True)
    with pytest.raises(opreg.GradientError, match="intorch::raw reads its tensors' memory"):
        slope.sum().backward()


def test_jvp_and_vmap_impls(lib):
    def vmap(ctx, x, y):
        SEEN.append((ctx.size, ctx.batched.x, ctx.batched.y, type(x)))
        return x * y

    def jvp(ctx, dx, dy):
        return 10 * (dx * ctx.inputs.y + dy * ctx.inputs.x)

    op = define(
        lib, "mul(Tensor x, Tensor y) -> Tensor", Default=torch.mul, Fake=like, Vmap=vmap, JVP=jvp
    )
    batch = np.stack([X, 2 * X], axis=1)
    mapped = opreg.vmap(op, (1, None))
    for found in (
        mapped(batch, Y),
        opreg.capture(mapped)(batch, Y)(batch, Y),
        torch.vmap(op, (1, None))(torch.tensor(batch), torch.tensor(Y)),
    ):
        np.testing.assert_allclose(found, batch.T * Y)
    assert [(2, True, False, torch.Tensor)] * 3 == SEEN
    np.testing.assert_allclose(opreg.jvp(op, (X, Y), (Y, X))[1], 10 * (Y * Y + X * X))


def test_a_vmap_impl_that_writes(lib):
    def add(x, y):
        x.add_(y)

    op = define(lib, "add_(Tensor(a!) x, Tensor y) -> ()", Default=add)
    lib.impl(op, "Vmap")(lambda ctx, x, y: (SEEN.append(x.shape), add(x, y))[1])
    for vmap, make in ((opreg.vmap, np.ones), (torch.vmap, torch.ones)):
        x = make((2, 3))
        vmap(lambda x, y: (op(x, y), y)[1])(x, make((2, 3)))
        assert x.tolist() == [[2] * 3] * 2
    assert SEEN == [(2, 3)] * 2


def test_the_kernel_gets_the_very_tensors_or_the_arrays_memory():
    x, y = torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(2))
    gate(x, y)
    with torch.no_grad(), opreg.profile():
        gate(x, y=y)
    assert [(a is x, b is y) for a, b in SEEN] == [(True, True)] * 2
    array = np.ones((4, 6), ml_dtypes.bfloat16)[1:, ::2].T
    result = gate(array, np.broadcast_to(array[:1], array.shape))
    assert (SEEN[-1][0].data_ptr(), SEEN[-1][0].stride()) == (array.ctypes.data, (2, 6))
    assert (result.dtype, float(result[0, 0])) == (array.dtype, pytest.approx(1.68, abs=0.01))


def test_arrays_that_torch_cannot_hold_are_copied_and_written_back():
    x = np.arange(3.0)
    scale_(x[::-1], np.array([1, 10, 100], ">f8"))
    assert x.tolist() == [0, 10, 2]


def test_the_order_of_kernels(lib):
    op = lib.define("which(Tensor x) -> Tensor")
    lib.impl(op, "Composite")(lambda x: x + 4)

    def both(n):
        found = op(np.zeros(n))[0], op(torch.zeros(n))[0].item()
        assert found[0] == found[1]
        return found[0]

    assert both(1) == 4
    lib.impl(op, "Default")(lambda x: x.add(3))
    assert both(1) == 3
    lib.impl(op, "CPU", when=lambda x: x.size == 2)(lambda x: np.add(x, 2))
    lib.impl(op, "CPU", when=lambda x: x.numel() == 3, arrays="torch")(lambda x: x.add(1))
    assert [both(n) for n in (1, 2, 3)] == [3, 2, 1]
    assert "runs the Default kernel" in op.explain(torch.zeros(1))
    assert "runs the Default kernel" in op.explain(np.zeros(1))
    lib.impl(op, "CPU")(lambda x: x + 0)
    assert (both(1), op.kernel("Default")(torch.zeros(())).item()) == (0, 3)


def test_an_impl_takes_the_arrays_of_an_op_that_comes_later(lib):
    lib.impl("later", "CPU", contiguous=True)(lambda x: x.view(-1) + 1)
    op = lib.define("later(Tensor x) -> Tensor", arrays=" Torch")
    lib.impl(op, "Abstract", arrays="numpy")(lambda x: np.empty(x.size, x.dtype))
    x = np.arange(4.0).reshape(2, 2).T
    assert op(x).tolist() == compiled(op)(torch.tensor(x)).tolist() == [1, 3, 2, 4]


def test_hints_give_the_schema_and_the_arrays(lib):
    @custom_op("intorch::hinted", override=True)
    def hinted(
        xs: list[torch.Tensor],
        mask: torch.Tensor | None = None,
        *,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | None = None,
        rng: torch.Generator | None = None,
    ) -> torch.Tensor:
        SEEN.append((dtype, device))
        return torch.stack(xs).to(dtype)

    assert str(hinted.schema) == (
        "intorch::hinted(Tensor[] xs, Tensor? mask=None, *, ScalarType dtype=bfloat16, "
        "Device? device=None, Generator? rng=None) -> Tensor"
    )
    assert hinted([X]).dtype == ml_dtypes.bfloat16
    assert hinted([torch.ones(1)], dtype="int8", device="cpu").dtype == torch.int8
    assert [(torch.bfloat16, None), (torch.int8, torch.device("cpu"))] == SEEN

    def either(x: "np.ndarray | torch.Tensor"):
        return np.negative(x)

    def written_out(x: "torch.Tensor"):
        return x.neg()

    for kernel in (either, written_out):
        op = custom_op("intorch::negated(Tensor x) -> Tensor", override=True)(kernel)
        assert op(X).tolist() == op(torch.tensor(X)).tolist() == (-X).tolist()


def test_a_call_with_no_array_gives_torch_tensors_but_in_opreg_s_graphs(lib):
    def steps(n):
        return torch.arange(n, dtype=torch.int32)

    op = define(lib, "steps(int n) -> Tensor", Default=steps, Fake=steps)
    assert type(op(2)) is type(compiled(lambda: op(2))()) is torch.Tensor
    result = opreg.capture(lambda x: x + op(3))(X)(X)
    assert (type(result), result.tolist()) == (np.ndarray, [0.5, 0, 4])
    assert jax.jit(lambda: opreg.jax.wrap(op)(2))().tolist() == [0, 1]


def test_a_fake_may_ask_about_a_symbolic_float(lib):
    def fake(x, t):
        return x.new_empty(1 if t < 0 else 2)

    op = define(lib, "signed(Tensor x, float t) -> Tensor", Default=fake, Fake=fake)
    graph = opreg.capture(lambda x, t: op(x, t), dynamic=True)(X, 2.0)
    assert graph(X, 0.5).shape == (2,)
    with pytest.raises(opreg.GuardError, match="t >= 0"):
        graph(X, -1.0)


def test_a_backward_that_is_not_linear_gives_no_tangent(lib):
    op = define(lib, "clipped(Tensor x) -> Tensor", Default=torch.clone, Fake=torch.empty_like)
    lib.impl(op, "Autograd")(lambda ctx, grad: grad.clamp(-1, 1))
    with pytest.raises(opreg.GradientError, match="must be linear"):
        opreg.jvp(op, (X,), (Y,))


def test_a_fake_keeps_opreg_s_sizes_symbolic(lib):
    graph = opreg.capture(positives, dynamic=True)(np.ones(4))
    for x in (X, np.ones(1), np.ones(7)):
        kept, joined = graph(x)
        assert (kept.tolist(), len(joined)) == (x[x > 0].tolist(), 2 * len(x) - 1)
    assert str(positives(opreg.abstract(["n"], "float32"))[1].shape) == "(2*n - 1,)"

    def fake(x, y):
        torch._check(x.shape[0] == y.shape[0])
        return x.new_empty(2 if x.shape[0] % 2 else 1)

    op = define(
        lib,
        "by_parity(Tensor x, Tensor y) -> Tensor",
        Default=lambda x, y: x.new_ones(2 if len(x) % 2 else 1),
        Abstract=fake,
    )
    graph = opreg.capture(op, dynamic=True)(X, Y)
    assert graph(np.ones(5), np.ones(5)).shape == (2,)
    for sizes in ((4, 4), (5, 3)):
        with pytest.raises(opreg.GuardError):
            graph(*map(np.ones, sizes))


@pytest.mark.parametrize("way", RUNNERS)
def test_generators(way):
    rng = torch.Generator().manual_seed(1)
    torch.manual_seed(2)
    found = RUNNERS[way](lambda x: (noise(x, rng), noise(x), noise(x, None)))(torch.zeros(2))
    torch.manual_seed(2)
    expected = torch.rand(2, generator=torch.Generator().manual_seed(1))
    torch.testing.assert_close(found, (expected, torch.rand(2), torch.rand(2)))


def test_a_generator_is_of_the_impl_s_kind(lib):
    drawn = noise(np.zeros(2, np.float32), torch.Generator().manual_seed(1))
    assert drawn.tolist() == torch.rand(2, generator=torch.Generator().manual_seed(1)).tolist()
    required = define(
        lib, "draw(Tensor x, Generator rng) -> Tensor", Default=noise.kernel("Default")
    )
    assert required(torch.zeros(2), None).shape == required(np.zeros(2), None).shape == (2,)
    in_numpy = lib.define("draw_in_numpy(Tensor x, Generator rng) -> Tensor")
    lib.impl(in_numpy, "CPU")(lambda x, rng: x + rng.random())
    for x in (np.zeros(2), torch.zeros(2)):
        for op, rng in ((noise, np.random.default_rng()), (in_numpy, torch.Generator())):
            with pytest.raises(opreg.CallError, match='arrays="torch"'):
                op(x, rng)


def test_a_kernel_is_opaque_to_the_tape_and_to_autocast(lib):
    weight = torch.ones(2, 2, requires_grad=True)
    op = define(lib, "project(Tensor x) -> Tensor", Default=lambda x: x @ weight, Fake=like)
    for run in (op, compiled(op), torch.ops.scratch.project):
        with torch.autocast("cpu"):
            y = run(torch.ones(2, 2))
            assert torch.is_autocast_enabled("cpu")
        assert (y.dtype, y.requires_grad, torch.is_grad_enabled()) == (torch.float32, False, True)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        op(torch.ones(3, 3))
    assert torch.is_grad_enabled()


def test_flags_are_resolved_and_aliases_copied(lib):
    op = define(lib, "read(Tensor x) -> Tensor", Default=lambda x: torch.from_numpy(x.numpy()))
    z = torch.tensor([1 + 2j])
    assert [op(x).tolist() for x in (z.conj(), z.conj().imag)] == [[1 - 2j], [-2]]
    twice = define(lib, "twice(Tensor x) -> (Tensor, Tensor)", Default=lambda x: (x[:1], x[:1]))
    for x in (torch.ones(2), np.ones(2)):
        for y in (op(x), *twice(x)):
            y += 1
            assert y[0] == 2
        assert x.tolist() == [1, 1]


def test_a_composite_beside_a_kernel(lib):
    state = {"k": 2.0}
    op = define(lib, "both(Tensor x) -> Tensor", Composite=lambda x: state["k"] * x * x)
    lib.impl(op, "CPU", arrays="numpy")(lambda x: (SEEN.append("kernel"), state["k"] * x * x)[1])
    fast = compiled(op)
    for state["k"] in (2.0, 3.0):
        for run in (op, fast):
            x = torch.ones(1, requires_grad=True)
            run(x).backward()
            assert x.grad.item() == 2 * state["k"]
    assert SEEN == ["kernel"] * 4
    for x in (torch.ones(1, requires_grad=True), opreg.tensor([1.0], requires_grad=True)):
        y = op(x).sum()
        state["k"] += 1
        with pytest.raises(opreg.GradientError, match="changed since the forward"):
            y.backward()


def test_what_a_composite_closes_over_gets_its_gradient(lib):
    weight = torch.tensor([3.0], requires_grad=True)
    op = define(lib, "weighed(Tensor x) -> Tensor", Composite=lambda x: x * weight, Fake=like)
    lib.impl(op, "CPU", arrays="numpy")(lambda x: x * 3)
    op(torch.tensor([2.0])).backward()
    assert weight.grad.item() == 2
    with pytest.raises(Exception, match="closes over a tensor that needs a gradient"):
        compiled(op)(torch.tensor([2.0]))


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda ctx, grad: grad * ctx.inputs.x, "'x', which was not saved"),
        (lambda ctx, grad: gate(grad, ctx.outputs[0]), "output 0, which was not saved"),
        (lambda ctx, grad: grad.sum(), r"returned .*\[\] for argument 'x'"),
        (lambda ctx, grad: grad.numpy(), 'arrays="torch"'),
    ],
)
def test_a_faulty_backward(lib, backward, message):
    op = define(lib, "faulty(Tensor x) -> Tensor", Default=torch.clone)
    lib.impl(op, "Autograd", saves=[])(backward)
    for x in (torch.ones(2, requires_grad=True), opreg.tensor([1.0, 1], requires_grad=True)):
        with pytest.raises(opreg.GradientError, match=message):
            op(x).sum().backward()


def test_what_was_not_saved_keeps_its_shape_and_an_overwrite_matters_only_if_read(lib):
    op = define(lib, "total(Tensor x) -> Tensor", Default=lambda x: x.sum())
    lib.impl(op, "Autograd", saves=[])(lambda ctx, grad: torch.ones_like(ctx.inputs.x) * grad)
    x = torch.ones(2, requires_grad=True)
    (op(x) + raw(x).add_(1).sum()).backward()
    assert x.grad.tolist() == [3, 3]
    y = raw(argument := x * 1)
    argument += 1
    with pytest.raises(opreg.GradientError, match="'x', which an in-place operation has overw"):
        y.sum().backward()


MISUSES = [
    lambda x: torch.sin(x),
    lambda x: torch.empty_like(x),
    lambda x: torch.cat([x, x]),
    lambda x: torch.ops.aten.sin(x),
    lambda x: torch.empty(x.shape, dtype=x.dtype),
    lambda x: x.new_empty(x.shape),
    lambda x: x.sum(dim=0),
    lambda x: x[: x.size(0)],
    lambda x: torch.ones(3, dtype=torch.float64),
]


@pytest.mark.parametrize("fn", MISUSES)
@pytest.mark.parametrize("key", ["CPU", "Abstract", "Composite", "Autograd"])
def test_torch_in_a_numpy_impl_names_the_option(lib, key, fn):
    op = lib.define("misused(Tensor x) -> Tensor")
    lib.impl(op, key)((lambda ctx, grad: fn(grad)) if key == "Autograd" else fn)
    if key == "Autograd":
        lib.impl(op, "CPU")(lambda x: x + 1)
    device = "meta" if key == "Abstract" else "cpu"
    with pytest.raises(Exception) as caught:
        op(torch.ones(3, device=device, requires_grad=True)).sum().backward()
    text = str(caught.value)
    assert 'arrays="torch"' in text
    assert "Tensor, not Tensor" not in text and "import opreg.torch" not in text


@pytest.mark.parametrize(
    "call",
    [
        lambda: gate(torch.ones(3), X),
        lambda: opreg.capture(lambda x: x + 1)(torch.ones(2)),
        lambda: opreg.capture(lambda x: torch.sin(x))(X),
        lambda: opreg.capture(lambda x: gate(torch.ones(3), torch.ones(3)))(X),
        lambda: opreg.vmap(soft)(torch.ones(2, 2)),
        lambda: opreg.define("intorch::bad(Tensor x) -> Tensor", arrays="jax"),
        lambda: gate.impl("Default", arrays="numpy", override=True)(lambda x, y, k: x),
    ],
)
def test_a_torch_value_where_it_cannot_go(call):
    with pytest.raises(opreg.OpregError, match='"torch"') as caught:
        call()
    assert "import opreg.torch" not in str(caught.value)


def test_a_torch_kernel_that_returns_an_array(lib):
    op = define(lib, "wrong(Tensor x) -> Tensor", Default=lambda x: x.numpy() + 1)
    for x in (X, torch.ones(2)):
        with pytest.raises(opreg.ResultError, match='It has arrays="torch"'):
            op(x)


def test_the_option_imports_the_bridge_and_mypy_knows_the_result(tmp_path):
    (tmp_path / "typed.py").write_text(
        "from typing import assert_type\nimport torch\nimport opreg\n\n"
        '@opreg.custom_op("typed::f")\n'
        "def f(x: torch.Tensor, n: int = 1) -> torch.Tensor:\n    return x + n\n\n"
        "assert assert_type(f(torch.ones(1)), torch.Tensor).item() == 2\n"
        "assert torch.ops.typed.f.default(torch.ones(1), 2).item() == 3\n"
    )
    root = Path(__file__).parents[2]
    mypy = ["-m", "mypy", "--follow-imports=silent"]
    for command in (mypy, []):
        done = subprocess.run(
            [sys.executable, *command, tmp_path / "typed.py"],
            cwd=root,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
