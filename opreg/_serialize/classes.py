"""Classes by name. A name is looked up among the modules that are imported, and imports none."""

from __future__ import annotations

import collections
import dataclasses
import sys
import types
from typing import Any

from opreg._core.pytree import Tree
from opreg._serialize.container import Refusal, damaged

# The classes that a run may call to build its result, besides named tuples and dataclasses. Any
# other constructor could do anything with the arguments that a file gives it.
SEQUENCES = (tuple, list, collections.deque)
MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
FACTORIES = (None, bool, int, float, str, tuple, list, dict, set)  # Of a defaultdict.
_namedtuple: Any = collections.namedtuple  # mypy takes only literal fields.


class StandIn(type):
    """The class of a record that this process lacks. It equals any of its name and fields."""

    def __eq__(cls, other: object) -> bool:
        return isinstance(other, type) and _likeness(cls) == _likeness(other)

    def __hash__(cls) -> int:
        return hash(cls.__name__)


def _likeness(cls: type) -> tuple[str, str, list[str]]:
    return cls.__name__, *form_of(cls)


def form_of(cls: type) -> tuple[str, list[str]]:
    """What sort of class this is, and its fields."""
    if issubclass(cls, tuple) and hasattr(cls, "_make") and hasattr(cls, "_fields"):
        return "namedtuple", list(cls._fields)
    if dataclasses.is_dataclass(cls):
        return "dataclass", [field.name for field in dataclasses.fields(cls)]
    return "other", []


def encode(cls: type) -> list[Any]:
    form, fields = form_of(cls)
    if form == "other" and find(cls.__module__, cls.__qualname__) is not cls:
        raise Refusal(f"the class {cls.__qualname__}, which is not at the top level of a module")
    return [cls.__module__, cls.__qualname__, form, fields]


def find(module: str, qualname: str) -> type | None:
    found: Any = sys.modules.get(module)
    for name in qualname.split("."):
        # Straight from the namespace, since a lazy module imports when it is asked.
        if issubclass(type(found), types.ModuleType):
            found = object.__getattribute__(found, "__dict__").get(name)
        else:
            found = vars(found).get(name) if issubclass(type(found), type) else None
    return found if issubclass(type(found), type) else None


def resolve(module: str, qualname: str, form: str, fields: list[str]) -> type | None:
    """The class that was saved so, or None if a stand-in must do."""
    cls = find(module, qualname)
    if cls is not None and form_of(cls) != (form, fields):
        raise Refusal(
            f"the class {module}.{qualname} had the fields {fields}, but here has "
            f"{form_of(cls)[1]}. Capture and save the graph again."
        )
    if cls is None and form == "other":
        raise Refusal(f"it names the class {module}.{qualname}. Import {module} before loading it.")
    return cls


def stand_in(module: str, qualname: str, form: str, fields: list[str]) -> type:
    name = qualname.rpartition(".")[2]
    if not all(map(_is_safe_name, (name, *fields))):
        raise damaged("a class has a bad name, or bad fields")
    if form == "namedtuple":
        base: type = _namedtuple(name, fields, rename=True)
    elif form == "dataclass":
        base = dataclasses.make_dataclass(name, [(field, object) for field in fields])
    else:
        raise damaged("a class is of no known sort")
    return StandIn(name, (base,), {"__module__": module, "__qualname__": qualname, "__slots__": ()})


def _is_safe_name(name: Any) -> bool:
    return type(name) is str and name.isidentifier() and not name.startswith("__")


def check_result(tree: Tree) -> None:
    """Refuses a container that a run could not build from a file's word alone."""
    kind, keys = tree.kind, tree.keys
    form, fields = form_of(kind)
    if kind in SEQUENCES or form == "namedtuple":
        fits = keys is None and (form == "other" or len(fields) == len(tree.children))
    elif kind is types.SimpleNamespace or form == "dataclass":
        fits = keys is not None and all(type(k) is str and not k.startswith("__") for k in keys)
    else:
        fits = keys is not None and kind in MAPPINGS
    is_bounded = kind is collections.deque and type(tree.factory) is int and tree.factory >= 0
    if not fits or not (is_bounded or any(tree.factory is factory for factory in FACTORIES)):
        raise Refusal(f"a {kind.__qualname__}, which a saved graph cannot build")
