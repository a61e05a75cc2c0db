"""`opreg.ops`: the registry as attributes. It remembers nothing, so it is never out of date."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Final, NoReturn

from opreg._core import registry
from opreg._core.registry import overload_of, overloads_of
from opreg._core.values import describe
from opreg._errors import CallError, UnknownOpError

if TYPE_CHECKING:
    from opreg._core.op import Op


def _refuse_dunder(name: str) -> None:
    """copy, pickle and notebooks probe for these, and must find nothing."""
    if name.startswith(("__", "_ipython_", "_repr_")):
        raise AttributeError(name)


class Overloads:
    """A name that has only named overloads."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, overload: str) -> Op:
        _refuse_dunder(overload)
        return overload_of(self.__name, overload)

    def __call__(self, /, *args: object, **kwargs: object) -> NoReturn:
        choices = ", ".join(f".{overload}" for overload in dir(self))
        raise CallError(f"{self.__name}: a call never chooses an overload. Call one of {choices}.")

    def __dir__(self) -> list[str]:
        return overloads_of(self.__name)

    def __repr__(self) -> str:
        return f"<overloads of {self.__name}: {', '.join(dir(self))}>"


class Namespace:
    """The ops of one namespace, whether or not it has any yet."""

    def __init__(self, namespace: str) -> None:
        self.__prefix = f"{namespace}::"

    def __getattr__(self, name: str) -> Any:
        full_name = self.__prefix + name
        if op := registry.find(full_name):
            return op
        if registry.has_overloads(full_name):
            return Overloads(full_name)
        _refuse_dunder(name)
        return registry.lookup(full_name)

    def __dir__(self) -> list[str]:
        names = {op.schema.name for op in registry.all_ops()}
        return [n.removeprefix(self.__prefix) for n in names if n.startswith(self.__prefix)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Namespace, (self.__prefix.removesuffix("::"),)

    def __repr__(self) -> str:
        return f"<ops of {self.__prefix.removesuffix('::')}>"


class Ops:
    """Every op: `ops.mylib.foo`, `ops.mylib.foo.out` or `ops["mylib::foo.out"]`."""

    def __getattr__(self, namespace: str) -> Namespace:
        _refuse_dunder(namespace)
        return Namespace(namespace)

    def __getitem__(self, name: str) -> Op:
        if not isinstance(name, str):
            raise UnknownOpError(
                f'an op\'s name is a str such as "mylib::foo", not {describe(name)}'
            )
        return registry.lookup(name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and registry.find(name) is not None

    def __iter__(self) -> Any:
        return iter([op.name for op in registry.all_ops()])

    def __dir__(self) -> list[str]:
        return list({op.name.partition("::")[0] for op in registry.all_ops()})

    def __repr__(self) -> str:
        return "<opreg.ops>"


ops: Final = Ops()
