"""A capture for `compile`, whose graph follows Python state where a snapshot would freeze it.

The traced values that the function stores become further results of the graph, so that the state
gets real ones. A store that the function never reads back, such as a line of a log, is made again
after each run. After any other change the graph serves this one call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opreg._core import CPU, Tensor, as_scalar, needs_grad, wrap
from opreg._core.describe import describe
from opreg._core.origins import plain_class
from opreg._functional.outputs import PLAIN
from opreg._functional.trees import Tree, flatten
from opreg._graph.capture import WatchedCapture
from opreg._graph.graph import Graph
from opreg._graph.guard_making import call_guards, overlap_obstacle, reads_floats
from opreg._graph.shared_state import shared_state_obstacle
from opreg._graph.side_effects import Obstacle
from opreg._graph.signature import CallGuards, Slot
from opreg._pystate.guards import Guard, Guards, Kind
from opreg._pystate.places import Change

if TYPE_CHECKING:
    from opreg._graph.placement import Placed


class Stored(NamedTuple):
    """In a store that is made again: the graph's further result at this position."""

    at: int


class Entry(NamedTuple):
    """A graph that `compile` keeps."""

    graph: Graph | Placed
    guards: Guards
    stores: tuple[tuple[Callable[[Any], None], Any], ...]  # How each is made, and of what.

    are_bare: tuple[bool, ...]

    def replay(self, run: Callable[[], Any]) -> Any:
        result, values = run()
        values = _as_plain(values, self.are_bare)
        for put, value in self.stores:
            put(_mapped(value, lambda item: values[item.at] if type(item) is Stored else item))
        return result


class Reason(NamedTuple):
    text: str
    is_fill: bool = False  # It may happen only once.


class LiveCapture(WatchedCapture):
    merges_twins = True

    def _results(self, result: Any) -> tuple[list[Any], Tree | None, Callable[[Any], bool]]:
        effects = self.effects
        self._are_bare = tuple(
            type(v) is Tensor and bool(plain_class(v)) for v in effects.stored.values()
        )
        if effects.changes:
            result = (result, list(effects.stored.values()))
        # What the state holds is returned itself, so that a write to the result reaches it.
        return *flatten(
            result, effects.outlives
        ), lambda v: effects.outlives(v) or effects.is_argument(v)

    def _state_guards(self, slots: tuple[Slot, ...]) -> tuple[Guards, CallGuards | None]:
        return Guards(), call_guards(self.effects, slots, True)

    def _refuse_obstacle(self, cause: Exception | None) -> None:
        effects = self.effects
        if cause is None and effects.obstacle is None:
            effects.obstacle = overlap_obstacle(effects) or shared_state_obstacle(effects)
        super()._refuse_obstacle(cause)

    def obstacle(self) -> Obstacle | None:
        return self.effects.obstacle if hasattr(self, "effects") else None

    def reason_to_rerun(self) -> Reason | None:
        """Why the graph does not stand for the next call."""
        for effect in self.effects.watch.effects:
            return Reason(f"it {effect}. Do that outside it, and pass the result as an argument.")
        changes = [change for change in self.effects.changes if not self._is_replayed(change)]
        if not changes:
            return None
        change = next((each for each in changes if each.kind != "fill"), changes[0])
        if change.kind == "draw":
            cure = "Pass the numbers as an argument, or pass the Generator to a custom op."
        else:
            cure = "Keep that state in a Tensor and write into it, or change it outside."
        return Reason(f"it {change}. {cure}", change.kind == "fill")

    def entry(self, graph: Graph | Placed, parameters: Sequence[Tensor]) -> Entry:
        """Takes back the function's stores, which each run then makes."""
        places = {key: Stored(i) for i, key in enumerate(self.effects.stored)}

        def store(change: Change) -> tuple[Callable[[Any], None], Any]:
            value = _mapped(_stored_by(change), lambda item: places.get(id(item), item))
            return (change.holder.extend if change.kind == "append" else change.put), value

        stores = tuple(map(store, self.effects.changes))
        self.effects.watch.undo()
        guards = list(self.effects.watch.guards)
        for tensor in parameters if reads_floats(self.recorder) else ():
            name = f"requires_grad of a {describe(tensor)}"
            guards.append(Guard(Kind.READ, tensor, needs_grad, needs_grad(tensor), name, ""))
        return Entry(graph, Guards(guards), stores, self._are_bare)

    def complete(self, run: Callable[[], Any]) -> Any:
        """The one run of a graph that is not kept."""
        if not self.effects.changes:
            return run()
        try:
            result, values = run()
        except BaseException:
            self.effects.watch.undo()
            raise
        self.effects.hand_over(_as_plain(values, self._are_bare))
        return result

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


def _as_plain(values: list[Any], are_bare: tuple[bool, ...]) -> list[Any]:
    """A graph gives only bare arrays or only Tensors, where the function may store some of each."""

    def convert(value: Any, is_bare: bool) -> Any:
        if type(value) is Tensor and is_bare and value.device is CPU and not needs_grad(value):
            return value._data[()] if value._scalar else value._data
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
