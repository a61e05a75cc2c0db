"""A capture for `compile`, whose graph follows Python state where a snapshot would freeze it.

The traced values that the function stores become further results of the graph, so that the state
gets real ones. A store that the function never reads back, such as a line of a log, is made again
after each run. After any other change the graph serves this one call.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opreg._compile.capture import WatchedCapture, positional_names
from opreg._compile.graph import Graph
from opreg._compile.guard_making import call_guards, overlap_obstacle, reads_floats
from opreg._compile.recapture import CHANGE, FILL, Obstacle
from opreg._compile.shared_state import KernelState
from opreg._core import CPU, Tensor, as_scalar, needs_grad, root_of, wrap
from opreg._core.describe import describe
from opreg._core.origins import untraced_class
from opreg._core.pytree import Tree, container_pairs, flatten
from opreg._errors import OpregError
from opreg._ir.output_spec import PLAIN
from opreg._ir.signature import CallGuards, Slot, canonical
from opreg._pystate.guards import ABSENT, Guard, Guards, Kind
from opreg._pystate.places import Change
from opreg._pystate.stores import Substitution
from opreg._transforms.autograd.edges import is_leaf

if TYPE_CHECKING:
    from opreg._compile.placed import Placed


class Stored(NamedTuple):
    """In a store that is made again: the graph's further result at this position."""

    at: int


class Given(NamedTuple):
    """In the graph's result: the container at this position among the arguments."""

    at: int


class Epilogue(NamedTuple):
    """The epilogue for Python state: the stores that each call makes after the graph has run."""

    stores: tuple[tuple[Callable[[Any], None], Any], ...]  # How each is made, and of what.
    are_bare: tuple[bool, ...]  # For each further result.
    positional: tuple[str, ...]
    state_ids: frozenset[int] | None  # The ids of the state in a result that has a `Given`.

    def after(self, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        result, values = run()
        values = _as_untraced(values, self.are_bare)
        for put, value in self.stores:
            put(_mapped(value, lambda item: values[item.at] if type(item) is Stored else item))
        return self.with_arguments(result, args, kwargs)

    def with_arguments(self, result: Any, args: Any, kwargs: Any) -> Any:
        if self.state_ids is None:
            return result
        call = canonical(self.positional, args, kwargs)
        given = [container for container, _ in container_pairs(call, call)]
        return Substitution(lambda v: given[v.at] if type(v) is Given else ABSENT, self.state_ids)(
            result
        )


class Entry(NamedTuple):
    """A graph that `compile` keeps."""

    graph: Graph | Placed
    guards: Guards
    epilogue: Epilogue | None


class Rerun(NamedTuple):
    text: str
    cost: int = CHANGE


class LiveCapture(WatchedCapture):
    is_live = True
    error: Exception | None = None  # The function's own, which is raised when the graph has run.

    def _begin(self) -> None:
        super()._begin()
        self._kernels = KernelState()
        self.record.on_custom_call = self._kernels.note

    def _failed(self, error: Exception) -> None:
        """What it did up to an exception of its own is done, as it is untraced."""
        has_done = self.effects.changes or any(source.written for source in self.tracer.sources)
        if isinstance(error, OpregError) or not has_done:
            raise error
        traceback.clear_frames(error.__traceback__)  # They hold traced values.
        self.error = error

    def _results(self, result: Any) -> tuple[list[Any], Tree | None, Callable[[Any], bool]]:
        effects = self.effects
        stored, places = (
            list(effects.stored.values()),
            {k: i for i, k in enumerate(effects.originals)},
        )

        # What outlives the call is returned itself, so that a write to the result reaches it.
        def is_opaque(value: Any) -> bool:
            is_given = id(value) in places and not isinstance(value, tuple)
            return is_given or effects.outlives(value) or effects.is_argument(value)

        leaves, tree = flatten((result, stored), is_opaque)
        if any(map(self._is_new_grad_leaf, leaves)):
            cure = "Make that Tensor outside it."
            effects.obstacle = Obstacle(
                "makes a Tensor with requires_grad, and keeps it", cure, FILL
            )
            self._refuse_obstacle(None)
        # Only what the graph keeps alive, as a later object can get the id of any other.
        state = frozenset(id(leaf) for leaf in leaves if is_opaque(leaf) and id(leaf) not in places)
        state_ids = state if any(id(leaf) in places for leaf in leaves) else None
        are_bare = tuple(type(value) is Tensor and bool(untraced_class(value)) for value in stored)
        self._epilogue = Epilogue((), are_bare, positional_names(self.fn), state_ids)
        self.has_epilogue = bool(effects.changes or state_ids is not None or self.error)
        leaves = [Given(places[id(leaf)]) if id(leaf) in places else leaf for leaf in leaves]
        assert tree is not None
        tree = tree if self.has_epilogue else tree.children[0]
        return leaves, tree, lambda leaf: type(leaf) is Given or is_opaque(leaf)

    def _is_new_grad_leaf(self, value: Any) -> bool:
        """A graph's result is computed, so it cannot be an autograd leaf."""
        is_own = type(value) is Tensor and value._owner is self.tracer and needs_grad(value)
        is_source = is_own and any(
            source.tensor is root_of(value) for source in self.tracer.sources
        )
        return is_own and not is_source and is_leaf(value)

    def _state_guards(self, slots: tuple[Slot, ...]) -> tuple[Guards, CallGuards | None]:
        return Guards(), call_guards(self.effects, slots, True)

    def _refuse_obstacle(self, cause: Exception | None) -> None:
        effects = self.effects
        effects.obstacle = effects.obstacle or overlap_obstacle(effects)
        if cause is None:
            effects.obstacle = effects.obstacle or self._kernels.obstacle(effects)
        super()._refuse_obstacle(cause or self.error)

    def obstacle_to_pass(self) -> Obstacle | None:
        """After a refusal: its reason, if the untraced function can run in place of a graph."""
        can_run = hasattr(self, "effects") and self.effects.watch.can_run_again
        return self.effects.obstacle if can_run else None

    def reason_to_rerun(self) -> Rerun | None:
        """Why the graph does not stand for the next call, unless the function has raised."""
        if self.error is not None:
            return None
        for effect in self.effects.watch.effects:
            return Rerun(f"it {effect}. Do that outside it, and pass the result as an argument.")
        changes = [change for change in self.effects.changes if not self._is_replayed(change)]
        if not changes:
            return None
        change = next((each for each in changes if each.kind != "fill"), changes[0])
        if change.kind == "append":
            cure = "Append numbers, text, arrays or tuples of them to a list that it never reads."
        elif change.kind == "draw":
            cure = "Pass the numbers as an argument, or pass the Generator to a custom op."
        else:
            cure = "Keep that state in a Tensor and write into it, or change it outside."
        return Rerun(f"it {change}. {cure}", FILL if change.kind == "fill" else CHANGE)

    def entry(self, runner: Graph | Placed, graph: Graph) -> Entry:
        places = {key: Stored(i) for i, key in enumerate(self.effects.stored)}

        def store(change: Change) -> tuple[Callable[[Any], None], Any]:
            value = _mapped(_stored_by(change), lambda item: places.get(id(item), item))
            return (change.holder.extend if change.kind == "append" else change.put), value

        guards = list(self.effects.watch.guards)
        for tensor in graph.parameters if reads_floats(self.record) else ():
            name = f"requires_grad of a {describe(tensor)}"
            guards.append(Guard(Kind.READ, tensor, needs_grad, needs_grad(tensor), name, ""))
        epilogue = self._epilogue._replace(stores=tuple(map(store, self.effects.changes)))
        return Entry(runner, Guards(guards), epilogue if self.has_epilogue else None)

    def complete(self, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """The first run, for which the function has made its changes itself."""
        try:
            result, values = run()
        except BaseException:
            self.effects.watch.undo()
            raise
        self.effects.hand_over(_as_untraced(values, self._epilogue.are_bare))
        if self.error is not None:
            raise self.error
        return self._epilogue.with_arguments(result, args, kwargs)

    def _is_replayed(self, change: Change) -> bool:
        def is_value(item: Any) -> bool:
            if issubclass(type(item), tuple):
                return all(map(is_value, item))
            return self.effects.is_traced(item) or isinstance(item, PLAIN)

        if change.kind == "append":
            # Any other item may be from another thread.
            can_repeat = self.effects.watch.appends[id(change.holder)] == len(_stored_by(change))
        else:  # A kernel may read a constant, so that is stored once and then guarded.
            can_repeat = not change.is_whole and change in self.effects.holders
        return can_repeat and not change.is_read and is_value(_stored_by(change))


def _as_untraced(values: list[Any], are_bare: tuple[bool, ...]) -> list[Any]:
    """A graph gives only bare arrays or only Tensors, where the function may store some of each."""

    def convert(value: Any, is_bare: bool) -> Any:
        if type(value) is Tensor and is_bare and value.device is CPU and not needs_grad(value):
            return value._buffer[()] if value._scalar else value._buffer
        if is_bare or not isinstance(value, (np.ndarray, np.generic)):
            return value
        return as_scalar(wrap(np.asarray(value))) if isinstance(value, np.generic) else wrap(value)

    return list(map(convert, values, are_bare))


def _stored_by(change: Change) -> Any:
    return change.after[len(change.before) :] if change.kind == "append" else change.after


def _mapped(value: Any, fn: Callable[[Any], Any]) -> Any:
    if issubclass(type(value), tuple) and type(value) is not Stored:
        return tuple.__new__(type(value), [_mapped(item, fn) for item in value])
    return fn(value)
