"""The errors of a native call: the host's refusals, and the kernel's own failures."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Final

from opreg._core.values import describe
from opreg._errors import (
    CallError,
    KernelError,
    OpregError,
    RangeError,
    ReadOnlyError,
    ResultError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from opreg._core.op import Op


class KernelValueError(KernelError, ValueError): ...


class KernelTypeError(KernelError, TypeError): ...


class KernelIndexError(KernelError, IndexError): ...


class KernelMemoryError(KernelError, MemoryError): ...


_KINDS: Final[dict[int, type[KernelError]]] = {
    2: KernelValueError,
    3: KernelTypeError,
    4: KernelIndexError,
    5: KernelMemoryError,
}

# By the names that csrc/native_*.cpp use.
_REFUSALS: Final[dict[str, tuple[type[OpregError], str]]] = {
    "type": (CallError, "{what} is {described}, which a native kernel cannot take for its type."),
    "text": (CallError, "{what} cannot be written in UTF-8, which a native kernel needs."),
    "range": (RangeError, "{what} is {described}, but a native kernel's int has 64 bits."),
    "read-only": (ReadOnlyError, "{what} is written, but is read-only. Write to a copy of it."),
    "dtype": (
        UnsupportedError,
        "{what} has the dtype {detail}, which has no C meaning. Convert it, or view it as uint8.",
    ),
    "export": (
        UnsupportedError,
        "{what} is {described}, whose __dlpack__ gave no tensor of DLPack 0.x or 1.x.",
    ),
    "device": (CallError, "{what} is {described}, on another device than the tensors before it."),
    "key": (CallError, "the tensors of this call are not in the memory of the {detail} device."),
    "buffer": (
        ResultError,
        "the memory for a result came as {described}. `empty` must give a C-ordered buffer of "
        "the shape, dtype and device that it is asked for.",
    ),
    "allocated": (
        ResultError,
        "the native kernel called allocate() on a tensor that has its memory. That is for a result "
        "whose Abstract impl has a dynamic_size(), once.",
    ),
    "unallocated": (
        ResultError,
        "the native kernel returned without calling allocate() on a result whose size the data "
        "decides. It must, even for a size of 0.",
    ),
    "shape": (
        ResultError,
        "the native kernel asked for a result of shape {detail[0]}, but the Abstract impl says "
        "{detail[1]}, where -1 is any size from 0 up.",
    ),
}


def refusal(op: Op, reason: str, argument: int, detail: Any) -> OpregError:
    """`argument` is a place in the schema, or -1 for a result."""
    kind, text = _REFUSALS[reason]
    what = f"argument {op.schema.arguments[argument].name!r}" if argument >= 0 else "a result"
    return kind(f"{op.name}: " + text.format(what=what, detail=detail, described=describe(detail)))


def failure(
    op: Op, key: str, location: str, status: int, kind: int, message: bytes | None
) -> KernelError:
    text = message.decode(errors="replace") if message else f"it returned {status}, with no message"
    text, cls = f"{op.name}: {text}\n  {key} kernel: {location}", _KINDS.get(kind, KernelError)
    shapes = op._impl("Abstract")
    if cls is KernelTypeError and shapes is not None and shapes is op._axes_abstract:
        text += f"\n  Abstract impl: {shapes.location}"
    return cls(text)
