"""An op's schema in the types that PyTorch's compilers carry. Dynamo traces these methods."""

from __future__ import annotations

import re
from typing import Any, Final

import numpy as np
import torch

from opreg._core import Device, Op
from opreg._core.abstract_eval import as_dtype
from opreg._core.schema_info import info_of
from opreg._errors import CallError, ConversionError, UnsupportedError
from opreg._schema import Argument, Type, call_default
from opreg._schema.model import without_optional
from opreg.torch._arrays import torch_dtype
from opreg.torch._packing import pack, unpack

_TENSORS: Final = ("Tensor", "Tensor?", "Tensor[]", "Tensor?[]")
# An `int` becomes a `SymInt`, or a size that is passed for one would be pinned.
_NUMBERS: Final = {
    **dict.fromkeys(("int", "SymInt", "DeviceIndex"), "SymInt"),
    **dict.fromkeys(("bool", "SymBool"), "bool"),
    **dict.fromkeys(("Scalar", "complex"), "Scalar"),
    "float": "float",
}
_RESULT_DTYPES: Final = {"SymInt": torch.int64, "bool": torch.bool, "float": torch.float64}


class Binder:
    """Puts a call's arguments in schema order."""

    def __init__(self, op: Op) -> None:
        arguments = op.schema.arguments
        self.name = op.name
        self.names = tuple(a.name for a in arguments)
        self.positional = sum(not a.kwarg_only for a in arguments)
        self.is_vararg = op.schema.is_vararg
        self.defaults = tuple(_default(a) for a in arguments)
        self.required = tuple(not a.has_default for a in arguments)
        self.tensor_at = info_of(op).tensor_at
        self.list_at = tuple(
            i for i in self.tensor_at if without_optional(arguments[i].type).kind == "List"
        )
        self.number_at = tuple(i for i, a in enumerate(arguments) if _base(a.type) in _NUMBERS)
        # Whether it writes and aliases nothing, and has only tensors, numbers and text.
        parts = (*arguments, *op.schema.returns)
        self.is_plain = (
            all(_base(part.type) in ("Tensor", "str", *_NUMBERS) for part in parts)
            and not any(part.aliases or part.is_mutable for part in parts)
            and not (self.is_vararg or op.schema.is_varret or op._original)
        )

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """None if the arguments do not fit."""
        if len(args) > self.positional and not self.is_vararg:
            return None
        values, used = list(args), 0
        for i in range(min(len(args), self.positional), len(self.names)):
            if self.names[i] in kwargs:
                values.append(kwargs[self.names[i]])
                used += 1
            elif self.required[i]:
                return None
            else:
                values.append(self.defaults[i])
        for i in self.list_at:
            if isinstance(values[i], (list, tuple)):  # Of any subclass.
                values[i] = list(values[i])
        for i in self.number_at:
            if not isinstance(values[i], (int, float)):
                values[i] = self._number(values[i])
        return values if used == len(kwargs) else None

    def _number(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._number(item) for item in value]
        if isinstance(value, np.ndarray) and torch.compiler.is_dynamo_compiling():
            return value.item()  # A NumPy scalar, as Dynamo sees it.
        if not isinstance(value, torch.Tensor):
            return value
        if value.ndim:
            raise CallError(f"{self.name}: only a 0-d tensor can stand for a number")
        if value.requires_grad and torch.is_grad_enabled():
            raise ConversionError(
                f"{self.name}: a tensor that needs a gradient was passed for a number, which has "
                "none. Declare that argument as Tensor, or detach() it."
            )
        return value.item()


def _default(argument: Argument) -> Any:
    default = call_default(argument) if argument.has_default else None
    return torch_dtype(default) if isinstance(default, np.dtype) else default


def _base(type: Type) -> str:
    return _base(type.elements[0]) if type.kind in ("Optional", "List") else type.kind


def _spelling(type: Type) -> str:
    return re.sub(r"\[\d+\]", "[]", str(type))


class Signature:
    """Raises UnsupportedError for a schema that no torch op can stand for."""

    def __init__(self, op: Op) -> None:
        schema, info = op.schema, info_of(op)
        if schema.is_vararg or schema.is_varret:
            raise _refusal(op, "its schema has `...`")
        if info.has_views:
            raise _refusal(op, "it returns a view, which PyTorch's compilers take for a copy")
        forms = [_argument_form(op, argument) for argument in schema.arguments]
        self.codecs = tuple(codec for _, codec in forms)
        self._arguments = [(type, a) for (type, _), a in zip(forms, schema.arguments, strict=True)]
        # For each return, the written argument that it is, or -1.
        self.sources = tuple(r.sources[0] if r.kind == "written" else -1 for r in info.returns)
        types = []
        for declared, role in zip(schema.returns, info.returns, strict=True):
            spelling = _spelling(declared.type)
            if role.kind != "written":
                types.append(_NUMBERS.get(spelling, spelling))
            elif [_spelling(info.types[i]).rstrip("?") for i in role.sources] != [
                spelling.rstrip("?")
            ]:
                raise _refusal(op, "its schema does not say which written tensor it returns")
        if others := [type for type in types if type not in (*_TENSORS, *_RESULT_DTYPES)]:
            raise _refusal(op, f"it returns a {others[0]}")
        # A number is returned as a 0-d tensor of this dtype.
        self.numbers = tuple(_RESULT_DTYPES.get(type) for type in types)
        self.returns = tuple("Tensor" if type in _RESULT_DTYPES else type for type in types)

    def arguments(self, writes: bool) -> str:
        def text(i: int, type: str, argument: Argument) -> str:
            marked = type.replace("Tensor", f"Tensor(a{i}!)")
            return f"{marked if writes and argument.is_mutable else type} {argument.name}"

        return ", ".join(text(i, *pair) for i, pair in enumerate(self._arguments))

    def encode(self, values: list[Any]) -> list[Any]:
        return [_encode(self.codecs[i], values[i]) for i in range(len(values))]

    def decode(self, args: Any) -> list[Any]:
        return [_decode(codec, value) for codec, value in zip(self.codecs, args, strict=True)]

    def finish(self, returned: Any, values: list[Any]) -> Any:
        """What the op returns, given what its torch op did."""
        outputs = [returned] if len(self.returns) == 1 else returned
        results, at = [], 0
        for source in self.sources:
            if source >= 0:
                results.append(values[source])
            else:
                results.append(outputs[at] if self.numbers[at] is None else outputs[at].item())
                at += 1
        return results[0] if len(results) == 1 else tuple(results) if results else None


def _refusal(op: Op, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{op.name} cannot be traced by PyTorch: {reason}. Call it outside the compiled or "
        "exported code, or change its schema."
    )


def _argument_form(op: Op, argument: Argument) -> tuple[str, str]:
    """The argument's type for PyTorch, and how a value is turned into one of that type."""
    spelling, base = _spelling(argument.type), _base(argument.type)
    suffix = spelling.removeprefix(base)
    if spelling in _TENSORS:
        return spelling, "same"
    if spelling == "Tensor[]?":
        return "Tensor?[]", "optional list"  # The dispatcher does not look into the former.
    if argument.type.holds_tensor:
        raise _refusal(op, f"its argument {argument.name!r} is a {spelling}")
    if base in ("ScalarType", "Device") and suffix in ("", "?"):
        return spelling, base
    type = _NUMBERS.get(base, base)
    if (base in _NUMBERS or base == "str") and suffix in ("", "?", "[]", "[]?"):
        return type + suffix, "same"
    return "str", "text"


def _encode(codec: str, value: Any) -> Any:
    if codec == "same":
        return value
    if codec == "optional list":
        return [None] if value is None else value
    return _encode_constant(codec, value)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _encode_constant(codec: str, value: Any) -> Any:
    if codec == "text":
        text, tensors, sizes = pack(value)
        if tensors or sizes:
            raise UnsupportedError(
                "PyTorch cannot trace a tensor or a symbolic size in an argument whose type hides "
                "it. Declare the argument as Tensor, Tensor[], int or int[]."
            )
        return text
    if value is None or isinstance(value, (torch.dtype, torch.device)):
        return value
    return torch.device(str(Device(value))) if codec == "Device" else torch_dtype(as_dtype(value))


def _decode(codec: str, value: Any) -> Any:
    if codec == "optional list":
        return None if value and value[0] is None else value
    return unpack(value) if codec == "text" else value
