"""`opcheck` on torch tensors, impls in torch and the ops of `torch.library`."""

import itertools

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import opreg
import opreg.torch
from tests.torch.torch_library_ops import FAULTS, HONEST, MAKERS, Spec, dense, example, like

pytestmark = pytest.mark.peer

UNARY = "(Tensor x) -> Tensor"
_numbers = itertools.count()


@pytest.fixture
def make():
    with opreg.Library(f"torchchecks{next(_numbers)}") as library:

        def make(signature, arrays="torch", **impls):
            op = library.define(f"op{next(_numbers)}{signature}", arrays=arrays)
            for key, fn in impls.items():
                fn, options = fn if isinstance(fn, tuple) else (fn, {})
                library.impl(op, key, **options)(fn)
            return op

        yield make


def faults_of(op, *args, **kwargs):
    with pytest.raises(opreg.OpCheckError) as caught:
        opreg.opcheck(op, args, kwargs)
    return caught.value.faults


def only_fault(op, *args):
    (fault,) = faults_of(op, *args)
    return fault


def tried(op, *args, **kwargs):
    return "\n".join(opreg.opcheck(op, args, kwargs).tried)


# Each in an op of opreg's, and in one of PyTorch's two kinds.
PLANTED = [("opreg", name) for name in FAULTS]
PLANTED += zip(itertools.cycle(["Library", "custom_op"]), FAULTS)


@pytest.mark.parametrize(("way", "name"), PLANTED)
def test_a_planted_fault_is_found(way, name):
    spec, check, words = FAULTS[name]
    op = MAKERS[way](spec)
    faults = faults_of(op, *spec.example(torch.float32))
    assert [f for f in faults if f.check == check and words in str(f)], faults


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("way", "name"), list(zip(itertools.cycle(MAKERS), HONEST)))
def test_an_honest_op_passes_and_its_example_stays(way, name, dtype):
    spec = HONEST[name]
    args = spec.example(dtype)
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    before = [(t.clone(), t._version) for t in tensors]
    report = opreg.opcheck(MAKERS[way](spec), args)
    assert ("finite differences for 'x'" in "".join(report.tried)) == (spec.backward is not None)
    for tensor, (old, version) in zip(tensors, before, strict=True):
        assert torch.equal(tensor, old) and tensor._version == version and tensor.grad is None
        assert tensor.untyped_storage().resizable()


def test_each_way_to_name_a_torch_op_and_its_name_stays_free():
    definition = MAKERS["custom_op"](HONEST["sine"])
    name = definition._qualname
    packet = getattr(torch.ops.planted, name.partition("::")[2])
    for given in (definition, packet, packet.default, name):
        assert opreg.opcheck(given, (example(torch.float32),), skip=["gradient"]).op == name
    with pytest.raises(opreg.UnknownOpError):
        opreg.opcheck(name + "_missing", ())
    assert not hasattr(opreg.ops.planted, packet.__name__)


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        (torch.ops.aten.add, (torch.ones(2), torch.ones(2)), "several overloads"),
        (torch.nn.ReLU(), (torch.ones(2),), "expected a torch op"),
        (torch.ops.aten.sin.default, (torch.ones(2, device="meta"),), "needs real data"),
        (torch.ops.aten.sin.default, (torch.ones(2).to_sparse(),), "dense tensors"),
        (torch.ops.aten.sin.default, torch.ones(2), "args is a tuple"),
        (torch.ops.aten.sin.default, (torch.ones(2), 3), "aten::sin"),
    ],
)
def test_a_bad_call(op, args, message):
    with pytest.raises(opreg.OpregError, match=message):
        opreg.opcheck(op, args)


def test_a_numpy_op_takes_torch_tensors(make):
    def backward(ctx, grad):
        return grad * ctx.inputs.y, grad

    op = make("(Tensor x, Tensor y) -> Tensor", "numpy", CPU=np.multiply, Autograd=backward)
    x, y = example(torch.bfloat16), example(torch.bfloat16).flip(0)
    assert "for argument 'y'" in only_fault(op, x, y).claim
    assert "finite differences for 'x'" in tried(op, x.requires_grad_(), y)


def test_a_torch_op_takes_arrays_that_torch_cannot_hold(make):
    op = make(UNARY, Default=torch.sin, Abstract=like)
    assert "strided" in tried(op, np.arange(6, dtype=">f8")[::-1])


def test_the_example_s_own_layout_and_overlap_reach_the_kernel(make):
    seen = []

    def kernel(x, y):
        seen.append((x.stride(), y.data_ptr() - x.data_ptr(), x.dtype))
        return x + y

    op, base = make("(Tensor x, Tensor y) -> Tensor", Default=kernel), torch.randn(4, 9).bfloat16()
    opreg.opcheck(op, (base[:, 1:7:3], base[:, 2:8:3]))
    assert seen[0] == ((9, 3), 2, torch.bfloat16)


def test_dtypes_devices_and_generators(make):
    def noise(x, dtype, device, rng):
        assert isinstance(dtype, torch.dtype) and device == torch.device("cpu")
        return torch.rand(x.shape, dtype=dtype, device=device, generator=rng)

    def fake(x, dtype, device, rng):
        return torch.empty(x.shape, dtype=dtype, device=device)

    schema = "(Tensor x, ScalarType dtype, Device device, *, Generator? rng) -> Tensor"
    op, rng = make(schema, Default=noise, Abstract=fake), torch.Generator().manual_seed(3)
    states = rng.get_state(), torch.get_rng_state()
    for each in (rng, None):
        report = opreg.opcheck(
            op, (torch.ones(3), torch.bfloat16, torch.device("cpu")), {"rng": each}
        )
        assert ("change from call to call" in str(report)) == (each is None)
    assert torch.equal(states[0], rng.get_state()) and torch.equal(states[1], torch.get_rng_state())


def test_kernels_that_draw_alike_are_compared(make):
    def noisy(scale):
        return lambda x, rng: x + scale * torch.rand(x.shape, generator=rng)

    op = make("(Tensor x, Generator rng) -> Tensor", CPU=noisy(1), Default=noisy(2))
    assert only_fault(op, example(torch.float32), torch.Generator()).check == "devices"


def test_an_op_with_no_tensor(make):
    op = make("(int n) -> Tensor", Default=lambda n: torch.empty(n).fill_(1), Abstract=torch.ones)
    assert "the fake" in tried(op, 3)
    op = make("(int n) -> Tensor", Default=torch.ones, Abstract=lambda n: torch.ones(n + 1))
    assert only_fault(op, 3).check == "abstract"


@pytest.mark.parametrize(
    ("impls", "check"),
    [
        ({"CPU": torch.sin, "Default": torch.cos}, "devices"),
        ({"CPU": (np.sin, {"arrays": "numpy"}), "Default": torch.cos}, "devices"),
        ({"Default": torch.sin, "Composite": torch.cos}, "composite"),
        ({"Default": torch.sin, "Composite": (np.cos, {"arrays": "numpy"})}, "composite"),
        ({"Default": torch.sin, "CPU": (torch.cos, {"when": lambda x: x.numel() > 99})}, "devices"),
    ],
)
def test_the_default_kernel_is_compared(make, impls, check):
    def wrapped(fn):
        return lambda x: fn(x)

    impls = {k: (wrapped(v[0]), v[1]) if type(v) is tuple else wrapped(v) for k, v in impls.items()}
    faults = faults_of(make(UNARY, **impls), example(torch.float32))
    assert faults[0].check == check and "the Default kernel" in str(faults[0])


def test_each_kernel_of_a_custom_op_is_compared():
    op = MAKERS["custom_op"](HONEST["sine"])
    op.register_kernel("cpu", lambda x: x.sin() + (x > 1))
    assert "devices" in {fault.check for fault in faults_of(op, example(torch.float32))}


def test_a_composite_in_torch(make):
    honest = make(UNARY, Composite=lambda x: x[x > float(x.mean())] * 2)
    assert "the gradient through the Composite" in tried(honest, example(torch.float32))
    cut = make(UNARY, Composite=lambda x: x * x.detach())
    assert only_fault(cut, example(torch.float32)).check == "gradient"


def test_contiguous_copies_and_a_numpy_kernel_under_a_fake(make):
    flat = (lambda x: x.view(-1).sin().view(x.shape), {"contiguous": True})
    assert "transposed" in tried(make(UNARY, Default=flat, Abstract=like), example(torch.float32))
    turned = (lambda x: np.asfortranarray(x + 1), {"arrays": "numpy"})
    fault = only_fault(make(UNARY, CPU=turned, Abstract=like), example(torch.float32))
    assert "the strides (4, 1)" in fault.claim and "(1, 3)" in fault.happened


def test_what_a_backward_did_not_save(make):
    backward = (lambda ctx, grad: grad * ctx.inputs.x.cos(), {"saves": []})
    op = make(UNARY, Default=lambda x: x.sin(), Autograd=backward)
    assert only_fault(op, example(torch.bfloat16)).check == "saves"


def test_the_backward_of_a_write(make):
    def op_with(backward):
        def scale_(x, y):
            x.mul_(y)

        return make("(Tensor(a!) x, Tensor y) -> ()", Default=scale_, Autograd=(backward, saves))

    saves, args = {"saves": ["x", "y"]}, (example(torch.float32), example(torch.float32).flip(0))
    right = op_with(lambda ctx, grad: (grad * ctx.inputs.y, grad * ctx.inputs.x))
    assert "finite differences for 'y'" in tried(right, *args)
    wrong = op_with(lambda ctx, grad: (grad * ctx.inputs.y, grad * ctx.inputs.y))
    assert "for argument 'y'" in only_fault(wrong, *args).claim


def test_a_write_that_changes_no_bit_is_seen_by_its_version(make):
    def rewrite(x):
        x.copy_(x.clone())

    assert "the example" in tried(make("(Tensor(a!) x) -> ()", Default=rewrite), torch.ones(3))


def test_vmap_and_jvp_impls(make):
    op = make(
        UNARY,
        Default=lambda x: x.cumsum(0),
        Abstract=lambda x: x.new_empty(x.shape),
        Vmap=lambda ctx, x: x.cumsum(0),
        JVP=lambda ctx, dx: 2 * dx.cumsum(0),
    )
    assert {fault.check for fault in faults_of(op, example(torch.float32))} == {"vmap", "jvp"}


def test_the_caller_s_modes_do_not_reach_the_check(make):
    op = MAKERS["opreg"](FAULTS["wrong backward"][0])
    with torch.inference_mode(), torch.autocast("cpu"), opreg.checked():
        assert only_fault(op, example(torch.float32)).check == "gradient"


@triton.jit
def _double(x, out, n, MASKED: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    doubled = tl.load(x + at, mask=at < n) * 2
    if MASKED:
        tl.store(out + at, doubled, mask=at < n)
    else:
        tl.store(out + at, doubled)


def doubled(x, masked=True, allocate=torch.empty_like):
    x = x.contiguous()
    out = allocate(x)
    _double[(triton.cdiv(x.numel(), 4096),)](x, out, x.numel(), masked, 4096)
    return out


def triton_specs():
    return (
        Spec(lambda x: doubled(x), dense, lambda x, grad: doubled(grad)),
        Spec(lambda x: doubled(x, False), dense, lambda x, grad: doubled(grad)),
        Spec(lambda x: doubled(x, False, torch.clone), dense),
        Spec(lambda x: doubled(x), dense, lambda x, grad: doubled(grad, False)),
    )


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("way", ["opreg", "custom_op"])
def test_an_unmasked_store_in_triton_is_a_fault_and_no_crash(way, device):
    honest, *faulty = map(MAKERS[way], triton_specs())
    x = example(torch.float32).to(device)
    text = tried(honest, x)
    assert "finite differences for 'x'" in text and "as 67" in text
    assert "as 0" not in text  # An empty tensor has no address, and the kernel may use one.
    for op, culprit in zip(faulty, ["Default kernel", "Default kernel", "backward"], strict=True):
        fault = only_fault(op, x)
        assert fault.check == "overrun" and fault.happened.startswith(f"the {culprit}")


def test_a_kernel_of_torch_s_own_ops_gets_the_riskier_inputs_too():
    text = tried(MAKERS["Library"](HONEST["sine"]), example(torch.float32))
    assert "as 0" in text and "NaN and infinities" in text
