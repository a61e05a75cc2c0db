"""Which kernel a call gets: its device, `when`, `contiguous`, and what `explain` says."""

import pickle

import numpy as np
import pytest

import opreg
from opreg import _C
from opreg._core.buffers import BufferOps, set_buffer_ops
from opreg._core.device import register_buffer_type, unregister_buffer_type


class Producer:
    """An array that DLPack says is on another device."""

    def __init__(self, data, device=(2, 0), base=None):
        self.data, self.where, self.base = np.asarray(data), device, base
        self.shape, self.dtype, self.flags = self.data.shape, self.data.dtype, self.data.flags

    def __dlpack_device__(self):
        return self.where

    def __getitem__(self, key):
        return Producer(self.data[key], self.where, self)

    def __setitem__(self, key, other):
        self.data[key] = other.data

    def copy(self):
        return Producer(self.data.copy(), self.where)


class Opaque:
    shape, dtype = (1,), np.dtype("f4")


@pytest.fixture
def opaque():
    register_buffer_type(Opaque, lambda buffer: opreg.Device("tnpu"))
    yield Opaque()
    unregister_buffer_type(Opaque)
    set_buffer_ops("tnpu", None)


def test_each_device_gets_its_own_kernel(lib, make):
    op = make("(Tensor x) -> Tensor", lambda x: x + 1)
    lib.impl(op, "cuda")(lambda x: Producer(x.data + 100))
    assert op(np.zeros(())) == 1
    assert op(Producer(0)).data == 100
    assert op(Producer(0, (13, 1))).data == 100


def test_a_device_argument_decides_only_without_tensors(lib, make):
    op = make("(Tensor? x=None, Device? device=None) -> str", lambda x, device: "cpu")
    lib.impl(op, "CUDA")(lambda x, device: f"cuda {device}")
    assert op() == op(device="cpu") == op(np.ones(1), "cuda") == "cpu"
    assert op(device="cuda:1") == "cuda cuda:1"
    assert op(Producer(0), "cpu") == "cuda cpu"


@pytest.mark.parametrize(
    ("other", "place"), [(np.ones(1), "cpu"), (Producer(0, (2, 1)), "cuda:1")], ids=["cpu", "cuda"]
)
def test_a_mix_of_devices_is_refused(make, other, place):
    op = make("(Tensor x, Tensor[] ys) -> ()", lambda x, ys: None, "CUDA")
    with pytest.raises(opreg.CallError, match=f"'x' is on cuda:0 and 'ys' is on {place}\\. Move"):
        op(Producer(0), [Producer(0), other])


def test_no_kernel_for_the_device(make):
    with pytest.raises(opreg.OpregError, match=r"CUDA|cuda"):
        make("(Tensor x) -> Tensor", lambda x: x + 1)(Producer(0))


def test_a_foreign_cpu_array_is_refused_with_the_cure(received):
    with pytest.raises(opreg.CallError, match=r"got Producer int64\[\]. Wrap it with np.from_dlp"):
        received("Tensor", Producer(0, (1, 0)))


@pytest.mark.parametrize("result", [np.ones(1), np.float32(1), Producer(0, (1, 0)), None])
def test_a_cuda_kernel_must_return_cuda_arrays(make, result):
    with pytest.raises(opreg.ResultError, match="must be one of that device's arrays"):
        make("(Tensor x) -> Tensor", lambda x: result, "CUDA")(Producer(0))


@pytest.mark.parametrize("kernel", [lambda x: x, lambda x: x[:1]])
def test_a_foreign_result_that_aliases_is_copied(make, kernel):
    x = Producer([1, 2])
    result = make("(Tensor x) -> Tensor", kernel, "CUDA")(x)
    assert result.data[0] == 1
    assert not np.shares_memory(result.data, x.data)


def test_a_vendors_buffers_dispatch_and_are_copied_by_its_hook(make, opaque):
    class Ops(BufferOps):
        def copy(self, buffer):
            return copy

    copy = Opaque()
    op = make("(Tensor x) -> Tensor", lambda x: x, "tnpu")
    with pytest.raises(opreg.UnsupportedError, match=r"t::f: .* has no copy\(\)"):
        op(opaque)
    set_buffer_ops("tnpu", Ops())
    assert op(opaque) is copy
    assert op._run("tnpu", (opaque,), {}) is copy


def test_a_bridge_gets_the_call_as_it_was_made(make):
    op = make("(int n, Tensor[] xs, float a=1) -> ()", lambda n, xs, a: None)
    x = Opaque()
    _C.set_foreign_handler(Opaque, lambda *call: call)
    try:
        assert op(1, xs=[x]) == (op, (1,), {"xs": [x]})
        assert op("the bridge's own int", [x]) == (op, ("the bridge's own int", [x]), {})
    finally:
        _C.set_foreign_handler(Opaque, None)
    with pytest.raises(opreg.CallError):
        op(1, [x])


def even(x):
    return len(x) % 2 == 0


def test_kernels_with_when_stack_newest_first_above_the_plain_one(lib):
    op = lib.define("f(Tensor x) -> str")
    lib.impl(op, "CPU", when=even)(lambda x: "even")
    lib.impl(op, "CPU")(lambda x: "general")
    lib.impl(op, "CPU", when=lambda x: len(x) > 4)(lambda x: "long")
    assert [op(np.ones(n)) for n in (3, 4, 5, 6)] == ["general", "even", "long", "long"]
    assert op.kernel("CPU")(None) == "general"


def test_explain_says_which_kernel_and_why(lib):
    op = lib.define("f(Tensor(a!) x) -> ()")

    @lib.impl(op, "CPU", contiguous=True)
    def general(x):
        raise AssertionError

    @lib.impl(op, "CPU", when=even)
    def paired(x):
        raise AssertionError

    def at(fn):
        return f"{fn.__name__} registered at {__file__}:{fn.__code__.co_firstlineno}"

    head = f"{op.schema}\n  defined at {op._location}\n  device: cpu, that of 'x'\n"
    assert op.explain(np.ones(4)) == (
        f"{head}  runs the CPU kernel {at(paired)}: its `when` (even) is true"
    )
    assert op.explain(np.ones(6)[::2]) == (
        f"{head}  skips the CPU kernel {at(paired)}: its `when` (even) is false\n"
        f"  runs the CPU kernel {at(general)}: it takes every call\n"
        "  copies 'x' to C order and back"
    )
    assert op.explain(Producer(0)).endswith("there is no CUDA kernel, and there is no Composite")
    lib.impl(op, "Composite")(lambda x: None)
    assert "runs the Composite kernel" in op.explain(Producer(0))


def test_no_when_holds(make):
    op = make("(Tensor x) -> ()", lambda x: None, when=even)
    with pytest.raises(opreg.MissingKernelError, match="no CPU kernel takes this call"):
        op(np.ones(3))


def test_a_predicates_exception_passes_through(make):
    with pytest.raises(ValueError, match="truth value"):
        make("(Tensor x) -> ()", lambda x: None, when=lambda x: x > 0)(np.ones(3))


def row_major_fill(out):
    assert out.flags.c_contiguous
    out.reshape(-1)[:] = [1, 2, 3, 4]
    return out


def test_a_row_major_kernel_writes_into_a_transpose(make):
    z = np.zeros((2, 2))
    target = z.T
    assert make("(Tensor(a!) out) -> Tensor(a!)", row_major_fill, contiguous=True)(target) is target
    assert z.tolist() == [[1, 3], [2, 4]]


def test_contiguous_copies_a_foreign_array_with_its_own_methods(make):
    z = np.zeros((2, 2))

    def kernel(*, outs):
        row_major_fill(outs[0].data)

    make("(*, Tensor(a!)[] outs) -> ()", kernel, "CUDA", contiguous=True)(outs=[Producer(z.T)])
    assert z.tolist() == [[1, 3], [2, 4]]


def test_contiguous_returns_the_written_arguments_and_not_their_copies(make):
    def kernel(outs):
        return 1, [row_major_fill(out) for out in outs]

    target = np.zeros((2, 2)).T
    op = make("(Tensor(a!)[] outs) -> (int, Tensor(a!)[])", kernel, contiguous=True)
    assert op([target])[1][0] is target


def test_contiguous_copies_only_what_it_must(make):
    seen, x = [], np.ones((2, 2))
    make("(Tensor x, Tensor y) -> ()", lambda *xs: seen.extend(xs), contiguous=True)(x, x.T)
    assert seen[0] is x
    assert seen[1].flags.c_contiguous


def test_contiguous_keeps_an_overlap_or_refuses(make):
    def kernel(out, x):
        out += 1
        out += x

    op, y = make("(Tensor(a!) out, Tensor x) -> ()", kernel, contiguous=True), np.ones(4)
    op(y[::2], y[::2])
    assert y.tolist() == [4, 1, 4, 1]
    op(y[1::2], y[::2])
    assert y.tolist() == [4, 6, 4, 6]
    with pytest.raises(opreg.CallError, match="copy of 'out', but it overlaps 'x'"):
        op(y[::2], y[:2])
    assert y.tolist() == [4, 6, 4, 6]


def test_contiguous_cannot_view_a_copy(make):
    op, x = make("(Tensor(a) x) -> Tensor(a)", lambda x: x[:1], contiguous=True), np.ones(4)
    assert op(x).base is x
    with pytest.raises(opreg.CallError, match="the result must be a view of it"):
        op(x[::2])


def test_devices():
    npu = opreg.Device("npu")
    assert npu == opreg.Device("NPU:0") == opreg.Device("npu", 0) == opreg.Device(npu)
    assert npu != opreg.Device("npu:1")
    assert (npu.type, npu.index, str(npu), repr(npu)) == ("npu", 0, "npu:0", "Device('npu:0')")
    assert str(opreg.Device("CPU")) == "cpu"
    assert pickle.loads(pickle.dumps(npu)) is npu
    with pytest.raises(AttributeError):
        npu.index = 1


@pytest.mark.parametrize("text", ["", "npu:", "npu:-1", "a:0:0", "cpu:1", "meta", "cdua", 0, None])
def test_bad_devices(text):
    with pytest.raises(opreg.DeviceError):
        opreg.Device(text)
