"""`compile`: capture on first use, and again when a guard fails."""

from __future__ import annotations

import functools
import os
import sys
import threading
import types
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

from opreg._core import CPU, Device
from opreg._core.state import current_transform, interpreter, setting
from opreg._errors import CallError, CaptureError, GuardError
from opreg._graph.graph import Graph
from opreg._graph.live import Entry, LiveCapture
from opreg._pystate.guards import Guard, Kind
from opreg._pystate.places import CACHE_PREFIX

if TYPE_CHECKING:
    from opreg._graph.placement import Placed, Residents

P = ParamSpec("P")
R = TypeVar("R")

_CACHE_SIZE = 16
# A function runs plain after 4 captures in a row that changed state, 8 for state that others have
# changed, or 16 that only filled a cache. One graph that is used again starts the count anew.
_MOST_WASTE = 16


class _Miss(NamedTuple):
    failure: str  # Why the most recent graph does not take the arguments.
    stale: Guard | None  # On the state of a graph that would take them.


@overload
def compile(
    fn: Callable[P, R], *, dynamic: bool = False, device: Device | str | None = None
) -> Compiled[P, R]: ...
@overload
def compile(
    *, dynamic: bool = False, device: Device | str | None = None
) -> Callable[[Callable[P, R]], Compiled[P, R]]: ...
def compile(
    fn: Callable[..., Any] | None = None,
    *,
    dynamic: bool = False,
    device: Device | str | None = None,
) -> Any:
    """`fn`, run as a graph. It is captured on first use, and again when no graph's guards hold.

    Use it as a function or as a decorator, on methods too. `dynamic` is as for `capture`. With
    `device`, all that this device can do runs there and the rest on the CPU, while arguments and
    results stay where `fn` has them.
    """
    if fn is None:
        return functools.partial(compile, dynamic=dynamic, device=device)
    if not callable(fn):
        raise CallError(f"compile takes a function, but got {type(fn).__name__}")
    return Compiled(fn, dynamic, None if device is None else Device(device))


class Compiled(Generic[P, R]):
    """A function with the graphs that were captured of it, the most recently used first."""

    def __init__(self, fn: Callable[P, R], dynamic: bool, device: Device | None) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._dynamic, self._device = fn, dynamic, device
        self._graphs: tuple[Entry, ...] = ()  # Replaced whole, so that calls need no lock.
        self._untried: Entry | None = None  # The newest, until it serves a second call.
        self._waste = 0  # What the captures since the last useful one have cost.
        self._residents: Residents | None = None
        # By process, as a thread that holds one does not live on in the child of a fork.
        self._locks: dict[int, threading.RLock] = {}
        self._warned = False

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if current_transform() is not None:
            return self._fn(*args, **kwargs)  # It becomes part of the enclosing graph.
        entries = self._graphs
        found = self._find(entries, args, kwargs)
        if type(found) is _Miss and not self._runs_plain():
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                # Another thread may have captured it meanwhile.
                if self._graphs is not entries:
                    found = self._find(self._graphs, args, kwargs)
                if type(found) is _Miss and not self._runs_plain():
                    found = self._capture(found, args, kwargs)
        return self._fn(*args, **kwargs) if type(found) is _Miss else found()  # type: ignore[operator]

    def _find(self, entries: tuple[Entry, ...], args: Any, kwargs: Any) -> Callable[[], R] | _Miss:
        """The run of a graph that takes the call, or else why none does."""
        failure, stale = "", None
        for entry in entries:
            try:
                run: Callable[[], R] = entry.graph._ready().accept(args, kwargs)
            except GuardError as error:
                failure = failure or str(error)
                continue
            if (failed := entry.guards.failure()) is not None:
                stale = stale or failed
                continue
            if entry is self._untried:
                self._untried, self._waste = None, 0
            if entry is not entries[0]:
                self._keep(entry)
            return partial(entry.replay, run) if entry.stores else run
        return _Miss(failure, stale)

    def _keep(self, entry: Entry) -> None:
        """Of two threads here at once, one may lose its entry, which costs a capture."""
        self._graphs = (entry, *[e for e in self._graphs if e is not entry])[:_CACHE_SIZE]

    def _runs_plain(self) -> bool:
        return self._waste >= _MOST_WASTE and self._device in (None, CPU)

    def _capture(self, miss: _Miss, args: Any, kwargs: Any) -> Callable[[], R] | _Miss:
        if miss.stale is not None:
            self._note_stale(miss.stale)
            if self._runs_plain():
                return miss
        elif len(self._graphs) >= _CACHE_SIZE // 2:
            cure = "" if self._dynamic else " If sizes or numbers vary, pass dynamic=True."
            guard, _, _ = miss.failure.partition(". ")  # Its own cure is to use compile.
            self._warn(
                f"has captured {{}} {len(self._graphs)} times,",
                f"and keeps at most {_CACHE_SIZE} graphs. The guard that failed last: "
                f"{guard}.{cure}",
            )
        capture = LiveCapture(self._fn, self._dynamic)
        may_run_plain = self._device in (None, CPU)
        try:
            with setting(interpreter, None):  # A mode sees the run, and must not shape the graph.
                graph = capture.run(args, kwargs)
        except CaptureError:
            obstacle = capture.obstacle()
            if obstacle is None or not may_run_plain or not capture.effects.watch.can_run_again:
                raise
            self._add_waste(_MOST_WASTE, "it {}. {}".format(*obstacle))
            return miss
        try:
            return self._first_run(capture, graph, args, kwargs)
        except BaseException:
            capture.effects.watch.undo()
            raise

    def _first_run(
        self, capture: LiveCapture, graph: Graph, args: Any, kwargs: Any
    ) -> Callable[[], R]:
        placed, reason = self._placed(graph), capture.reason_to_rerun()
        if reason is None:
            entry = self._untried = capture.entry(placed, graph.parameters)
            self._keep(entry)
            run = placed._ready().accept(args, kwargs)
            return partial(entry.replay, run) if entry.stores else run
        self._add_waste(1 if reason.is_fill else _MOST_WASTE // 4, reason.text)
        return partial(capture.complete, placed._ready().accept(args, kwargs))

    def _note_stale(self, guard: Guard) -> None:
        if guard.kind is Kind.ARRAY:  # Such a graph holds a copy of elements that will not return.
            self._graphs = tuple(e for e in self._graphs if all(g is not guard for g in e.guards))
        where = f", read at {guard.where}," if guard.where else ""
        self._add_waste(
            _MOST_WASTE // 8,
            f"{guard.name}{where} keeps changing. Pass it as an argument (a number with "
            "dynamic=True), or keep it in one Tensor and write into that.",
        )

    def _add_waste(self, cost: int, reason: str) -> None:
        self._waste += cost
        if self._waste >= _MOST_WASTE:
            self._warn(
                "runs {} as plain Python:" if self._runs_plain() else "captures {} on each call:",
                reason,
            )

    def _warn(self, action: str, reason: str) -> None:
        if not self._warned:
            self._warned = True
            name = getattr(self._fn, "__qualname__", type(self._fn).__name__)
            frame, level = sys._getframe(), 1
            while frame.f_back is not None and frame.f_globals is globals():
                frame, level = frame.f_back, level + 1
            warnings.warn(f"opreg.compile {action.format(name)} {reason}", stacklevel=level)

    def _placed(self, graph: Graph) -> Graph | Placed:
        if self._device is None or self._device is CPU:
            return graph
        from opreg._graph.placement import Placed, Residents

        if self._residents is None:
            self._residents = Residents()
        return Placed(graph, self._device, self._residents)

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = f"{CACHE_PREFIX}{owner.__name__}_{name}"

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        # Each object keeps its own graphs, which go when it does.
        fields = getattr(instance, "__dict__", None)
        attribute = getattr(self, "_attribute", None)
        if fields is None or attribute is None or hasattr(instance, "__dataclass_fields__"):
            return types.MethodType(self, instance)
        if attribute not in fields:
            fields[attribute] = Compiled(self._fn, self._dynamic, self._device)
        return types.MethodType(fields[attribute], instance)

    def __reduce__(self) -> Any:
        found: Any = sys.modules.get(getattr(self, "__module__", ""))
        for part in (name := getattr(self, "__qualname__", "")).split("."):
            found = getattr(found, part, None)
        if found is self:
            return name
        if isinstance(found, Compiled) and found._fn is self._fn:
            return _without_graphs, (found,)
        return Compiled, (self._fn, self._dynamic, self._device)


def _without_graphs(method: Compiled[P, R]) -> Compiled[P, R]:
    return Compiled(method._fn, method._dynamic, method._device)
