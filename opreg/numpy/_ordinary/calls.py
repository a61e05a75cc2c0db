"""Calls the user's traced code in a scope."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opreg._C import unwatched
from opreg._context import context, using
from opreg._core import CPU, default_device, hooks
from opreg._core.stack import current_tracer, grad_enabled
from opreg.numpy._ordinary.memory import release_all, tensor_behind, with_tensors
from opreg.numpy._ordinary.numpy_module import NumPyInScope
from opreg.numpy._ordinary.scopes import Scope


def run(fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a function of the user's, for which NumPy's factories make open arrays."""
    if (watch := context.get().watch) is not None:
        unwatched((), watch.add, fn, "self")  # No path of the function's leads to an op's impl.
    tracer = current_tracer()
    if tracer is None and not grad_enabled.get() and default_device() is CPU:
        return fn(*args, **kwargs)  # NumPy can read each Tensor as it is.
    scope = Scope(tracer)
    try:
        return _run_in(scope, fn, args, kwargs)
    except Exception:
        if tracer is not None and not scope.is_abstract:
            tracer.made_symbolic |= scope.made_symbolic
        if not (scope.is_abstract and scope.made_symbolic):
            raise
    # No nodes tell what is in an abstract array. The function has no effects, so it can run again.
    return _run_in(Scope(tracer, pins_sizes=True), fn, args, kwargs)


def _run_in(scope: Scope, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    keeps_tensors = False
    try:
        scope.open(NumPyInScope)
        with using(user_scope=scope):
            result = fn(*args, **kwargs)
            keeps_tensors = scope.tracer is None  # Real Tensors can outlive the call.
            return with_tensors(result)
    finally:
        try:
            _end(scope, keeps_tensors)
        except KeyboardInterrupt:
            _end(scope, keeps_tensors)
            raise


def _end(scope: Scope, keeps_tensors: bool) -> None:
    scope.close()
    if scope.arrays:
        release_all(scope, keeps_tensors)


hooks.run_user_code = run
hooks.tensor_behind = tensor_behind
