"""`Interpreter` and `Tracer`: the base classes of everything that processes op calls.

The interpreter stack
---------------------
A call that is more than a kernel on bare arrays goes to the top interpreter. That one unwraps its
own values, applies its rule, and hands what remains to its parent. The bottom runs the kernel,
gives shapes alone, or records a node.

    eager               [Mode ...]  Tape  Eval
    abstract            [Mode ...]  Tape  AbstractEval
    capture             [Mode ...]  Tape  Functionalize  Record
    functionalize, vjp  [Mode ...]  Tape  Functionalize  Transform  <the rest of what was current>
    vmap, jvp                       Tape  Functionalize  Batch or JVP  <whatever was current>

The Tensors that the user's code sees belong to a `Tracer`, or are real. A tracer takes all others
as constants or parameters, which isolates nested captures. Below `Functionalize` no call writes,
and a *value* stands in place of each Tensor: a graph's `Value`, a batch, or a Tensor of the parent.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from opreg._context import Context, using
from opreg._core import hooks
from opreg._core.device import Device
from opreg._core.dispatch import call, constant
from opreg._core.memory.layout import is_surely_contiguous, strides_of
from opreg._core.memory.views import Path, Step
from opreg._core.schema_info import SchemaInfo
from opreg._core.stack import current_stack
from opreg._core.tensor import Array, Tensor, is_taped

if TYPE_CHECKING:
    from opreg._core.abstract_eval import Inferred
    from opreg._core.closures import Closure
    from opreg._core.op import Op

# What the interpreter above knows of a call: its abstract results or None, and the user's line.
Hint = tuple[list[Any] | None, str]


class Interpreter:
    """Handles op calls, and answers queries about its values. By default the parent does both."""

    closed = False
    # True for a mode, which gets bare arrays as they were passed. All others get them wrapped.
    takes_arrays = False
    value_types: tuple[type, ...] = (Tensor,)
    has_data = True  # False if the elements of its values are never known.

    def __init__(self, parent: Interpreter | None) -> None:
        self.parent = parent  # None is the eager stack.
        self.tracer: Tracer | None = None if parent is None else parent.tracer
        # The profile hook reads this, as it must not pause while a mode's code may run.
        self.has_modes: bool = self.takes_arrays or (parent is not None and parent.has_modes)

    def process(
        self, op: Op, info: SchemaInfo, values: list[Any], device: Device, hint: Hint | None = None
    ) -> Any:
        """The result of one call, whose arguments are `values`."""
        with self.outside():
            return call(op, *values)

    def outside(self) -> AbstractContextManager[None]:
        """Makes the parent current, as it is while a rule runs."""
        return using(stack=self.parent)

    def over(self, parent: Interpreter | None) -> Interpreter:
        """An interpreter that does the same for another parent."""
        return type(self)(parent)

    def lift(self, tensor: Tensor, device: Device) -> Any:
        """Its value, on `device`, for a Tensor that it did not make."""
        with self.outside():
            return constant(tensor, device)

    def freeze(self, array: Any, device: Device) -> Any:
        """Its value for a bare array, with the elements that the array has now."""
        raise NotImplementedError

    def infer(self, op: Op, info: SchemaInfo, values: list[Any], device: Device) -> Inferred | None:
        """The abstract results of a call on a tracer's Tensors, if it needs them in the hint."""
        return None

    def concrete(self, value: Any) -> Tensor | None:
        """A real Tensor with the data of `value`, if the program may depend on that."""
        with self.outside():
            return value._real()  # type: ignore[no-any-return]

    def from_sizes(self, value: Any) -> Array | None:
        """The data of an array that sizes alone make. This pins those sizes."""
        return None

    def decided(self, value: Any) -> Array | None:
        """The data of a scalar that sizes alone make, under guards on those sizes."""
        return None

    def carries_derivative(self, value: Any) -> bool:
        """Whether reading the data of `value` here would lose a gradient or a tangent."""
        with self.outside():
            return is_taped(value)

    def strides(self, value: Any) -> tuple[int, ...] | None:
        """The strides that `value` has in an eager run, if they can be known."""
        with self.outside():
            return strides_of(value)

    def is_contiguous(self, value: Any) -> bool:
        """True if `value` is sure to be in C order. Unlike `strides`, this pins no size."""
        with self.outside():
            return is_surely_contiguous(value)

    def is_view(self, old: Any, step: Step, new: Any) -> bool | None:
        """Whether a step that may copy gave a view of `old` as `new`. None if that is unknown."""
        if new._view is not None or new._owner is None:
            return new._view is not None
        with self.outside():
            return new._owner.is_view(old, step, new)  # type: ignore[no-any-return]

    def note_view(self, value: Any, base: Any, path: Path) -> None:
        """Told that a result of a custom view op lies at `path` in `base`."""

    def can_replay(self, path: Path) -> bool:
        """Whether each size in a path that an Abstract impl took will be known when it is run."""
        return True


class Tracer(Interpreter):
    """An interpreter that owns the Tensors which the user's code sees in place of real ones.

    It also notes what that code does that could tell the two apart.
    """

    enclosing = Context()  # What was current where it began.
    # The lines at which the user has made text of its Tensors, each with its `use_of_text`.
    texts: Collection[tuple[str, str]] = ()
    # The last conversion that was refused, and its instruction, in case NumPy swallows it.
    refusal: tuple[Exception, tuple[Any, int]] | None = None
    # Its calls of custom ops that have a Composite, and whether the tape was on for each.
    closures: Sequence[tuple[Closure, bool]] = ()
    # The function has asked what one of its Tensors is, so its arguments' types may matter.
    asked_types = False
    # An array has given out its array namespace, which untraced would be NumPy's.
    gave_namespace = False
    # A line that got a new object where the untraced function may have an old one, or else "".
    new_object_at = ""
    made_symbolic = False  # Its function failed after NumPy's factories had taken symbolic sizes.
    pins_sizes = False  # Those factories pin the sizes, and make real arrays.

    def __init__(self, parent: Interpreter | None = None) -> None:
        self.parent, self.has_modes = parent, parent is not None and parent.has_modes

    @property
    def tracer(self) -> Tracer:  # type: ignore[override]
        return self

    @property
    def stack(self) -> Interpreter:
        """The stack on which it traces, with no mode."""
        return hooks.tape.over(self)

    def has_only_arrays(self) -> bool:
        """Whether even the results of `opreg.numpy` stand for bare arrays: see "Origins"."""
        return False

    def must_not_outlive(self, array: Any, tensor: Tensor) -> None:
        """Told of an array that has become the proxy of one of its Tensors."""

    def prepare_write(self, tensor: Tensor, op: Op) -> None:
        """Resolves what `tensor` shares memory with, before the tape looks at the write."""

    def snapshot(self, tensor: Tensor) -> Tensor:
        """A new root with the present value of one of its own Tensors."""
        raise NotImplementedError

    def constant(self, array: Array) -> Tensor | None:
        """What `opreg.numpy.asarray` makes of a bare array, if more than a wrapper."""
        return None


def split_modes() -> tuple[list[Interpreter], Interpreter | None]:
    """The modes on top of the current stack, outermost first, and what is below them."""
    modes: list[Interpreter] = []
    top = current_stack()
    while top is not None and top.takes_arrays:
        modes.insert(0, top)
        top = top.parent
    return modes, top


def traced_by(tracer: Tracer) -> Interpreter:
    """The stack of a tracer with the current modes on top, so that they see the traced calls."""
    stack = tracer.stack
    for mode in split_modes()[0]:
        stack = mode.over(stack)
    return stack
