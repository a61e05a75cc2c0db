"""Plain data as JSON. None, bools, most numbers, strings and lists are themselves.

All else is an object with one key, its tag. See docs/graph-files.md.
"""

from __future__ import annotations

import enum
import math
import struct
from typing import Any

import numpy as np

from opreg._core import Op
from opreg._core.memory.views import Step
from opreg._ir.nodes import Value
from opreg._serialize import classes
from opreg._serialize.container import Refusal, damaged

MAX_DEPTH = 110  # Arguments nest 100 deep at most.
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_SPANS: dict[str, type] = {"slice": slice, "range": range}


class Encoder:
    def refer(self, item: Any) -> int:
        """The index in the manifest's table of something that is no plain data."""
        raise NotImplementedError

    def refer_to_op(self, op: Op) -> int:
        raise NotImplementedError

    def value(self, value: Value) -> Any:
        raise NotImplementedError

    def encode(self, item: Any, depth: int = 0) -> Any:
        kind = type(item)
        if kind is Value:
            return self.value(item)
        if item is None or kind is bool or kind is str:
            return item
        if kind is int:
            return item if item.bit_length() <= 64 else {"int": hex(item)}
        if kind is float:
            return item if math.isfinite(item) else {"float": struct.pack(">d", item).hex()}
        if depth > MAX_DEPTH:
            raise Refusal(f"containers that nest more than {MAX_DEPTH} deep")
        if kind is list:
            return self._all(item, depth)
        return self._tagged(item, kind, depth)

    def _all(self, items: Any, depth: int) -> list[Any]:
        return [self.encode(item, depth + 1) for item in items]

    def _tagged(self, item: Any, kind: type, depth: int) -> dict[str, Any]:
        if kind is tuple:
            return {"tuple": self._all(item, depth)}
        if item is Ellipsis:
            return {"ellipsis": []}
        if kind is slice or kind is range:
            return {kind.__name__: self._all((item.start, item.stop, item.step), depth)}
        if kind is Step:
            return {"step": [self.refer_to_op(item.op), *self._all(item.args, depth)]}
        if kind is set or kind is frozenset:
            return {kind.__name__: sorted(self._all(item, depth), key=str)}
        if kind is dict:
            return {"dict": [self._all(pair, depth) for pair in item.items()]}
        if kind is complex:
            return {"complex": self._all((item.real, item.imag), depth)}
        if kind is bytes:
            return {"bytes": item.hex()}
        if isinstance(item, np.generic):
            return {"scalar": [self.refer(item.dtype), item.tobytes()[: item.itemsize].hex()]}
        if isinstance(item, enum.Enum) and kind.__members__.get(item.name) is item:  # type: ignore[attr-defined]
            return {"enum": [self.refer(kind), item.name]}
        if classes.form_of(kind)[0] == "namedtuple":
            return {"namedtuple": [self.refer(kind), *self._all(item, depth)]}
        return {"ref": self.refer(item)}


class Decoder:
    referable: tuple[str, ...]  # The kinds of entries that a "ref" may name.

    def entry(self, index: Any, *kinds: str) -> Any:
        """An earlier entry of the manifest's table, which must be of one of these kinds."""
        raise NotImplementedError

    def indexed(self, tag: str, index: int) -> Any:
        if tag != "ref":
            raise damaged(f"the tag {tag[:40]!r} is unknown, or out of place")
        return self.entry(index, *self.referable)

    def decode(self, data: Any, depth: int = 0) -> Any:
        kind = type(data)
        if kind is not list and kind is not dict:
            return data
        if depth > MAX_DEPTH + 1:
            raise damaged(f"containers nest more than {MAX_DEPTH} deep")
        if kind is list:
            return self._all(data, depth)
        if len(data) != 1:
            raise damaged("a tagged value does not have one tag")
        [(tag, content)] = data.items()
        if type(content) is int:
            return self.indexed(tag, content)
        return self._untagged(tag, content, depth)

    def _all(self, items: list[Any], depth: int) -> list[Any]:
        return [self.decode(item, depth + 1) for item in items]

    def _untagged(self, tag: str, content: Any, depth: int) -> Any:
        match tag, content:
            case "tuple" | "set" | "frozenset", list():
                return _COLLECTIONS[tag](self._all(content, depth))
            case "ellipsis", []:
                return ...
            case "slice" | "range", [_, _, _]:
                return _SPANS[tag](*self._all(content, depth))
            case "step", [op, *args]:
                return Step(self.entry(op, "op"), tuple(self._all(args, depth)))
            case "dict", list() if all(type(pair) is list for pair in content):
                return dict(self._all(pair, depth) for pair in content)
            case "int", str():
                return int(content, 16)
            case "float", str() if len(content) == 16:
                return struct.unpack(">d", bytes.fromhex(content))[0]
            case "complex", [_, _]:
                return complex(*self._all(content, depth))
            case "bytes", str():
                return bytes.fromhex(content)
            case "scalar", [dtype, str(text)]:
                return np.ndarray((), self.entry(dtype, "dtype"), bytes.fromhex(text))[()]
            case "enum", [cls, str(name)]:
                return _member(self.entry(cls, "class", "object"), name)
            case "namedtuple", [cls, *items]:
                return _named_tuple(self.entry(cls, "class", "object"), self._all(items, depth))
        raise damaged(f"the tag {tag[:40]!r} is unknown, or has the wrong content")


def fields(data: Any, *types: Any) -> list[Any]:
    """`data`, which must be a list of items of just these types. `object` stands for any."""
    if type(data) is not list or len(data) != len(types):
        raise ValueError(f"a list of {len(types)} items is missing")
    for item, wanted in zip(data, types, strict=True):
        kind = type(item)
        fits = kind in wanted if type(wanted) is tuple else kind is wanted or wanted is object
        if not fits:
            raise ValueError(f"a {kind.__name__} is out of place")
    return data


def _member(cls: type, name: str) -> Any:
    if not issubclass(cls, enum.Enum) or name not in cls.__members__:
        raise Refusal(
            f"it names {cls.__qualname__}.{name[:40]}, which is no member of an enum here."
        )
    return cls[name]


def _named_tuple(cls: type, items: list[Any]) -> Any:
    form, fields = classes.form_of(cls)
    if form != "namedtuple" or len(fields) != len(items):
        raise damaged("a named tuple does not fit its class")
    return tuple.__new__(cls, items)


# From a node's grad mode to its `no_grad` in a file, and back.
NO_GRAD = {True: False, False: True, None: None}
