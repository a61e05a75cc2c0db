"""Parameter lifting: the Tensors that a callable holds, and a copy that holds others instead.

The search follows attributes, containers, partials, bound methods, closures, and the globals that
a function names. Only the objects on the way to a Tensor are copied.
"""

from __future__ import annotations

import functools
import types
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from opreg._core import Op, Tensor
from opreg._errors import CaptureError
from opreg._ir.output_spec import PLAIN

_CLOSED = (Tensor, Op, np.ndarray, types.ModuleType, types.BuiltinFunctionType, *PLAIN)
_OURS = ("opreg", "numpy")
# What a graph or a compiled function has made of its Tensors, and what its copy starts with.
_CACHES: dict[str, Any] = {"_runtime": None, "_graphs": ()}


def parts_of(item: Any, home: str) -> dict[Any, Any]:
    """What `item` holds, by key. Globals count only for the functions of the package `home`."""
    if isinstance(item, _CLOSED):
        return {}
    if isinstance(item, types.FunctionType):
        return _parts_of_function(item, home)
    if isinstance(item, types.MethodType):
        return {"self": item.__self__}
    if isinstance(item, functools.partial):
        return {"func": item.func, "args": item.args, "keywords": item.keywords}
    if isinstance(item, tuple):
        return dict(enumerate(item))
    if isinstance(item, (list, deque)):  # A class of layers in a row may have attributes too.
        return {**dict(enumerate(item)), **getattr(item, "__dict__", {})}
    if isinstance(item, dict):
        return dict(item)
    slots = [n for kind in type(item).__mro__ for n, f in vars(kind).items() if _is_slot(f)]
    found = {name: getattr(item, name) for name in slots if hasattr(item, name)}
    if hasattr(item, "__dict__"):
        found |= vars(item)
        # The copy gets an attribute of its own in place of one of its class.
        names = [
            n for kind in type(item).__mro__ for n, f in vars(kind).items() if type(f) is Tensor
        ]
        found |= {name: getattr(item, name) for name in names}
    if type(item).__module__.partition(".")[0] in _OURS:  # A leaf, a graph, or the like.
        return {name: found[name] for name in ("_fn", "parameters") if name in found}
    return found


def _is_slot(field: Any) -> bool:
    return type(field) is types.MemberDescriptorType and not field.__name__.startswith("__")


def package_of(fn: Any) -> str:
    return str(getattr(getattr(fn, "func", fn), "__module__", "")).partition(".")[0]


def _parts_of_function(fn: types.FunctionType, home: str) -> dict[Any, Any]:
    parts: dict[Any, Any] = {}
    if package_of(fn) in _OURS:
        return parts
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        try:
            parts[name] = cell.cell_contents
        except ValueError:  # Not yet assigned.
            continue
    codes = [fn.__code__] if package_of(fn) == home else []
    for code in codes:
        codes += [inner for inner in code.co_consts if type(inner) is types.CodeType]
        for name in _global_reads(code):
            if name in fn.__globals__:
                parts.setdefault(name, fn.__globals__[name])
    return parts | {"__defaults__": fn.__defaults__, "__kwdefaults__": fn.__kwdefaults__}


@functools.lru_cache(maxsize=1024)
def _global_reads(code: types.CodeType) -> tuple[str, ...]:
    import dis

    return tuple(i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")


class LiftedParameters:
    """The Tensors, settings and other objects that a callable holds at present."""

    def __init__(self, fn: Any) -> None:
        self.fn, self.home = fn, package_of(fn)
        self.tensors: dict[tuple[Any, ...], Tensor] = {}  # By path, each Tensor once.
        self.settings: list[tuple[tuple[Any, ...], Any]] = []  # Plain data and bare arrays.
        self.others: list[tuple[tuple[Any, ...], Any]] = []  # All else, at each of its paths.
        self._parts: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._holders: dict[int, list[int]] = {}
        stack: list[tuple[tuple[Any, ...], Any]] = [((), fn)]
        while stack:
            path, item = stack.pop()
            if isinstance(item, (np.ndarray, *PLAIN)):
                self.settings.append((path, item))
                continue
            self.others.append((path, item))
            if id(item) not in self._parts:
                parts = parts_of(item, self.home)
                self._parts[id(item)] = item, parts
                if type(item) is Tensor and (item._owner is None or not item._owner.closed):
                    self.tensors[path] = item
                for key, part in reversed(parts.items()):
                    self._holders.setdefault(id(part), []).append(id(item))
                    stack.append(((*path, key), part))

    def rebound(self, tensors: Mapping[tuple[Any, ...], Tensor]) -> Rebound:
        new = {id(self.tensors[path]): tensor for path, tensor in tensors.items()}
        copied, stack = set[int](), list(new)
        while stack:
            holders = set(self._holders.get(stack.pop(), ())) - copied
            copied |= holders
            stack += holders
        return Rebound(self.fn, {at: self._parts[at] for at in copied}, new, self.home)


class Rebound:
    """`fn` is the copy. Objects in `parts` are copied, and those in `new` are replaced."""

    def __init__(self, fn: Any, parts: dict[int, Any], new: dict[int, Any], home: str) -> None:
        self._parts, self._new, self._home = parts, new, home
        self._made: list[tuple[Any, Any, dict[Any, Any]]] = []
        self.fn = self._copy(fn)

    def _copy(self, item: Any) -> Any:
        if id(item) in self._new or id(item) not in self._parts:
            return self._new.get(id(item), item)
        parts = self._parts[id(item)][1]
        if isinstance(item, (tuple, types.MethodType, functools.partial)):
            made = _built(item, {key: self._copy(part) for key, part in parts.items()})
            return self._new.setdefault(id(item), made)
        # It is known before its parts are copied, as those may lead back to it.
        changing = [key for key, part in parts.items() if self._changes(part)]
        made = self._new[id(item)] = _shell(item, changing)
        for key in changing:
            _put(made, key, self._copy(parts[key]))
        if not isinstance(item, types.FunctionType):
            self._made.append((item, made, parts_of(made, self._home)))
        return made

    def _changes(self, part: Any) -> bool:
        return id(part) in self._parts or id(part) in self._new

    def copy_back(self, name: str, is_real: bool) -> None:
        """Gives the originals the non-tensor values that a run has set on their copies."""
        for item, made, before in self._made:
            for key, part in parts_of(made, self._home).items():
                if key in before and before[key] is part:
                    continue
                if type(part) is Tensor or type(before.get(key)) is Tensor:
                    raise CaptureError(
                        f"the leaf {name} stores a Tensor in {key!r} of a {type(item).__name__}, "
                        "which a graph cannot do. Write into a Tensor that is there: x[...] = new."
                    )
                if is_real:
                    _put(item, key, part)


def _built(item: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(item, tuple):
        return getattr(item, "_make", type(item))(parts.values())
    if isinstance(item, types.MethodType):
        return types.MethodType(item.__func__, parts["self"])
    return functools.partial(parts["func"], *parts["args"], **parts["keywords"])


def _shell(item: Any, changing: list[Any]) -> Any:
    """A shallow copy, in which the parts at `changing` can be set."""
    if isinstance(item, (list, deque, dict)):
        import copy

        return copy.copy(item)
    if isinstance(item, types.FunctionType):
        names = item.__code__.co_freevars
        pairs = zip(names, item.__closure__ or (), strict=True)
        cells = tuple(types.CellType() if name in changing else cell for name, cell in pairs)
        shares = all(key in names or key.endswith("defaults__") for key in changing)
        namespace = item.__globals__ if shares else dict(item.__globals__)
        fn = types.FunctionType(item.__code__, namespace, item.__name__, item.__defaults__, cells)
        fn.__kwdefaults__ = item.__kwdefaults__
        return fn
    kind: Any = type(item)
    made = _bare_instance(_without_finalizer(kind) if hasattr(kind, "__del__") else kind)
    caches = _CACHES if kind.__module__.partition(".")[0] in _OURS else {}
    for name, part in (parts_of(item, "") | getattr(item, "__dict__", {})).items():
        _put(made, name, caches.get(name, part))
    return made


def _bare_instance(kind: type) -> Any:
    """Made by the nearest built-in base, since a `__new__` in Python may want arguments."""
    bases: Any = kind.__mro__
    return next(b for b in bases if type(b.__new__) is types.BuiltinFunctionType).__new__(kind)


@functools.cache
def _without_finalizer(kind: type) -> type:
    """The copy shares all that the object owns, so its end must close none of that."""
    members = {"__del__": lambda self: None, "__slots__": (), "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)


def _put(holder: Any, key: Any, part: Any) -> None:
    if isinstance(holder, list) and type(key) is int:
        holder[key : key + 1] = [part]
    elif isinstance(holder, deque) and type(key) is int:
        holder.append(part) if key == len(holder) else holder.__setitem__(key, part)
    elif isinstance(holder, dict):
        holder[key] = part
    elif not isinstance(holder, types.FunctionType) or key.endswith("defaults__"):
        object.__setattr__(holder, key, part)
    elif key in holder.__code__.co_freevars:
        assert holder.__closure__ is not None
        holder.__closure__[holder.__code__.co_freevars.index(key)].cell_contents = part
    else:
        holder.__globals__[key] = part
