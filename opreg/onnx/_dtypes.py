"""The dtypes that ONNX has, and the one in which each of its operators does the work."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeAlias

import numpy as np
import onnx

from opreg._ops.pointwise import kind

# The first opset with BitCast, without which the sign of a zero or a NaN cannot be read.
OPSET = 26
IR_VERSION = 13

DType: TypeAlias = np.dtype[Any]

BOOL, UINT8, INT64, UINT64 = map(np.dtype, ("bool", "uint8", "int64", "uint64"))
FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")

_NAMES = {
    "bool": "BOOL",
    **{f"{sign}int{n}": f"{sign.upper()}INT{n}" for sign in ("", "u") for n in (8, 16, 32, 64)},
    "float16": "FLOAT16",
    "float32": "FLOAT",
    "float64": "DOUBLE",
    "bfloat16": "BFLOAT16",
    "float8_e4m3fn": "FLOAT8E4M3FN",
    "float8_e4m3fnuz": "FLOAT8E4M3FNUZ",
    "float8_e5m2": "FLOAT8E5M2",
    "float8_e5m2fnuz": "FLOAT8E5M2FNUZ",
}

# What ONNX allows but onnxruntime has no kernel for, where a wider dtype gives the same result.
_UNORDERED = ("int16", "uint16", "uint32")
_NO_KERNEL = {
    "Where": ("bool", "int16", "uint16", "uint64"),
    "NonZero": ("int8", *_UNORDERED),
    "CumSum": ("uint32", "uint64"),
    "ScatterElements": ("float16", "bfloat16"),
    **dict.fromkeys(("Max", "Min", "Clip"), ("int16", "uint16")),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), ("bool", *_UNORDERED)),
    **dict.fromkeys(("ArgMax", "ArgMin", "TopK"), _UNORDERED),
}


class Inexpressible(Exception):
    """ONNX has no form for something. The message completes a sentence about the culprit."""


def code_of(dtype: DType) -> int:
    """ONNX's number for a dtype."""
    if dtype.name not in _NAMES or not dtype.isnative:
        cure = "Keep its real and imaginary parts apart" if dtype.kind == "c" else "Use astype"
        raise Inexpressible(f"needs the dtype {dtype}, which ONNX cannot compute with. {cure}.")
    return int(getattr(onnx.TensorProto, _NAMES[dtype.name]))


@cache
def schema_of(operator: str) -> Any:
    return onnx.defs.get_schema(operator, OPSET)


def main_input(operator: str) -> int:
    """The position of the input whose dtype chooses the kernel."""
    return 1 if operator == "Where" else 0


@cache
def working_dtype(operator: str, dtype: DType) -> DType:
    """`dtype`, or the narrowest that the operator takes and that holds all of its values.

    A uint64 may become an int64, for an operator that wraps around and does not compare.
    """
    allowed = schema_of(operator).inputs[main_input(operator)].types
    wider = ["float32"] if kind(dtype) == "f" else ["uint8", "int32", "int64"]
    for each in (dtype, *[np.dtype(name) for name in wider]):
        fits = each is dtype or np.can_cast(dtype, each) or (dtype, each) == (UINT64, INT64)
        takes = f"tensor({_NAMES[each.name].lower()})" in allowed
        if fits and takes and each.name not in _NO_KERNEL.get(operator, ()):
            return each
    raise Inexpressible(f"needs the operator {operator} in {dtype}, which ONNX lacks. Use astype.")
