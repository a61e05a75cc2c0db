"""The rule that a `Graph` is a snapshot: it cannot stand for code that keeps changing its state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from opreg._bits import same_elements
from opreg._core.schema_info import map_leaves
from opreg._errors import CaptureError
from opreg._ir.nodes import Node, Value
from opreg._pystate.guards import same
from opreg._pystate.places import Change
from opreg._pystate.stores import holds
from opreg._pystate.watch import Watch

T = TypeVar("T")

RETURN_IT = "Return it, or write into a Tensor that is there already: x[...] = new."


class UnsteadyError(CaptureError):
    """The refusals of this module, which a caller with a fallback can catch."""


def steady(who: str, trace: Callable[[], tuple[T, Watch]], summary: Callable[[T], object]) -> T:
    """What `trace` makes of a function, if that stands for all its later calls.

    A first call may fill a cache, so code that changes what it reads is traced once more.
    `summary` tells two traces apart. A refusal leaves the state as it was.
    """
    made, first = trace()
    _refuse_effects(who, [first])
    if not _read(first.changes):
        return made
    for change in first.changes:
        if change.kind == "append" and not change.is_read:
            change.put(change.before)  # The second trace logs it again.
    try:
        again, second = trace()
    except BaseException:
        first.undo()
        raise
    _refuse_effects(who, [first, second])
    changes = [change for change in _read(second.changes) if not _is_renewed(change)]
    # A list that is only appended to may be a log, though its name is passed around.
    if moving := [change for change in changes if change.kind != "append"]:
        _refuse(who, f"{moving[0]} on each call", _cure(moving[0]), [first, second])
    changes += [change for change in _read(first.changes) if change.kind != "fill"]
    if changes and summary(made) != summary(again):
        problem = f"{changes[0]}, and its next call does something else"
        _refuse(who, problem, "Call it once before, or use opreg.compile.", [first, second])
    return again


def summary_of(nodes: Sequence[Node]) -> list[Any]:
    """The calls with their constants, for `steady`."""

    def bytes_of(value: Value) -> Any:
        return None if value.constant is None else value.constant.tobytes()

    return [(node.op.name, repr(map_leaves(bytes_of, list(node._values), Value))) for node in nodes]


def refuse_stores(who: str, watch: Watch, is_traced: Callable[[Any], bool]) -> None:
    """Only a log may get a traced value, which nothing then computes with."""
    for change in watch.changes:
        if (change.is_read or change.kind != "append") and holds(
            change.after, is_traced, watch.known
        ):
            problem = f"stores a traced Tensor in {change.name} at {change.where}"
            once = " To fill a cache, call it once before." * (change.kind == "fill")
            _refuse(who, problem, RETURN_IT + once, [watch])


def _is_renewed(change: Change) -> bool:
    """Whether it only puts a new container or array, as a call's scratch, in place of its equal."""
    return not change.is_whole and _equal(change.before, change.after, 4)


def _equal(a: Any, b: Any, depth: int) -> bool:
    if same(a, b) or type(a) is not type(b) or not depth:
        return same(a, b)
    if type(a) is np.ndarray:
        return same_elements(a, b)
    if type(a) is dict:
        a, b = list(a.items()), list(b.items())
    is_list = type(a) in (list, tuple) and len(a) == len(b)
    return is_list and all(_equal(*pair, depth - 1) for pair in zip(a, b, strict=True))


def _read(changes: Iterable[Change]) -> list[Change]:
    return [change for change in changes if change.is_read]


def _refuse_effects(who: str, watches: list[Watch]) -> None:
    for effect in watches[-1].effects:
        if effect.varies:
            _refuse(
                who, str(effect), "Do that outside it, and pass the result as an argument.", watches
            )


def _cure(change: Change) -> str:
    if change.kind == "draw":
        return "Pass the numbers as an argument, or pass the Generator to a custom op."
    return "Keep that state in a Tensor and write into it, or pass it as an argument."


def _refuse(who: str, problem: str, cure: str, watches: list[Watch]) -> NoReturn:
    for watch in reversed(watches):
        watch.undo()
    raise UnsteadyError(f"{who} {problem}, so no graph can stand for it. {cure}")
