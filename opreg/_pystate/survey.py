"""All that a function may read, whatever its arguments, found without running it.

A `Watch` follows the code that runs. This follows the code of every function in reach.
"""

from __future__ import annotations

import builtins
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from opreg._bits import is_frozen
from opreg._C import TensorBase
from opreg._pystate import native
from opreg._pystate.effects import effect_of_call
from opreg._pystate.guards import Guard, Guards, Kind
from opreg._pystate.native import is_closed, is_module
from opreg._pystate.places import Elements, Field, Fixed, Mapping, Place
from opreg._pystate.reach import IsEnd, Reach

_REFLECTIVE = {"getattr", "vars", "attrgetter", "methodcaller", "eval"}
_RANDOM = ("numpy.random", "random", "_random", "secrets", "uuid", "datetime")
_VAST = ("torch", "triton", "jax")  # Never read, even where an impl is their function.


class Survey:
    """`inside(value, names)` gives what is behind an object of opreg's, such as an op's impl.

    `names` are the names and the strings in all code so far, and the strings that it reads.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        inside: Callable[[Any, Any], Iterable[Any]],
        is_end: IsEnd | None = None,
        is_opaque: IsEnd | None = None,
    ) -> None:
        self._reach = reach = Reach(lambda array: array, is_end, is_opaque)
        self._has_unread_code = False
        self._homes: set[str] = set()  # The installed packages that the roots are from.
        self.names = reach.texts
        self.roots = list(roots)  # With all that `inside` gave.
        for root in self.roots:
            reach.escape(root, "self", "")
        size = None
        while size != (size := (len(reach.escaped), len(reach.ran))):
            for value in list(reach.escaped.values()):
                self._read_code(value)
                for inner in inside(value, self.names):
                    if id(inner) not in reach.escaped:
                        self.roots.append(inner)
                        reach.escape(inner, "self", "")
        self.objects: list[Any] = list(reach.escaped.values())
        self.codes = list(reach.ran.values())
        self.tensors = [value for value in self.objects if issubclass(type(value), TensorBase)]
        places = list(reach.places.values())
        # No guard covers their elements, which only a copy could.
        self.arrays = [p for p in places if type(p) is Elements and not is_frozen(p.holder)]
        self.can_undo = not (reach.effects or reach.cursors)  # No iterator, file or the like.
        # Whether the code that was read changes nothing. A library's may.
        self.only_reads = self.can_undo and all(map(_is_only_read, places))
        # Whether it surely draws nothing, changes nothing and reads no clock.
        self.is_pure = (
            self.only_reads and not self._has_unread_code and all(map(is_inert, self.objects))
        )
        self.uses = dict(reach.uses())
        self.guards = self._guards()

    def _read_code(self, value: Any) -> None:
        cls = type(value)
        if native.is_python_class(cls) and native.is_standard(native.package_of(cls.__module__)):
            self._reach.expose(value, "")  # Its methods go unread, as those of `os.environ` do.
        if type(value) is not types.FunctionType or is_closed(value):
            return
        package = native.package_of(value.__globals__.get("__name__"))
        is_library = native.is_pure(package) or native.is_standard(package)
        if native.is_installed(file := value.__code__.co_filename) and not is_library:
            # Following all of PyTorch or pytest would take minutes, so any attribute may be read.
            is_home = not self._homes or any(value is root for root in self.roots)
            if is_home and package not in _VAST:
                self._homes.add(package)
            if is_library := package not in self._homes:
                self._reach.reflect(file)
        else:
            self._homes.add("")
        if is_library:
            # Of a library's code only a decorator's matters, as it leads back to the user's.
            self._has_unread_code = True
            if hasattr(value, "__wrapped__"):
                self._reach.escape(value.__wrapped__, value.__name__, "")
        elif id(value.__code__) not in self._reach.ran:
            frame = types.SimpleNamespace(f_globals=value.__globals__, f_builtins=vars(builtins))
            self._enter(value.__code__, frame)

    def _enter(self, code: types.CodeType, frame: Any) -> None:
        self._reach.enter(code, frame)
        self.names.update(code.co_names, (text for text in code.co_consts if type(text) is str))
        if not _REFLECTIVE.isdisjoint(code.co_names):
            self._reach.reflect(f"{code.co_filename}:{code.co_firstlineno}")
        for inner in code.co_consts:
            if type(inner) is types.CodeType:
                self._enter(inner, frame)

    def _guards(self) -> Guards:
        """What is only stored, as a log is, needs none."""
        places = self._reach.places
        for key, place in list(places.items()):
            if type(place) is Elements or (place.use is not None and not place.use.is_read):
                del places[key]
            elif type(place) is Mapping:
                place.keys = {name: use for name, use in place.keys.items() if use.is_read}
        found = self._reach.settle()
        return Guards(g for g in found if type(g) is Guard and g.kind is not Kind.ENTRIES)


def _is_only_read(place: Place) -> bool:
    if type(place) is Mapping:  # Code that gets a whole dict may store any key.
        return place.use is None and not any(use.is_store for use in place.keys.values())
    if type(place) is Elements:
        return is_frozen(place.holder)
    return type(place) in (Field, Fixed) and not (place.use and place.use.is_store)


def is_inert(value: Any) -> bool:
    if is_module(value):
        return False
    if isinstance(value, types.BuiltinFunctionType) and effect_of_call(value, "") is not None:
        return False
    owner = value if callable(value) and not isinstance(value, np.ufunc) else type(value)
    return not str(getattr(owner, "__module__", "")).startswith(_RANDOM)
