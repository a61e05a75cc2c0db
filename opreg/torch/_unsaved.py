"""What a backward in torch gets for a tensor whose data it cannot have."""

from __future__ import annotations

from typing import Any, Final, NoReturn

import torch

from opreg._core.schema_info import leaves, map_leaves
from opreg._errors import GradientError
from opreg.torch import _private

# Functions that read only the shape, dtype and device of their first argument, or of the others.
OF_FIRST: Final = frozenset(
    [f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn")]
    + [f"new_{kind}" for kind in ("empty", "zeros", "ones", "full", "tensor", "empty_strided")]
    + ["dim", "size", "numel", "element_size", "is_floating_point", "is_complex", "__len__"]
    + ["ndim", "layout", "is_cuda", "is_cpu", "get_device"]
)
_OF_OTHERS: Final = frozenset(["view_as", "reshape_as", "expand_as", "type_as", "to"])


class Unsaved(torch.Tensor):
    """Its shape, dtype and device hold. Any other use raises `why`."""

    shape: Any = None  # Each instance has its own of these three.
    dtype: Any = None
    device: Any = None
    _why: str

    def __new__(cls, shape: Any, dtype: torch.dtype, device: torch.device, why: str) -> Unsaved:
        self: Unsaved = _private.make_wrapper(cls, shape, dtype=dtype, device=device)
        self.__dict__ = {"shape": shape, "dtype": dtype, "device": device, "_why": why}
        return self

    def __init__(self, *_: Any) -> None:
        pass

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<unsaved tensor of {self.dtype}{list(self.shape)}>"

    def like(self) -> torch.Tensor:
        return torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape)

    def refuse(self) -> NoReturn:
        raise GradientError(self._why)

    @classmethod
    def __torch_function__(cls, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = fn.__self__.__name__ if fn.__name__ == "__get__" else fn.__name__  # A property.
        name = name.partition(".")[0]
        first, others = args[:1], [args[1:], kwargs]
        read = others if name in OF_FIRST else first if name in _OF_OTHERS else [first, others]
        for unsaved in leaves(read, Unsaved):
            unsaved.refuse()
        args, kwargs = map_leaves(Unsaved.like, (args, kwargs or {}), Unsaved)
        return fn(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]  # For where that is off.

    def data_ptr(self) -> NoReturn:
        self.refuse()
