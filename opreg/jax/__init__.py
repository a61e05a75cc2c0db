"""`wrap`: an op or a graph as a JAX function."""

from opreg._errors import MissingExtraError as _MissingExtraError

try:
    import jax as _jax  # noqa: F401
except ImportError as _error:
    raise _MissingExtraError(
        f"opreg.jax needs JAX ({_error}). Install it: pip install 'opreg[jax]'"
    ) from _error

from opreg._core import hooks as _core_hooks
from opreg.jax._hooks import Hooks as _Hooks
from opreg.jax._wrapping import wrap

_core_hooks.jax = _Hooks()

__all__ = ["wrap"]
