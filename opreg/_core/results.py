"""Brings bare arrays, and what Abstract and Composite impls return, into the form of Tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg._core import hooks
from opreg._core.describe import describe
from opreg._core.device import Device, device_of_buffer
from opreg._core.schema_info import SchemaInfo
from opreg._core.tensor import Tensor, wrap
from opreg._core.values import describe as describe_value
from opreg._core.values import wrap_typed as wrap_typed
from opreg._core.wrong_arrays import bridge_for, returned_torch
from opreg._errors import CallError, ResultError
from opreg._symbolic import SymBool, SymFloat, SymInt

if TYPE_CHECKING:
    from opreg._core.impls import Impl
    from opreg._core.op import Op
    from opreg._schema import Schema, Type

_INTS = (int, np.integer, SymInt)
_FLOATS = (*_INTS, float, np.floating, SymFloat)
_BOOLS = (bool, np.bool_, SymBool)
_NUMBERS = (*_FLOATS, *_BOOLS, complex, np.complexfloating)
# The Python values of each type, and the function that converts a NumPy scalar to one.
_VALUES: dict[str, tuple[tuple[type, ...], Any]] = {
    "int": (_INTS, int),
    "SymInt": (_INTS, int),
    "float": (_FLOATS, float),
    "bool": (_BOOLS, bool),
    "SymBool": (_BOOLS, bool),
    "Scalar": (_NUMBERS, np.generic.item),
    "complex": (_NUMBERS, complex),
    "str": ((str,), str),
}


# What a subclass may define and still compute as an ndarray does.
_HARMLESS = frozenset(
    f"__{name}__"
    for name in (
        *("new", "init", "init_subclass", "class_getitem", "doc", "module", "hash", "repr", "str"),
        *("format", "reduce", "reduce_ex", "getstate", "setstate", "array_finalize"),
        *("array_priority", "dict", "weakref", "slots", "annotations"),
    )
)


def overrides_ndarray(value: Any) -> bool:
    """Whether it is of a subclass of ndarray that changes how arrays compute, as a mask does."""
    if not isinstance(value, np.ndarray) or type(value).__module__ == "opreg":
        return False
    return any(
        name not in _HARMLESS and hasattr(np.ndarray, name)
        for cls in type(value).__mro__
        if cls not in (np.ndarray, np.memmap, object)
        for name in vars(cls)
    )


def subclass_refusal(who: str, value: Any) -> str:
    """The refusal of an array that `overrides_ndarray`."""
    return (
        f"{who} is a {type(value).__name__}, which does not behave as a plain array, and a Tensor "
        "would lose that. If the elements are all that is wanted, pass np.asarray(x)."
    )


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in the machine's byte order, which is that of all that NumPy computes."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def wrap_bare(value: Any) -> Tensor:
    """A Tensor as it is, or a wrapper, for one call, of a bare array or a NumPy scalar."""
    if type(value) is Tensor:
        return value
    if type(value) is np.ndarray:
        tensor = wrap(value)
    elif isinstance(value, (np.ndarray, np.generic)):
        tensor = wrap(np.asarray(value))
        tensor._scalar = isinstance(value, np.generic)
    elif isinstance(value, Tensor):
        return hooks.tensor_behind(value)
    elif cure := bridge_for(value):
        raise CallError(f"expected an array or a Tensor, but got {describe_value(value)}. {cure}")
    elif (device := device_of_buffer(value)) is not None:
        tensor = wrap(value, device)
    else:
        raise CallError(f"expected an array or a Tensor, but got {type(value).__name__}")
    tensor._bare = True
    return tensor


class Misfit(Exception):
    """A result is not of its declared type."""


Fit = Callable[[Any, str], Any]  # Takes a value and the name of its base type.


def conform(op: Op, info: SchemaInfo, key: str, result: Any) -> list[Any]:
    """What the impl for `key` returned, checked against the schema: one entry for each return."""
    try:
        return fit_results(op.schema, result, fit_value)
    except Misfit:
        impl: Any = op._impl(key)
        raise misfit_error(op, impl, result, returned_torch(result)) from None


def misfit_error(op: Op, impl: Impl, result: Any, cure: str) -> ResultError:
    wanted = ", ".join(str(r.type) for r in op.schema.returns)
    return ResultError(
        f"{op.name}: the schema returns ({wanted}), but the {impl.key} impl at {impl.location} "
        f"returned {summarize(result)}{f'. {cure}' * bool(cure)}"
    )


def fit_results(schema: Schema, result: Any, fit: Fit) -> list[Any]:
    if schema.is_varret:
        return [result]
    returns = schema.returns
    if not returns:
        if result is not None and not (isinstance(result, tuple) and not result):
            raise Misfit
        return []
    if len(returns) == 1:
        return [_fit(result, returns[0].type, fit)]
    if not isinstance(result, (tuple, list)) or len(result) != len(returns):
        raise Misfit
    return [_fit(value, r.type, fit) for value, r in zip(result, returns, strict=True)]


def _fit(value: Any, type: Type, fit: Fit) -> Any:
    kind = type.kind
    if kind == "Optional":
        return None if value is None else _fit(value, type.elements[0], fit)
    if kind in ("List", "Tuple"):
        if not isinstance(value, (list, tuple)):
            raise Misfit
        if kind == "List":
            return [_fit(v, type.elements[0], fit) for v in value]
        if len(value) != len(type.elements):
            raise Misfit
        return tuple(_fit(v, t, fit) for v, t in zip(value, type.elements, strict=True))
    if kind == "Dict":
        if not isinstance(value, dict):
            raise Misfit
        return {key: _fit(v, type.elements[1], fit) for key, v in value.items()}
    return fit(value, kind)


def fit_value(value: Any, kind: str) -> Any:
    if kind == "Tensor":
        try:
            return wrap_bare(value)
        except CallError:
            raise Misfit from None
    if kind not in _VALUES:
        return value
    accepted, convert = _VALUES[kind]
    if isinstance(value, Tensor) and not value.shape:
        value = value.item()
    if not isinstance(value, accepted):
        raise Misfit
    return convert(value) if isinstance(value, np.generic) else value


def summarize(value: Any) -> str:
    """One short line about a value, without any array's data."""
    if isinstance(value, (tuple, list)):
        items = [summarize(v) for v in value[:8]] + ["..."] * (len(value) > 8)
        return f"({', '.join(items)})" if isinstance(value, tuple) else f"[{', '.join(items)}]"
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return describe(value)
    return "None" if value is None else type(value).__name__


def wrap_result(buffer: Any, device: Device) -> Tensor:
    if isinstance(buffer, (np.ndarray, np.generic)):
        return wrap(np.asarray(buffer))
    return wrap(buffer, device)


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, (Tensor, np.ndarray)):
        return True
    if isinstance(leaf, np.generic):
        return leaf.dtype.kind not in "SUO"
    return not isinstance(leaf, (int, float, str)) and device_of_buffer(leaf) is not None
