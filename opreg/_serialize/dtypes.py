"""A dtype as JSON. None that holds pointers has a form, so no bytes of a file become one."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from opreg._serialize.container import Refusal, damaged

MAX_ITEMSIZE = 1 << 16
_NUMPY = re.compile(r"[<>|]([biufcSUV]\d{1,5}|[mM]8(\[\d{0,9}[A-Za-z]{1,2}\])?)(/\d+)?", re.ASCII)
_EXTENDED = re.compile(r"(bfloat|float|u?int|b?complex)\d+(_\w+)?", re.ASCII)


def encode(dtype: np.dtype[Any]) -> Any:
    if not dtype.hasobject and dtype.itemsize <= MAX_ITEMSIZE:
        if dtype.fields is not None and len(dtype.fields) == len(dtype.names or ()):
            fields = [[name, encode(field[0]), field[1]] for name, field in dtype.fields.items()]
            return {"fields": fields, "itemsize": dtype.itemsize}
        if dtype.subdtype is not None:
            return {"base": encode(dtype.base), "shape": list(dtype.shape)}
        if dtype.type.__module__ == "ml_dtypes" and dtype.isnative:
            return dtype.name
        if _NUMPY.fullmatch(dtype.str) and np.dtype(dtype.str) == dtype:
            return _spelled(dtype)
    raise Refusal(f"the dtype {dtype}")


def _spelled(dtype: np.dtype[Any]) -> str:
    # Machines lay out a long double of one size in several ways, which its precision tells apart.
    is_long = dtype.kind in "fc" and np.finfo(dtype).bits > 64
    return f"{dtype.str}/{np.finfo(dtype).nmant}" if is_long else dtype.str


def decode(data: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any]
    match data:
        case str() if _NUMPY.fullmatch(data):
            dtype = np.dtype(data.partition("/")[0])
            if _spelled(dtype) != data:
                raise Refusal(f"it holds the dtype {data}, which this machine lacks.")
        case str() if _EXTENDED.fullmatch(data):
            import ml_dtypes

            if not isinstance(kind := vars(ml_dtypes).get(data), type):
                raise Refusal(f"it holds the dtype {data[:40]}. Upgrade ml_dtypes, which lacks it.")
            dtype = np.dtype(kind)
        case {"fields": list(fields), "itemsize": int(itemsize)}:
            dtype = np.dtype(
                {
                    "names": [name for name, _, _ in fields],
                    "formats": [decode(part) for _, part, _ in fields],
                    "offsets": [offset for _, _, offset in fields],
                    "itemsize": itemsize,
                }
            )
        case {"base": base, "shape": list(shape)}:
            dtype = np.dtype((decode(base), tuple(shape)))
        case _:
            raise damaged("a dtype is unknown")
    if not 0 <= dtype.itemsize <= MAX_ITEMSIZE:
        raise damaged(f"a dtype has more than {MAX_ITEMSIZE} bytes")
    return dtype
