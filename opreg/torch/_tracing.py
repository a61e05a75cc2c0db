"""Whether PyTorch is watching a call, and what its compilers assume of an opaque one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, TypeVar

import torch
from torch._C import _functorch
from torch._C._dynamo import eval_frame
from torch._higher_order_ops.effects import _register_effectful_op
from torch._library.effects import EffectType
from torch.fx.experimental.proxy_tensor import get_proxy_mode

F = TypeVar("F", bound=Callable[..., Any])

LIBRARY: Final = torch.library.Library("opreg", "FRAGMENT")
PLAIN: Final = (torch.Tensor, torch.nn.Parameter)

_NO_DISPATCH: Final = torch.Tensor.__torch_dispatch__
_count_modes: Final = torch._C._len_torch_dispatch_stack
_in_functorch: Final = torch._C._are_functorch_transforms_active
_jit_trace: Final = torch._C._get_tracing_state
_is_included: Final = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH: Final = torch._C.DispatchKey.PreDispatch
_WRAPPERS: Final = {
    "vmap": _functorch.is_batchedtensor,
    "grad or jvp": _functorch.is_gradtrackingtensor,
    "functionalize": _functorch.is_functionaltensor,
}


def is_watched() -> bool:
    """Whether a mode or a tracer of any kind is on, in this thread."""
    return bool(_count_modes() or _in_functorch() or _is_included(_PRE_DISPATCH) or _jit_trace())


def is_traced(tensors: list[torch.Tensor], by_any_mode: bool = True) -> bool:
    """Whether a call must go through PyTorch's dispatcher, or it would be lost or have no data.

    Without `by_any_mode`, a mode that only looks on, such as a FLOP counter, does not count.
    """
    if is_watched() and (by_any_mode or _in_functorch() or _jit_trace() or get_proxy_mode()):
        return True
    return any(t.is_meta or type(t).__torch_dispatch__ is not _NO_DISPATCH for t in tensors)


def transforms_of(tensors: list[torch.Tensor]) -> set[str]:
    """The transforms of torch.func that have wrapped any of these, at any depth."""
    found = set()
    for tensor in tensors:
        while _functorch.is_functorch_wrapped_tensor(tensor):
            found |= {name for name, wraps in _WRAPPERS.items() if wraps(tensor)}
            tensor = _functorch.get_unwrapped(tensor)
    return found


def untraced(fn: F) -> F:
    """Keeps Dynamo out of a function and all that it calls, at no cost to a call.

    After a graph break Dynamo would take up each new frame, and run a kernel on its own NumPy.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(fn.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return fn


def fresh(tensor: torch.Tensor) -> torch.Tensor:
    """A result laid out as its fake is: in C order, and aligned as Inductor assumes."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def keep_in_order(target: Any) -> None:
    """Makes a torch op an effect: never dropped, merged or moved past another."""
    _register_effectful_op(target, EffectType.ORDERED)
    torch.fx.node.has_side_effect(target)
