"""What CUDA's backend says where it cannot work, and what it asks of CuPy."""

import sys

import numpy as np
import pytest

import opreg
from tests.backends import cupy_stand_in as stand_in


def test_the_stand_in_refuses_numpy():
    x = stand_in.cupy.asarray(np.ones(2))
    for use in (np.asarray, lambda x: x + np.ones(2), np.median):
        with pytest.raises(TypeError):
            use(x)


def test_no_cupy(monkeypatch):
    with stand_in.as_cupy(), monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", None)
        with pytest.raises(opreg.BackendError, match=r"needs CuPy.*opreg\[cuda\]"):
            opreg.tensor([1.0], device="cuda")


def test_no_gpu():
    with stand_in.as_cupy(count=0):
        with pytest.raises(opreg.BackendError, match=r"no GPU to use .*cudaErrorNoDevice"):
            opreg.tensor([1.0]).to("cuda")
        with pytest.raises(opreg.OpregError, match="no GPU to use"):
            opreg.numpy.zeros(2, device="cuda")
        assert (opreg.abstract((2,), "float32", "cuda") * 2).shape == (2,)


def test_work_goes_to_the_device_of_its_arguments():
    with stand_in.as_cupy():
        x = opreg.tensor([1.0, 2.0], device="cuda:1")
        y = (x * 2)[::-1] + opreg.numpy.arange(2, device="cuda:1")
        assert y.tolist() == [4, 3] and y._buffer.device.id == 1 and stand_in.state.device == 0
        assert y.to("cuda:0")._buffer.device.id == 0
        opreg.get_backend("cuda").synchronize(1)
        assert stand_in.state.synchronized[-1] == 1
        with pytest.raises(opreg.DeviceError, match="has 2 of them"):
            x.to("cuda:2")


@pytest.mark.peer
def test_a_native_kernel_gets_the_current_stream_and_a_result_from_cupy():
    source = """
    #include <opreg/opreg.hpp>
    OPREG_PLUGIN(m) {
      m.def("streamed::stamp(Tensor x) -> Tensor");
      m.impl_abstract("streamed::stamp", "empty_like(x)");
      m.impl("streamed::stamp", "CUDA", [](opreg::Tensor x, opreg::Tensor out, opreg::Stream s) {
        *out.data<int64_t>() = *x.data<int64_t>() + reinterpret_cast<int64_t>((void*)s);
      });
    }
    """
    with stand_in.as_cupy(), opreg.load_inline("streamed", source, flags=["-O0"]):
        x = opreg.tensor([1, 2], device="cuda:1")[1:]
        with stand_in.stream(4000):
            result = opreg.ops.streamed.stamp(x)
        assert result.tolist() == [4002] and result._buffer.device.id == 1
