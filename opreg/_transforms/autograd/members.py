"""The members of `Tensor` that the tape serves."""

from __future__ import annotations

from typing import Any

from opreg._core import Tensor, needs_grad
from opreg._core.describe import describe
from opreg._core.memory.views import View
from opreg._core.tensor import DETACH_FIRST, install_members
from opreg._errors import GradientError
from opreg._transforms.autograd.edges import is_leaf, is_view_of_leaf, set_requires_grad
from opreg._transforms.autograd.engine import backward, eager_functionalizer


def _grad_holder(tensor: Any) -> Any:
    """Outside a capture, the `grad` of a transform's argument is that of the caller's Tensor."""
    while tensor._aliasing and tensor._aliasing.source and tensor._owner.parent.has_data:
        tensor = tensor._aliasing.source.outer
    return tensor


class GradientMembers:
    @property
    def requires_grad(self: Any) -> bool:
        return needs_grad(self)

    @requires_grad.setter
    def requires_grad(self: Any, flag: bool) -> None:
        set_requires_grad(self, bool(flag))

    @property
    def grad(self: Any) -> Tensor | None:
        """The sum of the gradients that `backward` has found for this leaf. Set None to clear."""
        return _grad_holder(self)._grad  # type: ignore[no-any-return]

    @grad.setter
    def grad(self: Any, value: Tensor | None) -> None:
        if value is not None and (type(value) is not Tensor or describe(value) != describe(self)):
            raise GradientError(f"the grad of a {describe(self)} is None or a Tensor just like it")
        holder, tracer = _grad_holder(self), eager_functionalizer()
        if tracer is not None and holder._owner is None and value is not None and value._owner:
            value = tracer.read(value)
        holder._grad = value

    def backward(self: Any, gradient: Any = None, *, create_graph: bool = False) -> None:
        """Adds this Tensor's gradient to the `grad` of each leaf that it depends on."""
        backward(self, gradient, create_graph)

    def _history(self: Any) -> View | None:
        """The history for a deep copy: none for an autograd leaf, the `View` for a view of one."""
        if is_leaf(self):
            return None
        if is_view_of_leaf(self):
            return self._view  # type: ignore[no-any-return]
        cure = f"{DETACH_FIRST} copy() keeps the gradient."
        self._refuse_if_taped("pickle or deep-copy a computed Tensor", cure)
        return None


install_members(GradientMembers)
