"""Kernels for Llama models, in Triton, torch, Numba and C++."""

from .activation import silu_mul
from .cache import write_cache
from .launch import triton_on_cpu
from .loss import cross_entropy, cross_entropy_backward
from .norm import add_rms_norm
from .rotary import rotary_embedding
from .sampling import sample

__all__ = [
    "add_rms_norm",
    "cross_entropy",
    "cross_entropy_backward",
    "rotary_embedding",
    "sample",
    "silu_mul",
    "triton_on_cpu",
    "write_cache",
]
