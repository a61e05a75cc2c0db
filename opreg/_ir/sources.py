"""Sources: the array arguments and the closed-over Tensors of a traced function."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opreg._context import Context, using
from opreg._core import Tensor
from opreg._core.stack import current_tracer


class Placement(NamedTuple):
    """Where a source lies in the memory that it shares with others."""

    leader: int  # The index of the source from whose first element `offset` counts.
    offset: int
    strides: tuple[int, ...] | None  # None if it is the leader's very array.


@dataclass(eq=False)
class Source:
    index: int
    name: str
    outer: Tensor  # What the caller has.
    tensor: Tensor  # What the function gets.
    value: Any  # Its value on entry.
    written: bool = False
    is_resolved: bool = False
    placement: Placement | None = None
    enclosing: Context = field(default_factory=Context)  # What was current at the function's call.
    leaf: Any = None  # The autograd `Leaf` at which its tape begins, if it needs a gradient.


@contextmanager
def seen_from_outside(sources: list[Source]) -> Iterator[list[Tensor]]:
    """What the caller has for each source. If any is traced, its tracer answers for them."""
    outers, enclosing = [source.outer for source in sources], sources[0].enclosing
    if all(outer._owner is None for outer in outers):
        with using(stack=None):
            yield outers
        return
    with using(stack=enclosing.stack, shape_env=enclosing.shape_env):
        tracer = current_tracer()
        yield [t if t._bare or tracer is None else tracer.lift(t, t.device) for t in outers]
