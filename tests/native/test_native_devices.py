"""Native kernels on other libraries' arrays: DLPack, streams, and memory from the backend."""

import ml_dtypes
import numpy as np
import pytest

import opreg
from opreg._backends import unregister_backend
from opreg._core.buffers import BufferOps
from opreg._native.kernel import Options
from tests.native.producers import EXT_DEV, Labelled, Legacy, said

pytestmark = pytest.mark.peer


class Buffer(Labelled):
    def __init__(self, array, index=0, kind=EXT_DEV):
        super().__init__(array, index, kind)


class Probed(opreg.Backend):
    name = "probed"
    buffer_type = Buffer

    def upload(self, array, index):
        return Buffer(np.array(array, order="C"), index)

    def download(self, buffer):
        return buffer.array.copy()

    def empty(self, shape, dtype, index):
        return Buffer(np.empty(shape, dtype), index)

    def index_of(self, buffer):
        return buffer.place[1]

    def stream(self, index):
        return 4096 + index


@pytest.fixture
def backend():
    yield opreg.register_backend(Probed())
    unregister_backend("probed")


@pytest.mark.parametrize("producer", [Labelled, Legacy])
def test_a_dlpack_producer_reaches_its_device_s_kernel(probe, producer):
    y, x = np.zeros((2, 3), np.float32), np.arange(6, dtype=np.float32).reshape(3, 2)
    assert probe.address(producer(y)) == y.ctypes.data
    probe.axpy(producer(y.T), producer(x), 2)
    np.testing.assert_array_equal(y, 2 * x.T)
    assert said(probe.look_strided, producer(x.T, 1)).startswith(
        "float32 [2 3] [1 2] strided on [2 1]"
    )


def test_a_bridge_s_stream_reaches_the_kernel_and_the_producer(probe):
    x, kernel = Labelled(np.ones(1)), probe.look.kernel("CUDA")
    for stream in (2**63 + 16, 0):
        text = said(kernel.run, probe.look, "CUDA", [x], Options(stream=stream))
        assert text.endswith(f"stream {stream}")
    assert x.streams == [2**63 + 16, 1]  # DLPack's name for the default stream is 1.


def test_what_cannot_be_done_with_a_foreign_array_is_refused(probe):
    frozen = np.zeros(2, np.float32)
    frozen.flags.writeable = False
    with pytest.raises(opreg.ReadOnlyError, match="argument 'y'"):
        probe.axpy(Labelled(frozen), Labelled(frozen), 1)
    with pytest.raises(opreg.CallError, match=r"argument 'x' .* another device"):
        probe.axpy._run("CUDA", (Labelled(frozen.copy(), 0), Labelled(frozen, 1), 1.0), {})

    class Opaque:
        shape, dtype = (1,), np.dtype("f4")

        def __dlpack_device__(self):
            return 2, 0

    with pytest.raises(opreg.UnsupportedError, match="__dlpack__ method"):
        probe.look(Opaque())

    class Stubborn(Labelled):
        def copy(self):
            return self

    with pytest.raises(opreg.UnsupportedError, match="its copy is not"):
        probe.look(Stubborn(np.ones(4)[::2]))


def test_the_backend_gives_the_stream_and_the_results(probe, backend):
    x = Buffer(np.array([1.0, -2.0, 3.0]))
    assert said(probe.look, x).endswith("on [12 0] stream 4096")
    assert x.streams == [4096]
    assert probe.clone(x).array.tolist() == [1, -2, 3]
    assert probe.positives(Buffer(np.array(0)), x).array.tolist() == [1, 3]
    assert probe.iota(3, "probed").array.tolist() == [0, 2, 4]
    other = probe.iota(3, "probed:2")
    assert said(probe.look, probe.clone(other)).endswith("on [12 2] stream 4098")


def test_results_need_a_backend(probe):
    with pytest.raises(opreg.BackendError, match="no backend serves the device probed"):
        probe.iota(3, "probed")


def test_tensors_on_a_device(probe, backend):
    y, x = (opreg.tensor(np.arange(3, dtype=np.float32), device="probed") for _ in range(2))
    probe.axpy(y, probe.clone(x), 2)
    assert y.to("cpu").tolist() == [0, 3, 6]


def test_torch_tensors_cross_by_the_c_exchange_table(probe, monkeypatch):
    import torch

    class Copies(BufferOps):
        def copy(self, buffer):
            return buffer.contiguous()

    def run(op, *values):
        return op.kernel("CPU").run(op, "CPU", values, Options(buffers=Copies()))

    monkeypatch.setattr(torch.Tensor, "__dlpack__", None)
    x = torch.arange(-2.0, 4.0).reshape(2, 3)
    assert run(probe.address, x[1]) == x[1].data_ptr()
    result = run(probe.convert, x.T, np.dtype(ml_dtypes.bfloat16))
    torch.testing.assert_close(result, x.T.bfloat16(), rtol=0, atol=0)
    assert run(probe.positives, torch.tensor(0), x.double()).tolist() == [1, 2, 3]
    assert run(probe.clone, x[:0]).shape == (0, 3)
    y = torch.zeros(3, 2)
    run(probe.axpy, y.T, x, 2.0)
    assert torch.equal(y, 2 * x.T)
