"""What is current in this context. Each is a context variable, so threads and tasks keep apart.

The interpreter stack
---------------------
A call passes the modes from the innermost out, then the tape, then the innermost transform, or
its kernel if there is none. Transforms do not chain: a capture inside a capture is isolated, and
one that passes calls on (`functionalize`) makes its parent current to do so.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from opreg._C import setting as setting
from opreg._symbolic import current_env

if TYPE_CHECKING:
    import numpy as np

    from opreg._core.closures import Closure
    from opreg._core.device import Device
    from opreg._core.modes import Entry
    from opreg._core.op import Op
    from opreg._core.schema_info import SchemaInfo
    from opreg._core.tensor import Tensor


class Transform:
    """Takes op calls in place of their kernels. It owns the Tensors that it makes."""

    closed = False
    # The lines at which the user has made text of its Tensors, each with its `use_of_text`.
    texts: Collection[tuple[str, str]] = ()
    parent: Transform | None = None
    # The last conversion that was refused, and its instruction, in case NumPy swallows it.
    refusal: tuple[Exception, tuple[Any, int]] | None = None
    # Its calls of custom ops that have a Composite, and whether the tape was on for each.
    closures: Sequence[tuple[Closure, bool]] = ()
    # The function has asked what one of its Tensors is, so its arguments' types may matter.
    asked_types = False
    # An array has given out its array namespace, which untraced would be NumPy's.
    gave_namespace = False
    # A line that got a new object where the plain function may have an old one, or else "".
    new_object_at = ""
    made_symbolic = False  # Its function failed after NumPy's factories had taken symbolic sizes.
    pins_sizes = False  # Those factories pin the sizes, and make real arrays.

    def has_only_arrays(self) -> bool:
        """Whether even the results of `opreg.numpy` stand for bare arrays: see "Origins"."""
        return False

    def must_not_outlive(self, array: Any, tensor: Tensor) -> None:
        """Told of an array that has become the proxy of one of its Tensors."""

    def lift(self, tensor: Tensor, device: Device) -> Tensor:
        """Its own stand-in, on `device`, for a Tensor that it did not make."""
        return tensor

    def prepare_write(self, tensor: Tensor, op: Op) -> None:
        """Settles what `tensor` shares memory with, before the tape looks at the write."""

    def call(self, op: Op, info: SchemaInfo, values: list[Any], device: Device) -> Any:
        raise NotImplementedError

    def concrete(self, tensor: Tensor) -> Tensor | None:
        """A real Tensor with the data of `tensor`, if the program may depend on that."""
        return tensor

    def snapshot(self, tensor: Tensor) -> Tensor:
        """A new root with the present value of one of its own Tensors."""
        raise NotImplementedError

    def decided(self, tensor: Tensor) -> np.ndarray[Any, Any] | None:
        """The value of a scalar that sizes alone make, under guards on those sizes."""
        return None

    def strides(self, tensor: Tensor) -> tuple[int, ...] | None:
        """The strides of one of its own Tensors, if they can be known."""
        return None

    def is_contiguous(self, tensor: Tensor) -> bool | None:
        """Whether one of its own Tensors is in C order, if that can be known."""
        return None

    def constant(self, array: np.ndarray[Any, Any]) -> Tensor | None:
        """What `opreg.numpy.asarray` makes of a bare array, if not a plain wrapper."""
        return None


class State(NamedTuple):
    modes: tuple[Entry, ...]
    transform: Transform | None


# The C++ call path reads this: None means that a call on bare arrays goes straight to its kernel.
interpreter: ContextVar[State | None] = ContextVar("opreg.interpreter", default=None)

GradMode = bool | None

# False is the user's `no_grad`, whose views stay cut off from their base. None only pauses the
# tape, while it runs an op that it records as a whole.
grad_enabled: ContextVar[bool | None] = ContextVar("opreg.grad_enabled", default=True)

# The device of the call whose Composite, Abstract or Autograd impl is running.
call_device: ContextVar[Device | None] = ContextVar("opreg.call_device", default=None)

# The impls that have shaped the graph being captured, by op and key.
impl_dependencies: ContextVar[dict[tuple[Op, str], Any] | None] = ContextVar(
    "opreg.baked", default=None
)


def live_transform(transform: Transform | None) -> Transform | None:
    """Skips transforms that have ended: a copied context can outlive them."""
    while transform is not None and transform.closed:
        transform = transform.parent
    return transform


def current_transform() -> Transform | None:
    state = interpreter.get()
    return None if state is None else live_transform(state.transform)


def with_transform(transform: Transform | None) -> State | None:
    """The current state with another transform, and the same modes."""
    state = interpreter.get()
    modes = () if state is None else state.modes
    return State(modes, transform) if modes or transform is not None else None


def depend_on_impl(op: Op, key: str) -> Any:
    """The impl for `key`. A graph being captured depends on it from now on, or on its absence."""
    impl = op._impl(key)
    record = impl_dependencies.get()
    if record is not None:
        record[op, key] = impl
    return impl


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Hides opreg's own work from the caller's modes and captures."""
    with (
        setting(interpreter, None),
        setting(current_env, None),
        setting(call_device, None),
        setting(impl_dependencies, None),
        setting(grad_enabled, True),
    ):
        yield


def nested_grad_mode(outer: GradMode, inner: GradMode) -> GradMode:
    """The stricter of two: `no_grad` holds over a pause, and that over the tape being on."""
    return False if outer is False or inner is False else outer and inner
