"""Keeps each effect inside its loop.

When JAX differentiates a `scan` or a `fori_loop`, it moves out of the body all that does not vary
and drops all that nothing reads, effects included. No public interface prevents that at every
depth of the body, so a loop that holds an ordered callback is taken past that one step.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
from jax._src.lax.control_flow import loops

from opreg._errors import UnsupportedError


@functools.cache
def keep_effects_in_loops() -> None:
    hoist = getattr(loops, "_scan_known_hoisting", None)
    if hoist is None:
        raise UnsupportedError(
            f"opreg cannot keep JAX {jax.__version__} from moving an effect out of a loop. Install "
            "JAX 0.10, or call the effectful op outside jit and loops."
        )

    def hoist_unless_effectful(body: Any, constants: Any, residuals: int) -> Any:
        if any(str(effect) == "OrderedIO" for effect in body.effects):
            return body, constants, [False] * residuals, []
        return hoist(body, constants, residuals)

    vars(loops)["_scan_known_hoisting"] = hoist_unless_effectful
