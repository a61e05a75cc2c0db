"""Nests of containers, taken apart into leaves and a structure that builds them again."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from opreg._errors import CallError

_MAX_DEPTH = 100


class Tree(NamedTuple):
    """One container. A leaf's structure is None."""

    kind: type
    keys: tuple[Any, ...] | None  # Of a dict, or the attributes of a record.
    children: tuple[Tree | None, ...]
    factory: Any = None  # Of a defaultdict.


def flatten(value: Any) -> tuple[list[Any], Tree | None]:
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves, 0)


def _flatten(value: Any, leaves: list[Any], depth: int) -> Tree | None:
    kind = type(value)
    keys: tuple[Any, ...] | None = None
    if kind is tuple or kind is list or kind is collections.deque:
        items = value
    elif isinstance(value, dict):
        keys, items = tuple(value), value.values()
    elif isinstance(value, (tuple, list)):
        items = value
    elif kind is SimpleNamespace or hasattr(kind, "__dataclass_fields__"):
        names = {**getattr(kind, "__dataclass_fields__", {}), **getattr(value, "__dict__", {})}
        keys = tuple(name for name in names if hasattr(value, name))
        items = [getattr(value, name) for name in keys]
    else:
        leaves.append(value)
        return None
    if depth > _MAX_DEPTH:
        raise CallError(f"containers nest more than {_MAX_DEPTH} deep, or contain themselves")
    children = tuple([_flatten(item, leaves, depth + 1) for item in items])
    return Tree(kind, keys, children, getattr(value, "default_factory", None) if keys else None)


def unflatten(tree: Tree | None, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    kind, keys = tree.kind, tree.keys
    items = [next(leaves) if c is None else unflatten(c, leaves) for c in tree.children]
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


def leaf_names(tree: Tree | None, name: str) -> list[str]:
    """How a user would reach each leaf, starting from a variable called `name`."""
    if tree is None:
        return [name]
    if tree.keys is not None and not issubclass(tree.kind, dict):
        parts = [f".{key}" for key in tree.keys]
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
