"""Compiles each Triton launch of the example for an H100, which needs no GPU.

The interpreter takes code that the compiler refuses. This prints the name of each kernel built.
"""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from examples import llm_kernels
from tests.examples.llm_cases import TRITON, inputs


def compile_only(kernel):
    def run(*args, grid, warmup, **constants):
        assert type(kernel).run(kernel, *args, grid=grid, warmup=True, **constants).asm["cubin"]
        print(kernel.__name__)

    kernel.run = run


if __name__ == "__main__":
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(driver)
    for name, kernel in TRITON.items():
        compile_only(kernel)
        # Triton makes a constant of an argument that is 1.
        for dtype, width in ((torch.bfloat16, 67), (torch.float32, 1), (torch.float64, 64)):
            getattr(llm_kernels, name).kernel("CUDA")(*inputs(name, dtype, width=width))
