"""An op's own derivative under JAX: traced if it can be, and else in a callback."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opreg._core import Op
from opreg._core.schema_info import leaves
from opreg._errors import GradientError
from opreg._transforms.autograd.recompute import changed_since_forward, recomputes, seen_now
from opreg._transforms.autograd.tape import saves_of
from opreg.jax import _traces
from opreg.jax._callbacks import is_eager
from opreg.jax._calls import Call, Operand, struct_of
from opreg.jax._effects import Effect, effect_of_backward, may_have_effect
from opreg.jax._linear import is_inexact, linear_map, merged, with_tangents
from opreg.jax._opaque import call_opaque
from opreg.jax._pullbacks import call_differentiable, run_backward, run_forward
from opreg.jax._steps import Step

_CLOSURE = "Python state or an array through its closure"
_REFUSALS = ("is refused", "has no tangent")  # Reasons of a trace that a callback would raise too.


def number_gradient_error(op: Op) -> GradientError:
    return GradientError(
        f"a gradient must pass through a number that {op.name} takes, and only its tensors have "
        "one. Make that argument a Tensor, or use jax.lax.stop_gradient."
    )


def guarded_numbers(call: Call, operands: Sequence[Any]) -> list[Any]:
    """The operands. A backward gives nothing for a number, which JAX would take for a zero."""

    def refuse(operands: Any, results: Any, tangents: list[Any]) -> list[None]:
        if tangents[0] is not None:
            raise number_gradient_error(call.op)
        return [None]

    pairs = zip(operands, leaves(call.values, Operand), strict=True)
    return [
        with_tangents(call.op.name, refuse, [x], [x])[0] if place.is_number and call.results else x
        for x, place in pairs
    ]


def tangents_of(call: Call, operands: list[Any], results: list[Any], tangents: list[Any]) -> Any:
    """The `TangentRule` of a call. JAX runs it when it differentiates, with the impls of then."""
    wanted = [i for i in call.tensor_operands if tangents[i] is not None]
    derivative = Derivative(call, wanted)
    blanks = [None] * len(results)
    if not wanted or not derivative.seeded:
        return blanks
    residuals = derivative.residuals(operands, results)
    vectors, likes = [tangents[i] for i in wanted], [results[i] for i in derivative.seeded]
    forward, backward = derivative.forward, derivative.backward
    if made := derivative.forward_in_order(residuals, vectors):
        # JAX sees no effect inside a linear map, so the call is outside, and the map hands it on.
        vectors += made
        forward, backward = derivative.hand_on, derivative.backward_beside
    found = linear_map(call.op.name, forward, backward, residuals, vectors, likes)
    return merged(blanks, derivative.seeded, found)


class Derivative:
    """The linear map from the tangents of a call's `wanted` operands to those of its results."""

    def __init__(self, call: Call, wanted: list[int]) -> None:
        op, info = call.op, call.info
        self.call, self.wanted = call, wanted
        self.seeded = [i for i in call.tensor_results if is_inexact(call.results[i].dtype)]
        saves = saves_of(op, info, op._impl("Autograd"))
        if op._impl("JVP") is not None:  # It may read anything.
            saves = frozenset((*info.names, *range(len(call.outputs))))
        named = [v for name, v in zip(info.names, call.values, strict=False) if name in saves]
        places, saved = leaves(call.values, Operand), leaves(named, Operand)
        self._inputs = [p.index for p in places if p.is_number or p in saved]
        positions = call.shaped(range(len(call.results)))
        self._outputs = leaves([p for i, p in enumerate(positions) if i in saves], int)
        # For a backward that runs the Composite again: the state that the forward saw, unless only
        # each run can tell. Then that is the last residual.
        self._is_recomputed = recomputes(op)
        self._serial: int | None = None

    def saved(self, operands: list[Any], results: list[Any]) -> list[Any]:
        return [*[operands[i] for i in self._inputs], *[results[i] for i in self._outputs]]

    def residuals(self, operands: list[Any], results: list[Any]) -> list[Any]:
        op, saved = self.call.op, self.saved(operands, results)
        has_run = not any(isinstance(y, jax.core.Tracer) for y in results)
        if not has_run:
            _traces.depend_on([op])
        if not self._is_recomputed:
            return saved
        if has_run or callable(self.traced(saved, [results[i] for i in self.seeded])):
            self._serial = _serial(op)
            return saved
        return [*saved, _serial_after(op, results[0])]

    def _by_place(self, residuals: Sequence[Any]) -> tuple[dict[int, Any], dict[int, Any]]:
        feed = iter(residuals)
        return {i: next(feed) for i in self._inputs}, {i: next(feed) for i in self._outputs}

    def traced(self, residuals: list[Any], cotangents: list[Any]) -> _traces.Staged:
        seeds = self._seeds(cotangents)
        return _traces.vjp(self.call, *self._by_place(residuals), seeds, self.wanted)

    def _seeds(self, cotangents: list[Any]) -> dict[int, Any]:
        return {i: g for i, g in zip(self.seeded, cotangents, strict=True) if g is not None}

    def backward(self, residuals: list[Any], cotangents: list[Any]) -> Any:
        op = self.call.op
        self._check("a backward", "Autograd")
        seeds = self._seeds(cotangents)
        if is_eager([*residuals, *seeds.values()]):
            try:
                return self._in_callback(run_backward, residuals, seeds)
            except GradientError:  # JAX has derivatives that opreg lacks, as of complex values.
                if (pullback := self._by_jax(residuals)) is None:
                    raise
                return pullback(seeds)
        _traces.depend_on([op])
        reason = ""
        if self._is_state_fixed:
            if (pullback := self._by_jax(residuals)) is not None:
                return pullback(seeds)
            if callable(staged := self.traced(residuals, cotangents)):
                return staged()
            reason = staged
        effect = effect_of_backward(self.call, reason)
        return self._in_callback(run_backward, residuals, seeds, effect)

    @property
    def _is_state_fixed(self) -> bool:
        return not self._is_recomputed or self._serial is not None

    def _by_jax(self, residuals: list[Any]) -> Callable[[dict[int, Any]], Any] | None:
        """The VJP that `jit` gives a traced Composite, for an op that has no other."""
        call, operands = self.call, [*self._by_place(residuals)[0].values()]
        if call.op._impl("Autograd") or call.kernel():
            return None
        if not callable(_traces.composite(call, operands)):
            return None

        def pullback(seeds: dict[int, Any]) -> Any:
            fn = partial(self._composite, operands, list(seeds))
            return jax.vjp(fn, *[operands[i] for i in self.wanted])[1]([*seeds.values()])

        return pullback

    def _composite(self, operands: list[Any], places: list[int], *moved: Any) -> list[Any]:
        """Some results of the traced Composite, as a function of the wanted operands."""
        staged = _traces.composite(self.call, merged(operands, self.wanted, moved))
        assert callable(staged)
        found = staged()
        return [found[i] for i in places]

    def _in_callback(
        self, run: Any, residuals: list[Any], vectors: dict[int, Any], effect: Effect = Effect.NONE
    ) -> Any:
        """`run` is `run_backward` or `run_forward`."""
        call, is_backward = self.call, run is run_backward
        places = self.wanted if is_backward else self.seeded
        likes = [(call.operands if is_backward else call.results)[i] for i in places]
        name = f"the {'backward' if is_backward else 'JVP'} of {call.op.name}"
        fn = partial(self._on_host, run, len(residuals), list(vectors), places)
        return call_differentiable(
            name, fn, likes, *residuals, *vectors.values(), effect=effect, is_jvp=not is_backward
        )

    def _on_host(
        self, run: Any, count: int, given: list[int], places: list[int], tensors: list[Any]
    ) -> Any:
        op = self.call.op
        if self._is_recomputed:
            seen = tensors[count - 1].item() if self._serial is None else self._serial
            if seen != _serial(op):
                raise changed_since_forward(op, _CLOSURE)
        vectors = dict(zip(given, tensors[count:], strict=True))
        return run(self.call, *self._by_place(tensors), vectors, places)

    def forward(self, residuals: list[Any], tangents: list[Any]) -> Any:
        op = self.call.op
        self._check("a tangent", "JVP")
        _traces.depend_on([op])
        if callable(run := self.traced_forward(residuals, tangents)):
            return run()
        if op._impl("Autograd") and not op._impl("JVP") and run.startswith(_REFUSALS):
            raise GradientError(f"under JAX, forward mode through {op.name} {run}")
        vectors = dict(zip(self.wanted, tangents, strict=True))
        return self._in_callback(run_forward, residuals, vectors)

    def forward_in_order(self, residuals: list[Any], tangents: list[Any]) -> list[Any]:
        """`forward`, for a JVP impl that may have an effect. Else nothing."""
        call = self.call
        if call.is_complex or not call.op._impl("JVP") or not may_have_effect(call, "JVP"):
            return []
        _traces.depend_on([call.op])
        staged = self.traced_forward(residuals, tangents)
        if callable(staged) or not may_have_effect(call, "JVP", staged):
            return []
        vectors = dict(zip(self.wanted, tangents, strict=True))
        # Reverse mode never runs it, and must not be refused for its sake.
        return self._in_callback(run_forward, residuals, vectors, Effect.MAYBE)  # type: ignore[no-any-return]

    def hand_on(self, residuals: list[Any], tangents: list[Any]) -> Any:
        """`forward`, for tangents that the results of `forward_in_order` follow."""
        return tangents[len(self.wanted) :]

    def backward_beside(self, residuals: list[Any], cotangents: list[Any]) -> Any:
        """The transpose of `hand_on`. Nothing reads the zeros."""
        zeros = _zeros([self.call.results[i] for i in self.seeded])
        return [*self.backward(residuals, cotangents), *zeros.values()]

    def traced_forward(self, residuals: list[Any], tangents: list[Any]) -> _traces.Staged:
        call, op = self.call, self.call.op
        operands, results = self._by_place(residuals)
        if not (op._impl("JVP") or op._impl("Autograd")):
            staged = _traces.composite(call, [*operands.values()])
            fn = partial(self._composite, [*operands.values()], self.seeded)
            primals = [operands[i] for i in self.wanted]
            return (lambda: jax.jvp(fn, primals, tangents)[1]) if callable(staged) else staged
        if not op._impl("JVP"):
            # A backward that can be traced reads only what it saves, so the rest may be anything.
            operands, results = _zeros(call.operands) | operands, _zeros(call.results) | results
            staged = self.traced(residuals, [results[i] for i in self.seeded])
            if not callable(staged):
                return staged
        given = dict(zip(self.wanted, tangents, strict=True))
        return _traces.jvp(call, operands, results, given, self.seeded)

    def _check(self, what: str, key: str) -> None:
        call, op = self.call, self.call.op
        if call.is_complex:
            raise GradientError(
                f"under JAX, {what} cannot pass through {op.name} on complex values"
            )
        has_composite = op._impl("Composite") is not None and not op.effectful
        if not (has_composite or op._impl("Autograd") or op._impl(key)):
            raise GradientError(
                f"{what} must pass through {op.name}, which has no {key} impl. Register one "
                f'with @opreg.impl("{op.name}", "{key}"), or use jax.lax.stop_gradient.'
            )
        if self._serial is not None and self._serial != _serial(op):
            raise changed_since_forward(op, _CLOSURE)


def _zeros(likes: Sequence[Any]) -> dict[int, Any]:
    return {i: jnp.zeros(like.shape, like.dtype) for i, like in enumerate(likes)}


def _serial(op: Op) -> int:
    """A number for the present state of all that the Composite can read."""
    seen = seen_now(op)
    return 0 if seen is None else seen.serial % 2**31


def _serial_after(op: Op, result: Any) -> Any:
    """`_serial` in each run of the forward. Reading a result makes it wait for that."""
    operands = [jax.lax.stop_gradient(result).ravel()[:1]]
    like = jax.ShapeDtypeStruct((), np.int32)
    step = Step("state", lambda _: [np.int32(_serial(op))], [*map(struct_of, operands)], [like], {})
    return call_opaque(step, operands)[0]
