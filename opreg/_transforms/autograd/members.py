"""The members of `Tensor` that the tape serves."""

from __future__ import annotations

from typing import Any

from opreg._core import needs_grad
from opreg._core.memory.views import View
from opreg._core.tensor import DETACH_FIRST, install_members
from opreg._transforms.autograd.edges import is_leaf, is_view_of_leaf, set_requires_grad
from opreg._transforms.autograd.engine import backward


class GradientMembers:
    @property
    def requires_grad(self: Any) -> bool:
        return needs_grad(self)

    @requires_grad.setter
    def requires_grad(self: Any, flag: bool) -> None:
        set_requires_grad(self, bool(flag))

    def backward(self: Any, gradient: Any = None, *, create_graph: bool = False) -> None:
        """Adds this Tensor's gradient to the `grad` of each leaf that it depends on."""
        backward(self, gradient, create_graph)

    def _history(self: Any) -> View | None:
        """What a deep copy must keep of it: nothing for a leaf, and the link for a view of one."""
        if is_leaf(self):
            return None
        if is_view_of_leaf(self):
            return self._view  # type: ignore[no-any-return]
        cure = f"{DETACH_FIRST} copy() keeps the gradient."
        self._keep_gradient("pickle or deep-copy a computed Tensor", cure)
        return None


install_members(GradientMembers)
