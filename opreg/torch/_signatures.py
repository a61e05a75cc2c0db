"""An op's schema as its packed form has it. Dynamo traces `encode` and `finish`."""

from __future__ import annotations

import re
from typing import Any, Final

import torch

from opreg._core import Op
from opreg._core.abstract_eval import as_dtype
from opreg._core.schema_info import info_of
from opreg._errors import UnsupportedError
from opreg._schema import Argument, Type
from opreg.torch._packing import pack, unpack
from opreg.torch._values import base_of, binder_of, to_torch

_TENSORS: Final = ("Tensor", "Tensor?", "Tensor[]", "Tensor?[]")
# An `int` becomes a `SymInt`, or a size that is passed for one would be pinned.
_NUMBERS: Final = {
    **dict.fromkeys(("int", "SymInt", "DeviceIndex"), "SymInt"),
    **dict.fromkeys(("bool", "SymBool"), "bool"),
    **dict.fromkeys(("Scalar", "complex"), "Scalar"),
    "float": "float",
}
# Without it results are in C order, as programs of format 1 take them to be.
STRIDED: Final = "_strided"
_RESULT_DTYPES: Final = {"SymInt": torch.int64, "bool": torch.bool, "float": torch.float64}


def _spelling(type: Type) -> str:
    return re.sub(r"\[\d+\]", "[]", str(type))


class Signature:
    """Of the op's first `count` arguments. Raises UnsupportedError if no torch op can have it."""

    def __init__(self, op: Op, count: int) -> None:
        schema, info = op.schema, info_of(op)
        if schema.is_vararg or schema.is_varret:
            raise _refusal(op, "its schema has `...`")
        if info.has_views:
            raise _refusal(op, "it returns a view, which PyTorch's compilers take for a copy")
        arguments, self._defaults = schema.arguments[:count], binder_of(op).defaults[count:]
        forms = [_argument_form(op, argument) for argument in arguments]
        self.codecs = tuple(codec for _, codec in forms)
        self._arguments = [(type, a) for (type, _), a in zip(forms, arguments, strict=True)]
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

        listed = [text(i, *pair) for i, pair in enumerate(self._arguments)]
        return ", ".join([*listed, f"*, bool {STRIDED}=False"])

    def encode(self, values: list[Any]) -> list[Any]:
        return [_encode(self.codecs[i], values[i]) for i in range(len(values))]

    def decode(self, args: Any) -> list[Any]:
        pairs = zip(self.codecs, args, strict=True)
        return [*[_decode(codec, value) for codec, value in pairs], *self._defaults]

    def completed(self, values: list[Any]) -> list[Any]:
        return [*values, *self._defaults]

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
    spelling, base = _spelling(argument.type), base_of(argument.type)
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
    return encode_constant(codec, value)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def encode_constant(codec: str, value: Any) -> Any:
    if codec == "text":
        text, tensors, sizes = pack(value)
        if tensors or sizes:
            raise UnsupportedError(
                "PyTorch cannot trace a tensor or a symbolic size in an argument whose type hides "
                "it. Declare the argument as Tensor, Tensor[], int or int[]."
            )
        return text
    is_name = codec == "ScalarType" and isinstance(value, (str, type))
    return to_torch(codec, as_dtype(value) if is_name else value)


def _decode(codec: str, value: Any) -> Any:
    if codec == "optional list":
        return None if value and value[0] is None else value
    return unpack(value) if codec == "text" else value
