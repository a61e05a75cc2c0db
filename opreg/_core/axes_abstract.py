"""The Abstract impl that follows from an op's `axes`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opreg._core.axes import bind_axes
from opreg._core.impls import Impl
from opreg._core.schema_info import leaves
from opreg._core.tensor import Tensor, abstract_tensor
from opreg._errors import MissingKernelError

if TYPE_CHECKING:
    from opreg._core.op import Op


class AxesAbstract(Impl):
    """It takes opreg's Tensors, whatever the op's other impls take."""

    arrays = "numpy"

    def __init__(self, op: Op) -> None:
        super().__init__("Abstract", self.from_axes)
        self.op: Op = op
        self.site = op._site

    @property
    def location(self) -> str:
        """Each error for a kernel that disagrees with this impl shows it, so it has the cure."""
        return (
            f'{self.op._site.location} (derived from axes="{self.op._axes}", with the dtype of the '
            "first tensor argument: for another, register an Abstract impl)"
        )

    def from_axes(self, /, *args: Any, **kwargs: Any) -> Any:
        def empty(shape: list[Any], first: Tensor) -> Tensor:
            return abstract_tensor(shape, first.dtype, first._device)

        info = self.op._info
        return info.pack(self.results(info.join(args, kwargs), Tensor, empty))

    def results(
        self, values: list[Any], kind: type, empty: Callable[[list[Any], Any], Any]
    ) -> list[Any]:
        """One for each return. `empty(shape, first argument)` makes a tensor of this `kind`."""
        info = self.op._info
        groups: list[list[Any]] = [leaves(values[i], kind) for i in info.tensor_at]
        bound = bind_axes(self.op, [[tensor.shape for tensor in group] for group in groups])
        first = next((group[0] for group in groups if group), None)
        terms, results = iter(bound.axes.results), []
        for role, sources in info.returns:
            if role == "written":
                results.append(values[sources[0]])
                continue
            shape = bound.shape_of(next(terms))
            if first is None or shape is None or any(size is None for size in shape):
                raise MissingKernelError(
                    f'{self.op.name}: axes="{bound.axes}" takes the shape or dtype of a result '
                    "from an argument that this call leaves out. Give the op an Abstract impl."
                )
            results.append(empty(shape, first))
        return results


def why_not_derived(op: Op) -> str:
    """What keeps the op's `axes` from giving its Abstract impl, or nothing."""
    axes, info = op._axes, op._info
    assert axes is not None
    given = {name for term in axes.arguments for name in term.names or ()}
    for result, role in zip(op.schema.returns, info.returns, strict=True):
        if role.kind == "value":
            return f"the result {result} is no tensor"
        if role.kind == "fresh" and result.type.kind != "Tensor":
            return f"they do not say how many tensors the result {result} holds"
        if role.kind == "fresh" and not info.tensor_at:
            return "no argument gives the dtype of a result"
        if len(role.sources) > 1 or (role.sources and result.type != info.types[role.sources[0]]):
            return f"they do not say which tensor the result {result} is"
    for term in axes.results:
        if term.names is None:
            return "the term _ gives no shape"
        if missing := [name for name in term.names if name not in given]:
            return f"no argument has the axis [{missing[0]}]"
    return ""
