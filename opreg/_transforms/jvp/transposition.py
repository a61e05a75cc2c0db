"""The JVP of an op from its Autograd impl, so that a custom gradient means the same in both modes.

A backward is a linear map of the gradients that it gets, and the JVP is that map's transpose. The
backward runs on zeros, under an interpreter that lists the calls which depend on them and checks
that each is linear. The list is then run backward, from the tangents.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opreg._context import using
from opreg._core import Device, Op, Tensor, call, hooks
from opreg._core.describe import user_line
from opreg._core.interpreter import Interpreter
from opreg._core.schema_info import info_of, leaves, map_leaves, map_tensors, tensors_in
from opreg._core.stack import current_stack, depend_on_impl, grad_enabled, setting
from opreg._errors import GradientError
from opreg._ops.basics import full
from opreg._ops.linearity import REQUIRE_ZERO
from opreg._ops.marks import WITH_GRADIENT
from opreg._ops.views import BITCAST, VIEW_DTYPE
from opreg._symbolic import same_shape
from opreg._transforms.autograd.edges import carries_grad
from opreg._transforms.autograd.engine import op_vjp
from opreg._transforms.autograd.saved import saved_as_is
from opreg._transforms.decompose import Decompose
from opreg._transforms.functionalize.functionalizer import Functionalize
from opreg.numpy import isnan, where


class _NotTransposable(BaseException):
    """Its text says what the backward does. No `except Exception` in that may swallow it."""


class Undefined(NamedTuple):
    """In place of a tangent that cannot be known. It is an error only if a result needs it."""

    reason: str


class Tracked:
    """A Tensor of the parent that depends on the gradients, as it is for their stand-ins."""

    __slots__ = ("data", "device", "dtype", "nonlinear_op", "shape")

    def __init__(self, data: Tensor, nonlinear_op: str | None = None) -> None:
        self.data, self.nonlinear_op = data, nonlinear_op
        self.shape, self.dtype, self.device = data.shape, data.dtype, data.device


class Equation(NamedTuple):
    op: Op
    values: list[Any]
    outputs: list[Any]


class Linearize(Decompose):
    """Lists the calls on tracked values. Unless `trusted`, it notes those that are not linear."""

    value_types = (Tensor, Tracked)
    tapes_backward = True  # The tangents are made of what the backward computes beside them.

    def __init__(self, parent: Interpreter | None, trusted: bool) -> None:
        super().__init__(parent)
        self.trusted = trusted
        self.problem: Callable[[str], str] = str  # The whole message for what the backward does.
        self.equations: list[Equation] = []
        self.may_add_constant = False  # Only data can tell whether that constant is zero.
        self.must_be_zero: dict[Tracked, str] = {}  # Each with the backward's reason.

    def apply_rule(self, op: Op, values: list[Any], device: Device) -> Any:
        original = op.original
        if op.effectful and not original._builtin:
            # A rule in torch may have Python's effects, as one in NumPy may.
            name = hooks.torch.effect_in(values) if hooks.torch and op._is_rule else original.name
            if name:
                raise _NotTransposable(f"it calls {name}, which has an effect")
        if not leaves(values, Tracked) or (op._nondifferentiable and op._moves_data):
            return self.pass_on(op, values)
        if op is REQUIRE_ZERO and all(size != 0 for size in values[0].shape):
            self.must_be_zero[values[0]] = values[1]
        if op._detaches or op is WITH_GRADIENT:  # Both give their first argument's values.
            return values[:1]
        if op._nondifferentiable or depend_on_impl(original, "Autograd") is not None:
            return self.fall_back(op, values, device)
        return NotImplemented

    def fall_back(self, op: Op, values: list[Any], device: Device) -> Any:
        outputs, original = self.pass_on(op, values), op.original
        if self.trusted and op._nondifferentiable:
            return outputs
        if not self.trusted and any(role.kind == "value" for role in info_of(op).returns):
            raise _NotTransposable(f"it takes a number out of them, by {original.name}")
        causes = (value.nonlinear_op for value in leaves(values, Tracked))
        cause = next(filter(None, causes), None)
        if not (cause or self.trusted or self._is_linear(op, values, outputs)):
            cause = f"{original.name} at {user_line()}"
        outputs = map_tensors(lambda result: Tracked(result, cause), outputs)
        self.equations.append(Equation(op, values, outputs))
        return outputs

    def _is_linear(self, op: Op, values: list[Any], outputs: list[Any]) -> bool:
        """For a custom op, `_transpose` finds out."""
        original, info = op.original, info_of(op.original)
        if not original._builtin:
            self.may_add_constant = True
            return True
        if not all(carries_grad(result.dtype) for result in tensors_in(outputs)):
            return False
        if op in (VIEW_DTYPE, BITCAST):
            return bool(values[0].dtype == values[1])
        tracked = {info.names[i] for i in info.tensor_at if leaves(values[i], Tracked)}
        group = next((each for each in original._linear if tracked.issubset(each)), ())
        self.may_add_constant |= any(
            leaves(values[info.names.index(name)], Tensor) for name in group
        )
        return bool(group)

    def concrete(self, value: Any) -> Tensor | None:
        if type(value) is Tracked and not self.trusted:
            raise _NotTransposable(f"it reads their data at {user_line()}")
        return super().concrete(value)

    def carries_derivative(self, value: Any) -> bool:
        return type(value) is Tracked or super().carries_derivative(value)

    def backward(
        self,
        op: Op,
        values: list[Any],
        outputs: list[Any],
        gradients: dict[int, Any],
        wanted: Sequence[bool],
        device: Device,
    ) -> list[Any]:
        """`op_vjp` on its own values, once."""
        tracer = self.above = Functionalize(self)
        line = user_line()

        def traced(nest: Any) -> Any:
            return map_leaves(lambda value: tracer.track(value, line), nest, self.value_types)

        try:
            with using(stack=tracer.stack), setting(grad_enabled, None):
                saved = saved_as_is(traced([values, outputs]))
                found = op_vjp(op, saved[0], saved[1], traced(gradients), wanted, device)
                results = map_tensors(lambda g: tracer.read(tracer.lift(g, device)), found)
        finally:
            written = [source.name for source in tracer.sources if source.written]
            tracer.close()
            self.close()
        if written:
            raise _NotTransposable(f"it writes {written[0]}")
        return results  # type: ignore[no-any-return]


def transposed_backward(
    op: Op, values: list[Any], outputs: list[Any], tangents: Sequence[Any], device: Device
) -> list[Any]:
    """The tangent of each Tensor among `outputs`, given that of each among `values`, or None."""
    impl = op._impl("Autograd")
    assert impl is not None

    def problem(what: str) -> str:
        return (
            f"no tangent passes {op.name} at {user_line()}. Forward mode transposes its Autograd "
            f"impl, at {impl.location}, which must be linear in the gradients that it gets, but "
            f'{what}. Register @opreg.impl("{op.name}", "JVP").'
        )

    linearize = Linearize(current_stack(), trusted=op._builtin and not impl.site.location)
    linearize.problem = problem
    flat = enumerate(tensors_in(outputs))
    # A built-in backward may treat a gradient of zero apart, so it gets one that equals nothing.
    fill = math.nan if linearize.trusted else 0
    gradients = {
        at: Tracked(full(y.shape, fill, y.dtype, y.device))
        for at, y in flat
        if carries_grad(y.dtype)
    }
    try:
        wanted = [tangent is not None for tangent in tangents]
        results = linearize.backward(op, values, outputs, gradients, wanted, device)
        seeds: dict[Tracked, Tensor] = {}
        for result, tangent in zip(results, tangents, strict=True):
            if type(result) is Tracked and result.nonlinear_op is not None:
                raise _NotTransposable(f"it passes them through {result.nonlinear_op}")
            may_be_affine = type(result) is not Tracked or linearize.may_add_constant
            if result is not None and may_be_affine and not linearize.trusted:
                message = problem("it gives more than zeros for gradients that are zero")
                call(REQUIRE_ZERO, linearize.unwrapped(result), message)
            if type(result) is Tracked:
                _add(seeds, result, tangent)
        refused = linearize.must_be_zero
        for equation in reversed(linearize.equations):
            _transpose(equation, seeds, linearize)
            for reason in filter(None, map(refused.get, leaves(equation.outputs, Tracked))):
                refused.update(dict.fromkeys(leaves(equation.values, Tracked), reason))
    except _NotTransposable as error:
        raise GradientError(problem(str(error))) from None
    found: list[Any] = [gradients.get(at) for at in range(len(tensors_in(outputs)))]
    return [Undefined(refused[each]) if each in refused else seeds.get(each) for each in found]


def _add(totals: dict[Tracked, Tensor], value: Tracked, part: Tensor) -> None:
    totals[value] = totals[value] + part if value in totals else part


def _transpose(equation: Equation, seeds: dict[Tracked, Tensor], linearize: Linearize) -> None:
    """The transpose of a linear call is its backward."""
    op, values, outputs = equation
    given = {at: seeds.pop(y) for at, y in enumerate(leaves(outputs, Tracked)) if y in seeds}
    if not given:
        return
    if op._original is not None and values[-1] is not None:
        raise _NotTransposable(f"it passes {op.original.name} arguments that overlap")
    op, values = op.original, values if op._original is None else values[:-1]
    operands = leaves(values, Linearize.value_types)
    wanted = [type(operand) is Tracked for operand in operands]
    if op._impl("Autograd") is None:
        raise _NotTransposable(f"it passes them to {op.name}, which has no Autograd impl")
    device = operands[0].device
    found: list[Any]
    try:
        if op._builtin or op._is_rule:
            saved = saved_as_is(linearize.unwrapped([values, outputs]))
            found = op_vjp(op, saved[0], saved[1], given, wanted, device)
            if op._is_rule:  # Its calls cannot be listed, so PyTorch must tell.
                assert hooks.torch is not None
                verdict = hooks.torch.is_nonlinear(linearize.unwrapped(values), wanted)
                call(
                    REQUIRE_ZERO, verdict, linearize.problem("it is not, or it drops their history")
                )
        else:
            found = Linearize(current_stack(), False).backward(
                op, values, outputs, given, wanted, device
            )
    except GradientError as error:
        raise _NotTransposable(
            f"it passes them to {op.name}, and {str(error).rstrip('.')}"
        ) from None
    for operand, gradient in zip(operands, found, strict=True):
        if type(gradient) is Tracked:  # The derivative of a linear op is the same everywhere.
            raise _NotTransposable(f"it passes them to {op.name}, which is not")
        if gradient is not None and op._elementwise and not linearize.trusted:
            gradient = _zero_where_masked(gradient, given[0])
        if gradient is not None:
            _add(seeds, operand, gradient)


def _zero_where_masked(gradient: Tensor, seed: Tensor) -> Tensor:
    """Transposed, `where(x > 0, grad / x, 0)` masks first and then divides, which is 0 / 0."""
    if not same_shape(gradient.shape, seed.shape):
        return gradient
    return where((seed == 0) & isnan(gradient), 0, gradient)
