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


def _spoiled(causal: bool, mask: Any, bad_queries: Tensor, bad_keys: Tensor) -> Any:
    """The rows with a score that is not finite. `bad_queries` is a column, `bad_keys` a row."""
    if mask is not None and mask.dtype is torch.bool:
        return (mask & bad_keys).any(-1, True) | (mask.any(-1, True) & bad_queries)
    rows = torch.arange(bad_queries.shape[-2], device=bad_keys.device)[:, None]
    columns = torch.arange(bad_keys.shape[-1], device=bad_keys.device)
    first = torch.where(bad_keys, columns if causal else 0, 2**62).amin(-1, True)
    spoiled = (rows >= first) | bad_queries
    return spoiled if mask is None else spoiled | ~(mask.detach().amax(-1, True) < torch.inf)


def _kernel(causal: bool, scale: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Any:
    """ATen lets a masked NaN through, and may give zeros for one that is read.

    So it gets finite queries and keys, and the rows that read any other are made NaN afterwards.
    """
    key, value = _for_each_head(query, key), _for_each_head(query, value)
    bad_queries, bad_keys = ~_is_finite(query), ~_is_finite(key)
    query, key = torch.where(bad_queries, 0, query), torch.where(bad_keys, 0, key)
    if mask is not None:
        mask = mask[(None,) * (2 - mask.ndim)]
        if causal:
            mask = mask.where(
                _causal_mask(query, key), -torch.inf if mask.is_floating_point() else False
            )
    spoiled = _spoiled(causal, mask, bad_queries, bad_keys.mT)
    batch = torch.broadcast_shapes(*[x.shape[:-2] for x in (query, key, value)])
    query, key, value = (x.expand(*batch, -1, -1) for x in (query, key, value))
    is_causal = causal and mask is None
    result = F.scaled_dot_product_attention(query, key, value, mask, 0.0, is_causal, scale=scale)
    # By a product, so that the gradient is NaN too.
    return result * torch.where(spoiled, torch.nan, result.new_ones(()))
