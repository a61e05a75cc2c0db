"""The names of the base types, and what to suggest for a name that is none of them."""

from __future__ import annotations

from typing import Final

from opreg._schema.model import Type

BASE_TYPES: Final = {
    name: Type(name)
    for name in (
        *("Tensor", "int", "SymInt", "float", "bool", "SymBool", "complex", "str", "Scalar"),
        *("ScalarType", "Device", "DeviceIndex", "Layout", "MemoryFormat", "Generator"),
        *("Stream", "Storage", "QScheme", "Any"),
    )
}

# How C++ and Python spell each type, in lower case.
_SPELLINGS: Final = {
    "float": "double symfloat float32 float64",
    "int": "int64_t int32_t size_t int64 int32 long integer",
    "str": "string string_view",
    "bool": "boolean",
    "Tensor": "ndarray array",
    "Tensor[]": "tensorlist",
    "int[]": "intarrayref",
    "SymInt[]": "symintarrayref",
    "ScalarType": "dtype",
    "Scalar": "number",
}
_FORMS: Final = {
    "optional": "An optional type is written `T?`, as in `Tensor?`.",
    "list": "A list type is written `T[]`, as in `int[]`.",
    "vector": "A list type is written `T[]`, as in `int[]`.",
    "sequence": "A list type is written `T[]`, as in `int[]`.",
    "tuple": "A tuple type is written `(T, U)`.",
    "dict": "A dict type is written `Dict(str, T)`.",
    "const": "Leave out `const`: an argument is written only if it is marked, as in `Tensor(a!)`.",
    "void": "An op that returns nothing ends in `-> ()`.",
    "none": "An op that returns nothing ends in `-> ()`, and an optional type is written `T?`.",
}
_ARRAY_MODULES: Final = ("torch", "np", "numpy", "opreg")


def _respell(name: str) -> str | None:
    table = {base.lower(): base for base in BASE_TYPES}
    table |= {wrong: right for right, wrongs in _SPELLINGS.items() for wrong in wrongs.split()}
    return table.get(name.lower())


def is_misspelt_base(dotted_name: str) -> bool:
    """Whether a name such as `torch.Tensor` means a base type, and must not pass as opaque."""
    module, _, name = dotted_name.rpartition(".")
    return module in _ARRAY_MODULES and _respell(name) is not None


def suggest_type(name: str) -> str:
    """The cure for an unknown type."""
    import difflib  # Slow to import, and only errors need it.

    name = name.replace("::", ".").rpartition(".")[2]
    if name.lower() in _FORMS:
        return _FORMS[name.lower()]
    if right := _respell(name):
        return f"Write `{right}`."
    if close := difflib.get_close_matches(name, BASE_TYPES, n=1):
        return f"Did you mean `{close[0]}`?"
    return f"The type comes before the name, and is one of: {', '.join(BASE_TYPES)}."
