"""Indexing by one mask, which covers the axes of `x` from `axis` on.

NumPy needs no integer indices for this, and those would outweigh the data several times.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._core import Tensor, abstract_tensor, call, define_builtin
from opreg._core.facts import UNARY_LINEAR
from opreg._ops import basics, gather, views
from opreg._ops.shapes import check_broadcast
from opreg.numpy._creation import zeros
from opreg.numpy._dtypes import cast
from opreg.numpy._index_ops import INDEX, INDEX_PUT, apart_from, flat_indices, mask_indices


def _key(mask: Any, axis: int) -> tuple[Any, ...]:
    return (*(slice(None),) * axis, mask)


def _select_abstract(x: Tensor, mask: Tensor, axis: int) -> Tensor:
    shape = (*x.shape[:axis], gather.count_true(mask), *x.shape[axis + mask.ndim :])
    return abstract_tensor(shape, x.dtype, x.device)


def _select_composite(x: Tensor, mask: Tensor, axis: int) -> Tensor:
    if mask.ndim == x.ndim:
        # One flat index is several times cheaper than one for each axis.
        return gather.take(views.reshape(x, (x.size,)), flat_indices(mask), 0)
    result: Tensor = call(INDEX, x, mask_indices(mask), axis)
    return result


def _select_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    total = zeros(ctx.inputs.x.shape, dtype=grad.dtype, device=grad.device)
    call(MASK_PUT, total, ctx.inputs.mask, ctx.inputs.axis, grad)
    return {"x": total}


MASK_SELECT = define_builtin(
    "opreg::mask_select(Tensor x, Tensor mask, int axis) -> Tensor",
    cpu=lambda x, mask, axis: x[_key(mask, axis)],
    abstract=_select_abstract,
    autograd=_select_backward,
    composite=_select_composite,
    saves=["mask"],
    linear=UNARY_LINEAR,
)


def _put_cpu(x: Any, mask: Any, axis: int, value: Any) -> None:
    x[_key(apart_from(x, mask), axis)] = apart_from(x, value)


def _put_abstract(x: Tensor, mask: Tensor, axis: int, value: Tensor) -> None:
    # Only the kernel knows the count, so here the value's own size stands for it.
    after = x.shape[axis + mask.ndim :]
    count = value.shape[-len(after) - 1] if value.ndim > len(after) else 1
    check_broadcast(value.shape, (*x.shape[:axis], count, *after))


def _put_composite(x: Tensor, mask: Tensor, axis: int, value: Tensor) -> None:
    call(INDEX_PUT, x, mask_indices(mask), axis, cast(value, x.dtype))


def _put_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    mask, axis = ctx.inputs.mask, ctx.inputs.axis
    grads = {}
    if ctx.needs_grad.x:
        grads["x"] = basics.copy(grad, "K")
        call(MASK_PUT, grads["x"], mask, axis, np.zeros((), grad.dtype))
    if ctx.needs_grad.value:
        grads["value"] = call(MASK_SELECT, grad, mask, axis)
    return grads


MASK_PUT = define_builtin(
    "opreg::mask_put(Tensor(a!) x, Tensor mask, int axis, Tensor value) -> ()",
    cpu=_put_cpu,
    abstract=_put_abstract,
    autograd=_put_backward,
    composite=_put_composite,
    saves=["mask"],
    linear=(("x", "value"),),
)
