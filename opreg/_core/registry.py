"""The ops by name, and every change to them or to their impls.

A change is worked out in full before any of it is stored, so one that fails leaves no trace.
Writers hold the lock. Readers need none, because lists are replaced and never edited.
"""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final, NamedTuple

from opreg._core.call_errors import suggestion
from opreg._core.impls import Impl, Record, in_force, may_replace_in_cell, place, table_of, vacate
from opreg._core.op import Op, is_effectful
from opreg._core.signatures import check_impl
from opreg._core.sites import Site
from opreg._errors import DuplicateRegistrationError, RegistrationError, UnknownOpError
from opreg._schema import Schema, parse_schema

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
watchers: list[Callable[[Op], None]] = []  # Told of each op that comes into force. None may fail.
_ops: dict[str, Op] = {}
_definitions: dict[str, list[Definition]] = {}
_overloaded: dict[
    str, set[str]
] = {}  # The full names of a name's named overloads, past or present.
_waiting: dict[str, list[Record]] = {}  # Impls registered by name before their op.


def epoch() -> int:
    """A number that every change to the registry, or to any op's impls, makes larger."""
    return changes.count


def find(full_name: str) -> Op | None:
    if full_name not in _ops and full_name.startswith("opreg::"):
        # The layers of imported models load on first use, so that `import opreg` pays nothing.
        importlib.import_module("opreg._nn")
    return _ops.get(full_name)


def lookup(full_name: str) -> Op:
    if op := find(full_name):
        return op
    hint = suggestion(full_name, list(_ops)) or " Import the module that defines it."
    raise UnknownOpError(f"there is no op {full_name}.{hint}")


def has_overloads(name: str) -> bool:
    return any(full_name in _ops for full_name in tuple(_overloaded.get(name, ())))


def all_ops() -> list[Op]:
    return list(_ops.values())


def make_op(
    schema: Schema,
    *,
    effectful: bool = False,
    impls: Mapping[str, Function] | None = None,
    saves: Iterable[str | int] | None = None,
) -> Op:
    """An op that is not in the registry. Its impls, by canonical key, are taken on trust."""
    op: Op = Op(schema, effectful)
    op._is_ours = True
    saved = None if saves is None else tuple(saves)
    op._install(
        [Impl(key, fn, saved if key == "Autograd" else None) for key, fn in (impls or {}).items()]
    )
    return op


def define_builtin(
    schema_text: str,
    *,
    effectful: bool = False,
    cpu: Function | None = None,
    abstract: Function | None = None,
    autograd: Function | None = None,
    composite: Function | None = None,
    saves: Iterable[str | int] | None = None,
) -> Op:
    """Defines one of opreg's own ops. Hundreds do at import, so nothing is inspected."""
    given = {"CPU": cpu, "Abstract": abstract, "Autograd": autograd, "Composite": composite}
    impls = {key: fn for key, fn in given.items() if fn is not None}
    op = make_op(_builtin_schema(schema_text), effectful=effectful, impls=impls, saves=saves)
    op._builtin = True
    with lock:
        if op.name in _ops:
            raise _duplicate_error(_ops[op.name], op._location)
        if op.name in _waiting:
            op._install(_gather(op.schema, op._records, op._site, None))
            _settle_waiting(op)
        _publish([Definition(op)])
        changes.count += 1
    return op


def _builtin_schema(text: str) -> Schema:
    full_name, _, rest = text.partition("(")
    name, _, overload = full_name.partition(".")
    form = _unnamed_schema(rest)
    return Schema(name, overload, form.arguments, form.returns, form.is_vararg, form.is_varret)


@functools.cache
def _unnamed_schema(rest: str) -> Schema:
    """Most built-in ops share their arguments and returns with others."""
    return parse_schema(f"opreg::_({rest}")


def add_definition(
    schema: Schema,
    site: Site,
    *,
    effectful: bool = False,
    override: bool = False,
    scope: object = None,
    body: Impl | None = None,
    fn: Function | None = None,
) -> Op:
    """Defines an op, with the kernel that is its body. An unchanged schema keeps its `Op`."""
    name = schema.full_name
    if body:
        check_impl(schema, body)
    with lock:
        stack = _definitions.get(name, [])
        rerun = [d for d in stack if _is_rerun(site, scope, override, d)]
        if stack and not rerun and not override:
            raise _duplicate_error(stack[-1].op, site.location)
        previous = (rerun or stack)[-1].op if stack else None
        kept = previous and _is_unchanged(previous, schema, effectful)
        op = previous if previous and kept else Op(schema, effectful)
        records = _gather(schema, op._records, site, body)

        definition = Definition(op, site, scope, body, fn)
        if rerun:
            stack = [definition if d is rerun[-1] else d for d in stack if d not in rerun[:-1]]
        else:
            stack = [*(d for d in stack if not _buries(definition, d)), definition]
        op._records = records
        _settle_waiting(op)
        _set_stack(name, stack)
    return op


def add_impl(target: Op | str, impl: Impl) -> None:
    """Registers on an op, or for a name that may have no op yet."""
    with lock:
        op = _op_for(target, impl.site) if isinstance(target, str) else target
        if op is None:
            name = str(target)
            _waiting[name] = place(name, _waiting.get(name, []), impl, None)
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
            impl.op._install([r for r in impl.op._records if r is not impl])
        elif records := [r for r in _waiting.pop(name, []) if r is not impl]:
            _waiting[name] = records
        changes.count += 1


def all_impls() -> list[tuple[str, Impl]]:
    """Each impl with its op's name, those that are overridden or still waiting too."""
    with lock:
        rows = [*[(name, op._records) for name, op in _ops.items()], *_waiting.items()]
        return [(name, r) for name, records in rows for r in records if isinstance(r, Impl)]


def remove_definitions(name: str, scope: object) -> None:
    """Removes a Library's definitions of a name, and brings back what they overrode."""
    with lock:
        stack = [d for d in _definitions.get(name, []) if d.scope is not scope]
        if not stack and (op := _ops.get(name)):
            orphans = [impl for impl in in_force(op._records, None) if impl.by_name]
            for impl in orphans:
                impl.op = None
            if orphans:
                _waiting[name] = list(orphans)
        _set_stack(name, stack)


def _op_for(name: str, site: Site) -> Op | None:
    """The op of this name, unless the module that is being reloaded has yet to define it again."""
    op = _ops.get(name)
    reloading = op and site.run and not site.run.is_cell and site.reruns(op._site)
    return None if reloading else op


def _is_unchanged(op: Op, schema: Schema, effectful: bool) -> bool:
    return op.schema == schema and op.effectful == is_effectful(schema, effectful)


def _is_rerun(site: Site, scope: object, override: bool, old: Definition) -> bool:
    if site.run is None or not site.reruns(old.site):
        return False
    return not site.run.is_cell or may_replace_in_cell(scope, override, old.scope)


def _buries(new: Definition, old: Definition) -> bool:
    """Whether nothing can bring `old` back once `new` is above it."""
    return new.scope is None and old.scope is None and new.site.run is old.site.run


def _duplicate_error(first: Op, second: str) -> DuplicateRegistrationError:
    cure = "Rename one, or pass override=True to replace the first."
    if first._location == second:
        cure = "This line ran twice. Run it once, or pass override=True."
    return DuplicateRegistrationError(
        f"{first.name} is already defined.\n  first:  {first._location}\n  second: {second}\n{cure}"
    )


def _gather(
    schema: Schema, records: Sequence[Record], site: Site, body: Impl | None
) -> list[Record]:
    """An op's records with its body and the impls that were waiting for it."""
    waiting = _checked(schema, vacate(_waiting.get(schema.full_name, []), site))
    # An impl that came first and said `override` meant the body too.
    over = [impl for impl in waiting if impl.override and impl.when is None]
    gathered = vacate(records, site)
    for impl in [*(i for i in waiting if i not in over), *filter(None, [body]), *over]:
        gathered = place(schema.full_name, gathered, impl, body)
    return gathered


def _checked(schema: Schema, waiting: Sequence[Record]) -> list[Impl]:
    """The waiting impls that fit. One that does not is an error, unless it was overridden."""
    winners = [impl for row in table_of(waiting, None).values() for impl in row]
    fitting = []
    for impl in in_force(waiting, None):
        try:
            check_impl(schema, impl)
            fitting.append(impl)
        except RegistrationError as error:
            if impl in winners:
                raise RegistrationError(
                    f"{error}\nIt was registered by name before the op, which is not defined "
                    "until that impl is mended or overridden."
                ) from None
    return fitting


def _settle_waiting(op: Op) -> None:
    for impl in in_force(_waiting.pop(op.name, []), None):
        impl.op = op


def _set_stack(name: str, stack: list[Definition]) -> None:
    """Puts the last definition in force, and retires the op that it displaces."""
    displaced = _ops.get(name)
    if stack:
        top = stack[-1]
        op = top.op
        bodies = [d.body for d in stack]
        op._retired, op._site, op._body = "", top.site, top.body
        _dress(op, top.fn)
        op._install(
            [r for r in op._records if not (isinstance(r, Impl) and r.is_body) or r in bodies]
        )
        _publish(stack)
        reason = f"was defined anew at {op._location}. Look it up again in opreg.ops."
    else:
        _definitions.pop(name, None)
        _ops.pop(name, None)
        reason = "was removed when its Library closed."
    for old in [displaced, *(d.op for d in stack)]:
        if old is not None and old is not _ops.get(name) and not old._retired:
            old._retired = reason
            old._install(old._records)
    changes.count += 1


def _publish(stack: list[Definition]) -> None:
    op = stack[-1].op
    _definitions[op.name], _ops[op.name] = stack, op
    if op.schema.overload:
        _overloaded.setdefault(op.schema.name, set()).add(op.name)
    for watcher in watchers:
        watcher(op)


def _dress(op: Op, fn: Function | None) -> None:
    if fn is not None:
        functools.update_wrapper(op, fn, updated=())
    elif not op._builtin:
        vars(op).pop("__wrapped__", None)
        op.__doc__ = str(op.schema)
