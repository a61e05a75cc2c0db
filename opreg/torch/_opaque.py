"""A rule of an op that PyTorch cannot trace, as one opaque call, or one node of its graph."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from typing import Any, Final

import torch

from opreg._core import Op
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import GradientError, ReadOnlyError
from opreg.torch import _private
from opreg.torch._backwards import not_differentiable
from opreg.torch._batching import Vmapped
from opreg.torch._dtensors import gathered, mesh_of, replicated
from opreg.torch._forwards import seen_by_forward
from opreg.torch._layouts import in_c_order, unshared
from opreg.torch._packing import pack, unpack
from opreg.torch._primitives import Batch, Primitive, elements, replaced, stacked
from opreg.torch._pullbacks import Derivative, Function, Pullback, Rule, TorchTensors, evaluate
from opreg.torch._pushforwards import Pushforward, Tangent
from opreg.torch._reading import has_effects, hides_derivative
from opreg.torch._saved import Slot
from opreg.torch._tracing import LIBRARY, Trial, is_traced, is_watched, try_on_fakes

_KINDS: Final[dict[str, Any]] = {
    k.__name__: k for k in (Pullback, Pushforward, Vmapped, Derivative, Tangent)
}


def refuse_missing_backward(op: Op) -> None:
    if op._retired:
        raise GradientError(
            f"{op.name} has been removed or redefined since the forward. Run the forward again."
        )
    if op._impl("Autograd") is None and op._impl("Composite") is None:
        cure = f'@opreg.impl("{op.name}", "Autograd") or a Composite'
        if isinstance(op, _private.CustomOpDef):
            cure = "register_autograd, as no autograd formula was registered"
        raise GradientError(
            f"a backward must pass through {op.name}, which has no Autograd impl. Register one "
            f"with {cure}, or call the op under no_grad."
        )


class Opaque(Primitive):
    """Its values and outputs are flat lists. It is called once for each element of a batch."""

    def __init__(self, function: Function, place: torch.device) -> None:
        self.op, self.function, self.place = function.op, function, place

    def run(self, values: list[Any]) -> list[Any]:
        if (mesh := mesh_of(values)) is not None:  # They were hidden in torch.func's wrappers.
            return replicated(self.run(gathered(values)), mesh)  # type: ignore[no-any-return]
        function, place = self.function, self.place
        if not (is_watched() or is_traced(leaves(values, torch.Tensor))):
            return _run(function, values, place)
        node = _IN_ORDER if _has_effects(_rule_of(function)) else _NODE
        found = iter(node(*pack([_record(function), values, place])))
        return [like and next(found) for like in function.results(values)]

    def batch(self, values: list[Any], batch: Batch) -> list[Any]:
        if rows := [*map(self, elements(values, batch))]:
            return stacked(self.op, rows)  # type: ignore[no-any-return]
        pairs = zip(leaves(values, torch.Tensor), batch.flags, strict=True)
        element = replaced(values, (Slot(x.shape[flag:], x.dtype, None) for x, flag in pairs))
        return [
            like and torch.zeros((0, *like.shape), dtype=like.dtype, device=self.place)
            for like in self.function.results(element)
        ]

    def saves(self, values: list[Any], outputs: list[Any]) -> list[bool]:
        return [True for x in values if x is not None] + [False for y in outputs if y is not None]

    def vjp(self, values: list[Any], outputs: list[Any], grads: Any, wanted: Any) -> TorchTensors:
        if leaves(values, Slot):
            raise GradientError(
                f"a second derivative of {self.op.name} reads a tensor that an in-place operation "
                "has overwritten since the first. Write to a clone() of it."
            )
        self._check_derivative(values)
        derivative = Derivative(self.function, [*map(bool, replaced(values, wanted))])
        found = Opaque(derivative, self.place)([*values, *replaced(outputs, grads, Slot)])
        return [gradient for gradient, x in zip(found, values, strict=True) if x is not None]

    def jvp(self, values: list[Any], outputs: list[Any], tangents: Any) -> TorchTensors:
        self._check_derivative(values)
        tangent = Tangent(self.function, [t is not None for t in replaced(values, tangents)])
        found = Opaque(tangent, self.place)([*values, *leaves(tangents, torch.Tensor)])
        return [t for t, y in zip(found, outputs, strict=True) if y is not None]

    def _check_derivative(self, values: list[Any]) -> None:
        """PyTorch would take that of a kernel's result to be zero."""
        rule = self.function
        if isinstance(rule, Rule) and (impl := rule.impl_in_torch) is not None:
            is_hidden = impl.key != "Composite" and hides_derivative(self.op, impl.key)
            if is_hidden or not trial_of(rule, values, self.place).traces:
                raise not_differentiable(self.op, rule.key)


def trial_of(rule: Rule, tensors: TorchTensors, place: torch.device) -> Trial:
    """What a rule in torch does on fakes."""
    key = f"torch trial {kind_of_call(rule, tensors, place)}"
    if key not in rule.op._derived:
        rule.op._derived[key] = on_fakes(rule, tensors, lambda r, t: r.run_in_torch(t, place))
    return rule.op._derived[key]  # type: ignore[no-any-return]


def kind_of_call(rule: Rule, tensors: TorchTensors, place: torch.device) -> str:
    """Sizes are taken not to change what a rule does."""
    kinds = [None if t is None else (t.dtype, t.ndim) for t in tensors]
    options = leaves(rule.values, (bool, str, type(None)))
    return f"{rule.key} {place} {kinds} {options} {rule.flags}"


def on_fakes(rule: Rule, tensors: TorchTensors, fn: Any) -> Trial:
    """`fn(rule, tensors)`, with no data and no symbols in either."""
    impl: Any = rule.impl_in_torch
    given = [_record(rule), list(tensors)]
    return try_on_fakes(rule.op, impl.key, lambda fakes: fn(_restored(fakes[0]), fakes[1]), given)


def _rule_of(function: Any) -> Rule:
    return function if isinstance(function, Rule) else _rule_of(function.function)


def _has_effects(rule: Rule) -> bool:
    """A Composite that has any is refused."""
    op = rule.op
    key = "Autograd" if rule.key == "JVP" and op._impl("JVP") is None else rule.key
    is_own = rule.key == "Vmap" and op.effectful
    return is_own or (op._impl(key) is not None and has_effects(op, key))


def _record(function: Any) -> list[Any]:
    """What `pack` takes."""
    kind, flags = type(function).__name__, [*function.flags]
    if not isinstance(function, Rule):
        return [kind, flags, _record(function.function)]

    def record(slot: Slot) -> dict[str, Any]:
        return {"slot": [[*slot.shape], slot.dtype, slot.index]}

    return [
        kind,
        flags,
        function.op,
        *map_leaves(record, [function.values, function.outputs], Slot),
    ]


def _restored(record: list[Any], is_running: bool = False) -> Any:
    def slots(value: Any) -> Any:
        if isinstance(value, dict) and "slot" not in value:
            return {key: slots(item) for key, item in value.items()}
        return map_leaves(lambda r: Slot(*r["slot"]) if "slot" in r else slots(r), value, dict)

    kind, flags, *parts = _KINDS[record[0]], *record[1:]
    if not issubclass(kind, Rule):
        return kind(_restored(parts[0], is_running), flags)
    op, values, outputs = parts
    values = [slots(v) if i in info_of(op).tensor_at else v for i, v in enumerate(values)]
    rule = kind(op, values, slots(outputs), flags)
    is_seen = is_running and kind is Pullback and not op._retired
    return dataclasses.replace(rule, seen=seen_by_forward(op, values)) if is_seen else rule


def _run(function: Function, tensors: TorchTensors, place: torch.device) -> list[Any]:
    """On real tensors. It gives zeros for None, so that all calls have the same results."""

    def result(y: torch.Tensor | None, like: Slot | None) -> torch.Tensor | None:
        if like is None:
            return y if isinstance(function, Vmapped) else None
        if y is None:
            return torch.zeros(like.shape, dtype=like.dtype, device=place)
        return in_c_order(y.to(like.dtype))

    if isinstance(_rule_of(function), Pullback):
        refuse_missing_backward(function.op)
    pairs = itertools.zip_longest(
        _leaving_saved(function, tensors, place), function.results(tensors)
    )
    return [*itertools.starmap(result, pairs)]


def _leaving_saved(function: Function, tensors: TorchTensors, place: torch.device) -> TorchTensors:
    """Others may still read what was saved, so a rule that overwrites it gets copies."""
    rule = _rule_of(function)
    op, count = rule.op, len(rule.saved_among(tensors))

    def with_copies() -> list[torch.Tensor | None]:
        return [*map_leaves(torch.clone, [*tensors[:count]], torch.Tensor), *tensors[count:]]

    if rule.impl_in_torch is not None:
        own = tensors[: count + rule.vector_count]
        if count and (_has_effects(rule) or trial_of(rule, own, place).writes):
            tensors = with_copies()
        with torch.no_grad(), _private.no_autocast():
            box = [function.run_in_torch(tensors, place)]
        return unshared(box)  # type: ignore[no-any-return]
    if not (_has_effects(rule) or "torch overwrites" in op._derived):
        with contextlib.suppress(ReadOnlyError):
            return evaluate(function, tensors, place)
        op._derived["torch overwrites"] = True
    tensors = with_copies()
    return evaluate(function, tensors, place, tensors[:count])


@_private.untraced
def _kernel(text: str, tensors: Any, sizes: Any) -> list[torch.Tensor]:
    record, tensors, place = unpack(text, tensors, sizes)
    return leaves(_run(_restored(record, is_running=True), tensors, place), torch.Tensor)


def _fake(text: str, tensors: Any, sizes: Any) -> list[torch.Tensor]:
    record, tensors, place = unpack(text, tensors, sizes)
    likes = leaves(_restored(record).results(tensors), Slot)
    return [torch.empty(like.shape, dtype=like.dtype, device=place) for like in likes]


def _define(name: str) -> Any:
    LIBRARY.define(f"{name}(str call, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
    target = getattr(torch.ops.opreg, name).default
    LIBRARY.impl(target, _kernel, "CompositeExplicitAutograd")
    _private.register_fake(LIBRARY, target, _fake)
    return target


_NODE: Final = _define("backward")
_IN_ORDER: Final = _define("backward_in_order")  # Or two alike would be merged into one.
_private.keep_in_order(_IN_ORDER)
