"""The Abstract impl that `axes` gives, as PyTorch's fake and for a native kernel."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import opreg
import opreg.torch
from opreg import custom_op

pytestmark = pytest.mark.peer

ROWS = "... [d], [d] -> ... [d]"


@custom_op("axes_fake::in_torch(Tensor x, Tensor w) -> Tensor", axes=ROWS, arrays="torch")
def in_torch(x, w):
    return (x * w).mT.contiguous().mT


@custom_op("axes_fake::in_numpy(Tensor x, Tensor w) -> Tensor", axes=ROWS)
def in_numpy(x, w):
    return np.asfortranarray(x * w)


@pytest.mark.parametrize("device", ["meta", "cuda", "mps"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float4_e2m1fn_x2])
def test_any_device_and_dtype(device, dtype):
    with FakeTensorMode():
        y = in_torch(torch.empty(2, 3, device=device, dtype=dtype), torch.empty(3))
    assert (y.shape, y.dtype, y.device.type) == ((2, 3), dtype, device)


@pytest.mark.parametrize("op", [in_torch, in_numpy])
def test_a_misfit_is_refused_by_name(op):
    with pytest.raises(opreg.ShapeError, match="the axis d has size 3 in 'x'"):
        op(torch.empty(2, 3, device="meta"), torch.empty(4, device="meta"))


@pytest.mark.parametrize("op", [in_torch, in_numpy])
def test_sizes_that_data_decides(op):
    def fn(x, w):
        return op(x[:, x[0] > 0], w[w > 0])

    x, w = torch.tensor([[1.0, -1, 2], [3, 4, 5]]), torch.tensor([-1.0, 2, 3])
    graph = make_fx(fn, tracing_mode="symbolic")(x, w)
    assert graph(x, w).tolist() == [[2, 6], [6, 15]]


def test_inductor_with_dynamic_sizes_and_results_in_fortran_order():
    counter = CompileCounterWithBackend("inductor")

    @torch.compile(backend=counter, dynamic=True, fullgraph=True)
    def fn(x, w):
        return in_torch(x, w).reshape(-1) + in_numpy(x, w).reshape(-1)

    for shape in ((2, 3), (5, 7)):
        x, w = torch.randn(shape), torch.randn(shape[1])
        torch.testing.assert_close(fn(x, w), 2 * (x * w).reshape(-1))
    assert counter.frame_count == 1


def test_a_kernel_of_another_dtype():
    with opreg.Library("axes_fake") as library:
        op = library.define("sign(Tensor x) -> Tensor", axes="... -> ...", arrays="torch")
        library.impl(op, "Default")(lambda x: x > 0)
        with pytest.raises(opreg.ResultError, match=r"from axes=.*register an Abstract impl"):
            torch.compile(op, backend="aot_eager", fullgraph=True)(torch.ones(3))


SOURCE = """
#include <opreg/opreg.hpp>

void running(opreg::Tensor x, opreg::Tensor out) {
  int64_t n = x.size(x.ndim() - 1);
  for (int64_t i = 0; i < x.numel(); ++i)
    out.data<double>()[i] = x.data<double>()[i] + (i % n ? out.data<double>()[i - 1] : 0);
}

OPREG_PLUGIN(m) {
  m.impl("axes_fake::running", "CPU", running);
  m.impl("axes_fake::wrong", "CPU", running);
}
"""


def test_a_native_kernel():
    op = opreg.define("axes_fake::running(Tensor x) -> Tensor", axes="b [s] -> b [s]")
    wrong = opreg.define("axes_fake::wrong(Tensor x) -> Tensor", axes="b s -> b s")
    opreg.load_inline("axes_fake", SOURCE, flags=["-O0"])
    x = np.arange(24.0).reshape(2, 3, 4)
    np.testing.assert_array_equal(opreg.vmap(op, 1, 1)(x), x.cumsum(-1))
    np.testing.assert_array_equal(op(torch.from_numpy(x[0])), x[0].cumsum(-1))
    assert opreg.opcheck(op, (x[0],))
    with pytest.raises(opreg.OpCheckError, match="each position along s alone"):
        opreg.opcheck(wrong, (x[0],))
