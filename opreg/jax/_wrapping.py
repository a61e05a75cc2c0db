"""`wrap`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from opreg._compile.graph import Graph
from opreg._core import Op
from opreg._errors import CallError
from opreg.jax._calls import Call
from opreg.jax._graphs import wrap_graph
from opreg.jax._opaque import call_opaque


def wrap(op: Op | Graph) -> Callable[..., Any]:
    """An op or a graph as a function that `jit`, `grad`, `vmap` and `shard_map` take.

    It returns the fresh results and views, then the new value of each written argument: one
    value, a tuple of several, or None.
    """
    if isinstance(op, Graph):
        return wrap_graph(op)
    if not isinstance(op, Op):
        raise CallError(f"opreg.jax.wrap takes an op or a Graph, but got {type(op).__name__}")
    return _wrap_op(op.original)


def _wrap_op(op: Op) -> Callable[..., Any]:
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        outputs = call_opaque(Call(op, args, kwargs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs) if outputs else None

    wrapped.__name__ = wrapped.__qualname__ = op.__name__
    wrapped.__doc__ = op.__doc__
    wrapped.__signature__ = inspect.signature(op)  # type: ignore[attr-defined]
    return wrapped
