"""Whether a backward that runs in a callback must keep its place among the effects."""

from __future__ import annotations

from opreg._core import Op
from opreg._core.reachable import reachable_from
from opreg._lowering.state import foreseen_effect
from opreg._pystate.native import is_module
from opreg._pystate.survey import _is_inert


def may_have_effect(op: Op, was_seen: bool, passed: tuple[Op, ...] = ()) -> bool:
    """By reading the code, as data may decide whether an effect happens.

    With `was_seen`, a whole run of it changed nothing, so it only reads what it reaches.
    """
    key = "Autograd" if op._impl("Autograd") else "Composite"
    if op in passed or op._impl(key) is None:
        return False
    found = reachable_from(op, key)
    ops = [each.original for each in found.objects if isinstance(each, Op)]
    ops = [each for each in ops if not each._builtin]
    if foreseen_effect(op, key) or any(each.effectful for each in ops):
        return True
    if not (was_seen or found.only_reads):
        return True
    if not all(is_module(each) or _is_inert(each) for each in found.objects):
        return True
    inner = ops if key == "Composite" else ()  # Their backwards are parts of this one.
    return any(may_have_effect(each, was_seen, (*passed, op)) for each in inner)
