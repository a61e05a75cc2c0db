"""`custom_op`, `define` and `impl`: the ways in which users register."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar, cast

from opreg._core.definitions import add_definition
from opreg._core.impls import Impl
from opreg._core.keys import DEFAULT
from opreg._core.op import Op
from opreg._core.registration import F, check_callable, checked_arrays, checked_key, registrar
from opreg._core.signatures import does_nothing
from opreg._core.sites import caller_site
from opreg._core.values import describe
from opreg._errors import RegistrationError
from opreg._schema import Schema, infer_schema, judge, parse_schema

P = ParamSpec("P")
R = TypeVar("R")


def custom_op(
    schema: str,
    *,
    key: str | None = None,
    mutates_args: Iterable[str] = (),
    effectful: bool = False,
    override: bool = False,
    arrays: str | None = None,
    axes: str | None = None,
    autocast: str | None = None,
) -> Callable[[Callable[P, R]], Op[P, R]]:
    """A decorator that defines an op whose kernel for `key` is the function.

    `schema` is "mylib::foo(Tensor x) -> Tensor", or only the name: then the schema comes from the
    type hints, and `mutates_args` names the arguments that are written. A body that does nothing
    only declares the op. Calls of an `effectful` op are never dropped, merged or reordered.

    `arrays` says what the op's impls get: "numpy", or "torch", which `torch.Tensor` hints imply.
    The body is the "CPU" kernel, or in torch the "Default" one, unless `key` names another.

    `axes`, such as "... [d], [d] -> ... [d]", has a term for each tensor argument and fresh result.
    The kernel needs an axis in brackets whole, and treats each position of any other alone.
    Shapes, batching and sharding follow from that. Under `torch.autocast`, `autocast` casts the
    floating arguments that are not written: to its dtype ("low"), to "float32", or to the "widest".
    """
    if callable(schema):
        raise RegistrationError('custom_op needs a name or a schema: @custom_op("mylib::foo")')
    inferred = isinstance(schema, str) and "(" not in schema
    written = None if inferred else judge(parse_schema(schema))
    name = written.full_name if written else schema
    key = None if key is None else checked_key(name, key)
    if written and mutates_args:
        _check_mutates_args(written, mutates_args)

    def decorate(fn: Callable[P, R]) -> Op[P, R]:
        check_callable(name, "the body", fn)
        site, kind = caller_site(), checked_arrays(name, arrays, key, fn)
        body = None
        if not does_nothing(fn):
            body = Impl(key or (DEFAULT if kind == "torch" else "CPU"), fn)
            body.site, body.override, body.is_body = site, bool(override), True
        op = add_definition(
            written or infer_schema(schema, fn, mutates_args),
            site,
            effectful=effectful,
            override=override,
            arrays=kind,
            axes=axes,
            autocast=autocast,
            body=body,
            fn=fn,
        )
        return cast("Op[P, R]", op)

    return decorate


def define(
    schema: str,
    *,
    effectful: bool = False,
    override: bool = False,
    arrays: str = "numpy",
    axes: str | None = None,
    autocast: str | None = None,
) -> Op:
    """Declares an op with no kernels yet, and returns it. The options are those of `custom_op`."""
    parsed = judge(parse_schema(schema))
    kind = checked_arrays(parsed.full_name, arrays)
    return add_definition(
        parsed,
        caller_site(),
        effectful=effectful,
        override=override,
        arrays=kind,
        axes=axes,
        autocast=autocast,
    )


def impl(
    op: str | Op,
    key: str,
    *,
    override: bool = False,
    when: Callable[..., Any] | None = None,
    contiguous: bool = False,
    saves: Iterable[str | int] | None = None,
    arrays: str | None = None,
) -> Callable[[F], F]:
    """`Op.impl` by name. If there is no such op yet, the function waits and is checked later."""
    return registrar(target_of(op), key, None, override, when, contiguous, saves, arrays)


def impl_abstract(
    op: str | Op, *, override: bool = False, arrays: str | None = None
) -> Callable[[F], F]:
    """Short for `impl(op, "Abstract")`."""
    return impl(op, "Abstract", override=override, arrays=arrays)


def target_of(op: object) -> Op | str:
    if isinstance(op, Op):
        return op
    if isinstance(op, str) and re.fullmatch(r"(?!\d)\w+::(?!\d)\w+(\.(?!\d)\w+)?", op, re.ASCII):
        return str(op)
    raise RegistrationError(
        f'expected an op or its name, such as "mylib::foo", but got {describe(op)}'
    )


def _check_mutates_args(schema: Schema, mutates_args: Iterable[str]) -> None:
    written = [a.name for a in schema.arguments if a.is_mutable]
    if not isinstance(mutates_args, Iterable) or set(mutates_args) != set(written):
        raise RegistrationError(
            f"{schema.full_name}: mutates_args is {mutates_args!r}, but the schema writes "
            f"{written}. With a schema, leave mutates_args out and mark each written argument, "
            "as in `Tensor(a!) x`."
        )
