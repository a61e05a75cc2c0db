"""What an impl does with Python's state decides whether a host may run its trace in its place."""

from __future__ import annotations

import builtins
import dis
import itertools
import logging
import types
from collections.abc import Iterable
from typing import Any, Final

import numpy as np

from opreg._core import Op
from opreg._core.reachable import reachable_from
from opreg._pystate.guards import ABSENT, Guard, Kind
from opreg._pystate.native import is_library
from opreg._pystate.watch import Watch

_OUTPUT: Final = ("print", "pprint", "breakpoint", "warn", "open")
_CODE: Final = (type, types.ModuleType)


class Happened(str):
    """Why an impl is not traced: an effect that a run of it was seen to have."""


def foreseen_effect(op: Op, key: str) -> str:
    """An effect that a trace could not take back, found by reading the impl. Else nothing."""
    found = reachable_from(op, key)
    if not found.can_undo:
        return "uses a file, an iterator or another object whose state opreg cannot see"
    return _output_among(found.objects, found.names)


def effect_seen(watch: Watch) -> str:
    """What the run did that its graph would not do again. Else nothing."""
    for action in (*watch.effects, *watch.changes):
        return Happened(action)
    for name, use in dict(watch.reach.uses()).values():
        if use.is_store and not use.is_read:  # It may have stored the value that was there.
            return f"may change {name} at {use.where}"
    return _output_among(watch.reach.escaped.values(), ())


def handler_seen(watch: Watch) -> str:
    """The name of a function that ran, and that catches errors. Else nothing."""
    return next((code.co_name for code in watch.reach.ran.values() if _catches(code)), "")


def _catches(code: types.CodeType) -> bool:
    names = [each.opname for each in dis.get_instructions(code)] if code.co_exceptiontable else []
    is_bare = ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)
    has_clause = is_bare or "CHECK_EXC_MATCH" in names or "CHECK_EG_MATCH" in names
    return has_clause or "suppress" in code.co_names


def _output_among(objects: Iterable[Any], names: Any) -> str:
    if "warn" in names or {"stdout", "stderr"} & {*names}:
        return "may print or warn"
    for each in objects:
        if issubclass(type(each), logging.Logger) or each is logging:
            return "may log"
        is_function = type(each) in (types.BuiltinFunctionType, types.FunctionType)
        if is_function and (each.__name__ in _OUTPUT or each.__module__ == "logging"):
            return f"may call {each.__name__}"
    return ""


def is_on_mutable(guard: Guard) -> bool:
    """False for a guard on a plain name, on code, or on what cannot change."""
    kind, holder, owner = guard.kind, guard.holder, guard.owner
    if kind is Kind.ARRAY:
        return holder is not guard.value
    if kind in (Kind.OBJECT, Kind.KEYS, Kind.ENTRIES) or type(holder) is np.ndarray:
        return False
    if kind is Kind.FIELD:
        return type(holder) not in (types.CellType, types.FunctionType) and not _is_frozen(holder)
    if kind is not Kind.ITEM:
        return not (isinstance(owner, _CODE) or _is_frozen(owner))
    if owner is None:
        return holder is not vars(builtins) and "__builtins__" not in holder
    if isinstance(owner, _CODE):
        is_code = callable(guard.value) or hasattr(type(guard.value), "__get__")
        if is_code or is_library(owner) or isinstance(guard.value, types.ModuleType):
            return False
    return guard.value is not ABSENT and not _is_frozen(owner)


def _is_frozen(owner: Any) -> bool:
    return bool(getattr(getattr(type(owner), "__dataclass_params__", None), "frozen", False))
