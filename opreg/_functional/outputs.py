"""How the results of a traced function share memory, and how a run makes them do so again.

A result that is a view is not handed out as it was computed. It is taken again, at the very end,
from the caller's own argument or from the fresh array that it is a view of. So results alias as
they do eagerly, whatever a pass or the runtime did with the values in between.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from opreg._core import CPU, Array, Device, Tensor, hooks, wrap
from opreg._core.describe import describe
from opreg._core.device import device_of_buffer
from opreg._core.layout import arrays_overlap
from opreg._core.results import wrap_bare
from opreg._core.roles import leaves
from opreg._core.state import grad_enabled, setting
from opreg._core.views import Path, follow_tensor, root_of
from opreg._errors import CaptureError
from opreg._functional.functionalizer import Functionalizer
from opreg._functional.ties import ties_of
from opreg._prims.writes import assign
from opreg._symbolic import Sym

PLAIN = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, frozenset, type(...)),
    *(np.generic, np.dtype, Device, enum.Enum, type),
)


class Handle(NamedTuple):
    """One array that the caller gets, or that such an array is a view of.

    `at` is the index of a source, of the parent's handle for a view, or else of a final value. A
    "fresh" array must share no memory. A "loose" one shares what a custom kernel made it share.
    """

    kind: Literal["source", "fresh", "loose", "scalar", "view"]
    at: int
    steps: Path = ()
    detached: bool = False
    custom: int | None = None  # For the result of a custom view op, the index of its final value.


class Result(NamedTuple):
    """One leaf of what the function returns: a handle, a final value or a plain constant."""

    kind: Literal["array", "number", "constant"]
    content: Any


class Ending(NamedTuple):
    """All that is left to do when the last op has run."""

    results: tuple[Result, ...]
    handles: tuple[Handle, ...]
    writes: tuple[tuple[int, int], ...]  # The index of a source, and that of its final value.
    public: int  # How many of the final values are outputs. The rest are bases of views.


def describe_ending(
    tracer: Functionalizer, returned: list[Any], is_kept: Callable[[Any], bool]
) -> tuple[Ending, list[Any]]:
    """The ending of a function that returned these leaves, and the final values that it needs."""
    made = [leaf for leaf in returned if not is_kept(leaf)]
    _refuse_shared_constants([leaf for leaf in made if isinstance(leaf, np.ndarray)])
    lifted: dict[int, Tensor] = {}
    for leaf in made:
        if isinstance(leaf, (Tensor, np.ndarray)) and id(leaf) not in lifted:
            tensor = wrap_bare(leaf)
            lifted[id(leaf)] = tracer.lift(tensor, tensor.device)
    finals: list[Any] = []
    numbers = {}
    for leaf in returned:
        if id(leaf) in lifted:
            finals.append(tracer.read(lifted[id(leaf)]))
        elif isinstance(leaf, Sym):
            numbers[id(leaf)] = len(finals)
            finals.append(leaf)
        elif not _is_plain(leaf) and not is_kept(leaf):
            raise CaptureError(
                f"a graph cannot return a {type(leaf).__name__}. Return arrays and numbers, in "
                "tuples, lists, dicts or dataclasses."
            )
    written = [source for source in tracer.sources if source.written]
    writes = tuple((source.index, len(finals) + i) for i, source in enumerate(written))
    finals += [tracer.read(source.tensor) for source in written]
    public = len(finals)
    handles = _Handles(tracer, finals)
    results = tuple(
        Result("array", handles.add(lifted[id(leaf)]))
        if id(leaf) in lifted
        else Result("number", numbers[id(leaf)])
        if id(leaf) in numbers
        else Result("constant", leaf)
        for leaf in returned
    )
    return Ending(results, tuple(handles.made), writes, public), finals


def _is_plain(value: Any) -> bool:
    if type(value) is slice:
        return all(map(_is_plain, (value.start, value.stop, value.step)))
    if type(value) is frozenset:
        return not leaves(list(value), Sym)
    return isinstance(value, PLAIN)


def _refuse_shared_constants(arrays: list[Array]) -> None:
    for i, a in enumerate(arrays):
        if any(a is not b and arrays_overlap(a, b) for b in arrays[:i]):
            raise CaptureError(
                f"two bare arrays that share memory are returned, one a {describe(a)}. Wrap their "
                "base with opreg.numpy.asarray, and take the views from that."
            )


class _Handles:
    def __init__(self, tracer: Functionalizer, finals: list[Any]) -> None:
        self.tracer = tracer
        self.finals = finals
        self.made: list[Handle] = []
        self._known: dict[int, int] = {}
        self._places: dict[int, int] = {
            id(value): i for i, value in reversed(list(enumerate(finals)))
        }

    def add(self, tensor: Tensor) -> int:
        chain = []
        at: Tensor | None = tensor
        while at is not None and id(at) not in self._known:
            parent, steps, detached = _parent_of(at)
            chain.append((at, parent, steps, detached))
            at = parent
        for at, parent, steps, detached in reversed(chain):
            self._known[id(at)] = len(self.made)
            if parent is None:
                self.made.append(self._root(at))
                continue
            custom = None if at._ties is None else at._ties.custom
            final = (
                None if custom is None or custom is not self.tracer.read(at) else self._final(at)
            )
            self.made.append(Handle("view", self._known[id(parent)], steps, detached, final))
        return self._known[id(tensor)]

    def _root(self, tensor: Tensor) -> Handle:
        ties = tensor._ties
        if ties is not None and ties.source is not None:
            return Handle("source", ties.source.index)
        if tensor._scalar:
            return Handle("scalar", self._final(tensor))
        return Handle("loose" if ties is not None and ties.doubts else "fresh", self._final(tensor))

    def _final(self, tensor: Tensor) -> int:
        value = self.tracer.read(tensor)
        if id(value) not in self._places:
            self._places[id(value)] = len(self.finals)
            self.finals.append(value)
        return self._places[id(value)]


def _parent_of(tensor: Tensor) -> tuple[Tensor | None, Path, bool]:
    ties = tensor._ties
    if tensor._scalar or (ties is not None and ties.source is not None):
        return None, (), False
    if tensor._view is not None:
        return tensor._view.parent, tensor._view.steps, tensor._view.detached
    if ties is not None and ties.doubts and (doubt := ties.doubts[0]).step is not None:
        # Taken again from the real parent, it is a view just where NumPy makes it one.
        return doubt.parent, (doubt.step,), doubt.detached
    return None, (), False


def take_results(
    ending: Ending,
    sources: Sequence[Any],
    finals: Sequence[Any],
    view: Callable[[Any, Handle, int], Any],
) -> list[Any]:
    """The object behind each handle, given the caller's sources and the run's final values."""
    made: list[Any] = []
    for handle in ending.handles:
        if handle.kind == "view":
            made.append(view(made[handle.at], handle, len(made)))
        else:
            made.append((sources if handle.kind == "source" else finals)[handle.at])
    return made


def view_of_tensor(parent: Tensor, handle: Handle, steps: Path, finals: Sequence[Any]) -> Tensor:
    with setting(grad_enabled, False if handle.detached else grad_enabled.get()):
        view = follow_tensor(parent, steps) if steps else parent[...]
    if handle.custom is not None and isinstance(tracer := view._owner, Functionalizer):
        # An enclosing graph reads the custom op's own value, as it may be differentiated later.
        view._value = ties_of(view).custom = tracer.read(finals[handle.custom])
        view._stamp = root_of(view)._version
    if handle.custom is not None and grad_enabled.get():
        # The steps give its memory, but the custom op has the say on its gradient.
        view._edge = hooks.edge_of(finals[handle.custom])
        view._edge_stamp = root_of(view)._version
    return view


def write_back(target: Tensor, new: Tensor, old: Tensor) -> None:
    """Stores a source's final value. `old` is the value that the run started from."""
    # An edge that has not changed means that all the writes were made under no_grad.
    # With no edge at all that is not known, and an enclosing graph may be differentiated later.
    edge = hooks.edge_of(old)
    untaped = edge is not None and hooks.edge_of(new) is edge
    with setting(grad_enabled, False if untaped else grad_enabled.get()):
        assign(target, new)


def hand_out(tensor: Tensor, is_scalar: bool, bare: bool) -> Any:
    """A result as the caller gets it: a bare array if they passed only those."""
    if bare and tensor._buffer is not None and hooks.edge_of(tensor) is None:
        if tensor.device is CPU:
            hooks.lend(tensor)
            return tensor._buffer[()] if is_scalar or tensor._scalar else tensor._buffer
        if device_of_buffer(root_of(tensor)._buffer) is tensor.device:  # It can go back in bare.
            return hooks.buffer_of(tensor)
    is_scalar = is_scalar or tensor._scalar
    if tensor._bare and tensor._owner is None:
        tensor = wrap(tensor._buffer, tensor.device)
    if is_scalar and not tensor._scalar:
        tensor = hooks.copy(tensor)
        tensor._scalar = True
    return tensor
