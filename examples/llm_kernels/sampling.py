"""The choice of the next token. Its torch body is the kernel on every device."""

import math

import torch
from torch import Tensor

import opreg

from .checks import FLOATS, check_dtype, check_shape, check_values, wide


@opreg.custom_op("llm_kernels::sample")
def sample(
    logits: Tensor, temperature: float = 1.0, generator: torch.Generator | None = None
) -> Tensor:
    """One token for each row of `logits`, drawn from `softmax(logits / temperature)`.

    A temperature of 0 takes the likeliest token, and draws nothing.
    """
    _empty_result(logits, temperature, generator)
    peak = logits.amax(1, keepdim=True)
    check_values(
        peak.isfinite(),
        "sample: a row of logits has NaN, +inf or only -inf. Leave a finite logit in each row.",
    )
    if temperature == 0:
        return logits.argmax(1)
    # The Gumbel-max trick. Its noise must be finite, or a masked token could win.
    dtype = wide(logits.dtype)
    tiny = torch.finfo(dtype).tiny
    uniform = torch.rand(logits.shape, generator=generator, dtype=dtype, device=logits.device)
    noise = -torch.log(-torch.log(uniform.clamp(min=tiny)))
    scale = min(max(temperature, tiny), 1 / tiny)
    return ((logits.to(dtype) - peak) / scale + noise).argmax(1)


@sample.impl_abstract
def _empty_result(logits: Tensor, temperature: float, generator: torch.Generator | None) -> Tensor:
    check_dtype("sample", FLOATS, logits=logits)
    check_shape("sample", ["sequences", "vocabulary"], logits=logits)
    if logits.shape[1] == 0:
        raise ValueError("sample: logits must have at least one column.")
    if not 0 <= temperature < math.inf:
        raise ValueError(f"sample: temperature must be finite and at least 0, not {temperature}.")
    return logits.new_empty(logits.shape[0], dtype=torch.int64)
