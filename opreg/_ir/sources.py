"""Sources: the array arguments and the closed-over Tensors of a traced function."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from opreg._core import Tensor, interpreter
from opreg._core.stack import Transform, setting, with_transform
from opreg._symbolic import current_env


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
    enclosing: Transform | None = None  # What was current where the function was called.
    leaf: Any = None  # Where its tape begins, if it needs a gradient.


@contextmanager
def seen_from_outside(sources: list[Source]) -> Iterator[list[Tensor]]:
    """What the caller has for each source. If any is traced, its transform answers for them."""
    enclosing, env = sources[0].enclosing, current_env.get()
    if enclosing is None or all(source.outer._owner is None for source in sources):
        with setting(interpreter, None):
            yield [source.outer for source in sources]
        return
    with setting(interpreter, with_transform(enclosing)), setting(current_env, env and env.parent):
        outers = (source.outer for source in sources)
        yield [t if t._bare else enclosing.lift(t, t.device) for t in outers]
