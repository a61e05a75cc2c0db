"""What transforms and passes know of an op beyond its schema and its impls."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from opreg._core.tensor import Tensor

# "C": the result is in C order. "K": it is if all operands are, as with NumPy's order="K".
# "first": it has the order of the first operand. "same": it has that operand's strides.
# "view": a view that is in C order if its operand is.
LayoutRule = Literal["C", "K", "first", "same", "view"] | None

# The common values of `linear`.
UNARY_LINEAR = (("x",),)
BILINEAR = (("x",), ("y",))


class OpFacts:
    """Tags and rules, each with the value that claims nothing. `define_builtin` sets them.

    A rule takes the op's arguments. A view step's rule takes those after the Tensor.
    """

    # Each element of a result comes from the same one of the operands, which broadcast.
    _elementwise = False
    # It treats each position along leading axes alone, if all operands have the same ones.
    _stacked = False
    # Groups of argument names. It is linear in each group, while the other arguments are fixed.
    _linear: tuple[tuple[str, ...], ...] = ()
    # No gradient passes: its results ignore the arguments' data, or are no floating arrays.
    _nondifferentiable = False
    # It only makes or moves data, so it is as cheap on any device, and cannot fail.
    _moves_data = False
    # How its result lies in memory, or a rule that says so. With None, only its kernel can tell.
    _layout: LayoutRule | Callable[..., LayoutRule] = None

    # Of a view step: see "The model of views" in memory/views.py.
    _may_copy = False  # NumPy gives a copy for some layouts.
    _detaches = False  # No gradient passes, and the elements stay where they are.
    _takes_key = False  # Its one argument is a key of basic indexing.
    _read_only: Callable[..., bool] | None = None
    _repeats_elements: Callable[..., bool] | None = None  # It may show one element twice.

    # What the op does to Tensors on any device, so that no device needs a kernel for it.
    _tensor_rule: Callable[..., Any] | None = None
    # Of a write: the new value of the written argument, by pure ops.
    _pure_form: Callable[..., Tensor] | None = None
    # The call by way of float32 kernels, as a device's kernel may add narrow floats as NumPy does.
    _float32_form: Callable[..., Any] | None = None
    # `rule(results, values, device)` gives the results their edges, in place of an Autograd impl.
    _tape_rule: Callable[..., None] | None = None
