"""`no_grad`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, Self, TypeVar

from opreg._core.state import grad_enabled, setting

P = ParamSpec("P")
R = TypeVar("R")


class no_grad(setting):
    """Turns the tape off in a `with` block, or in a function that `@no_grad()` decorates."""

    def __new__(cls) -> Self:
        return super().__new__(cls, grad_enabled, False)

    def __call__(self, fn: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(fn)
        def without_grad(*args: P.args, **kwargs: P.kwargs) -> R:
            with no_grad():
                return fn(*args, **kwargs)

        return without_grad
