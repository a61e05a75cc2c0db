"""The class that the `numpy` module has while a scope is open. It hands out the factories."""

from __future__ import annotations

import functools
import operator
import sys
from typing import Any

import numpy as np

from opreg._C import for_others
from opreg._symbolic.callers import is_called, is_compared, is_users, loads
from opreg.numpy._ordinary.factories import GRIDS, MAKERS, ONLY_CALLED, Maker
from opreg.numpy._ordinary.scopes import MODULE_CLASS, scope_of


class Factory:
    """Called after its scope or in a kernel, it is NumPy's function, which it also equals."""

    def __init__(self, name: str, make: Maker) -> None:
        self._make = make
        self.numpys = vars(np)[name]
        functools.update_wrapper(self, self.numpys, updated=())
        self.__name__ = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (scope := scope_of(sys._getframe(1))) is None:
            return self.numpys(*args, **kwargs)
        return self._make(scope, self.__name__, args, kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.numpys

    def __hash__(self) -> int:
        return hash(self.numpys)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.numpys,), 0)

    def __repr__(self) -> str:
        return repr(self.numpys)


def _property(name: str, ours: Any) -> property:
    names, numpys = vars(np), vars(np)[name]

    def read(module: Any) -> Any:
        found = names[name]
        is_ours = found is numpys and is_users(frame := sys._getframe(1))
        if not is_ours or (scope := scope_of(frame)) is None:
            return found
        at = frame.f_code, frame.f_lasti
        if not loads(*at, name):
            return found
        if not is_called(*at) and type(ours) is Factory:
            if name in ONLY_CALLED or is_compared(*at):
                return found
            if scope.tracer is not None:
                scope.tracer.new_object_at = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        return ours

    get = functools.partial(for_others, numpys, read)
    return property(get, lambda _, new: names.update({name: new}), lambda _: names.pop(name))


_STAND_INS = {**{name: Factory(name, make) for name, make in MAKERS.items()}, **GRIDS}
NumPyInScope = type(
    "module",
    (MODULE_CLASS,),
    {
        **{name: _property(name, ours) for name, ours in _STAND_INS.items()},
        # From Python 3.14, warm code reads the dict of any object with a module's own look-up.
        "__getattribute__": object.__getattribute__,
        "__getattr__": MODULE_CLASS.__getattribute__,
    },
)
