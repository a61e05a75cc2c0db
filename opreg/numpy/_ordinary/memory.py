"""The memory behind the arrays that NumPy's factories make in a scope.

Open arrays
-----------
Such an array is a real ndarray, so Python and compiled libraries can read and fill it. Only its
class differs, by which it learns of its views and of writes. When traced data first reaches its
memory, it and all its views turn, in place, into proxies of Tensors. These are no ndarrays, so
nothing can read the old elements. When its scope ends an array turns into a plain ndarray, wherever
it has been stored. If it had become a proxy, the tracer refuses that.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._C import array_class, leaves, map_leaves, set_class
from opreg._core import CPU, Array, Tensor
from opreg._core.describe import describe
from opreg._core.origins import SIZED, mark
from opreg._core.stack import current_tracer, grad_enabled, setting
from opreg._core.tensor import is_taped
from opreg._errors import CaptureError
from opreg._ops.pointwise import kind
from opreg.numpy._ordinary.holders import Stamp, foreign_view, stamp
from opreg.numpy._ordinary.scopes import Scope, current_scope
from opreg.numpy._ordinary.tensors import root_for, view_for
from opreg.numpy._placement import device_among

OpenArray = array_class(True)
TracedArray = array_class(False)

_base_of = vars(np.ndarray)["base"].__get__


class Memory:
    """One allocation. Nobody else gets its owner, so each reference to that is a view's."""

    def __init__(self, owner: Array, scope: Scope) -> None:
        self.owner, self.scope, self.made = owner, scope, stamp()
        self.members: dict[int, Member] = {}
        self.first: Callable[[], Any] = lambda: None


class Member(weakref.ref[Any]):
    """One array over a Memory. A Tensor's own array has `on_trace`, and keeps its class."""

    key: int
    memory: Memory
    tensor: Tensor
    was_writeable = False
    on_trace: Callable[[Tensor], None] | None = None


_members: dict[int, Member] = {}
_memories: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()


def _forget(member: Member) -> None:
    if _members.get(member.key) is member:
        del _members[member.key]
        del member.memory.members[member.key], member.memory.scope.arrays[member.key]


def _add(array: Any, memory: Memory) -> Member:
    member, key = Member(array, _forget), id(array)
    member.key, member.memory = key, memory
    if key in _members:
        _forget(_members[key])
    _members[key] = memory.members[key] = memory.scope.arrays[key] = member
    return member


def plain(array: Any) -> Array:
    """An ndarray over the same elements, for the length of one call."""
    return np.ndarray.view(array, np.ndarray)


def opened(array: Array) -> Any:
    """An open array in place of one that NumPy has just made, if traced data could fill it."""
    owner = array if array.base is None else array.base
    memory = _memories.get(id(owner))
    if memory is None:
        scope = current_scope()
        is_own = type(owner) is np.ndarray and owner.flags.owndata
        if scope is None or not is_own or kind(owner.dtype) not in "biufc":
            return array
        memory = _memories[id(owner)] = Memory(owner, scope)
    view = array.view()
    set_class(view, OpenArray)
    _add(view, memory)
    if array is owner:
        memory.first = weakref.ref(view)
    return view


def adopt(array: Any) -> None:
    """For an instance that compiled code has made: it is open only as a view of an open array."""
    member = _members.get(id(_base_of(array)))
    if member is None:
        set_class(array, np.ndarray)
    else:
        _add(array, member.memory)


def is_open(array: Any) -> bool:
    """Whether a plain array lies in the memory of an open one."""
    return type(array) is np.ndarray and array.base is not None and id(array.base) in _memories


def watch(array: Array, on_trace: Callable[[Tensor], None]) -> None:
    """`on_trace` will get the Tensor that replaces a plain array which `is_open`."""
    _add(array, _memories[id(array.base)]).on_trace = on_trace


def redirect(array: Array, tensor: Tensor) -> None:
    """Makes a plain array the proxy of a Tensor, until the current scope ends."""
    if type(array) is np.ndarray and (scope := current_scope()) is not None:
        _add(array, Memory(np.empty(0), scope)).tensor = tensor
        set_class(array, TracedArray)


def base_of(array: Any) -> Any:
    """What `base` would be if the first open array over the memory owned it."""
    member = _members.get(id(array))
    first = None if member is None else member.memory.first()
    return None if first is array else _base_of(array) if first is None else first


def tensor_behind(array: Any) -> Tensor:
    return _members[id(array)].tensor


def with_tensors(nest: Any) -> Any:
    """The nest with the Tensor behind each traced array."""
    return map_leaves(tensor_behind, nest, TracedArray) if leaves(nest, TracedArray) else nest


def has_no_array(tensor: Tensor) -> bool:
    """Whether NumPy cannot get its data, or would lose a gradient or pin a size by that."""
    if tensor._origin == SIZED or tensor._device is not CPU or tensor._unsaved is not None:
        return True
    return is_taped(tensor) or tensor._real() is None


def is_traced(nest: Any) -> bool:
    return any(map(has_no_array, leaves(with_tensors(nest), Tensor)))


def ready(written: Any, operands: Any) -> Any:
    """The operands of a call that writes `written`, with Tensors where it needs them."""
    targets = leaves(written, OpenArray)
    if targets and is_traced(operands):
        for array in targets:
            trace(array, operands)
    return with_tensors(operands)


def trace(array: Any, operands: Any) -> bool:
    """Turns the arrays over the memory of `array` into Tensors, on the device of `operands`.

    False if that memory is not open, or is a closed-over constant to the current tracer.
    """
    found, tracer = _members.get(id(array)), current_tracer()
    if found is None or id(found.memory.owner) not in _memories:
        return False
    memory = found.memory
    if memory.scope.tracer is not tracer:
        return False
    _refuse_unknown_views(memory)
    members = _members_of(memory)
    device = device_among(leaves(with_tensors(operands), Tensor))
    # A Tensor's own array is a constant of the graph already, and reinplacing elides its copy.
    may_fill = all(member.on_trace is None for member, _ in members)
    with setting(grad_enabled, True):
        root, dense = root_for(memory.owner, device, may_fill)
        tensors = [mark(view_for(plain(each), root, dense), SIZED) for _, each in members]
    del _memories[id(memory.owner)]
    for (member, each), tensor in zip(members, tensors, strict=True):
        if member.on_trace is not None:
            member.on_trace(tensor)
            continue
        member.tensor, member.was_writeable = tensor, each.flags.writeable
        each.flags.writeable = False  # Some compiled code writes its `out` with no type check.
        set_class(each, TracedArray)
        if tracer is not None:
            tracer.must_not_outlive(each, tensor)
    return True


def _members_of(memory: Memory) -> list[tuple[Member, Any]]:
    pairs = ((member, member()) for member in list(memory.members.values()))
    return [(member, array) for member, array in pairs if array is not None]


def _refuse_unknown_views(memory: Memory) -> None:
    def has_some() -> bool:
        known = sum(_base_of(array) is memory.owner for _, array in _members_of(memory))
        return sys.getrefcount(memory.owner) > known + 2  # The Memory's, and the argument.

    if has_some() and (gc.collect(), has_some())[1]:
        raise CaptureError(
            f"traced data is written into a {describe(memory.owner)}, but a plain view of it is "
            "still in use, which would keep the old elements. Take that view after the write, or "
            "take a .copy()."
        )
    refuse_foreign_views(memory.owner, memory.made)


def refuse_foreign_views(owner: Array, since: Stamp) -> None:
    if foreign_view(owner, since) is not None:
        gc.collect()
        if (view := foreign_view(owner, since)) is not None:
            cls = type(view)
            name = f"{cls.__module__}.{cls.__name__}".removeprefix("builtins.")
            raise CaptureError(
                f"traced data is written into a {describe(owner)}, but a {name} of it is still in "
                "use, which would keep the old elements. Make that of a .copy()."
            )


def release(array: Any) -> None:
    """Makes an open or traced array a plain ndarray, with the elements that NumPy last gave it."""
    if type(array) in (OpenArray, TracedArray):
        set_class(array, np.ndarray)
    if (member := _members.get(id(array))) is not None:
        _forget(member)
        if member.was_writeable:
            array.flags.writeable = True


def release_all(scope: Scope, keeps_tensors: bool) -> None:
    for member in list(scope.arrays.values()):
        _memories.pop(id(member.memory.owner), None)
        array = member()
        if array is not None and not (keeps_tensors and type(array) is TracedArray):
            release(array)
