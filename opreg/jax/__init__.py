"""`wrap(op)`: an op's functional form as a JAX function."""

from opreg._errors import MissingExtraError as _MissingExtraError

try:
    import jax as _jax  # noqa: F401
except ImportError as _error:
    raise _MissingExtraError(
        f"opreg.jax needs JAX ({_error}). Install it: pip install 'opreg[jax]'"
    ) from _error

from opreg.jax._wrapping import wrap

__all__ = ["wrap"]
