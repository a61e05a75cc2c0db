"""How the flat outputs of a block become the results and the writes of a function.

A result that is a view is not returned as it was computed. The *epilogue* of a run takes it again
from the caller's own argument or from the fresh array that it is a view of. So results alias as
they do eagerly, whatever a pass or the runtime did with the values in between.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from opreg._core import Device
from opreg._core.memory.views import Path
from opreg._ir.nodes import Value

# Plain data: immutable values that hold no array, which a graph keeps as constants.
PLAIN = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, frozenset, type(...)),
    *(np.generic, np.dtype, Device, enum.Enum, type),
)


class OutputAlias(NamedTuple):
    """One array that the caller gets, or that such an array is a view of.

    `at` is the index of a source, of the parent's alias for a view, or else of a flat output. A
    "fresh" array must share no memory. A "loose" one shares what a custom kernel made it share.
    """

    kind: Literal["source", "fresh", "loose", "scalar", "view"]
    at: int
    steps: Path = ()
    detached: bool = False
    custom: int | None = None  # For the result of a custom view op, the index of its flat output.


class Result(NamedTuple):
    """One pytree leaf of the result: the index of an alias or of a flat output, or a constant."""

    kind: Literal["array", "number", "constant"]
    content: Any


class OutputSpec(NamedTuple):
    """What the epilogue does when the last op has run."""

    results: tuple[Result, ...]
    aliases: tuple[OutputAlias, ...]
    writes: tuple[tuple[int, int], ...]  # The index of a source, and that of its flat output.
    public: int  # How many of the flat outputs are `Graph.outputs`. The rest are bases of views.

    def needed(self, flat_outputs: Sequence[Any]) -> list[Any]:
        """The flat outputs, with None for each array that the epilogue makes again as a view."""
        places = {at for _, at in self.writes} | {alias.custom for alias in self.aliases}
        places |= {alias.at for alias in self.aliases if alias.kind not in ("source", "view")}
        return [
            None if type(output) is Value and at not in places else output
            for at, output in enumerate(flat_outputs)
        ]
