"""Reads the current stack: see "The interpreter stack" in `interpreter.py`."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from opreg._C import setting as setting
from opreg._context import context

if TYPE_CHECKING:
    from opreg._core.interpreter import Interpreter, Tracer
    from opreg._core.op import Op

# True has the tape on. False is the user's `no_grad`, which stops tangents too, and whose views
# stay cut off from their base. None only pauses the tape: in a backward, and while the tape runs an
# op that it records as a whole.
GradMode = bool | None

# Not a field of the context, since `no_grad` in a generator does not nest with the other blocks.
grad_enabled: ContextVar[GradMode] = ContextVar("opreg.grad_enabled", default=True)


def nested_grad_mode(outer: GradMode, inner: GradMode) -> GradMode:
    """The stricter of two: `no_grad` holds over a pause, and that over the tape being on."""
    return False if outer is False or inner is False else outer and inner


def current_stack() -> Interpreter | None:
    """The top interpreter, past those that have ended: a copied context can outlive them."""
    top = context.get().stack
    while top is not None:
        if top.closed:
            top = top.parent
        elif (tracer := top.tracer) is not None and tracer.closed:
            top = tracer.enclosing.stack
        else:
            break
    return top


def current_tracer() -> Tracer | None:
    """The owner of the Tensors that op calls give here. None if those are real."""
    top = context.get().stack
    tracer = None if top is None else top.tracer
    if tracer is not None and tracer.closed:
        top = current_stack()
        return None if top is None else top.tracer
    return tracer


def isolated() -> setting:
    """Hides opreg's own work from the caller's interpreters, sizes and `no_grad`."""
    hidden = context.get()._replace(stack=None, device=None, shape_env=None, impl_dependencies=None)
    return setting(context, hidden, grad_enabled, True)


def depend_on_impl(op: Op, key: str) -> Any:
    """The impl for `key`. A graph being captured depends on it from now on, or on its absence."""
    impl = op._impl(key)
    dependencies = context.get().impl_dependencies
    if dependencies is not None:
        dependencies[op, key] = impl
    return impl
