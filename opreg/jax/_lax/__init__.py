"""The built-in ops as JAX's own. See "Lowering to a host" in `_lowering/__init__.py`.

The rules compute in exact dtypes, so they run under `jax.enable_x64`, and inside `checking()`.
"""

from opreg.jax._lax import (  # noqa: F401  Each adds its rules to the table.
    fft,
    floats,
    indexing,
    layers,
    linalg,
    movement,
    pointwise,
    products,
    reductions,
    sorting,
)
from opreg.jax._lax.checks import Check, check, checking, enforce
from opreg.jax._lax.ranges import span_of_term
from opreg.jax._lax.table import RULES, holds

__all__ = ["RULES", "Check", "check", "checking", "enforce", "holds", "span_of_term"]
