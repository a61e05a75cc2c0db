"""What is current in this thread or task: one record, so that isolation is one assignment."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from opreg._C import using as using

if TYPE_CHECKING:
    from opreg._core.device import Device
    from opreg._core.interpreter import Interpreter
    from opreg._core.op import Op
    from opreg._pystate.guards import Guard
    from opreg._pystate.watch import Watch
    from opreg._symbolic import ShapeEnv


class Context(NamedTuple):
    """Read it with `context.get()`, and change it for a block with `using`."""

    # The top interpreter. The C++ call path reads this first field: None is the eager stack, under
    # which a call that needs no gradient goes straight to its kernel.
    stack: Interpreter | None = None
    # That of the call whose Composite, Abstract or Autograd impl is running.
    device: Device | None = None
    shape_env: ShapeEnv | None = None
    # The impls that have shaped the graph being captured, by op and key.
    impl_dependencies: dict[tuple[Op, str], Any] | None = None

    # True inside a built-in op on a device, where nothing depends on a layout or on aliasing.
    expanding: bool = False
    # Each mode or test that is told of transfers and fallbacks: see `_backends/events.py`.
    observers: tuple[Any, ...] = ()

    # The innermost call of the user's traced code: a `Scope` of `opreg.numpy._ordinary`.
    user_scope: Any = None
    # The refusals that the traced function has met, in case it catches one.
    refusals: list[Exception] | None = None
    # The floating-point modes of the caller of traced code: see `_ir/errstate.py`.
    caller_errstate: Any = None
    watch: Watch | None = None
    # Takes the guards of each watch that ends, and of each graph that runs.
    state_guards: list[Guard] | None = None


context: ContextVar[Context] = ContextVar("opreg.context", default=Context())  # noqa: B039


def with_stack(stack: Interpreter | None) -> Context:
    """`context.get()._replace(stack=stack)`, which is too slow for each call under a transform."""
    return tuple.__new__(Context, (stack, *context.get()[1:]))
