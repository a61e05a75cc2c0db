"""`no_grad`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from opreg._core.state import grad_enabled, setting


@contextmanager
def no_grad() -> Iterator[None]:
    """Turns the tape off in a `with` block, or in a function that it decorates."""
    with setting(grad_enabled, False):
        yield
