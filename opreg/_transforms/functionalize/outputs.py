"""Finds the `OutputSpec` of a functionalized call, and applies one: the epilogue of a run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg._bits import arrays_overlap
from opreg._core import CPU, Array, Tensor, hooks, wrap
from opreg._core.describe import describe
from opreg._core.device import device_of_buffer
from opreg._core.memory.views import Path, follow_tensor, root_of
from opreg._core.results import wrap_bare
from opreg._core.schema_info import leaves
from opreg._core.stack import grad_enabled, setting
from opreg._errors import CaptureError
from opreg._ir.output_spec import PLAIN, OutputAlias, OutputSpec, Result
from opreg._ops.basics import copy
from opreg._ops.writes import assign
from opreg._symbolic import Sym
from opreg._transforms.autograd.edges import edge_of
from opreg._transforms.autograd.saved import lend
from opreg._transforms.functionalize.functionalizer import Functionalize
from opreg._transforms.functionalize.may_alias import alias_state


def output_spec_of(
    tracer: Functionalize, returned: list[Any], is_opaque: Callable[[Any], bool]
) -> tuple[OutputSpec, list[Any]]:
    """The output spec and the flat outputs of a function that returned these pytree leaves."""
    made = [leaf for leaf in returned if not is_opaque(leaf)]
    _refuse_shared_constants([leaf for leaf in made if isinstance(leaf, np.ndarray)])
    lifted: dict[int, Tensor] = {}
    for leaf in made:
        if isinstance(leaf, (Tensor, np.ndarray)) and id(leaf) not in lifted:
            tensor = wrap_bare(leaf)
            lifted[id(leaf)] = tracer.lift(tensor, tensor.device)
    flat_outputs: list[Any] = []
    numbers = {}
    for leaf in returned:
        if id(leaf) in lifted:
            flat_outputs.append(tracer.read(lifted[id(leaf)]))
        elif isinstance(leaf, Sym):
            numbers[id(leaf)] = len(flat_outputs)
            flat_outputs.append(leaf)
        elif not _is_plain_data(leaf) and not is_opaque(leaf):
            raise CaptureError(
                f"a traced function cannot return a {type(leaf).__name__}. Return arrays and "
                "numbers, in tuples, lists, dicts or dataclasses."
            )
    written = [source for source in tracer.sources if source.written]
    writes = tuple((source.index, len(flat_outputs) + i) for i, source in enumerate(written))
    flat_outputs += [tracer.read(source.tensor) for source in written]
    public = len(flat_outputs)
    aliases = _Aliases(tracer, flat_outputs)
    results = tuple(
        Result("array", aliases.add(lifted[id(leaf)]))
        if id(leaf) in lifted
        else Result("number", numbers[id(leaf)])
        if id(leaf) in numbers
        else Result("constant", leaf)
        for leaf in returned
    )
    return OutputSpec(results, tuple(aliases.made), writes, public), flat_outputs


def _is_plain_data(value: Any) -> bool:
    if type(value) is slice:
        return all(map(_is_plain_data, (value.start, value.stop, value.step)))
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


class _Aliases:
    def __init__(self, tracer: Functionalize, flat_outputs: list[Any]) -> None:
        self.tracer = tracer
        self.flat_outputs = flat_outputs
        self.made: list[OutputAlias] = []
        self._known: dict[int, int] = {}
        self._places: dict[int, int] = {
            id(value): i for i, value in reversed(list(enumerate(flat_outputs)))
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
            custom = None if at._aliasing is None else at._aliasing.custom
            flat = (
                None if custom is None or custom is not self.tracer.read(at) else self._flat_at(at)
            )
            self.made.append(OutputAlias("view", self._known[id(parent)], steps, detached, flat))
        return self._known[id(tensor)]

    def _root(self, tensor: Tensor) -> OutputAlias:
        aliasing = tensor._aliasing
        if aliasing is not None and aliasing.source is not None:
            return OutputAlias("source", aliasing.source.index)
        if tensor._scalar:
            return OutputAlias("scalar", self._flat_at(tensor))
        return OutputAlias(
            "loose" if aliasing is not None and aliasing.maybe_views else "fresh",
            self._flat_at(tensor),
        )

    def _flat_at(self, tensor: Tensor) -> int:
        value = self.tracer.read(tensor)
        if id(value) not in self._places:
            self._places[id(value)] = len(self.flat_outputs)
            self.flat_outputs.append(value)
        return self._places[id(value)]


def _parent_of(tensor: Tensor) -> tuple[Tensor | None, Path, bool]:
    aliasing = tensor._aliasing
    if tensor._scalar or (aliasing is not None and aliasing.source is not None):
        return None, (), False
    if tensor._view is not None:
        return tensor._view.parent, tensor._view.steps, tensor._view.detached
    if (
        aliasing is not None
        and aliasing.maybe_views
        and (maybe_view := aliasing.maybe_views[0]).step is not None
    ):
        # Taken again from the real parent, it is a view just where NumPy makes it one.
        return maybe_view.parent, (maybe_view.step,), maybe_view.detached
    return None, (), False


def take_results(
    output_spec: OutputSpec,
    sources: Sequence[Any],
    flat_outputs: Sequence[Any],
    view: Callable[[Any, OutputAlias, int], Any],
) -> list[Any]:
    """The object behind each `OutputAlias`, given the caller's sources and the flat outputs."""
    made: list[Any] = []
    for alias in output_spec.aliases:
        if alias.kind == "view":
            made.append(view(made[alias.at], alias, len(made)))
        else:
            made.append((sources if alias.kind == "source" else flat_outputs)[alias.at])
    return made


def view_of_tensor(
    parent: Tensor, alias: OutputAlias, steps: Path, flat_outputs: Sequence[Any]
) -> Tensor:
    with setting(grad_enabled, False if alias.detached else grad_enabled.get()):
        view = follow_tensor(parent, steps) if steps else parent[...]
    if alias.custom is not None and isinstance(tracer := view._owner, Functionalize):
        # An enclosing graph reads the custom op's own value, as it may be differentiated later.
        view._value = alias_state(view).custom = tracer.read(flat_outputs[alias.custom])
        view._stamp = root_of(view)._version
    if alias.custom is not None and grad_enabled.get():
        # The steps give its memory, but the custom op has the say on its gradient.
        view._edge = edge_of(flat_outputs[alias.custom])
        view._edge_stamp = root_of(view)._version
    return view


def write_back(target: Tensor, new: Tensor, old: Tensor) -> None:
    """Stores a written source's last value. `old` is the value that the run started from."""
    # An edge that has not changed means that all the writes were made under no_grad.
    # With no edge at all that is not known, and an enclosing graph may be differentiated later.
    edge = edge_of(old)
    untaped = edge is not None and edge_of(new) is edge
    with setting(grad_enabled, False if untaped else grad_enabled.get()):
        assign(target, new)


def to_caller(tensor: Tensor, is_scalar: bool, bare: bool) -> Any:
    """A result as the caller gets it: a bare array if they passed only those."""
    if bare and tensor._buffer is not None and edge_of(tensor) is None:
        if tensor.device is CPU:
            lend(tensor)
            return tensor._buffer[()] if is_scalar or tensor._scalar else tensor._buffer
        if device_of_buffer(root_of(tensor)._buffer) is tensor.device:  # It can go back in bare.
            return hooks.driver.buffer_of(tensor)
    is_scalar = is_scalar or tensor._scalar
    if tensor._bare and tensor._owner is None:
        tensor = wrap(tensor._buffer, tensor.device)
    if is_scalar and not tensor._scalar:
        tensor = copy(tensor)
        tensor._scalar = True
    return tensor
