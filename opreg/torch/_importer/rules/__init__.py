"""What each ATen overload means, written with opreg.numpy. `table` says how a rule reads."""

from opreg.torch._importer.rules import (  # noqa: F401
    creation,
    indexing,
    layers,
    numbers,
    ordering,
    pointwise,
    pooling,
    recurrent,
    reductions,
    resampling,
    shapes,
)
from opreg.torch._importer.rules.numbers import FUNCTIONS
from opreg.torch._importer.rules.table import RULES, Rule

__all__ = ["FUNCTIONS", "RULES", "Rule"]
