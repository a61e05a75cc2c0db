"""Whether a derivative must run in a callback that keeps its place among the effects."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Any

from opreg._core import Op
from opreg._core.reachable import reachable_from
from opreg._lowering.state import Happened, foreseen_effect
from opreg._pystate.native import is_module
from opreg._pystate.survey import is_inert
from opreg._transforms.autograd.recompute import opaque_arguments
from opreg.jax._calls import Call

_IN_GRAPH = ("has an effect", "writes or returns")  # Reasons that a trace's own calls give.


class Effect(enum.Enum):
    NONE = enum.auto()
    MAYBE = enum.auto()  # Kept and in order, and allowed wherever a pure call is.
    KNOWN = enum.auto()  # Also refused where JAX would run it for a branch that is not taken.


class Effectless(str):
    """Why an impl is not traced, though a whole run of it was seen, and changed nothing."""


def hidden_effect(op: Op) -> str:
    """A trace may drop a call as pure, though its Composite calls an effectful op."""
    for inner in _custom_ops(reachable_from(op, "Autograd")) if op._impl("Autograd") else ():
        for each in _custom_ops(reachable_from(inner)):
            if each.effectful and not inner.effectful:
                return f"may have an effect ({each.name}, in {inner.name})"
    return ""


def may_have_effect(call: Call, key: str, reason: str = "") -> bool:
    """It reads the code, as data may decide whether an effect happens."""
    return bool(opaque_arguments(call.op, call.values)) or _may_have_effect(call.op, key, reason)


def effect_of_backward(call: Call, reason: str) -> Effect:
    """`reason` is why it is not traced."""
    if isinstance(reason, Happened) or reason.startswith(_IN_GRAPH):
        return Effect.KNOWN
    if opaque_arguments(call.op, call.values):
        return Effect.MAYBE
    found = (_may_have_effect(op, key, reason) for op, key in _backward_impls(call.op))
    return Effect.MAYBE if any(found) else Effect.NONE


def _backward_impls(op: Op, passed: tuple[Op, ...] = ()) -> Iterator[tuple[Op, str]]:
    if op._impl("Autograd") is not None:
        yield op, "Autograd"
    elif op not in passed and op._impl("Composite") is not None:
        yield op, "Composite"
        for inner in _custom_ops(reachable_from(op)):
            yield from _backward_impls(inner, (*passed, op))


def _may_have_effect(op: Op, key: str, reason: str) -> bool:
    found = reachable_from(op, key)
    if foreseen_effect(op, key) or any(each.effectful for each in _custom_ops(found)):
        return True
    if isinstance(reason, Effectless):  # A store of the value that was there shows no change.
        is_quiet = not any(use.is_store for _, use in found.uses.values())
    else:  # The code does not tell whether a Tensor is read or written.
        is_quiet = found.only_reads and not found.tensors
    return not (is_quiet and all(map(_is_plain, found.objects)))


def _custom_ops(found: Any) -> list[Op]:
    ops = [each.original for each in found.objects if isinstance(each, Op)]
    return [op for op in ops if not op._builtin]


def _is_plain(value: Any) -> bool:
    is_torch = callable(value) and str(getattr(value, "__module__", "")).startswith("torch")
    return is_module(value) or is_torch or is_inert(value)
