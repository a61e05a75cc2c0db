"""A backward that PyTorch cannot trace, as one opaque node of its graph."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, Final

import torch

from opreg._core import Op
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import GradientError, ReadOnlyError
from opreg.torch import _private
from opreg.torch._backwards import backward_in_torch
from opreg.torch._forwards import seen_by_forward
from opreg.torch._layouts import in_c_order, unshared
from opreg.torch._packing import pack, unpack
from opreg.torch._pullbacks import Pullback, Slot, evaluate
from opreg.torch._reading import has_effects
from opreg.torch._tracing import LIBRARY, Trial, try_on_fakes

Tensors = Sequence[torch.Tensor | None]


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


def saved_among(pullback: Pullback, tensors: Tensors) -> list[torch.Tensor]:
    """Those that are no gradients."""
    return leaves(tensors[: len(tensors) - len(leaves(pullback.outputs, Slot))], torch.Tensor)


def trial_of(pullback: Pullback, tensors: Tensors, place: torch.device) -> Trial:
    """What a backward in torch does on fakes. Sizes are taken not to change that."""
    kinds = [None if t is None else (t.dtype, t.ndim) for t in tensors]
    flags = leaves(pullback.values, (bool, str, type(None)))
    key = f"torch trial {place} {kinds} {flags} {pullback.wanted}"
    if key not in pullback.op._derived:
        impl: Any = backward_in_torch(pullback.op)

        def run(fakes: Any) -> Any:
            return _restored(fakes[0], pullback.op, pullback.wanted).run_in_torch(fakes[1], place)

        pullback.op._derived[key] = try_on_fakes(
            pullback.op, impl.key, run, [_flat(pullback), list(tensors)]
        )
    return pullback.op._derived[key]  # type: ignore[no-any-return]


def as_one_node(pullback: Pullback, tensors: Tensors, place: torch.device) -> Tensors:
    op = pullback.op
    node = _IN_ORDER if op._impl("Autograd") and has_effects(op, "Autograd") else _BACKWARD
    found = iter(node(*pack([op, _flat(pullback), [*pullback.wanted], list(tensors), place])))
    return [next(found) if want else None for want in pullback.wanted]


def _flat(pullback: Pullback) -> list[Any]:
    def record(slot: Slot) -> dict[str, Any]:
        return {"slot": [[*slot.shape], slot.dtype, slot.index]}

    return map_leaves(record, [pullback.values, pullback.outputs], Slot)  # type: ignore[no-any-return]


def _restored(flat: Any, op: Op, wanted: Sequence[bool]) -> Pullback:
    def slots(value: Any) -> Any:
        if isinstance(value, dict) and "slot" not in value:
            return {key: slots(item) for key, item in value.items()}
        return map_leaves(lambda r: Slot(*r["slot"]) if "slot" in r else slots(r), value, dict)

    values = [slots(v) if i in info_of(op).tensor_at else v for i, v in enumerate(flat[0])]
    return Pullback(op, values, slots(flat[1]), wanted, None)


def _wanted(pullback: Pullback) -> list[Slot]:
    pairs = zip(leaves(pullback.values, Slot), pullback.wanted, strict=True)
    return [slot for slot, want in pairs if want]


@_private.untraced
def _kernel(text: str, tensors: Any, sizes: Any) -> list[torch.Tensor]:
    op, flat, wanted, tensors, place = unpack(text, tensors, sizes)
    refuse_missing_backward(op)
    pullback = _restored(flat, op, wanted)
    pullback = pullback._replace(seen=seen_by_forward(op, pullback.values))
    pairs = zip(_leaving_saved(pullback, tensors, place), wanted, strict=True)
    found = [gradient for gradient, want in pairs if want]
    return [
        torch.zeros(slot.shape, dtype=slot.dtype, device=place)
        if grad is None
        else in_c_order(grad.to(slot.dtype))
        for slot, grad in zip(_wanted(pullback), found, strict=True)
    ]


def _leaving_saved(pullback: Pullback, tensors: Tensors, place: torch.device) -> Tensors:
    """The graph may still read what was saved, so a backward that overwrites it gets copies."""
    op, saved = pullback.op, saved_among(pullback, tensors)

    def with_copies() -> list[torch.Tensor | None]:
        return [t.clone() if any(t is each for each in saved) else t for t in tensors]  # type: ignore[union-attr]

    if backward_in_torch(op) is not None:
        if saved and (has_effects(op, "Autograd") or trial_of(pullback, tensors, place).writes):
            tensors = with_copies()
        with torch.no_grad(), _private.no_autocast():
            box = [pullback.run_in_torch(tensors, place)]
        return unshared(box)  # type: ignore[no-any-return]
    is_repeatable = not (op._impl("Autograd") and has_effects(op, "Autograd"))
    if is_repeatable and "torch overwrites" not in op._derived:
        with contextlib.suppress(ReadOnlyError):
            return evaluate(pullback, tensors, place)
        op._derived["torch overwrites"] = True
    tensors = with_copies()
    return evaluate(pullback, tensors, place, saved_among(pullback, tensors))


def _fake(text: str, tensors: Any, sizes: Any) -> list[torch.Tensor]:
    op, flat, wanted, _, place = unpack(text, tensors, sizes)
    slots = _wanted(_restored(flat, op, wanted))
    return [torch.empty(slot.shape, dtype=slot.dtype, device=place) for slot in slots]


def _define(name: str) -> Any:
    LIBRARY.define(f"{name}(str call, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
    target = getattr(torch.ops.opreg, name).default
    LIBRARY.impl(target, _kernel, "CompositeExplicitAutograd")
    _private.register_fake(LIBRARY, target, _fake)
    return target


_BACKWARD: Final = _define("backward")
_IN_ORDER: Final = _define("backward_in_order")  # Or two alike would be merged into one.
_private.keep_in_order(_IN_ORDER)
