"""`opreg::attention` as ATen's `scaled_dot_product_attention`."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as known

from opreg.torch._aten.gradients import fused


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, causal: bool, scale: Any
) -> Any:
    formula = partial(_formula, causal, scale)
    if any(known(x.numel() == 0) for x in (query, key, value)) or not known(scale > 0):
        return formula(query, key, value, mask)
    return fused(partial(_kernel, causal, scale), formula, query, key, value, mask)


def _for_each_head(query: Tensor, x: Tensor) -> Tensor:
    if min(query.ndim, x.ndim) < 3:
        return x
    heads, wanted = x.shape[-3], query.shape[-3]
    if not (known(heads > 1) and known(wanted > heads)):
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], wanted // heads, -1, -1).flatten(-4, -3)


def _causal_mask(query: Tensor, key: Tensor) -> Tensor:
    rows, columns = (torch.arange(x.shape[-2], device=x.device) for x in (query, key))
    return rows[:, None] >= columns


def _formula(causal: bool, scale: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Any:
    scores = (query * scale) @ _for_each_head(query, key).mT
    if causal:
        scores = torch.where(_causal_mask(query, key), scores, -torch.inf)
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -torch.inf)
    is_blind = (scores == -torch.inf).all(-1, True)
    weights = torch.where(is_blind, 0, torch.where(is_blind, 0, scores).softmax(-1))
    return weights @ _for_each_head(query, value)


def _is_finite(x: Tensor) -> Tensor:
    return x.detach().abs().amax(-1, True) < torch.inf


def _kernel(causal: bool, scale: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Any:
    """ATen lets a masked NaN through, and may give zeros for one that is read.

    So it gets only finite keys, and the rows that read anything else are made NaN afterwards.
    """
    key, value = _for_each_head(query, key), _for_each_head(query, value)
    is_sound = _is_finite(key)
    key, unsound = torch.where(is_sound, key, 0), ~is_sound.mT
    mask = mask if mask is None else torch.atleast_2d(mask)  # type: ignore[no-untyped-call]
    visible = mask if mask is not None and mask.dtype is torch.bool else None
    if causal:
        below = _causal_mask(query, key)
        visible = below if visible is None else visible & below
        if mask is not None:
            mask = mask.where(below, -torch.inf) if mask.is_floating_point() else visible
    if visible is None:
        spoiled = unsound.any(-1, True) | ~_is_finite(query)
    elif mask is None:
        places = torch.arange(key.shape[-2], device=key.device)
        first = torch.where(unsound, places, 2**62).amin(-1, True)
        rows = torch.arange(query.shape[-2], device=key.device)[:, None]
        spoiled = (rows >= first) | ~_is_finite(query)
    else:
        spoiled = (visible & unsound).any(-1, True) | (visible.any(-1, True) & ~_is_finite(query))
    if mask is not None and mask.is_floating_point():
        spoiled = spoiled | ~(mask.detach().amax(-1, True) < torch.inf)
    batch = torch.broadcast_shapes(*[x.shape[:-2] for x in (query, key, value)])  # type: ignore[no-untyped-call]
    query, key, value = (x.expand(*batch, -1, -1) for x in (query, key, value))
    is_causal = causal and mask is None
    result = F.scaled_dot_product_attention(query, key, value, mask, 0.0, is_causal, scale=scale)
    return torch.where(spoiled, torch.nan, result)
