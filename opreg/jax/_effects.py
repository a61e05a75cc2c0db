"""Whether a backward must run in a callback that keeps its place among the effects."""

from __future__ import annotations

from typing import Any

from opreg._core import Op
from opreg._core.reachable import reachable_from
from opreg._lowering.state import foreseen_effect
from opreg._pystate.native import is_module
from opreg._pystate.survey import is_inert


class Effectless(str):
    """Why an impl is not traced, though a whole run of it was seen, and changed nothing."""


def hidden_effect(op: Op) -> str:
    """A trace may drop a call as pure, though its Composite calls an effectful op."""
    for inner in _custom_ops(reachable_from(op, "Autograd")) if op._impl("Autograd") else ():
        for each in _custom_ops(reachable_from(inner)):
            if each.effectful and not inner.effectful:
                return f"may have an effect ({each.name}, in {inner.name})"
    return ""


def _may_have_effect(op: Op, key: str, reason: str) -> bool:
    found = reachable_from(op, key)
    if foreseen_effect(op, key) or any(each.effectful for each in _custom_ops(found)):
        return True
    is_quiet = found.only_reads or isinstance(reason, Effectless)
    return not (is_quiet and all(map(_is_plain, found.objects)))


def backward_may_have_effect(op: Op, reason: str, passed: tuple[Op, ...] = ()) -> bool:
    """For one that is not traced. It reads the code, as data may decide if an effect happens."""
    if op._impl("Autograd") is not None:
        return _may_have_effect(op, "Autograd", reason)
    if op in passed or op._impl("Composite") is None:
        return False
    inner = _custom_ops(reachable_from(op))
    return _may_have_effect(op, "Composite", reason) or any(
        backward_may_have_effect(each, reason, (*passed, op)) for each in inner
    )


def _custom_ops(found: Any) -> list[Op]:
    ops = [each.original for each in found.objects if isinstance(each, Op)]
    return [op for op in ops if not op._builtin]


def _is_plain(value: Any) -> bool:
    is_torch = callable(value) and str(getattr(value, "__module__", "")).startswith("torch")
    return is_module(value) or is_torch or is_inert(value)
