"""Reverse-mode gradients: `tape` records calls, and `engine` runs them backward."""

from opreg._autograd import marks  # noqa: F401
from opreg._autograd.engine import grad
from opreg._autograd.switch import no_grad

__all__ = ["grad", "no_grad"]
