"""Each op of examples/llm_kernels passes opcheck, with each of its kernels."""

import pytest
import torch

import opreg
from examples import llm_kernels
from tests.examples.llm_cases import ORACLES, TRITON, inputs, launches, using

pytestmark = pytest.mark.peer

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def opcheck(name, dtype):
    args = inputs(name, dtype, tokens=3, width=4)
    if name == "sample":
        args[1:] = 0.7, torch.Generator().manual_seed(0)
    if name.startswith("cross_entropy"):
        # opcheck draws integers from the example's range, which then holds only valid targets.
        args[1], args[-1] = args[1].clamp(min=-1), -1
    report = opreg.opcheck(getattr(llm_kernels, name), args)
    has_gradients = name not in ("sample", "cross_entropy_backward")
    assert any("finite differences" in line for line in report.tried) == has_gradients


@each_dtype
@pytest.mark.parametrize("name", ORACLES)
def test_the_cpu_kernels(name, dtype):
    opcheck(name, dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes with NumPy.
@each_dtype
@pytest.mark.parametrize("kernels", ["triton", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", TRITON)
def test_the_triton_kernels(name, kernels, dtype):
    """The example stays on the CPU, so the GPU gets no input that would fail an assertion there."""
    with using(kernels), launches() as launched:
        opcheck(name, dtype)
    assert launched[name]
