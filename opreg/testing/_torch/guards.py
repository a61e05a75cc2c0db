"""Guard zones around PyTorch's memory, on any device, and a mark in what it leaves unwritten."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any, Final

import torch

from opreg._core.schema_info import leaves, map_leaves
from opreg.torch import _private
from opreg.torch._storages import shares_storage
from opreg.torch._values import has_flags

# Not the byte around an argument, which a kernel that copies past the end would write here.
_GUARD: Final = 0x5A5A5A5A5A5A5A5A
# An unmasked store writes a whole tile, however small the tensor is.
_FRONT, _BEHIND, _MOST_BEHIND = 1 << 14, 1 << 17, 1 << 24
_EMPTY: Final = ("aten::empty", "aten::new_empty")  # How the names of such factories start.
_RESIZES: Final = (torch.ops.aten.resize_.default, torch.ops.aten.resize_as_.default)


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def tensor_in(storage: Any, dtype: torch.dtype, offset: Any, shape: Any, strides: Any) -> Any:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is dense, with memory of its own that holds its values."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or has_flags(tensor))
    )


def run_inside(mode: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Passes a call on from a dispatch mode, which then also sees the calls that its kernel makes.

    That goes straight to the kernel, so it is not done where another mode or a subclass is next.
    """
    tensors = leaves((args, kwargs), torch.Tensor)
    keys = {tensor.device.type.upper() for tensor in tensors}
    key = getattr(torch.DispatchKey, min(keys - {"CPU"}, default="CPU"), None)
    if key is None or _private.count_dispatch_modes() or not all(map(is_plain, tensors)):
        return func(*args, **kwargs)
    if not tensors and not _private.has_kernel(func, "CompositeExplicitAutograd"):
        return func(*args, **kwargs)  # An argument may name the device.
    with mode:
        return func.redispatch(torch.DispatchKeySet(key), *args, **kwargs)


@dataclass
class _Allocation:
    storage: weakref.ref[torch.UntypedStorage]
    memory: torch.Tensor
    nbytes: int
    seen: torch.Tensor | None = None  # Its bytes after the last of PyTorch's own ops.

    def is_overrun(self) -> bool:
        end = _FRONT + self.nbytes
        whole = end + -end % 8
        words = (self.memory[:_FRONT].view(torch.int64), self.memory[whole:].view(torch.int64))
        is_hit = bool((self.memory[end:whole] != _GUARD % 256).any()) if whole > end else False
        return is_hit or any(int(bound) != _GUARD for zone in words for bound in zone.aminmax())


class Guards(_private.TorchDispatchMode):
    """Moves each new tensor between guard zones. One from `empty` and its kin holds `fill`.

    With `probes`, it also finds out whether anything but PyTorch's own ops writes to a tensor.
    """

    supports_higher_order_operators = True

    def __init__(self, fill: int, probes: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fill, self.probes = fill, probes
        self.has_raw_write = False
        self._has_overrun = False
        self._live: list[_Allocation] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def allocate(self, nbytes: int, device: torch.device) -> torch.UntypedStorage:
        self._has_overrun |= any(a.is_overrun() for a in self._live if a.storage() is None)
        self._live = [a for a in self._live if a.storage() is not None]
        words = (_FRONT + nbytes + max(_BEHIND, min(2 * nbytes, _MOST_BEHIND))) // 8
        memory = torch.full((words,), _GUARD, dtype=torch.int64, device=device).view(torch.uint8)
        storage = memory.untyped_storage()[_FRONT : _FRONT + nbytes]
        self._live.append(_Allocation(weakref.ref(storage), memory, nbytes))
        return storage  # type: ignore[no-any-return]

    def has_overrun(self) -> bool:
        return self._has_overrun or any(each.is_overrun() for each in self._live)

    def remember(self) -> None:
        for each in self._live if self.probes and not self.has_raw_write else ():
            each.seen = each.memory[_FRONT : _FRONT + each.nbytes].clone()

    def compare(self) -> None:
        self.has_raw_write = self.has_raw_write or any(
            not torch.equal(each.seen, each.memory[_FRONT : _FRONT + each.nbytes])
            for each in self._live
            if each.seen is not None
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, _private.OpOverload):
            return func(*args, **kwargs)
        if func.namespace != "aten":
            return run_inside(self, func, args, kwargs)
        self.compare()
        if func in _RESIZES:
            _make_room(args[0], args[1])
        taken = leaves((args, kwargs), torch.Tensor)

        def guarded(tensor: torch.Tensor) -> torch.Tensor:
            is_new = is_plain(tensor) and not any(shares_storage(tensor, t) for t in taken)
            if func.is_view or not is_new or not tensor.numel() or tensor.is_pinned():
                return tensor
            old = tensor.untyped_storage()
            new = self.allocate(old.nbytes(), tensor.device)
            if func.name().startswith(_EMPTY):
                bytes_of(new).fill_(self.fill)
            else:
                bytes_of(new).copy_(bytes_of(old))
            offset = tensor.storage_offset()
            return tensor_in(new, tensor.dtype, offset, tensor.shape, tensor.stride())  # type: ignore[no-any-return]

        result = map_leaves(guarded, func(*args, **kwargs), torch.Tensor)
        self.remember()
        return result


def _make_room(tensor: torch.Tensor, size: Any) -> None:
    """Guarded memory cannot grow, so a tensor that must moves to ordinary memory."""
    count = size.numel() if isinstance(size, torch.Tensor) else torch.Size(size).numel()
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    if not storage.resizable() and (offset + count) * tensor.itemsize > storage.nbytes():
        tensor.set_(
            bytes_of(storage).clone().untyped_storage(), offset, tensor.shape, tensor.stride()
        )
