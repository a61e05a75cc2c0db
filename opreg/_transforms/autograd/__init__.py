"""Reverse-mode gradients: `tape` records calls, and `engine` runs their VJPs backward."""

from opreg._transforms.autograd import members  # noqa: F401
from opreg._transforms.autograd.engine import grad
from opreg._transforms.autograd.switch import no_grad

__all__ = ["grad", "no_grad"]
