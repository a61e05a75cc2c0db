"""`Decompose`: the interpreter that opens an op into its Composite where it has no rule for it."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from opreg._context import using
from opreg._core import Device, Op, Tensor
from opreg._core.describe import user_line
from opreg._core.eval import run_composite
from opreg._core.interpreter import Hint
from opreg._core.memory.views import Path, Step, link_step, shape_at
from opreg._core.reachable import reachable_from
from opreg._core.schema_info import SchemaInfo, info_of, map_leaves, map_tensors
from opreg._errors import ConversionError, UnsupportedError
from opreg._ops.functional_forms import map_call
from opreg._transforms.autograd.tape import functional_outputs
from opreg._transforms.functionalize.functionalizer import Functionalize
from opreg._transforms.transform import Transform, call_pure


class Decompose(Transform):
    """As it is, it opens all that it can. `Batch`, `JVP` and `Linearize` add their rules.

    Each of the three methods that it tries gives one entry for each return, or NotImplemented.
    """

    above: Functionalize  # A Composite may write and take views, so it runs up there.

    def close(self) -> None:
        """Breaks its cycles, once the results have been taken."""
        del self.above

    def process(
        self, op: Op, info: SchemaInfo, values: list[Any], device: Device, hint: Hint | None = None
    ) -> Any:
        outputs = self.apply_rule(op, values, device)
        if outputs is NotImplemented:
            outputs = self.decompose(op, values, device)
        if outputs is NotImplemented:
            outputs = self.fall_back(op, values, device)
        return info.pack(outputs)

    def apply_rule(self, op: Op, values: list[Any], device: Device) -> Any:
        return NotImplemented

    def decompose(self, op: Op, values: list[Any], device: Device) -> Any:
        tracer, line = self.above, user_line()
        if composite_of(op) is None:
            return NotImplemented
        given = map_leaves(lambda value: tracer.track(value, line), values, self.value_types)
        try:
            with using(stack=tracer.stack):
                outputs = run_decomposition(tracer, op, given, device)
                return map_tensors(lambda t: tracer.read(tracer.lift(t, device)), outputs)
        except (ConversionError, UnsupportedError):  # It needs data, or has no form for the dtype.
            if op.effectful:
                raise
            return NotImplemented

    def fall_back(self, op: Op, values: list[Any], device: Device) -> Any:
        return self.pass_on(op, values)

    def pass_on(self, op: Op, values: list[Any]) -> list[Any]:
        """The outputs of the op as it is, on what the parent has for the values."""
        with self.outside():
            return info_of(op).unpack(call_pure(op, self.unwrapped(values)))

    def unwrapped(self, nest: Any) -> Any:
        """Each value that is no Tensor of the parent holds one as its `data`."""
        return map_leaves(_data_of, nest, self.value_types[1:])

    def concrete(self, value: Any) -> Tensor | None:
        return super().concrete(self.unwrapped(value))

    def carries_derivative(self, value: Any) -> bool:
        return super().carries_derivative(self.unwrapped(value))

    def strides(self, value: Any) -> tuple[int, ...] | None:
        return super().strides(self.unwrapped(value))

    def is_contiguous(self, value: Any) -> bool:
        return super().is_contiguous(self.unwrapped(value))

    def is_view(self, old: Any, step: Step, new: Any) -> bool | None:
        return super().is_view(self.unwrapped(old), step, self.unwrapped(new))

    def closes_over_values(self, op: Op) -> bool:
        """Whether its Composite can reach traced Tensors, which only a decomposition would see."""
        original = op.original
        return original._has_closure and any(
            tensor._owner is self.above for tensor in reachable_from(original).tensors
        )


_data_of = attrgetter("data")


def run_decomposition(tracer: Functionalize, op: Op, values: list[Any], device: Device) -> Any:
    """The outputs of a pure op or a functional form, by a Composite on the tracer's Tensors."""
    opened = composite_of(op)
    assert opened is not None
    given = values
    if opened is not op:
        values, given = _own_copies(tracer, opened, values[:-1], values[-1])
    result = run_composite(opened, info_of(opened), given, device)
    if result is NotImplemented:
        return result
    return functional_outputs(info_of(opened), values, result)


def composite_of(op: Op) -> Op | None:
    """The op whose Composite opens a node of `op`: a functional form may have its own."""
    return next((each for each in (op, op.original) if "Composite" in each._impls), None)


def _own_copies(tracer: Functionalize, op: Op, values: list[Any], views: Any) -> tuple[Any, Any]:
    """The arguments of a functional form with their own roots to write, and as `op` gets them."""
    shared = {position: (group, path) for position, group, path in views or ()}
    bases: dict[int, Tensor] = {}

    def own(position: int, tensor: Tensor, written: bool) -> Tensor:
        if position in shared:
            return bases.setdefault(shared[position][0], tracer.snapshot(tensor))
        return tracer.snapshot(tensor) if written else tensor

    def view(position: int, tensor: Tensor, written: bool) -> Tensor:
        return _follow(tracer, tensor, shared[position][1]) if position in shared else tensor

    owned = map_call(own, info_of(op), values)
    return owned, map_call(view, info_of(op), owned)


def _follow(tracer: Functionalize, tensor: Tensor, path: Path) -> Tensor:
    """The view at `path`. The capture has shown that each reshape in it gives a view."""
    for step in path:
        child = shape_at(tensor, (step,))
        child._owner = tracer
        tensor = link_step(child, tensor, step)
        tensor._stamp = -1
    return tensor
