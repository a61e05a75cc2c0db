"""An op's VJP and JVP on torch tensors: as PyTorch's own ops if they can be, and else opaque."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any

import torch

from opreg._core import Op
from opreg._core.schema_info import leaves
from opreg._errors import GradientError
from opreg.torch import _private
from opreg.torch._backwards import backward_in_torch
from opreg.torch._dtensors import mesh_of
from opreg.torch._linearity import nonlinearity
from opreg.torch._lowered import run_traced
from opreg.torch._opaque import Opaque, kind_of_call, on_fakes, refuse_missing_backward, trial_of
from opreg.torch._primitives import is_differentiated, is_transformed, replaced, require
from opreg.torch._pullbacks import Pullback, Rule, TorchTensors, evaluate
from opreg.torch._pushforwards import Pushforward
from opreg.torch._reading import (
    effectful_op_in,
    has_effects,
    hides_derivative,
    may_trace,
    uses_tape,
    works_in_place,
)
from opreg.torch._saved import carries_grad
from opreg.torch._sharded_rules import apply_on_mesh
from opreg.torch._tracing import is_recording, is_traced, is_watched


def apply_rule(rule: Rule, tensors: TorchTensors, place: torch.device) -> TorchTensors:
    if mesh_of(tensors) is not None:
        return apply_on_mesh(apply_rule, rule, tensors, place)
    present = [tensor for tensor in tensors if tensor is not None]
    run = run_traced if rule.impl_in_torch is None else _run_inline
    if (found := run(rule, tensors, place)) is not NotImplemented:
        return found  # type: ignore[no-any-return]
    if any(map(_private.is_legacy_batched, present)):
        raise GradientError(
            f"the backward of {rule.op.name} takes one gradient at a time. Use torch.func, or "
            "leave out vectorize=True and is_grads_batched=True."
        )
    if rule.key != "Autograd" or is_watched() or is_traced(present) or is_differentiated(present):
        return Opaque(rule, place)([*tensors])
    refuse_missing_backward(rule.op)
    return evaluate(rule, tensors, place, rule.saved_among(tensors))


def _run_inline(rule: Rule, tensors: TorchTensors, place: torch.device) -> Any:
    """A rule in torch as PyTorch's own ops, unless those must be all that it is, and are not."""
    op, present = rule.op, [tensor for tensor in tensors if tensor is not None]
    impl: Any = rule.impl_in_torch
    is_graph = is_recording() or any(t.is_meta or _private.is_fake(t) for t in present)
    in_levels = _private.in_functorch()
    if not (is_graph or in_levels or is_differentiated(present)):
        return rule.run_in_torch(tensors, place)
    if (is_graph and not may_trace(op, impl.key)) or (
        is_transformed(present) and uses_tape(op, impl.key)
    ):
        return NotImplemented
    if impl.key != "Composite" and hides_derivative(op, impl.key) and is_differentiated(present):
        return NotImplemented
    if is_graph and "vmap" in _private.kinds_of_levels() and works_in_place(op, impl.key):
        return NotImplemented  # Fakes would log the error of the attempt below.
    trial = trial_of(rule, tensors, place)
    if not trial.traces or (in_levels and trial.writes):
        return NotImplemented
    # It may take a symbolic size for an `int`, or do what torch.func cannot, such as to write a
    # batch into new zeros. The opaque call raises any error of its own again.
    errors = [TypeError] * is_graph + [RuntimeError] * (in_levels and not has_effects(op, impl.key))
    with contextlib.suppress(*errors):
        return rule.run_in_torch(tensors, place)
    return NotImplemented


def push(
    op: Op, values: Any, outputs: Any, tensors: Any, tangents: TorchTensors, place: torch.device
) -> TorchTensors:
    """The tangents of a call's outputs. `values` and `outputs` have slots for all of `tensors`."""
    flags = [tangent is not None for tangent in tangents]
    if not any(map(op._impl, ("JVP", "Autograd", "Composite"))):
        raise GradientError(
            f"no tangent passes {op.name}, which has no derivative. Register one with "
            f'@opreg.impl("{op.name}", "JVP"), or an Autograd impl or a Composite, or detach() '
            "its arguments."
        )
    if op._impl("JVP") is None and backward_in_torch(op) is not None:
        return _transposed(Pullback(op, values, outputs, flags), tensors, tangents, place)
    return apply_rule(Pushforward(op, values, outputs, flags), [*tensors, *tangents], place)


def _transposed(
    pullback: Pullback, saved: list[torch.Tensor], tangents: TorchTensors, place: torch.device
) -> TorchTensors:
    """A backward is a linear map of the gradients that it gets, and the JVP is its transpose."""
    op, outputs = pullback.op, pullback.filled(saved)[1]
    impl: Any = pullback.impl_in_torch
    zeros = [
        torch.zeros_like(y) if carries_grad(y) else None for y in leaves(outputs, torch.Tensor)
    ]
    problem = (
        f"no tangent passes {op.name}. Forward mode transposes its {impl.key} impl, at "
        f"{impl.location}, which must be linear in the gradients that it gets, but it {{}}. "
        f'Register @opreg.impl("{op.name}", "JVP").'
    )
    if impl.key == "Autograd" and (why := _nonlinearity(pullback, [*saved, *zeros], place)):
        raise GradientError(problem.replace("{}", why))

    def backward(*grads: torch.Tensor) -> list[torch.Tensor]:
        found = apply_rule(pullback, [*saved, *replaced(zeros, grads)], place)
        pairs = [(g, t) for g, t in zip(found, tangents, strict=True) if t is not None]
        return [torch.zeros_like(t) if g is None else g.to(t.dtype) for g, t in pairs]

    at_zero, transpose = torch.func.vjp(backward, *leaves(zeros, torch.Tensor))  # type: ignore[misc]
    for gradient in at_zero if impl.key == "Autograd" else ():
        why = "gives more than zeros for gradients that are zero"
        require((gradient == 0) | gradient.isnan(), problem.replace("{}", why))
    try:
        return replaced(zeros, transpose(leaves(tangents, torch.Tensor)))  # type: ignore[no-any-return]
    except GradientError as error:
        why = f"cannot be differentiated ({str(error).removesuffix('.')})"
        raise GradientError(problem.replace("{}", why)) from None


def _nonlinearity(pullback: Pullback, tensors: TorchTensors, place: torch.device) -> str:
    op, key = pullback.op, f"torch linearity {kind_of_call(pullback, tensors, place)}"
    if name := effectful_op_in(op, "Autograd"):
        return f"calls {name}, which has an effect"
    if key not in op._derived:
        found = ["reads their memory or drops their history"]

        def check(rule: Pullback, fakes: list[Any]) -> None:
            first = len(rule.saved_among(fakes))
            flags = [at >= first and x is not None for at, x in enumerate(fakes)]
            found[0] = nonlinearity(partial(rule.run_in_torch, place=place), fakes, flags)

        if not hides_derivative(op, "Autograd"):
            on_fakes(pullback, tensors, check)
        op._derived[key] = found[0]
    return op._derived[key]  # type: ignore[no-any-return]
