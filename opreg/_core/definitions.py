"""Makes ops: those that users define, the built-in ones, and those outside the registry."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opreg._core.facts import OpFacts
from opreg._core.impls import (
    Impl,
    Registration,
    in_force,
    may_replace_in_cell,
    place,
    table_of,
    vacate,
)
from opreg._core.op import Op
from opreg._core.registration import checked_autocast
from opreg._core.registry import (
    DEFINITIONS,
    OPS,
    WAITING,
    Definition,
    Function,
    adopt_waiting,
    changes,
    lock,
    publish,
    set_definitions,
)
from opreg._core.signatures import check_impl
from opreg._core.sites import Site
from opreg._errors import DuplicateRegistrationError, RegistrationError
from opreg._schema import Schema, parse_axes, parse_schema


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
    vmap: Function | None = None,
    saves: Iterable[str | int] | None = None,
    **facts: Any,
) -> Op:
    """Defines one of opreg's own ops. Hundreds do at import, so nothing is inspected.

    `facts` are those of `OpFacts`, without the underscore.
    """
    given = {"CPU": cpu, "Abstract": abstract, "Autograd": autograd, "Composite": composite}
    impls = {key: fn for key, fn in (*given.items(), ("Vmap", vmap)) if fn is not None}
    op = make_op(_builtin_schema(schema_text), effectful=effectful, impls=impls, saves=saves)
    op._builtin = True
    for name, fact in facts.items():
        assert hasattr(OpFacts, f"_{name}"), name
        setattr(op, f"_{name}", fact)
    with lock:
        if op.name in OPS:
            raise _duplicate_error(OPS[op.name], op._location)
        if op.name in WAITING:
            op._install(_gather(op.schema, op._records, op._site, None))
            adopt_waiting(op)
        publish([Definition(op)])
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
    arrays: str | None = None,
    axes: str | None = None,
    autocast: str | None = None,
    scope: object = None,
    body: Impl | None = None,
    fn: Function | None = None,
    op: Op | None = None,
) -> Op:
    """Defines an op, with the kernel that is its body.

    An unchanged schema keeps its `Op`, unless the caller brings a new `op` of this schema. With
    other `axes` or `autocast`, it keeps only its impls.
    """
    name = schema.full_name
    options = None if axes is None else parse_axes(axes, schema), checked_autocast(name, autocast)
    if body:
        check_impl(schema, body)
    with lock:
        stack = DEFINITIONS.get(name, [])
        rerun = [d for d in stack if _is_rerun(site, scope, override, d)]
        if stack and not rerun and not override:
            raise _duplicate_error(stack[-1].op, site.location)
        previous = (rerun or stack)[-1].op if stack else None
        kept = () if op is None else op._records
        if op is None:
            op = Op(schema, effectful, arrays or "numpy")
            op._axes, op._autocast = options
            if previous and _is_unchanged(previous, op):
                kept = previous._records
                # Graphs and hosts have built on the old options, and they know an op by identity.
                op = previous if (previous._axes, previous._autocast) == options else op
        records = _gather(schema, kept, site, body)

        definition = Definition(op, site, scope, body, fn)
        if rerun:
            stack = [definition if d is rerun[-1] else d for d in stack if d not in rerun[:-1]]
        else:
            stack = [*(d for d in stack if not _buries(definition, d)), definition]
        op._records = records
        adopt_waiting(op)
        set_definitions(name, stack)
    return op


def _is_unchanged(old: Op, new: Op) -> bool:
    before, after = ((type(op), op.schema, op.effectful, op._arrays) for op in (old, new))
    return before == after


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
    schema: Schema, records: Sequence[Registration], site: Site, body: Impl | None
) -> list[Registration]:
    """An op's records with its body and the impls that were waiting for it."""
    waiting = _checked(schema, vacate(WAITING.get(schema.full_name, []), site))
    # An impl that came first and said `override` meant the body too.
    over = [impl for impl in waiting if impl.override and impl.when is None]
    gathered = vacate(records, site)
    for impl in [*(i for i in waiting if i not in over), *filter(None, [body]), *over]:
        gathered = place(schema.full_name, gathered, impl, body)
    return gathered


def _checked(schema: Schema, waiting: Sequence[Registration]) -> list[Impl]:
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
