"""Which defaults fit which types, and the value that a kernel gets for each."""

from __future__ import annotations

from typing import Any, Final

import numpy as np

from opreg._schema.lexer import shorten
from opreg._schema.model import Argument, NamedDefault, Type, item_type, without_optional

# Each of PyTorch's enums: the names, by the integer code that its printed schemas show.
_DTYPES: Final = {
    **dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32"])),
    **{7: "float64", 9: "complex64", 10: "complex128", 11: "bool", 15: "bfloat16"},
    **{23: "float8_e5m2", 24: "float8_e4m3fn", 25: "float8_e5m2fnuz", 26: "float8_e4m3fnuz"},
    **{27: "uint16", 28: "uint32", 29: "uint64", 44: "float8_e8m0fnu"},
}
_LAYOUTS: Final = dict(enumerate(["strided", "sparse_coo", "sparse_csr"]))
_FORMATS: Final = dict(
    enumerate(["contiguous_format", "preserve_format", "channels_last", "channels_last_3d"])
)
_CODES: Final = {"ScalarType": _DTYPES, "Layout": _LAYOUTS, "MemoryFormat": _FORMATS}

# These follow PyTorch, not NumPy: `float` is 32 bits wide and so is `int`.
_DTYPE_ALIASES: Final = {
    **{"short": "int16", "int": "int32", "long": "int64", "half": "float16", "float": "float32"},
    **{"double": "float64", "complex": "complex64", "cfloat": "complex64", "cdouble": "complex128"},
}
_REDUCTIONS: Final = {"Mean": 1, "Sum": 2}
_NAMES: Final = {
    "int": {*_REDUCTIONS},
    "SymInt": {*_REDUCTIONS},
    "ScalarType": {*_DTYPES.values(), *_DTYPE_ALIASES},
    "Layout": {*_LAYOUTS.values()},
    "MemoryFormat": {*_FORMATS.values()},
}
_LITERALS: Final[dict[str, tuple[type, ...]]] = {
    **dict.fromkeys(["int", "SymInt", "DeviceIndex", "QScheme"], (int,)),
    **dict.fromkeys(["bool", "SymBool"], (bool,)),
    **dict.fromkeys(["str", "Device"], (str,)),
    "float": (int, float),
    "complex": (int, float, complex),
    "Scalar": (bool, int, float, complex),
    "Any": (bool, int, float, complex, str, type(None)),
}
_EXAMPLES: Final = {
    **dict.fromkeys(["int", "SymInt", "DeviceIndex", "QScheme"], "an integer"),
    **dict.fromkeys(["bool", "SymBool"], "True or False"),
    **dict.fromkeys(["float", "complex", "Scalar"], "a number"),
    "str": "a string in quotes",
    "Device": 'a string such as "cpu"',
    "ScalarType": "a name such as float32 or long",
    "Layout": "a name such as strided",
    "MemoryFormat": "a name such as contiguous_format",
    "Any": "None, True, False, a number, a string or a list",
    "Tuple": "one value for each of its types, in brackets",
}


def fits(literal: object, wanted: Type) -> bool:
    """Whether a default, as `read_literal` gives it, is a value of this type."""
    kind = wanted.kind
    if kind == "Optional":
        return literal is None or fits(literal, wanted.elements[0])
    if isinstance(literal, tuple):
        if kind in ("List", "Any") or (kind == "Tuple" and len(literal) == len(wanted.elements)):
            return all(fits(item, item_type(wanted, i)) for i, item in enumerate(literal))
        return False
    if wanted.size is not None:
        element = wanted.elements[0]
        return isinstance(literal, int | float) and not element.elements and fits(literal, element)
    if isinstance(literal, NamedDefault):
        return literal in _NAMES.get(kind, ())
    if kind in _CODES:
        return type(literal) is int and literal in _CODES[kind]
    return type(literal) in _LITERALS.get(kind, ())


def suggest_default(literal: object, wanted: Type) -> str:
    """The cure for a default that does not fit."""
    if literal is None:
        return f"To allow None, make the type optional: `{shorten(str(wanted))}?`."
    inner = without_optional(wanted)
    if inner.kind == "List":
        return f"Give a list of {shorten(str(inner.elements[0]))}, in square brackets."
    if inner.kind in _EXAMPLES:
        return f"Give {_EXAMPLES[inner.kind]}."
    return f"The only default for this type is None, on `{shorten(str(inner))}?`."


def call_default(argument: Argument) -> object:
    """The value that a kernel gets when the caller leaves this argument out.

    A list is a new one each time. A `Device`, `Layout` or `MemoryFormat` is a string.
    """
    return _convert(argument.default, argument.type)


def _convert(value: Any, wanted: Type) -> object:
    if value is None:
        return None
    if isinstance(value, list | tuple):
        return type(value)(_convert(item, item_type(wanted, i)) for i, item in enumerate(value))
    kind = without_optional(wanted).kind
    if kind in _CODES:
        name = _CODES[kind][value] if isinstance(value, int) else str(value)
        return _dtype(name) if kind == "ScalarType" else name
    return _REDUCTIONS[value] if isinstance(value, NamedDefault) else value


def _dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # Slow to import, so only a schema that names its types pays.

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype(_DTYPE_ALIASES.get(name, name))
