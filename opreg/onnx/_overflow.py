"""Python's integers have no limit, and a model's have 64 bits.

Sums and products are right modulo 2**64, so a wrap does no harm until the number is divided,
compared or turned into data. There it is held against the same arithmetic in float64.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from opreg.onnx._builder import Builder, Wire
from opreg.onnx._dtypes import FLOAT64, INT64

_WRAPPING = {"add": "Add", "sub": "Sub", "mul": "Mul", "neg": "Neg", "abs": "Abs", "pow": "Pow"}

_LIMIT = 2.0**63
_LARGEST_SIZE = 2.0**48


class Overflows:
    def __init__(self, b: Builder) -> None:
        self._b = b
        self._bounds: dict[str, float] = {}
        self._floats: dict[str, Wire] = {}  # For each result that may have wrapped.

    def note_size(self, size: Wire) -> None:
        self._bounds[size.name] = _LARGEST_SIZE

    def note(self, result: Wire, name: str, operands: Sequence[Wire]) -> None:
        """Takes the result of any arithmetic on numbers."""
        if result.dtype != INT64 or not self._b.checks:
            return
        bounds = list(map(self._bound, operands))
        if name in ("floordiv", "mod", "min", "max", "where"):
            self._bounds[result.name] = min(max(bounds), _LIMIT)
        elif name in _WRAPPING and result not in operands:
            bound = math.inf if name == "pow" else (math.prod if name == "mul" else sum)(bounds)
            self._bounds[result.name] = bound
            if bound >= _LIMIT:
                self._floats[result.name] = self._b.op(_WRAPPING[name], *map(self._float, operands))

    def check(self, x: Wire) -> None:
        """Makes a run fail if `x` has wrapped."""
        b = self._b
        if x.name in self._floats:
            error = b.op("Abs", b.op("Sub", self._floats[x.name], b.cast(x, FLOAT64)))
            fits = b.op("Less", error, _LIMIT)
            b.fail_if(b.op("Not", fits), f"an integer at {b.source or 'the end'} fits no int64")

    def _bound(self, x: Wire) -> float:
        if x.constant is not None:
            return abs(float(x.constant.item()))
        return self._bounds.get(x.name, _LIMIT)

    def _float(self, x: Wire) -> Wire:
        return self._floats.get(x.name) or self._b.cast(x, FLOAT64)
