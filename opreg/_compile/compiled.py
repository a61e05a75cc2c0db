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

from opreg._compile.graph import Graph
from opreg._compile.live import Entry, LiveCapture
from opreg._compile.method_caches import caches_of
from opreg._compile.recapture import STALE, Budget
from opreg._context import using
from opreg._core import CPU, Device
from opreg._core.stack import current_tracer
from opreg._errors import CallError, CaptureError, GuardError
from opreg._pystate.guards import Guard, Guards, Kind

if TYPE_CHECKING:
    from opreg._compile.placed import Placed, Residents

P = ParamSpec("P")
R = TypeVar("R")

_CACHE_SIZE = 16


class _Miss(NamedTuple):
    failure: str  # Why the most recent graph does not take the arguments.
    stale: tuple[Entry, Guard] | None  # A graph that would take them, but for this guard.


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
        self._budget = Budget()
        self._residents: Residents | None = None
        # By process, as a thread that holds a lock does not live on in the child of a fork.
        self._locks: dict[int, threading.RLock] = {}
        self._may_run_eager = device in (None, CPU)
        self._warned = False

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if current_tracer() is not None:
            return self._fn(*args, **kwargs)  # It becomes part of the enclosing graph.
        entries = self._graphs
        found = self._find(entries, args, kwargs)
        if type(found) is _Miss and (self._budget.allows_capture() or not self._may_run_eager):
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                # Another thread may have captured it meanwhile.
                if self._graphs is not entries:
                    found = self._find(self._graphs, args, kwargs)
                if type(found) is _Miss:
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
                stale = stale or (entry, failed)
                continue
            if entry is self._untried:
                self._untried = None
                self._budget.renew()
            if entry is not entries[0]:
                self._move_to_front(entry)
            if entry.epilogue is None:
                return run
            return partial(entry.epilogue.after, run, args, kwargs)
        return _Miss(failure, stale)

    def _move_to_front(self, entry: Entry) -> None:
        """Of two threads here at once, one may lose its entry, which costs a capture."""
        self._graphs = (entry, *[e for e in self._graphs if e is not entry])[:_CACHE_SIZE]

    def _capture(self, miss: _Miss, args: Any, kwargs: Any) -> Callable[[], R] | _Miss:
        if not self._note_miss(miss):
            return miss
        capture = LiveCapture(self._fn, self._dynamic)
        try:
            with using(stack=None):  # A mode sees the run, and must not shape the graph.
                graph = capture.run(args, kwargs)
        except CaptureError:
            if not self._may_run_eager or (obstacle := capture.obstacle_to_pass()) is None:
                raise
            reason = f"it {obstacle.problem}. {obstacle.cure}"
            self._spend(obstacle.cost, capture.effects.watch.guards, reason)
            return miss
        try:
            placed = self._placed(graph)
            run = placed._ready().accept(args, kwargs)
        except BaseException:
            capture.effects.watch.undo()
            raise
        if (rerun := capture.reason_to_rerun()) is not None:
            self._spend(rerun.cost, capture.effects.watch.guards, rerun.text)
        elif capture.error is None:
            self._untried = capture.entry(placed, graph)
            self._move_to_front(self._untried)
        if not capture.has_epilogue:
            return run
        # The state holds traced values until this ends, so no other capture may begin before.
        result: R = capture.complete(run, args, kwargs)
        return lambda: result

    def _note_miss(self, miss: _Miss) -> bool:
        """Whether to capture."""
        if miss.stale is not None and not self._budget.is_retrying:
            entry, guard = miss.stale
            if guard.kind is Kind.ARRAY:  # It holds a copy of elements that will not return.
                self._graphs = tuple(each for each in self._graphs if each is not entry)
            where = f", read at {guard.where}," if guard.where else ""
            cure = "Pass it as an argument (a number with dynamic=True), or keep it in one Tensor."
            self._spend(STALE, entry.guards, f"{guard.name}{where} keeps changing. {cure}")
        elif miss.stale is None and len(self._graphs) >= _CACHE_SIZE // 2:
            cure = "" if self._dynamic else " If sizes or numbers vary, pass dynamic=True."
            failure, _, _ = miss.failure.partition(". ")  # Drops the advice to use compile.
            self._warn(
                f"has captured {{}} {len(self._graphs)} times,",
                f"and keeps at most {_CACHE_SIZE} graphs. The guard that failed last: "
                f"{failure}.{cure}",
            )
        return not (self._budget.is_spent and self._may_run_eager)

    def _spend(self, cost: int, guards: Guards, reason: str) -> None:
        self._budget.spend(cost, guards)
        if self._budget.is_spent:
            is_eager = self._may_run_eager
            self._warn(
                "runs {} as plain Python:" if is_eager else "captures {} on each call:", reason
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
        if self._device is None or self._may_run_eager:
            return graph
        from opreg._compile.placed import Placed, Residents

        if self._residents is None:
            self._residents = Residents()
        return Placed(graph, self._device, self._residents)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        # Each object keeps its own graphs, which go when it does.
        if (caches := caches_of(instance)) is None:
            return types.MethodType(self, instance)
        if self not in caches:
            caches[self] = Compiled(self._fn, self._dynamic, self._device)
        return types.MethodType(caches[self], instance)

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
