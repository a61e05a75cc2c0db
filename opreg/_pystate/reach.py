"""Follows access paths through real objects, to the places that they can touch.

It runs no code of the user's: a property or a `__getattr__` only makes its object escape, and is
watched when the function calls it.
"""

from __future__ import annotations

import collections
import functools
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from opreg._C import TensorBase
from opreg._pystate import native
from opreg._pystate.bytecode import Access, Step, summary_of
from opreg._pystate.effects import Cursor, Effect
from opreg._pystate.guards import ABSENT, Guard, Kind
from opreg._pystate.native import (
    CELL,
    LEAVES,
    is_closed,
    is_library,
    is_module,
    is_wrapper,
    namespace_of,
)
from opreg._pystate.parts import parts_of
from opreg._pystate.places import (
    Change,
    Contents,
    Field,
    Fixed,
    Mapping,
    Place,
    Use,
)

_APPENDS = {"append", "appendleft", "extend"}
_MUTATORS = {
    *("__setitem__", "add", "clear", "discard", "insert", "pop", "popleft", "remove", "setdefault"),
    *("update", "fill"),
}
_METADATA = {name: operator.attrgetter(name) for name in ("shape", "dtype", "ndim", "size")}
# Through these a function can see or reset a generator's state, and leave that as it was.
_SEEDING = {"seed", "bit_generator", "get_state", "set_state", "getstate", "setstate"}
_TENSOR_FIELDS = ("grad", "requires_grad")
_FUNCTION_FIELDS = {
    name: vars(types.FunctionType)[name] for name in ("__code__", "__defaults__", "__kwdefaults__")
}
_WRAPPERS = (staticmethod, classmethod)

Task = tuple[Any, tuple[Step, ...], str, Access]  # A value, the steps from it, and its name.
IsEnd = Callable[[Any], bool]


class Reach:
    """All the places that the code so far can touch, short of the values that `is_end` tells.

    It has those that `is_opaque` tells, but not the function that such a one wraps.
    """

    def __init__(
        self,
        copy_array: Callable[[Any], Any],
        is_end: IsEnd | None = None,
        is_opaque: IsEnd | None = None,
    ) -> None:
        self._is_end, self.is_opaque = is_end, is_opaque
        self.places: dict[Any, Place] = {}
        self.escaped: dict[int, Any] = {}
        self.loose: dict[str, Use] = {}  # The attribute names that any escaped object may have.
        self.effects: list[Effect] = []
        self.opaque: list[tuple[str, Any]] = []  # Objects whose inside cannot be copied.
        self.levels: list[Guard] = []  # Of the loggers.
        self.cursors: list[Cursor] = []
        self.memoized: dict[int, Any] = {}  # By the id of its code, a function's `lru_cache`.
        self.ran: dict[int, types.CodeType] = {}
        self.texts: set[str] = set()  # The strings that paths lead to.
        self.reads_modules = False  # `sys.modules` has escaped.
        self.copy_array = copy_array
        self._mutated: set[int] = set()  # The ids of the containers that a path surely changes.
        self._own_globals: set[int] = set()  # The ids of dicts that it has made for `exec`.
        self._tasks: list[Task] = []
        self._stuck: list[Task] = []  # Paths to what a module may yet load.
        self._paths: dict[str, dict[Any, Access]] = collections.defaultdict(dict)  # The loose ones.
        self._by_name: dict[str, list[Mapping | Field]] = collections.defaultdict(list)
        self._functions: dict[int, list[Any]] = collections.defaultdict(list)  # By id of code.
        self._namespaces: list[Mapping] = []  # Those of escaped objects.
        self._modules: list[Mapping] = []
        self._special: list[tuple[Mapping, str]] = []
        self._reflection: Access | None = None

    def escape(self, value: Any, name: str, where: str) -> None:
        self._tasks.append((value, (), name, Access("any", (), False, where)))
        self._work()

    def enter(self, code: types.CodeType, frame: types.FrameType) -> None:
        """Takes in code that is about to run."""
        home = id(frame.f_globals)
        if code.co_name == "<module>" and home not in self.places:
            self._own_globals.add(home)
        for access in summary_of(code).accesses:
            if access.scope == "any":
                self._loosen(access)
            elif access.scope == "cell" or (access.scope == "global" and home in self._own_globals):
                # The run may have made this variable, and put any escaped object in it.
                self._loosen_rest(None, access)
            elif access.scope == "global":
                self._global(access, frame)
            elif access.scope == "module":
                self._import(access, frame.f_globals)
        if id(code) not in self.ran:
            self.ran[id(code)] = code
            for function in self._functions.get(id(code), ()):
                self._open(function)
        self._work()

    @property
    def attributes(self) -> frozenset[str]:
        """The names that the code may read of any object. "__dict__" stands for all."""
        return frozenset({*self.loose, *["__dict__"] * (self._reflection is not None)})

    def knows(self, code: types.CodeType) -> bool:
        return id(code) in self._functions

    def read_name(self, name: str, where: str, is_store: bool = False) -> None:
        """For `getattr` and its kin."""
        self._loosen(Access("any", (name,), is_store, where))
        self._work()

    def reflect(self, where: str) -> None:
        """For code that may read any attribute of any escaped object."""
        if self._reflection is None:
            self._reflection = Access("any", (), False, where)
            for mapping in self._namespaces:
                self._take_all(mapping)
            for name, found in list(self._by_name.items()):
                for field in found:
                    self._take_slot(field, name)
            self._work()

    def expose(self, owner: Any, where: str) -> None:
        """For code that may read any attribute of this escaped object."""
        if not is_closed(owner) and (mapping := self._namespace(owner, "")) is not None:
            self._take_all(mapping, Access("any", (), False, where))
            self._work()

    def expose_globals(self, namespace: dict[str, Any], where: str) -> None:
        self._take_all(self.mapping(namespace, ""), Access("any", (), False, where))
        self._work()

    def imported(self) -> None:
        """Goes on along the paths that an import has made longer."""
        stuck, self._stuck = self._stuck, []
        for module, steps, name, access in stuck:
            if access.scope == "module" and not steps:
                self._import(access, module)
            elif (mapping := self._namespace(module, name)) and steps[0] in mapping.holder:
                mapping.before[steps[0]] = mapping.holder[steps[0]]
                self._take(mapping, steps, access)
            else:
                self._stuck.append((module, steps, name, access))
        self._work()

    def settle(self) -> Iterator[Change | Guard]:
        """Once the function has ended: what it changed, and guards on the rest."""
        for mapping, key in self._special:
            if self._may_have_run(mapping.before[key]):
                mapping.take(key, Use("", True))
        names = frozenset(self.loose)
        if not names.isdisjoint(("isEnabledFor", "getEffectiveLevel", "level", "disabled")):
            yield from self.levels
        for mapping in self._namespaces:
            owner = mapping.owner
            if issubclass(type(owner), (type, types.ModuleType)):
                mapping.names = None if is_library(owner) else names
            elif self._may_have_run(owner):
                mapping.names = names
        taken = (key for place in self.places.values() for key in getattr(place, "keys", ()))
        is_seeding = not _SEEDING.isdisjoint(names) or not _SEEDING.isdisjoint(taken)
        for place in self.places.values():
            if type(place) is Contents and place.kind == "draw":
                place.is_guarded = is_seeding
                if "spawn" in names:  # Nothing can set the count of a seed's children.
                    self.effects.append(
                        Effect(f"spawns from {place.name}", self.loose["spawn"].where, True)
                    )
            yield from place.settle()

    def uses(self) -> Iterator[tuple[tuple[int, Any], tuple[str, Use]]]:
        """Each place in use, by its holder's id and its key, with its name and that use."""
        for place in self.places.values():
            if place.use is not None and type(place) is not Fixed:
                part = place.descriptor if type(place) is Field else None
                is_store = place.use.is_store or id(place.holder) in self._mutated
                yield (id(place.holder), part), (place.name, place.use._replace(is_store=is_store))
            for key, use in place.keys.items() if type(place) is Mapping else ():
                yield (id(place.holder), key), (place.label(key), use)  # type: ignore[attr-defined]
                if not place.is_namespace:  # type: ignore[attr-defined]
                    yield (id(place.holder), None), (place.name, use)

    def under(self, roots: Iterable[tuple[Any, str]]) -> Reach:
        """What the attribute names so far reach from these objects alone, as they are now."""
        part = Reach(self.copy_array)
        part._reflection = self._reflection
        for paths in self._paths.values():
            for path in paths.values():
                if not path.is_store:
                    part._loosen(path)
        for value, name in roots:
            part.escape(value, name, "")
        return part

    def _may_have_run(self, value: Any) -> bool:
        function = value.__func__ if type(value) in _WRAPPERS else value
        return type(function) is not types.FunctionType or id(function.__code__) in self.ran

    def _work(self) -> None:
        while self._tasks:
            value, steps, name, access = self._tasks.pop()
            if type(value) is str:
                self.texts.add(value)
            if type(value) in LEAVES or (self._is_end and self._is_end(value)):
                continue
            if not steps or not self._step(value, steps, name, access):
                self._escape(value, name, access)

    def place(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self.places:
            self.places[key] = make()
        return self.places[key]

    def mapping(self, holder: Any, name: str, owner: Any = None, is_namespace: bool = True) -> Any:
        return self.place(
            id(holder), lambda: Mapping(holder, name, owner, is_namespace, is_wrapper(owner))
        )

    def _namespace(self, owner: Any, name: str) -> Mapping | None:
        holder = namespace_of(owner)
        return None if holder is None else self.mapping(holder, name, owner)

    def _take(self, place: Mapping | Field, steps: tuple[Step, ...], access: Access) -> Any:
        is_store = access.is_store and len(steps) == 1
        key = steps[0][0] if type(steps[0]) is tuple else steps[0]
        value, name = place.take(key, Use(access.where, not is_store, is_store))
        if not is_store:
            self._tasks.append((value, steps[1:], name, access))
        return value

    def _global(self, access: Access, frame: types.FrameType) -> None:
        value = self._take(self.mapping(frame.f_globals, ""), access.steps, access)
        if value is ABSENT and not access.is_store:
            self._take(self.mapping(frame.f_builtins, ""), access.steps, access)
        self._loosen_rest(value, access)

    def _import(self, access: Access, home: dict[str, Any]) -> None:
        name = str(access.steps[0])
        if level := len(name) - len(name.lstrip(".")):
            package = (home.get("__package__") or "").rsplit(".", level - 1)[0]
            name = f"{package}.{name[level:]}".rstrip(".")
        if name not in sys.modules:
            self._stuck.append((home, (), name, access))
            return
        for each in {name, native.package_of(name)}:
            self._tasks.append((sys.modules.get(each), (), each, access))

    def _loosen_rest(self, root: Any, access: Access) -> None:
        """Each later step may be taken from another value, which the function has put there."""
        steps = access.steps[1:]
        while steps and is_module(root) and steps[0] in vars(root):
            root, steps = vars(root)[str(steps[0])], steps[1:]
        self._loosen(access._replace(steps=steps))

    def _loosen(self, access: Access) -> None:
        for i, name in enumerate(access.steps):
            steps = access.steps[i:]
            if type(name) is not str or (steps, access.is_store) in self._paths[name]:
                continue
            path = self._paths[name][steps, access.is_store] = access._replace(steps=steps)
            is_store = access.is_store and len(steps) == 1
            self.loose[name] = Use(access.where, not is_store, is_store).joined(
                self.loose.get(name)
            )
            modules = [mapping for mapping in self._modules if name in mapping.before]
            for place in (*self._by_name.get(name, ()), *modules):
                self._take(place, steps, path)
            if name in ("__dict__", "__setattr__", "__delattr__"):
                self.reflect(access.where)

    def _step(self, value: Any, steps: tuple[Step, ...], name: str, access: Access) -> bool:
        """Takes one step that only reads a place. False if it may do more with `value`."""
        cls, step = type(value), steps[0]
        if step in _MUTATORS:
            self._mutated.add(id(value))
        if type(step) is tuple:
            if cls is dict or (cls is collections.defaultdict and step[0] in value):
                self._take(self.mapping(value, name, None, False), steps, access)
                return True
            if cls is not tuple or type(step[0]) is not int or not 0 <= step[0] < len(value):
                return False
            self._tasks.append((value[step[0]], steps[1:], f"{name}[{step[0]}]", access))
        elif cls in (list, collections.deque) and step in _APPENDS and len(steps) == 1:
            self.contents(value, name).note(Use(access.where, False, True))
        elif cls is np.ndarray and step in _METADATA and not access.is_store:
            read = _METADATA[str(step)]
            fixed = Fixed(value, f"{name}.{step}", Kind.READ, read, read(value))
            self.places.setdefault((id(value), step), fixed).note(Use(access.where, True))
        elif is_module(value):
            if self._take(self.mapping(vars(value), name, value), steps, access) is ABSENT:
                self._stuck.append((value, steps, name, access))
            return cls is types.ModuleType or is_library(value)
        else:
            return self._attribute(value, steps, name, access)
        return True

    def _attribute(self, value: Any, steps: tuple[Step, ...], name: str, access: Access) -> bool:
        cls, step = type(value), steps[0]
        is_plain = cls is type or (
            native.native_base(cls) in (object, types.SimpleNamespace) and not is_closed(value)
        )
        if not is_plain or (cls is type and is_closed(value)):
            return False
        classes = self._classes(value if cls is type else cls)
        own = None if cls is type else self._namespace(value, name)
        hooks = ("__getattribute__", "__setattr__", "__delattr__")
        if any(hook in each.before for each in classes for hook in hooks):
            return False
        found = [each.before[step] for each in classes if step in each.before]
        if (found and hasattr(type(found[0]), "__get__")) or not (
            found or (own and step in own.before)
        ):
            return False
        self._identify(value, name, own, access.where)
        for mapping in [own, *classes] if own else classes:
            self._take(mapping, steps, access)
        return True

    def _classes(self, cls: type) -> list[Mapping]:
        bases = [base for base in cls.__mro__ if native.is_python_class(base)]
        return [m for b in bases if not is_closed(b) and (m := self._namespace(b, b.__name__))]

    def _identify(self, value: Any, name: str, own: Mapping | None, where: str) -> None:
        """An object can get another class or `__dict__`, and each thread has its own of a local."""
        if issubclass(type(value), threading.local):
            fixed = Fixed(
                value, f"the thread of {name}", Kind.READ, namespace_of, own and own.holder
            )
        elif issubclass(type(value), (type, types.FunctionType, types.ModuleType)):
            return
        else:
            fixed = Fixed(
                value, f"the class of {name}", Kind.OBJECT, type(value), own and own.holder
            )
        self.places.setdefault((id(value), "class"), fixed).note(Use(where, True))

    def contents(self, value: Any, name: str) -> Any:
        key = (id(value), "contents")
        if key not in self.places and (made := native.contents_of(value, name)):
            self.places[key] = made
        return self.places.get(key)

    def _escape(self, value: Any, name: str, access: Access) -> None:
        if id(value) in self.escaped:
            return
        self.escaped[id(value)] = value
        cls = type(value)
        if issubclass(cls, TensorBase):
            for field in _TENSOR_FIELDS:
                self._add_field(value, getattr(cls, field), field, name)
            return
        if cls is types.FunctionType and not is_closed(value):
            self._functions[id(value.__code__)].append(value)
            for field, descriptor in _FUNCTION_FIELDS.items():
                self._add_field(value, descriptor, field, value.__name__)
            if id(value.__code__) in self.ran:
                self._open(value)
        parts = list(parts_of(self, value, name, access.where))
        for label, part in reversed(parts):
            self._tasks.append((part, (), label, access._replace(steps=(), is_store=False)))
        # The user can give attributes to a compiled function, as to any other.
        if cls not in _WRAPPERS and (not is_closed(value) or is_wrapper(value)):
            self._add_attributes(value, name, access)

    def _add_attributes(self, value: Any, name: str, access: Access) -> None:
        cls = type(value)
        if issubclass(cls, type) and not native.is_python_class(value):
            return
        if issubclass(cls, type):
            owners, own = [*self._classes(value), *self._classes(cls)], None
        else:
            owners, own = self._classes(cls), self._namespace(value, name)
            if owners or own:
                self._identify(value, name, own, access.where)
            for mapping in owners:
                for key, slot in self._slots(mapping):
                    self._add_field(value, slot, key, name)
        for mapping in [own, *owners] if own else owners:
            if mapping.loose is None:
                self._add_namespace(mapping, access)
        if own and issubclass(cls, types.SimpleNamespace):  # Its `==` and `repr` are in C.
            self._take_all(own, access)

    @staticmethod
    def _slots(mapping: Mapping) -> list[tuple[str, Any]]:
        items = mapping.before.items() if "__slots__" in mapping.before else ()
        return [(key, slot) for key, slot in items if type(slot) is types.MemberDescriptorType]

    def _add_field(self, holder: Any, descriptor: Any, key: str, name: str) -> None:
        field = self.places[id(holder), id(descriptor)] = Field(holder, descriptor, f"{name}.{key}")
        self._index(field, key)
        if self._reflection is not None:
            self._take_slot(field, key)

    def _add_namespace(self, mapping: Mapping, access: Access) -> None:
        mapping.loose = self.loose
        self._namespaces.append(mapping)
        is_class = issubclass(type(mapping.owner), type)
        if is_module(mapping.owner):  # They are few, and have many names.
            self._modules.append(mapping)
            for key in mapping.before.keys() & self._paths.keys():
                for path in self._paths[key].values():
                    self._take(mapping, path.steps, path)
        for key, item in _own_items(mapping):
            if not mapping.hides(key):
                self._index(mapping, key)
            # Python calls the special methods with no name in the bytecode.
            if key == "__getattr__" or (is_class and _is_special_method(key, item)):
                self._special.append((mapping, key))
                self._tasks.append((item, (), mapping.label(key), access._replace(is_store=False)))
        if is_module(mapping.owner) and "__path__" in mapping.before:
            self._stuck += [
                (mapping.owner, path.steps, mapping.name, path)
                for name, paths in self._paths.items()
                if name not in mapping.before
                for path in paths.values()
            ]
        if self._reflection is not None:
            self._take_all(mapping)

    def _index(self, place: Mapping | Field, key: Any) -> None:
        self._by_name[key].append(place)
        for path in self._paths.get(key, {}).values():
            self._take(place, path.steps, path)

    def _take_slot(self, field: Mapping | Field, key: str) -> None:
        if type(field) is Field and type(field.descriptor) is types.MemberDescriptorType:
            assert self._reflection is not None
            self._take(field, (key,), self._reflection)

    def _take_all(self, mapping: Mapping, access: Access | None = None) -> None:
        owner = mapping.owner
        is_code = issubclass(type(owner), (type, types.ModuleType))
        if mapping.use is not None or (access is None and is_code and is_library(owner)):
            return
        access = access or self._reflection
        assert access is not None
        mapping.note(Use(access.where, True))
        for key, item in mapping.before.items():
            if not (mapping.hides(key) or str(key).startswith("__") or is_module(item)):
                self._tasks.append((item, (), mapping.label(key), access._replace(is_store=False)))

    def _open(self, function: Any) -> None:
        """Takes in the cells and defaults of a function whose code runs."""
        code = function.__code__
        where = f"{code.co_filename}:{code.co_firstlineno}"
        for key, descriptor in _FUNCTION_FIELDS.items():
            field: Any = self.places[id(function), id(descriptor)]
            self._take(field, (key,), Access("any", (key,), False, where))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for access in summary_of(code).accesses:
            if access.scope == "cell":
                variable = str(access.steps[0])
                cell = cells[variable]
                field = self.place(id(cell), functools.partial(Field, cell, CELL, variable))
                self._take(field, access.steps, access)


def _own_items(mapping: Mapping) -> Iterable[tuple[Any, Any]]:
    """Of a module only the hook, as `_loosen` looks its other names up."""
    if not is_module(mapping.owner):
        return mapping.before.items()
    return [(key, mapping.before[key]) for key in mapping.before.keys() & {"__getattr__"}]


def _is_special_method(key: Any, item: Any) -> bool:
    is_special = type(key) is str and key.startswith("__") and key.endswith("__")
    return is_special and (callable(item) or type(item) is classmethod)
