"""The built-in ops as JAX's own. See "Lowering to a host" in `_lowering/__init__.py`."""

from opreg.jax._lax import plain
from opreg.jax._lax.table import RULES, holds

__all__ = ["RULES", "holds", "plain"]
