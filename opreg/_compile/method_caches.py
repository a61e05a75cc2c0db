"""Where an object keeps the graphs of its compiled methods.

Their guards hold the object, so a table elsewhere would keep it alive. An attribute would show in
`vars`. So they ride on the `__dict__` itself, which becomes one of a subclass.
"""

from __future__ import annotations

import sys
from typing import Any

from opreg._context import context


class Attributes(dict[str, Any]):
    __slots__ = ("caches",)
    caches: dict[Any, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class _Unshared:
    pass


def caches_of(instance: Any) -> dict[Any, Any] | None:
    """The object's own graph caches. None if it must share those of its class."""
    kind = type(getattr(instance, "__dict__", None))
    if kind is Attributes:
        return instance.__dict__.caches  # type: ignore[no-any-return]
    # A record is taken apart as an argument, so one graph serves many.
    if kind is not dict or hasattr(instance, "__dataclass_fields__") or context.get().watch:
        return None
    if _holders(instance) > _holders(_Unshared()):  # Other holders would keep the old dict.
        return None
    attributes = Attributes(instance.__dict__)
    attributes.caches = {}
    try:
        object.__setattr__(instance, "__dict__", attributes)
    except (AttributeError, TypeError):  # Its class is written in C.
        return None
    return attributes.caches


def _holders(instance: Any) -> int:
    return sys.getrefcount(instance.__dict__)
