"""Runs an impl without data, for its shapes. The plain function makes no such run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from opreg._errors import CaptureError
from opreg._pystate.watch import Watch


def run_trial(
    who: str, fn: Callable[..., Any], given: Iterable[Any], call: Callable[[], Any]
) -> Any:
    """`call()`, which calls `fn` on `given`. All that it changes is taken back."""
    watch = Watch()
    watch.add(fn, "self")
    for value in given:
        if not hasattr(type(value), "__array__") or type(value) is np.ndarray:
            watch.add(value, "an argument")
    try:
        result = watch.run(call)
    finally:
        watch.undo()
    for effect in watch.effects:
        if effect.varies and not effect.is_repeatable:
            raise CaptureError(
                f"{who} {effect}, and would do so once more for its shapes. Give the op an "
                "Abstract impl that does not."
            )
    return result
