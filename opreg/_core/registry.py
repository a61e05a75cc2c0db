"""The ops by name, and every change to them or to their impls.

A change is worked out in full before any of it is stored, so one that fails leaves no trace.
Writers hold the lock. Readers need none, because lists are replaced and never edited.
"""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from opreg._core import hooks
from opreg._core.call_errors import suggestion
from opreg._core.impls import Impl, Registration, in_force, place
from opreg._core.signatures import check_impl
from opreg._core.sites import Site
from opreg._errors import RegistrationError, UnknownOpError

if TYPE_CHECKING:
    from opreg._core.op import Op

Function = Callable[..., Any]


class Definition(NamedTuple):
    """One declaration of a name. The last of a name's definitions is in force."""

    op: Op
    site: Site = Site("")
    scope: object = None
    body: Impl | None = None
    fn: Function | None = None  # Lends the op its name, docstring and signature.


class _Changes:
    count = 0


lock: Final = threading.RLock()
changes: Final = _Changes()  # For hot paths: `changes.count` is `epoch()` without the call.
OPS: dict[str, Op] = {}
DEFINITIONS: dict[str, list[Definition]] = {}
_overloaded: dict[
    str, set[str]
] = {}  # The full names of a name's named overloads, past or present.
WAITING: dict[str, list[Registration]] = {}  # Impls registered by name before their op.


def epoch() -> int:
    """A number that every change to the registry, or to any op's impls, makes larger."""
    return changes.count


def find(full_name: str) -> Op | None:
    if full_name not in OPS and full_name.startswith("opreg::"):
        # The layers of imported models load on first use, so that `import opreg` pays nothing.
        importlib.import_module("opreg._nn")
    return OPS.get(full_name)


def lookup(full_name: str) -> Op:
    if op := find(full_name):
        return op
    hint = suggestion(full_name, list(OPS)) or " Import the module that defines it."
    raise UnknownOpError(f"there is no op {full_name}.{hint}")


def has_overloads(name: str) -> bool:
    return any(full_name in OPS for full_name in tuple(_overloaded.get(name, ())))


def all_ops() -> list[Op]:
    return list(OPS.values())


def add_impl(target: Op | str, impl: Impl) -> None:
    """Registers on an op, or for a name that may have no op yet."""
    with lock:
        op = _op_for(target, impl.site) if isinstance(target, str) else target
        if op is None:
            name = str(target)
            WAITING[name] = place(name, WAITING.get(name, []), impl, None)
        elif op._retired:
            raise RegistrationError(f"{op.name} {op._retired}")
        else:
            for each in (op, *op._followers):
                check_impl(each.schema, impl)
            op._install(place(op.name, op._records, impl, op._body))
            impl.op = op
        changes.count += 1


def remove_impl(name: str, impl: Impl) -> None:
    """Brings back what it overrode. Does nothing if a reload has replaced it already."""
    with lock:
        if impl.op is not None:
            sharing = [d.op for d in DEFINITIONS.get(name, ()) if impl in d.op._records]
            for op in dict.fromkeys([impl.op, *sharing]):
                op._install([r for r in op._records if r is not impl])
        elif records := [r for r in WAITING.pop(name, []) if r is not impl]:
            WAITING[name] = records
        changes.count += 1


def all_impls() -> list[tuple[str, Impl]]:
    """Each impl with its op's name, those that are overridden or still waiting too."""
    with lock:
        rows = [*[(name, op._records) for name, op in OPS.items()], *WAITING.items()]
        return [(name, r) for name, records in rows for r in records if isinstance(r, Impl)]


def remove_definitions(name: str, scope: object) -> None:
    """Removes a Library's definitions of a name, and brings back what they overrode."""
    with lock:
        stack = [d for d in DEFINITIONS.get(name, []) if d.scope is not scope]
        if not stack and (op := OPS.get(name)):
            orphans = [impl for impl in in_force(op._records, None) if impl.by_name]
            for impl in orphans:
                impl.op = None
            if orphans:
                WAITING[name] = list(orphans)
        set_definitions(name, stack)


def _op_for(name: str, site: Site) -> Op | None:
    """The op of this name, unless the module that is being reloaded has yet to define it again."""
    op = OPS.get(name)
    reloading = op and site.run and not site.run.is_cell and site.reruns(op._site)
    return None if reloading else op


def adopt_waiting(op: Op) -> None:
    for impl in in_force(WAITING.pop(op.name, []), None):
        impl.op = op


def set_definitions(name: str, stack: list[Definition]) -> None:
    """Puts the last definition in force, and retires the op that it displaces."""
    displaced = OPS.get(name)
    if stack:
        top = stack[-1]
        op = top.op
        bodies = [d.body for d in stack]
        op._retired, op._site, op._body = "", top.site, top.body
        _dress(op, top.fn)
        op._install(
            [r for r in op._records if not (isinstance(r, Impl) and r.is_body) or r in bodies]
        )
        publish(stack)
        reason = f"was defined anew at {op._location}. Look it up again in opreg.ops."
    else:
        DEFINITIONS.pop(name, None)
        OPS.pop(name, None)
        reason = "was removed when its Library closed."
    for old in [displaced, *(d.op for d in stack)]:
        if old is not None and old is not OPS.get(name) and not old._retired:
            old._retired = reason
            old._install(old._records)
    if stack and hooks.torch is not None:  # Only now, as a retired op has given up its torch name.
        hooks.torch.follow(stack[-1].op)
    changes.count += 1


def publish(stack: list[Definition]) -> None:
    op = stack[-1].op
    DEFINITIONS[op.name], OPS[op.name] = stack, op
    if op.schema.overload:
        _overloaded.setdefault(op.schema.name, set()).add(op.name)


def _dress(op: Op, fn: Function | None) -> None:
    if fn is not None:
        functools.update_wrapper(op, fn, updated=())
    elif not op._builtin:
        vars(op).pop("__wrapped__", None)
        op.__doc__ = str(op.schema)


def overloads_of(name: str) -> list[str]:
    return sorted(op.schema.overload for op in all_ops() if op.schema.name == name)


def overload_of(name: str, overload: str) -> Op:
    """`default` is the overload with no name, as in PyTorch."""
    if op := find(f"{name}.{overload}"):
        return op
    if overload == "default" and (op := find(name)):
        return op
    others = ", ".join(filter(None, overloads_of(name))) if has_overloads(name) else ""
    known = f"Its overloads are: {others}." if others else "It has no overloads."
    raise UnknownOpError(f"{name} has no attribute or overload {overload!r}. {known}")
