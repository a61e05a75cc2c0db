"""`custom_op`, `define` and `impl`: the ways in which users register."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from opreg._core import registry
from opreg._core.impls import Impl
from opreg._core.keys import ROLE_KEYS, canonical_key
from opreg._core.op import Op
from opreg._core.signatures import does_nothing
from opreg._core.sites import caller_site
from opreg._core.values import describe
from opreg._errors import RegistrationError
from opreg._schema import Schema, infer_schema, judge, parse_schema

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class Scope(Protocol):
    """What a Library is to a registration."""

    def _add_impl(self, target: Op | str, impl: Impl) -> None: ...


def custom_op(
    schema: str,
    *,
    key: str = "CPU",
    mutates_args: Iterable[str] = (),
    effectful: bool = False,
    override: bool = False,
) -> Callable[[Callable[P, R]], Op[P, R]]:
    """A decorator that defines an op whose kernel for `key` is the function.

    `schema` is "mylib::foo(Tensor x) -> Tensor", or only the name: then the schema comes from the
    type hints, and `mutates_args` names the arguments that are written. A body that does nothing
    only declares the op. Calls of an `effectful` op are never dropped, merged or reordered.
    """
    if callable(schema):
        raise RegistrationError('custom_op needs a name or a schema: @custom_op("mylib::foo")')
    inferred = isinstance(schema, str) and "(" not in schema
    written = None if inferred else judge(parse_schema(schema))
    name = written.full_name if written else schema
    key = _key(name, key)
    if written and mutates_args:
        _check_mutates_args(written, mutates_args)

    def decorate(fn: Callable[P, R]) -> Op[P, R]:
        _check_callable(name, "the body", fn)
        site = caller_site()
        body = None
        if not does_nothing(fn):
            body = Impl(key, fn)
            body.site, body.override, body.is_body = site, bool(override), True
        op = registry.add_definition(
            written or infer_schema(schema, fn, mutates_args),
            site,
            effectful=effectful,
            override=override,
            body=body,
            fn=fn,
        )
        return cast("Op[P, R]", op)

    return decorate


def define(schema: str, *, effectful: bool = False, override: bool = False) -> Op:
    """Declares an op with no kernels yet, and returns it."""
    return registry.add_definition(
        judge(parse_schema(schema)), caller_site(), effectful=effectful, override=override
    )


def impl(
    op: str | Op,
    key: str,
    *,
    override: bool = False,
    when: Callable[..., Any] | None = None,
    contiguous: bool = False,
    saves: Iterable[str | int] | None = None,
) -> Callable[[F], F]:
    """`Op.impl` by name. If there is no such op yet, the function waits and is checked later."""
    return registrar(target_of(op), key, None, override, when, contiguous, saves)


def impl_abstract(op: str | Op, *, override: bool = False) -> Callable[[F], F]:
    """Short for `impl(op, "Abstract")`."""
    return impl(op, "Abstract", override=override)


def target_of(op: object) -> Op | str:
    if isinstance(op, Op):
        return op
    if isinstance(op, str) and re.fullmatch(r"(?!\d)\w+::(?!\d)\w+(\.(?!\d)\w+)?", op, re.ASCII):
        return str(op)
    raise RegistrationError(
        f'expected an op or its name, such as "mylib::foo", but got {describe(op)}'
    )


def registrar(
    target: Op | str,
    key: str,
    scope: Scope | None,
    override: bool,
    when: Callable[..., Any] | None,
    contiguous: bool,
    saves: Iterable[str | int] | None,
) -> Callable[[F], F]:
    """The decorator behind every `impl`. What does not depend on the schema is checked here."""
    name = target if isinstance(target, str) else target.name
    key = _key(name, key)
    if key in ROLE_KEYS and (when is not None or contiguous):
        option = "contiguous" if contiguous else "when"
        raise RegistrationError(f"{name}: `{option}` is for a device's kernel, not for {key}.")
    if when is not None:
        _check_callable(name, "`when`", when)
    saved = None if saves is None else _saves(name, key, saves)

    def register(fn: F) -> F:
        _check_callable(name, f"the {key} impl", fn)
        entry = Impl(key, fn, saved)
        entry.when, entry.contiguous, entry.override = when, bool(contiguous), bool(override)
        entry.site, entry.scope, entry.by_name = caller_site(), scope, isinstance(target, str)
        if scope is None:
            registry.add_impl(target, entry)
        else:
            scope._add_impl(target, entry)
        return fn

    return register


def _key(name: str, key: str) -> str:
    if callable(key):
        raise RegistrationError(
            f'{name}: expected a key, but got a function. impl is a decorator: @op.impl("CPU").'
        )
    try:
        return canonical_key(key)
    except RegistrationError as error:
        raise RegistrationError(f"{name}: {error}") from None


def _check_callable(name: str, what: str, fn: object) -> None:
    if not callable(fn):
        raise RegistrationError(f"{name}: {what} must be callable, but got {describe(fn)}.")


def _saves(name: str, key: str, saves: Iterable[str | int]) -> tuple[str | int, ...]:
    if key != "Autograd":
        raise RegistrationError(f"{name}: `saves` is for an Autograd impl, not for {key}.")
    listed = not isinstance(saves, str) and isinstance(saves, Iterable)
    entries = tuple(saves) if listed else ()
    wrong = [e for e in entries if not isinstance(e, str | int) or isinstance(e, bool)]
    if wrong or not listed:
        raise RegistrationError(
            f'{name}: `saves` lists argument names and output positions, as in ["x", 0], but got '
            f"{describe(wrong[0] if wrong else saves)}."
        )
    return entries


def _check_mutates_args(schema: Schema, mutates_args: Iterable[str]) -> None:
    written = [a.name for a in schema.arguments if a.is_mutable]
    if not isinstance(mutates_args, Iterable) or set(mutates_args) != set(written):
        raise RegistrationError(
            f"{schema.full_name}: mutates_args is {mutates_args!r}, but the schema writes "
            f"{written}. With a schema, leave mutates_args out and mark each written argument, "
            "as in `Tensor(a!) x`."
        )
