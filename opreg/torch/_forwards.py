"""Matches a compiled backward that runs a Composite again with what its own forward saw.

A compiled graph can hold no object for each run. But PyTorch numbers the nodes of its tape as it
makes them, so the number of the running node tells whether its forward came before a change.
"""

from __future__ import annotations

from typing import Any, Final, NamedTuple

from opreg._core import Op
from opreg._transforms.autograd.recompute import (
    Seen,
    changed_since_forward,
    opaque_arguments,
    recomputes,
    seen_now,
)
from opreg.torch import _private

_KEY: Final = "torch forwards"


class _Forwards(NamedTuple):
    """Those of one op, with the same opaque arguments."""

    seen: Seen  # By the latest.
    count: int  # type: ignore[assignment]  # The nodes of them all have lower numbers.
    stale: int  # Those with lower numbers than this saw another state,
    change: str  # of this variable.


def follow_forwards(op: Op) -> None:
    """For an op that may be differentiated. Inference is spared the cost."""
    if recomputes(op):
        forwards_of(op).setdefault(None)


def forwards_of(op: Op) -> dict[Any, Any]:
    """Empty until they are followed. From then on, C++ leaves the torch op's calls to Python."""
    return op._derived.setdefault(_KEY, {})  # type: ignore[no-any-return]


def note_forward(op: Op, values: list[Any]) -> None:
    if not (records := op._derived.get(_KEY)):
        return
    key, count = _key(op, values), _private.next_sequence_number()
    last = records.get(key)
    if last is not None and (change := last.seen.change()) is None:
        records[key] = last._replace(count=max(count, last.count))
    elif (seen := seen_now(op, values)) is not None:
        stale, change = (0, "") if last is None else (last.count, change)
        records[key] = _Forwards(seen, max(count, stale), stale, change)


def seen_by_forward(op: Op, values: list[Any]) -> Seen | None:
    """What the forward of the running backward saw. It raises if a later one saw another state."""
    last: _Forwards | None = op._derived.get(_KEY, {}).get(_key(op, values))
    if last is None:
        return seen_now(op, values)
    number = _private.running_sequence_number()
    if number is not None and number < last.stale:
        raise changed_since_forward(op, last.change)
    return last.seen


def _key(op: Op, values: list[Any]) -> tuple[int, ...]:
    return tuple(map(id, opaque_arguments(op, values)))
