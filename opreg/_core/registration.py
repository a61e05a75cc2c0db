"""Checks the options of an impl, and registers it. Every `impl` decorator comes here."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from opreg._C import KernelBase
from opreg._core import registry
from opreg._core.impls import Impl
from opreg._core.keys import DEFAULT, ROLE_KEYS, canonical_key
from opreg._core.sites import caller_site
from opreg._core.values import describe
from opreg._errors import RegistrationError
from opreg._schema import has_torch_hints

if TYPE_CHECKING:
    from opreg._core.op import Op

F = TypeVar("F", bound=Callable[..., Any])


class Scope(Protocol):
    """What a Library is to a registration."""

    def _add_impl(self, target: Op | str, impl: Impl) -> None: ...


def registrar(
    target: Op | str,
    key: str,
    scope: Scope | None,
    override: bool,
    when: Callable[..., Any] | None,
    contiguous: bool,
    saves: Iterable[str | int] | None,
    arrays: str | None,
) -> Callable[[F], F]:
    """The decorator behind every `impl`. What does not depend on the schema is checked here."""
    name = target if isinstance(target, str) else target.name
    key = checked_key(name, key)
    if key in ROLE_KEYS and (when is not None or contiguous):
        option = "contiguous" if contiguous else "when"
        raise RegistrationError(f"{name}: `{option}` is for a device's kernel, not for {key}.")
    if when is not None:
        check_callable(name, "`when`", when)
    saved = None if saves is None else _saves(name, key, saves)

    def register(fn: F) -> F:
        check_callable(name, f"the {key} impl", fn)
        entry = Impl(key, fn, saved)
        entry.arrays = checked_arrays(name, arrays, key, fn)
        entry.when, entry.contiguous, entry.override = when, bool(contiguous), bool(override)
        entry.site, entry.scope, entry.by_name = caller_site(), scope, isinstance(target, str)
        if scope is None:
            registry.add_impl(target, entry)
        else:
            scope._add_impl(target, entry)
        return fn

    return register


def checked_key(name: str, key: str) -> str:
    if callable(key):
        raise RegistrationError(
            f'{name}: expected a key, but got a function. impl is a decorator: @op.impl("CPU").'
        )
    try:
        return canonical_key(key)
    except RegistrationError as error:
        raise RegistrationError(f"{name}: {error}") from None


def checked_arrays(
    name: str, arrays: str | None, key: str | None = None, fn: object = None
) -> str | None:
    """The `arrays` that was given, or that the key or the hints imply. It imports that bridge."""
    if arrays is not None:
        spelling = arrays.strip().lower() if isinstance(arrays, str) else None
        if spelling not in ("numpy", "torch"):
            raise RegistrationError(
                f'{name}: `arrays` is "numpy" or "torch", but got {describe(arrays)}.'
            )
        arrays = spelling
    if key == DEFAULT and (arrays == "numpy" or isinstance(fn, KernelBase)):
        raise RegistrationError(
            f"{name}: a Default kernel gets torch tensors of any device, so it has "
            'arrays="torch". Register this one for its device, such as "CPU".'
        )
    if arrays is None and (key == DEFAULT or has_torch_hints(fn)):
        arrays = "torch"
    if arrays == "torch":
        importlib.import_module("opreg.torch")
    return arrays


def checked_autocast(name: str, autocast: str | None) -> str | None:
    spelling = autocast.strip().lower() if isinstance(autocast, str) else None
    if autocast is not None and spelling not in ("low", "float32", "widest"):
        raise RegistrationError(
            f'{name}: `autocast` is "low" (for the dtype of torch.autocast), "float32" or '
            f'"widest", but got {describe(autocast)}.'
        )
    return spelling


def check_callable(name: str, what: str, fn: object) -> None:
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
