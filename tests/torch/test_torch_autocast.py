"""The option `autocast`: each way to run gives a kernel and its backward the same dtypes."""

import contextlib
import copy
import io
import itertools

import numpy as np
import pytest
import torch
import transformers
from torch import bfloat16, float16, float32, float64
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import opreg
from tests.bridges import ops
from tests.torch.torch_runners import RUNNERS, Wrapper, compiled, export

pytestmark = pytest.mark.peer

NAMES = (f"autocast{number}" for number in itertools.count())
WAYS = ["eager", "aot_eager", "export", "strict export", "decomposed export"]


@pytest.fixture
def library():
    with opreg.Library(next(NAMES)) as library:
        yield library
    torch.compiler.reset()


def name_of(array):
    return str(array.dtype).removeprefix("torch.")


def under_autocast(fn):
    def run(*args):
        with torch.autocast("cpu", bfloat16):
            return fn(*args)

    return run


def thirds(*shape, dtype=float32):
    return (torch.arange(1, np.prod(shape) + 1).reshape(shape) / 3).to(dtype)


def watching(library, policy, seen):
    """An op with every kind of tensor argument."""
    schema = "f(Tensor x, Tensor[] xs, Tensor? none, *, Tensor? last) -> Tensor"
    op = library.define(schema, axes="..., _, _, _ -> ...", autocast=policy)

    @library.impl(op, "CPU")
    def _(x, xs, none, *, last):
        seen[:] = map(name_of, [x, *xs, last])
        return x + x

    return op


@pytest.mark.parametrize(
    ("policy", "given", "wanted"),
    [
        ("low", (float32, float16), "bfloat16"),
        ("float32", (bfloat16, float16), "float32"),
        ("widest", (bfloat16, float32), "float32"),
        ("widest", (bfloat16, float16), "float32"),
        ("widest", (float16, float16), "float16"),
        ("widest", (torch.float8_e4m3fn, bfloat16), "bfloat16"),
    ],
)
def test_each_policy(library, policy, given, wanted):
    op = watching(library, policy, seen := [])
    x, last = (thirds(3, dtype=dtype) for dtype in given)
    xs = [last, thirds(1, dtype=float64), thirds(1, dtype=torch.int32)]
    for call in (op, getattr(torch.ops, op.name.partition("::")[0]).f):
        for mode in (contextlib.nullcontext, torch.inference_mode):
            with mode(), torch.autocast("cpu", bfloat16):
                y = call(x, xs, None, last=last)
                assert torch.is_autocast_enabled("cpu")
            assert seen == [wanted, wanted, "float64", "int32", wanted]
            assert_close(y, 2 * x.to(getattr(torch, wanted)))
            call(x, xs, None, last=last)
            assert seen == [*map(name_of, [x, *xs, last])]


def test_only_the_autocast_of_a_tensors_device_counts(library):
    op = library.define("f(Tensor x) -> Tensor", axes="... -> ...", autocast="low")
    library.impl(op, "CPU")(lambda x: x + x)
    torch.set_autocast_enabled("cuda", True)
    try:
        assert op(thirds(2)).dtype == float32
        with FakeTensorMode():
            assert op(torch.empty(2, device="cuda")).dtype == torch.get_autocast_dtype("cuda")
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_register_autocast_wins_and_reaches_the_packed_form(library):
    schema = "f(Tensor x, int[][] nest) -> Tensor"
    op = library.define(schema, axes="... -> ...", autocast="low")
    library.impl(op, "CPU")(lambda x, nest: x + x)
    fn = under_autocast(lambda x: op(x, [[1]]))
    ways = fn, compiled(fn)
    assert [run(thirds(2)).dtype for run in ways] == [bfloat16] * 2
    torch.library.register_autocast(op.name, "cpu", float16)
    assert [run(thirds(2)).dtype for run in ways] == [float16] * 2


@pytest.mark.parametrize("way", WAYS)
def test_a_write_is_not_cast_and_gradients_have_the_arguments_dtypes(library, way):
    op = library.define("add_(Tensor(a!) total, Tensor x) -> ()", autocast="low")
    library.impl(op, "CPU")(lambda total, x: np.copyto(total, total + x))
    library.impl(op, "Autograd", saves=[])(lambda ctx, grad: (grad, grad / 3))

    def fn(x):
        total = x * 2
        op(total, x)
        return total

    x = thirds(4).requires_grad_()
    y = RUNNERS[way](under_autocast(fn))(x)
    assert_close(y, x * 2 + x.bfloat16())
    assert_close(
        torch.autograd.grad(y.sum(), x)[0], 2 + thirds(1, dtype=bfloat16).float().expand(4)
    )


def test_a_viewed_argument_is_not_cast(library):
    op = library.define("f(Tensor(a) x) -> Tensor(a)", autocast="low")
    library.impl(op, "CPU")(lambda x: x[:1])
    under_autocast(op)(x := torch.ones(2)).zero_()
    assert x.tolist() == [0, 1]


def test_a_native_kernel(library):
    op = library.define("cube(Tensor x) -> Tensor", axes="... -> ...", autocast="float32")
    ops.load_native()
    library.impl(op, "CPU")(ops.cube.kernel("CPU"))
    x = thirds(3, dtype=bfloat16)
    assert_close(under_autocast(op)(x), x.float() ** 3)


@pytest.mark.parametrize("way", ["eager", "aot_eager"])
@pytest.mark.parametrize(
    ("arrays", "key"), [("numpy", "Composite"), ("torch", "Composite"), ("torch", "Autograd")]
)
def test_float32_holds_inside_the_op_and_its_backward(library, arrays, key, way):
    op = library.define("gram(Tensor x) -> Tensor", arrays=arrays, autocast="float32")
    library.impl(op, "Composite")(lambda x: x @ x.T)
    if key == "Autograd":
        library.impl(op, key, saves=["x"])(lambda ctx, grad: (grad + grad.T) @ ctx.inputs.x)
    x, weight = thirds(3, 4).requires_grad_(), thirds(3, 3)
    y = under_autocast(RUNNERS[way](op))(x)
    assert_close((y, *torch.autograd.grad(y, x, weight)), (x @ x.T, (weight + weight.T) @ x))
    with torch.inference_mode():
        half = x.bfloat16()
        assert_close(under_autocast(RUNNERS[way](op))(half), half.float() @ half.float().T)


@pytest.mark.parametrize("way", ["eager", "aot_eager"])
@pytest.mark.parametrize("key", ["CPU", "Composite"])
def test_it_holds_under_torch_func(library, key, way):
    op = library.define("f(Tensor x) -> Tensor", axes="... -> ...", autocast="low")
    library.impl(op, key)(lambda x: x + x)
    library.impl(op, "Autograd", saves=[])(lambda ctx, grad: grad + grad)

    def fn(x):
        return torch.vmap(op)(x), torch.func.grad(lambda x: op(x).float().square().sum())(x)

    x = thirds(2, 3)
    assert_close(RUNNERS[way](under_autocast(fn))(x), (2 * x.bfloat16(), 8 * x.bfloat16().float()))


def test_compiled_code_follows_a_new_policy():
    for policy, wanted in (("low", bfloat16), ("float32", float32), (None, float16)):
        with opreg.Library("autocast_again") as library:
            op = library.define("f(Tensor x, int[][] n) -> Tensor", autocast=policy)
            library.impl(op, "Composite")(lambda x, n: x * 2)
            fn = compiled(lambda x, op=op: op(x, [[1]]))
            assert under_autocast(fn)(thirds(2, dtype=float16)).dtype == wanted
        torch.compiler.reset()


# A model. Each op notes the dtypes that its kernel and its backward get.

SEEN = set()


def note(what, *arrays):
    SEEN.add((what, *map(name_of, arrays)))
    return [array.astype(np.float32) for array in arrays]


@opreg.custom_op(
    "autocast::norm(Tensor x, Tensor w) -> Tensor",
    axes="... [d], [d] -> ... [d]",
    autocast="float32",
)
def norm(x, w):
    x, w = note("norm", x, w)
    return w * x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6)


@norm.impl("Autograd", saves=["x", "w"])
def _(ctx, grad):
    grad, x, w = note("norm backward", grad, ctx.inputs.x, ctx.inputs.w)
    scale = 1 / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6)
    unit, pull = x * scale, grad * w
    grad_x = scale * (pull - unit * np.mean(pull * unit, axis=-1, keepdims=True))
    return grad_x, np.sum(grad * unit, axis=(0, 1))


@opreg.custom_op(
    "autocast::linear(Tensor x, Tensor w) -> Tensor",
    axes="... [i], [o] [i] -> ... [o]",
    autocast="low",
)
def linear(x, w):
    wide_x, wide_w = note("linear", x, w)
    return (wide_x @ wide_w.T).astype(x.dtype)


@linear.impl("Autograd", saves=["x", "w"])
def _(ctx, grad):
    grad, x, w = note("linear backward", grad, ctx.inputs.x, ctx.inputs.w)
    return grad @ w, np.einsum("bso,bsi->oi", grad, x)


@opreg.custom_op(
    "autocast::gate(Tensor x, Tensor by) -> Tensor",
    arrays="torch",
    axes="... [d], [d] -> ... [d]",
    autocast="widest",
)
def gate(x, by):
    SEEN.add(("gate", name_of(x), name_of(by)))
    return x * by


@gate.impl("Autograd", saves=["x", "by"])
def _(ctx, grad):
    SEEN.add(("gate backward", *map(name_of, (grad, ctx.inputs.x, ctx.inputs.by))))
    return grad * ctx.inputs.by, (grad * ctx.inputs.x).sum((0, 1))


class Feed(torch.nn.Module):
    """A layer's MLP, with all three ops or with what they stand for."""

    def __init__(self, mlp, has_ops):
        super().__init__()
        self.up, self.down, self.has_ops = mlp.up_proj.weight, mlp.down_proj.weight, has_ops
        self.gain, self.by = (torch.nn.Parameter(torch.ones(len(w))) for w in (self.up, self.down))

    def forward(self, x):
        if self.has_ops:
            return gate(linear(norm(linear(x, self.up), self.gain), self.down), self.by)
        hidden = torch.rms_norm((x @ self.up.T).float(), self.gain.shape, self.gain, 1e-6)
        return (hidden @ self.down.T) * self.by


class Loss(torch.nn.Module):
    def __init__(self, model, has_ops):
        super().__init__()
        self.model = copy.deepcopy(model)
        for layer in self.model.model.layers:
            layer.mlp = Feed(layer.mlp, has_ops)

    def forward(self, tokens):
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss


def losses(run, parameters, tokens):
    optimizer, found = torch.optim.SGD(parameters, lr=0.1), []
    for _ in range(4):
        loss = run(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def reloaded(program):
    torch.export.save(program, saved := io.BytesIO())
    return torch.export.load(saved).module()


def test_a_saved_program_casts_when_it_runs():
    x, w = thirds(2, 3), thirds(4, 3)
    module = reloaded(export(linear, (x, w)))
    assert [module(x, w).dtype, under_autocast(module)(x, w).dtype] == [float32, bfloat16]
    inside = torch.export.export(Wrapper(under_autocast(linear)), (x, w))
    for program in (inside, inside.run_decompositions()):
        assert_close(reloaded(program)(x, w), x.bfloat16() @ w.bfloat16().T)


@pytest.mark.parametrize("way", ["eager", "compiled", "exported"])
def test_llama_trains_with_the_same_dtypes(way):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    llama, tokens = transformers.LlamaForCausalLM(config), torch.randint(32, (2, 8))
    plain, model = Loss(llama, False), Loss(llama, True)
    if way == "exported":
        model = reloaded(under_autocast(torch.export.export)(model, (tokens,)))
    run = compiled(model) if way == "compiled" else model

    SEEN.clear()
    found = losses(under_autocast(run), model.parameters(), tokens)

    assert found[-1] < 0.97 * found[0]
    assert_close(
        found, losses(under_autocast(plain), plain.parameters(), tokens), rtol=2e-3, atol=0
    )
    dtypes = {"linear": "bfloat16", "norm": "float32", "gate": "float32"}
    wanted = {(name, *[dtype] * 2) for name, dtype in dtypes.items()}
    wanted |= {(f"{name} backward", *[dtype] * 3) for name, dtype in dtypes.items()}
    assert wanted == SEEN
