"""The little that the call path must do to a device's buffers, which it cannot look inside."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg._bits import arrays_overlap
from opreg._errors import UnsupportedError


class BufferOps:
    """Uses the buffer's own NumPy-like members. A backend whose buffers lack them overrides."""

    def copy(self, buffer: Any) -> Any:
        """A C-ordered copy."""
        if not hasattr(buffer, "copy"):
            raise UnsupportedError(
                f"a {type(buffer).__name__} must be copied but has no copy(). Give it one, or "
                "register a Backend for its device."
            )
        return buffer.copy()

    def is_contiguous(self, buffer: Any) -> bool:
        """Whether it is in C order. A buffer that shows no flags has no other layout."""
        flags = getattr(buffer, "flags", None)
        return bool(getattr(flags, "c_contiguous", True) and getattr(flags, "aligned", True))

    def assign(self, destination: Any, source: Any) -> None:
        destination[...] = source

    def may_share_memory(self, a: Any, b: Any) -> bool:
        """Quick, and may err towards True: that only costs a copy."""
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
            return a is b or bool(np.may_share_memory(a, b))
        first, second = _extent(a), _extent(b)
        if first and second:
            return a is b or (first[0] < second[1] and second[0] < first[1])
        return _owner(a) is _owner(b)

    def unshared(self, results: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        """`results`, with a copy of each that may share memory with `others` or an earlier one."""
        owners: set[int] = set()
        addressed: list[Any] = []  # Only buffers that show their memory are compared in pairs.
        own = []
        for i, buffer in enumerate((*others, *results)):
            shows_memory = isinstance(buffer, np.ndarray) or _extent(buffer) is not None
            if i >= len(others):
                if shows_memory:
                    is_shared = any(self.may_share_memory(buffer, each) for each in addressed)
                else:
                    is_shared = id(_owner(buffer)) in owners
                own.append(self.copy(buffer) if is_shared else buffer)
            owners.add(id(_owner(buffer)))
            addressed += [buffer] * shows_memory
        return own

    def shares_memory(self, a: Any, b: Any) -> bool:
        """As exact as it can be: True makes a call fail."""
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
            return arrays_overlap(a, b)
        return self.may_share_memory(a, b)


def _owner(buffer: Any) -> object:
    base = getattr(buffer, "base", None)
    return buffer if base is None else base


def _extent(buffer: Any) -> tuple[int, int] | None:
    """The first address of a CUDA array and the one past its last."""
    interface = getattr(buffer, "__cuda_array_interface__", None)
    if interface is None:
        return None
    shape, itemsize = interface["shape"], np.dtype(interface["typestr"]).itemsize
    begin = interface["data"][0]
    if 0 in shape:
        return 0, 0
    if interface.get("strides") is None:
        return begin, begin + itemsize * int(np.prod(shape))
    spans = [stride * (size - 1) for size, stride in zip(shape, interface["strides"], strict=True)]
    return begin + sum(s for s in spans if s < 0), begin + itemsize + sum(s for s in spans if s > 0)


_default = BufferOps()
_by_key: dict[str, BufferOps] = {}


def buffer_ops(key: str) -> BufferOps:
    return _by_key.get(key, _default)


def set_buffer_ops(key: str, ops: BufferOps | None) -> None:
    """Sets the `BufferOps` of a canonical device key. None restores the default."""
    _by_key[key] = ops or _default
