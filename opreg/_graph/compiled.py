"""`compile`: capture on first use, and again when a guard fails."""

from __future__ import annotations

import functools
import sys
import threading
import types
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

from opreg._core import CPU, Device
from opreg._core.state import current_transform
from opreg._errors import CallError, GuardError
from opreg._graph.capture import Capture
from opreg._graph.graph import Graph

if TYPE_CHECKING:
    from opreg._graph.placement import Placed, Residents

P = ParamSpec("P")
R = TypeVar("R")

_CACHE_SIZE = 16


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
        # Replaced whole, so that calls need no lock.
        self._graphs: tuple[Graph | Placed, ...] = ()
        self._residents: Residents | None = None
        self._lock = threading.RLock()
        self._warned = False

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if current_transform() is not None:
            return self._fn(*args, **kwargs)  # It becomes part of the enclosing graph.
        graphs = self._graphs
        found = self._find(graphs, args, kwargs)
        if isinstance(found, str):
            with self._lock:
                # Another thread may have captured it meanwhile.
                if self._graphs is not graphs:
                    found = self._find(self._graphs, args, kwargs)
                if isinstance(found, str):
                    found = self._capture(found, args, kwargs)
        return found()

    def _find(self, graphs: tuple[Any, ...], args: Any, kwargs: Any) -> Callable[[], R] | str:
        """The run of a graph that takes the call, or else why the most recent one does not."""
        failure = ""
        for graph in graphs:
            try:
                run: Callable[[], R] = graph._ready().accept(args, kwargs)
            except GuardError as error:
                failure = failure or str(error)
                continue
            if graph is not graphs[0]:
                with self._lock:
                    self._graphs = (graph, *[g for g in self._graphs if g is not graph])[
                        :_CACHE_SIZE
                    ]
            return run
        return failure

    def _capture(self, failure: str, args: Any, kwargs: Any) -> Callable[[], R]:
        if len(self._graphs) >= _CACHE_SIZE // 2 and not self._warned:
            self._warned = True
            cure = "" if self._dynamic else " If sizes or numbers vary, pass dynamic=True."
            guard = failure.partition(". ")[0]  # Without its own cure, which is to use compile.
            name = getattr(self._fn, "__qualname__", "a function")
            warnings.warn(
                f"opreg.compile has captured {name} {len(self._graphs)} times, and keeps at most "
                f"{_CACHE_SIZE} graphs. The guard that failed last: {guard}.{cure}",
                stacklevel=3,
            )
        capture = Capture(self._fn, self._dynamic, strict=True)
        graph = self._placed(capture.run(args, kwargs))
        if not capture.sets_up:
            self._graphs = (graph, *self._graphs[: _CACHE_SIZE - 1])
        return graph._ready().accept(args, kwargs)

    def _placed(self, graph: Graph) -> Graph | Placed:
        if self._device is None or self._device is CPU:
            return graph
        from opreg._graph.placement import Placed, Residents

        if self._residents is None:
            self._residents = Residents()
        return Placed(graph, self._device, self._residents)

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = f"_compiled_{owner.__name__}_{name}"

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
