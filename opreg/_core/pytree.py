"""Pytrees: nests of containers, flattened into leaves and a `Tree` (JAX's treedef)."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from opreg._errors import CallError

_MAX_DEPTH = 100
# The `factory` of a list, tuple or dict with attributes. Its items are the child with the key "".
_WITH_ATTRIBUTES = "attributes"


class Tree(NamedTuple):
    """The structure of one container. That of a pytree leaf is None."""

    kind: type
    keys: tuple[Any, ...] | None  # Of a dict, or the attributes of a record.
    children: tuple[Tree | None, ...]
    factory: Any = None  # Of a defaultdict, or the `maxlen` of a deque.


def flatten(
    value: Any, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[Any], Tree | None]:
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves, 0, is_leaf)


def _flatten(value: Any, leaves: list[Any], depth: int, is_leaf: Any) -> Tree | None:
    parts = _parts(value)
    if parts is None or (is_leaf is not None and is_leaf(value)):
        leaves.append(value)
        return None
    if depth > _MAX_DEPTH:
        raise CallError(f"containers nest more than {_MAX_DEPTH} deep, or contain themselves")
    keys, items, factory = parts
    children = tuple([_flatten(item, leaves, depth + 1, is_leaf) for item in items])
    return Tree(type(value), keys, children, factory)


def _parts(value: Any) -> tuple[tuple[Any, ...] | None, Any, Any] | None:
    """A container's keys, items and factory. None for a leaf."""
    kind = type(value)
    if kind is tuple or kind is list or kind is collections.deque:
        return None, value, getattr(value, "maxlen", None)
    if kind is dict:
        return tuple(value), value.values(), None
    is_record = kind is SimpleNamespace or hasattr(kind, "__dataclass_fields__")
    if not issubclass(kind, (dict, tuple, list)):
        if not is_record:
            return None
        names = {**getattr(kind, "__dataclass_fields__", {}), **getattr(value, "__dict__", {})}
        keys = tuple(name for name in names if hasattr(value, name))
        return keys, [getattr(value, name) for name in keys], None
    if not is_record and (attributes := _attributes(value)):
        if issubclass(kind, collections.defaultdict):
            attributes["default_factory"] = value.default_factory
        items = dict(value.items()) if issubclass(kind, dict) else list(value)
        return ("", *attributes), [items, *attributes.values()], _WITH_ATTRIBUTES
    if not issubclass(kind, dict):
        return None, value, None
    has_factory = issubclass(kind, collections.defaultdict)
    return tuple(value), value.values(), value.default_factory if has_factory else None


def _attributes(value: Any) -> dict[str, Any]:
    """The entries of its `__dict__` and its slots. Empty for a dict that is its own `__dict__`."""
    state: Any = object.__getstate__(value)
    own, slots = state if type(state) is tuple else (state, {})
    return {} if getattr(value, "__dict__", None) is value else {**(own or {}), **slots}


def _base_of(kind: type) -> Any:
    bases = (collections.OrderedDict, dict, list, collections.deque)
    return next((base for base in bases if issubclass(kind, base)), None)


def contents_of(container: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Its items and its attributes as they are now, for `set_contents`."""
    base = _base_of(type(container))
    items = () if base is None else getattr(base, "items", base.__iter__)(container)
    return tuple(items), tuple(_attributes(container).items())


def set_contents(container: Any, contents: tuple[tuple[Any, ...], tuple[Any, ...]]) -> None:
    if (base := _base_of(type(container))) is not None:
        base.clear(container)
        (base.update if issubclass(base, dict) else base.extend)(container, contents[0])
    for name in _attributes(container).keys() - dict(contents[1]):
        object.__delattr__(container, name)
    for name, item in contents[1]:
        object.__setattr__(container, name, item)


def container_pairs(a: Any, b: Any) -> Iterator[tuple[Any, Any]]:
    """The containers of two nests of one structure, each before those in it."""
    ours, theirs = _parts(a), _parts(b)
    if ours is not None and theirs is not None:
        yield a, b
        for pair in zip(ours[1], theirs[1], strict=False):
            yield from container_pairs(*pair)


def unflatten(tree: Tree | None, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    kind, keys = tree.kind, tree.keys
    items = [next(leaves) if c is None else unflatten(c, leaves) for c in tree.children]
    if tree.factory == _WITH_ATTRIBUTES and keys is not None:
        is_tuple, own = issubclass(kind, tuple), items[0]
        made = tuple.__new__(kind, own) if is_tuple else _base_of(kind).__new__(kind)
        attributes = tuple(zip(keys[1:], items[1:], strict=True))
        set_contents(made, (tuple(own.items() if type(own) is dict else own), attributes))
        return made
    if kind is collections.deque:
        return kind(items, tree.factory)
    if keys is None:
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    entries = dict(zip(keys, items, strict=True))
    if kind is dict:
        return entries
    if issubclass(kind, collections.defaultdict):
        return kind(tree.factory, entries)
    if issubclass(kind, dict) and not hasattr(kind, "__dataclass_fields__"):
        return kind(entries)
    # No __init__, which may check or compute: the fields are those of a finished record.
    record = kind.__new__(kind)
    for name, item in entries.items():
        object.__setattr__(record, name, item)
        if isinstance(record, dict):  # Both at once, as the outputs of transformers are.
            record[name] = item
    return record


def key_types(tree: Tree | None) -> list[type]:
    """The types of the keys that are not str. Equal trees can differ in them, as 2 and 2.0 do."""
    if tree is None:
        return []
    own = [type(part) for key in tree.keys or () for part in flatten(key)[0]]
    return [c for c in own if c is not str] + [c for each in tree.children for c in key_types(each)]


def leaf_names(tree: Tree | None, name: str) -> list[str]:
    """How a user would reach each leaf, starting from a variable called `name`."""
    if tree is None:
        return [name]
    is_record = not issubclass(tree.kind, dict) or tree.factory == _WITH_ATTRIBUTES
    if tree.keys is not None and is_record:
        parts = [f".{key}" if key else "" for key in tree.keys]
    elif hasattr(tree.kind, "_fields"):
        parts = [f".{field}" for field in tree.kind._fields]
    else:
        parts = [f"[{key!r}]" for key in tree.keys or range(len(tree.children))]
    pairs = zip(parts, tree.children, strict=True)
    return [leaf for part, child in pairs for leaf in leaf_names(child, name + part)]


def sketch(tree: Tree | None) -> str:
    """The structure as text, with `_` for each leaf."""
    if tree is None:
        return "_"
    items = [sketch(child) for child in tree.children]
    if tree.keys is not None:
        items = [f"{key!r}: {item}" for key, item in zip(tree.keys, items, strict=True)]
    text = ", ".join(items)
    brackets: dict[type, str] = {tuple: f"({text})", list: f"[{text}]", dict: f"{{{text}}}"}
    return brackets.get(tree.kind) or f"{tree.kind.__name__}({text})"
