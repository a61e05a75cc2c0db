"""`Batch`: the interpreter that makes one call on a batch of each call on its elements."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from opreg._context import using
from opreg._core import Device, Op, Tensor, abstract_like, constant
from opreg._core.abstract_eval import run_impl
from opreg._core.describe import describe
from opreg._core.interpreter import Hint, Interpreter
from opreg._core.memory.overlap import path_overlaps_itself
from opreg._core.memory.views import Path, Step, shape_at
from opreg._core.reachable import may_hide_gradient, reachable_from
from opreg._core.registry import find
from opreg._core.results import conform
from opreg._core.schema_info import SchemaInfo, info_of, leaves, map_leaves, map_tensors, tensors_in
from opreg._core.stack import depend_on_impl, grad_enabled, setting
from opreg._errors import ResultError
from opreg._ir.nodes import Value
from opreg._ops.basics import ITEM, copy
from opreg._ops.marks import WITH_GRADIENT, MarkedCall
from opreg._ops.views import with_batch
from opreg._ops.writes import ASSIGN
from opreg._pystate.watch import Watch
from opreg._symbolic import expect, known, same
from opreg._transforms.autograd.context import read_only
from opreg._transforms.autograd.edges import carries_grad
from opreg._transforms.autograd.tape import functional_outputs
from opreg._transforms.decompose import Decompose, composite_of
from opreg._transforms.transform import is_recording, writable_copy
from opreg._transforms.vmap.element_layouts import ElementLayouts, first_as_dense
from opreg._transforms.vmap.loop import call_for_each, call_for_none, unstack
from opreg._transforms.vmap.merging import call_merged, merge_of, with_deferred_sums
from opreg._transforms.vmap.numbers import ElementNumbers
from opreg._transforms.vmap.rules import rule_from_facts
from opreg._transforms.vmap.values import VARYING, Batched, Ragged


class VmapContext(NamedTuple):
    """What a Vmap impl gets as `ctx`: the `size` of the batch, and `batched.<name>`."""

    size: Any
    batched: Any  # True, False, or for a list of tensors a list of those.
    op: Op


class Batch(Decompose):
    """A value that is the same for all elements is a plain Tensor of the parent."""

    value_types = (Tensor, *VARYING)

    def __init__(self, parent: Interpreter | None, size: Any, sums: bool = False) -> None:
        """With `sums`, some of the function's results are wanted only as sums over the batch."""
        super().__init__(parent)
        self.size, self._sums = size, sums
        self.errors: list[Exception] = []  # Raised for some element, and perhaps not for others.
        self.numbers = ElementNumbers(size, self.outside, self.errors)
        self._elements = ElementLayouts()
        self._read: set[int] = set()  # The ids of the shared values that an op has read.
        # For a shared value that is assigned in part, by its id: itself, and what it was at first.
        self._assigned: dict[int, tuple[Tensor, Tensor]] = {}

    def close(self) -> None:
        super().close()
        self.numbers.close()
        self.errors.clear()

    def input(self, data: Tensor, first: Tensor) -> Batched:
        value = Batched(data)
        self._elements.add_example(value.like, first)
        return value

    def lift(self, tensor: Tensor, device: Device) -> Any:
        value = super().lift(tensor, device)
        self._read.discard(id(value))  # A value that has ended may have had this id.
        return value

    def has_read(self, value: Tensor) -> bool:
        """Whether anything was computed from a shared value, or from what is left of it."""
        return id(value) in self._read

    def process(
        self, op: Op, info: SchemaInfo, values: list[Any], device: Device, hint: Hint | None = None
    ) -> Any:
        if not op._nondifferentiable or not op._moves_data:
            self._note_reads(values[1:] if op._original is ASSIGN else values)
        # An effect happens once for each element, whether or not its arguments differ.
        repeats = op.effectful and not op.original._builtin
        varies = leaves(values, VARYING) or self.numbers.varies(values)
        if not (repeats or varies or self.closes_over_values(op)):
            outputs = self.pass_on(op, values)
            if op._original is ASSIGN and not _covers(values[0], values[2]):
                self._assigned[id(outputs[0])] = outputs[0], self._first_form(values[0])
            return info.pack(outputs)
        if op is ITEM and type(values[0]) is Batched:
            return self.numbers.item(values[0].data)
        try:
            outputs = info.unpack(super().process(op, info, values, device))
        except Exception as error:
            self.errors.append(error)
            raise
        if op._original is not None and grad_enabled.get() is False:
            outputs = self._keep_derivatives(op, values, outputs)
        if op.original._builtin:
            outputs = map_tensors(self._with_layout, outputs)
            self._note_call(op, values, outputs)
        return info.pack(outputs)

    def _with_layout(self, shared: Tensor) -> Any:
        """A result of `zeros_like` is the same for all, but lies as its argument's elements do."""
        if shared.ndim < 2:
            return shared
        with self.outside():
            return Batched(copy(with_batch(shared, False, self.size)))

    def _note_call(self, op: Op, values: list[Any], outputs: list[Any]) -> None:
        self._elements.add_call(op, *map_leaves(self._like, [values, outputs], self.value_types))

    def _is_ragged(self, values: list[Any]) -> bool:
        return bool(leaves(values, Ragged)) or self.numbers.varies(values)

    def _note_reads(self, values: list[Any]) -> None:
        for tensor in leaves(values, Tensor):
            first = self._first_form(tensor)
            self._read.add(id(first))

    def _first_form(self, tensor: Tensor) -> Tensor:
        return self._assigned.get(id(tensor), (None, tensor))[1]

    def apply_rule(self, op: Op, values: list[Any], device: Device) -> Any:
        original, info = op.original, info_of(op.original)
        overlaps = op is not original and values[-1] is not None
        if overlaps or not leaves(values, Batched) or self._is_ragged(values):
            return NotImplemented
        if self.closes_over_values(op):
            return NotImplemented
        impl = depend_on_impl(original, "Vmap")
        rule = rule_from_facts(original, _flags(info, values)) if impl is None else impl.fn
        if not (rule or original._axes) or self._differentiates_composite(original, values):
            return NotImplemented
        outputs = NotImplemented
        if rule is not None:
            arguments = values if op is original else values[:-1]
            run = partial(self.run_rule, original, rule, arguments, device)
            outputs = self._keeping_gradient(op, values, device, run)
        if outputs is NotImplemented and original._axes:
            outputs = self._by_axes(op, values, device)
            self._note_merged(original, values, outputs)
        if outputs is not NotImplemented and not original._builtin:
            self._note_call(op, values, outputs)
        return outputs

    def _by_axes(self, op: Op, values: list[Any], device: Device) -> Any:
        original, grad_mode = op.original, grad_enabled.get()
        with self.outside():
            merge = merge_of(original, values, self.size)
            summing = merge is None and self._sums
            if summing:
                merge = merge_of(original, values, self.size, sums=True)
            # A loop would not call the kernel for an empty batch, so that may not take one.
            if merge is None or (known(self.size == 0) and depend_on_impl(original, "Abstract")):
                return NotImplemented

        def run() -> list[Any]:
            with self.outside(), using(device=device):
                return call_merged(op, values, merge)

        @cache
        def loop() -> Any:
            with setting(grad_enabled, grad_mode):
                return self.fall_back(op, values, device)

        if summing:
            return with_deferred_sums(run(), loop)
        return self._keeping_gradient(op, values, device, run)

    def _note_merged(self, op: Op, values: list[Any], outputs: Any) -> None:
        """Results lie as in a loop, if that too would have given the kernel C-ordered operands."""
        if outputs is NotImplemented or self._sums or is_recording() or known(self.size == 0):
            return
        fresh = leaves(outputs[: len(outputs) - len(info_of(op).written_at)], Batched)
        fresh = [value for value in fresh if len(value.shape) > 1]
        if fresh and all(map(self.is_contiguous, leaves(values, Batched))):
            with self.outside(), setting(grad_enabled, False):
                for value in fresh:
                    self._elements.add_result(value.like, first_as_dense(value.data))

    def _differentiates_composite(self, op: Op, values: list[Any]) -> bool:
        """Whether a derivative is being taken that only the Composite, and no Vmap impl, gives."""
        return op._has_closure and op._impl("Autograd") is None and self._is_differentiated(values)

    def _is_differentiated(self, values: list[Any]) -> bool:
        return any(map(self.carries_derivative, leaves(values, self.value_types)))

    def run_rule(self, op: Op, rule: Callable[..., Any], values: list[Any], device: Device) -> Any:
        """The outputs of the functional form by a Vmap impl, or NotImplemented."""
        info = info_of(op)
        flags = _flags(info, values)
        with self.outside(), using(device=device):
            arguments = self.unwrapped(values)
            for i in info.written_at:
                arguments[i] = map_leaves(self._writable, values[i], self.value_types)
                flags[info.names[i]] = map_leaves(lambda _: True, arguments[i], Tensor) or False
            ctx = VmapContext(self.size, SimpleNamespace(**flags), op)
            args, kwargs = info.split(arguments)
            inputs = [] if op._builtin else tensors_in(self.unwrapped(values))
            with read_only(inputs):
                result = run_impl(op, rule, (ctx, *args), kwargs)
            if result is NotImplemented:
                return result
            if not op._builtin:
                result = self._checked(op, result, device)
            return map_tensors(Batched, functional_outputs(info, arguments, result))

    def _writable(self, value: Any) -> Tensor:
        if type(value) is Batched:
            return writable_copy(value.data)
        return copy(with_batch(value, False, self.size))

    def _checked(self, op: Op, result: Any, device: Device) -> Any:
        info = info_of(op)
        if result is None and all(role.kind == "written" for role in info.returns):
            return info.pack([None] * len(info.returns))
        results = conform(op, info, "Vmap", result)

        def checked(tensor: Tensor) -> Tensor:
            def misfit() -> ResultError:
                return ResultError(
                    f"{op.name}: each result of the Vmap impl at {op._impls['Vmap'][0].location} "
                    f"must have the batch of {self.size} as its first axis, but one is "
                    f"{describe(tensor)}"
                )

            expect(tensor.ndim > 0 and tensor.shape[0] == self.size, misfit)
            return constant(tensor, device) if tensor._bare else tensor

        return info.pack(map_tensors(checked, results))

    def decompose(self, op: Op, values: list[Any], device: Device) -> Any:
        if op.effectful and not op.original._builtin:
            return NotImplemented
        if self._is_ragged(values) and not self.closes_over_values(op):
            return NotImplemented
        run = partial(super().decompose, op, values, device)
        if not op.original._builtin and composite_of(op) is not None:
            run = partial(_unless_stateful, op.original, run)
        return self._keeping_gradient(op, values, device, run)

    def fall_back(self, op: Op, values: list[Any], device: Device) -> Any:
        count, is_custom = int(self.size), not op.original._builtin
        elements_of = self._as_in_a_loop if is_custom else self.elements_of
        with self.outside():
            if count:
                outputs = call_for_each(op, values, elements_of, count, self.numbers)
            else:
                outputs = call_for_none(op, values, device)
        if is_custom:
            self._note_call(op, values, outputs)
            fresh = outputs[: len(outputs) - len(info_of(op.original).written_at)]
            for value in leaves(fresh, Batched) if count else ():
                self._elements.add_result(value.like, value.elements[0])
        return outputs

    def elements_of(self, value: Any) -> list[Tensor]:
        """This pins a symbolic size of the batch."""
        return value.elements or unstack(value.data, int(self.size))

    def _as_in_a_loop(self, value: Any) -> list[Tensor]:
        """The elements in the memory order of a plain loop, on which a kernel may rest."""
        elements = self.elements_of(value)
        if value.elements is not None:
            return elements
        return self._elements.in_order(value.like, elements)

    def _keeping_gradient(
        self, op: Op, values: list[Any], device: Device, run: Callable[[], Any]
    ) -> Any:
        """`run()`, which batches a call by other ops, marked with the op's own derivatives."""
        original = op.original
        if original._builtin or grad_enabled.get() is False:
            return run()
        has_backward = depend_on_impl(original, "Autograd") is not None
        has_own = has_backward or depend_on_impl(original, "JVP") is not None
        # If the op has no derivative at all, the mark refuses one that is being taken.
        if not has_own and (composite_of(op) or not self._is_differentiated(values)):
            return run()
        # A mark finds its op by name, and knows nothing of a closure.
        if find(original.name) is not original or (
            original._has_closure and may_hide_gradient(original)
        ):
            return NotImplemented
        with setting(grad_enabled, False if has_backward else grad_enabled.get()):
            outputs = run()
        if outputs is NotImplemented:
            return outputs
        marked = MarkedCall.of(op, values, outputs, self.value_types)
        return self._marked(outputs, leaves(values, self.value_types), marked.plain(), device)

    def _keep_derivatives(self, op: Op, values: list[Any], outputs: list[Any]) -> Any:
        """A write under `no_grad` leaves its target's gradient and tangent as they are."""
        written_at = info_of(op.original).written_at
        olds, first = (
            leaves([values[i] for i in written_at], self.value_types),
            len(outputs) - len(written_at),
        )
        if olds:
            with setting(grad_enabled, True):
                outputs[first:] = self._marked(outputs[first:], olds, None, olds[0].device)
        return outputs

    def _marked(self, outputs: list[Any], inputs: list[Any], call: Any, device: Device) -> Any:
        flat = leaves(outputs, self.value_types)
        if not any(carries_grad(value.dtype) for value in flat):
            return outputs
        marked = self.process(WITH_GRADIENT, info_of(WITH_GRADIENT), [flat, inputs, call], device)
        for new, old in zip(marked, flat, strict=True):
            if type(new) is not Tensor:
                new.like = self._like(old)
        feed = iter(marked)
        return map_leaves(lambda _: next(feed), outputs, self.value_types)

    def _like(self, value: Any) -> Value:
        return self._elements.value_of(value) if type(value) is Tensor else value.like

    def concrete(self, value: Any) -> Tensor | None:
        if type(value) is not Tensor:
            return None
        self._note_reads([value])
        return super().concrete(value)

    def carries_derivative(self, value: Any) -> bool:
        parts = value.elements if type(value) is Ragged else [value]
        return any(map(super().carries_derivative, parts))

    def strides(self, value: Any) -> tuple[int, ...] | None:
        if type(value) is Tensor:
            return super().strides(value)
        return self._elements.strides(value.like)

    def is_contiguous(self, value: Any) -> bool:
        if type(value) is Tensor:
            return super().is_contiguous(value)
        return self._elements.layouts.is_contiguous(value.like)

    def is_view(self, old: Any, step: Step, new: Any) -> bool | None:
        if type(old) is Tensor:
            return super().is_view(old, step, new)
        return self._elements.layouts.is_view(old.like, step)

    def note_view(self, value: Any, base: Any, path: Path) -> None:
        if type(value) is not Tensor:
            self._elements.layouts.note_view(value.like, self._like(base), path)


def _flags(info: SchemaInfo, values: list[Any]) -> dict[str, Any]:
    """For `ctx.batched`."""
    flags: dict[str, Any] = dict.fromkeys(info.names, False)
    for i in info.tensor_at:
        if values[i] is not None:
            flags[info.names[i]] = map_leaves(
                lambda v: type(v) is Batched, values[i], Batch.value_types
            )
    return flags


def _covers(base: Tensor, path: Path) -> bool:
    return not path_overlaps_itself(path) and same(
        shape_at(abstract_like(base), path).size, base.size
    )


def _unless_stateful(op: Op, run: Callable[[], Any]) -> Any:
    """`run()`, which runs a Composite once. NotImplemented where each element must run its own."""
    reachable = reachable_from(op)
    if reachable.is_pure:
        return run()
    watch = Watch()
    for root in reachable.roots:
        watch.add(root, "self")
    outputs = watch.run(run)
    if outputs is NotImplemented or watch.changes or any(effect.varies for effect in watch.effects):
        watch.undo()
        return NotImplemented
    return outputs
