"""Three ops with native kernels. The plug-ins define them, and Python adds their gradients."""

from pathlib import Path

import numpy as np

import opreg

# The CUDA plug-in exists only where nvcc did at build time. It loads without a GPU.
for library in sorted(Path(__file__).parent.glob("*_plugin.so")):
    opreg.load_plugin(library)

rms_norm = opreg.ops.native_kernels.rms_norm
cache_write = opreg.ops.native_kernels.cache_write
axpy = opreg.ops.native_kernels.axpy

__all__ = ["axpy", "cache_write", "rms_norm"]


@rms_norm.impl("Autograd", saves=["x", "weight"])
def _(ctx, grad):
    dtype = grad.dtype
    wide = np.float64 if dtype == np.float64 else np.float32
    x, weight, grad = (t.astype(wide) for t in (ctx.inputs.x, ctx.inputs.weight, grad))
    scale = 1 / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + ctx.inputs.eps)
    unit, pull = x * scale, grad * weight
    grad_x = scale * (pull - unit * np.mean(pull * unit, axis=-1, keepdims=True))
    grad_weight = np.sum(grad * unit, axis=tuple(range(x.ndim - 1)))
    return grad_x.astype(dtype), grad_weight.astype(dtype)


@cache_write.impl("Autograd", saves=["slots"])
def _(ctx, grad):
    slots = ctx.inputs.slots
    # For each slot, the row that was written to it last, or -1.
    order = opreg.numpy.arange(slots.shape[0], device=slots.device)
    writer = np.full_like(slots, -1, shape=(grad.shape[0],))
    np.maximum.at(writer, slots, order)
    across = (slice(None), *[None] * (grad.ndim - 1))
    zero = np.zeros((), grad.dtype)
    grad_cache = np.where((writer < 0)[across], grad, zero)
    grad_rows = np.where((writer[slots] == order)[across], grad[slots], zero)
    return grad_cache, grad_rows, None


@axpy.impl("Autograd", saves=[])
def _(ctx, grad):
    return grad, ctx.inputs.a * grad
