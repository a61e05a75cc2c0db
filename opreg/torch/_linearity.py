"""Whether a backward in torch is linear in its gradients, so that forward mode may transpose it.

PyTorch differentiates the backward, on fakes. It is linear, or adds a constant, if that derivative
does not depend on the gradients and the tape has seen each use of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final

import torch

from opreg._core.schema_info import leaves
from opreg.torch import _private
from opreg.torch._backwards import by_tape, pull_back
from opreg.torch._unsaved import OF_FIRST

# Their derivative is the same nearly everywhere, though they are not linear.
_STEPS: Final = frozenset(
    ["sign", "sgn", "round", "floor", "ceil", "trunc", "frac", "fmod", "remainder", "floor_divide"]
)


def nonlinearity(backward: Callable[[list[Any]], Any], tensors: Any, flags: Sequence[bool]) -> str:
    """What it does with the tensors that `flags` marks, in words that follow "it". Nothing if it
    may be linear in them."""
    with (
        by_tape(tensors, flags) as (tensors, varied, _),
        _Flow(leaves(varied, torch.Tensor)) as flow,
    ):
        results = leaves(backward(tensors), torch.Tensor)
        flow.check(results)
        if problem := str(flow.problem):
            return problem
        pairs = [(y, torch.zeros_like(y)) for y in results]
        found = leaves(pull_back(pairs, varied, False), torch.Tensor)
        return "is not: its derivative depends on them" * any(map(flow.reaches, found))


class _Flow(_private.TorchDispatchMode):
    """Follows the data of some tensors, by the storages that it gets into."""

    def __init__(self, sources: list[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.problem = ""
        self._reached = {_private.storage_address(tensor): tensor for tensor in sources}

    def reaches(self, tensor: torch.Tensor) -> bool:
        return _private.storage_address(tensor) in self._reached

    def check(self, tensors: list[torch.Tensor]) -> None:
        if any(self.reaches(tensor) and not tensor.requires_grad for tensor in tensors):
            self.problem = self.problem or "compares them, or drops their history"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        result = func(*args, **kwargs)
        read = leaves([args[name in OF_FIRST :], kwargs], torch.Tensor)
        if func.namespace == "prim" or not any(map(self.reaches, read)):
            return result
        if name.removesuffix("_") in _STEPS or kwargs.get("rounding_mode"):
            self.problem = self.problem or f"passes them through {func}"
        if not func.is_view:
            self.check(read)
        arguments = _private.schema_of(func).arguments
        given = dict(zip([a.name for a in arguments], args, strict=False)) | kwargs
        written = [given.get(a.name) for a in arguments if a.is_write]
        for tensor in leaves([result, written], torch.Tensor):
            self._reached[_private.storage_address(tensor)] = tensor
        return result
