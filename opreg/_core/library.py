"""`Library`: registrations that can be taken back together."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Self

from opreg._core import registry
from opreg._core.decorators import target_of
from opreg._core.definitions import add_definition
from opreg._core.impls import Impl
from opreg._core.op import Op
from opreg._core.registration import F, checked_arrays, registrar
from opreg._core.sites import caller_site
from opreg._core.values import describe
from opreg._core.with_blocks import watched_exit, when_abandoned
from opreg._errors import RegistrationError
from opreg._schema import judge, parse_in_namespace


class Library:
    """A scope for ops and impls, in which names need no namespace.

    `close()`, or the end of a `with`, removes all that it registered and restores what it
    overrode. A Library that is merely dropped stays in force.
    """

    def __init__(self, namespace: str) -> None:
        if not (isinstance(namespace, str) and namespace.isidentifier() and namespace.isascii()):
            raise RegistrationError(
                f'a namespace is an identifier such as "mylib", but got {describe(namespace)}'
            )
        self.namespace = namespace
        self._defined: list[str] = []
        self._impls: list[tuple[str, Impl]] = []
        self._closed = False

    def define(
        self,
        schema: str,
        *,
        effectful: bool = False,
        override: bool = False,
        arrays: str = "numpy",
        axes: str | None = None,
        autocast: str | None = None,
    ) -> Op:
        """Like `opreg.define`."""
        parsed = judge(parse_in_namespace(schema, self.namespace))
        site, kind = caller_site(), checked_arrays(parsed.full_name, arrays)
        with registry.lock:
            self._check_open(parsed.full_name)
            op = add_definition(
                parsed,
                site,
                effectful=effectful,
                override=override,
                arrays=kind,
                axes=axes,
                autocast=autocast,
                scope=self,
            )
            self._defined.append(op.name)
        return op

    def impl(
        self,
        op: str | Op,
        key: str,
        *,
        override: bool = False,
        when: Callable[..., Any] | None = None,
        contiguous: bool = False,
        saves: Iterable[str | int] | None = None,
        arrays: str | None = None,
    ) -> Callable[[F], F]:
        """Like `opreg.impl`. The op may be of any namespace."""
        if isinstance(op, str) and "::" not in op:
            op = f"{self.namespace}::{op}"
        return registrar(target_of(op), key, self, override, when, contiguous, saves, arrays)

    def close(self) -> None:
        """Takes back every registration. A second call does nothing."""
        with registry.lock:
            self._closed = True
            while self._impls:
                registry.remove_impl(*self._impls[-1])
                self._impls.pop()
            while self._defined:
                registry.remove_definitions(self._defined[-1], self)
                self._defined.pop()

    def __enter__(self) -> Self:
        self._token = when_abandoned(self, self.close)
        return self

    @watched_exit
    def __exit__(self, *exception: object) -> None:
        self.close()
        self._token = None

    def __repr__(self) -> str:
        return f"<{'closed ' * self._closed}Library {self.namespace}>"

    def _add_impl(self, target: Op | str, impl: Impl) -> None:
        name = target if isinstance(target, str) else target.name
        with registry.lock:
            self._check_open(name)
            registry.add_impl(target, impl)
            self._impls.append((name, impl))

    def _check_open(self, name: str) -> None:
        if self._closed:
            raise RegistrationError(f"{name}: this Library is closed. Make a new one.")
