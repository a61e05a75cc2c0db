"""A call's arguments: bound, checked, and in the terms of a NumPy impl or of one in torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final, NoReturn

import numpy as np
import torch

from opreg._core import CPU, Device, Op, Tensor, abstract_tensor
from opreg._core.results import wrap_typed
from opreg._core.schema_info import SchemaInfo, info_of, leaves, map_leaves
from opreg._core.values import describe
from opreg._errors import CallError, ConversionError, ReadOnlyError, UnsupportedError
from opreg._schema import Argument, Type, call_default
from opreg._schema.model import without_optional
from opreg.torch import _private
from opreg.torch._arrays import device_of, numpy_dtype, torch_device, torch_dtype

NUMBERS: Final = ("int", "SymInt", "DeviceIndex", "bool", "SymBool", "Scalar", "complex", "float")
_NAMED: Final = ("Layout", "MemoryFormat")  # Text to NumPy, and attributes of `torch`.
_CONVERTED: Final = ("ScalarType", "Device", "Generator", *_NAMED)
_ANY_TENSOR: Final = abstract_tensor((), np.dtype(np.float32))
_STAND_INS: Final[dict[type, Any]] = {
    torch.dtype: np.dtype(np.float32),
    torch.device: CPU,
    torch.Generator: np.random.default_rng(0),
    **{torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False},
}
_OWN: Final = tuple(_STAND_INS)


def base_of(type: Type) -> str:
    return base_of(type.elements[0]) if type.kind in ("Optional", "List") else type.kind


class Binder:
    """Puts a call's arguments in schema order. Dynamo traces `bind`."""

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
        bases = [base_of(a.type) for a in arguments]
        self.number_at = tuple(i for i, base in enumerate(bases) if base in NUMBERS)
        self.converted = tuple((i, base) for i, base in enumerate(bases) if base in _CONVERTED)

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
        if _is_followed(value):
            raise ConversionError(
                f"{self.name}: a tensor that torch.func or forward mode follows was passed for a "
                "number, which has no batch and no derivative. Declare that argument as Tensor, or "
                "pass a Python number."
            )
        if not torch.compiler.is_dynamo_compiling() and _private.is_jit_tracing():
            raise UnsupportedError(
                f"{self.name}: torch.jit.trace would keep this run's value of a size or a tensor "
                "that is passed for a number. Use torch.export, or pass int(size) to keep it."
            )
        return value.item()


def _is_followed(number: torch.Tensor) -> bool:
    if _private.in_dual_level() and _private.has_tangent(number):
        return True
    return not torch.compiler.is_dynamo_compiling() and _private.varies_at_a_level(number)


def binder_of(op: Op) -> Binder:
    if "_torch_binder" not in vars(op):
        vars(op)["_torch_binder"] = Binder(op)
    return vars(op)["_torch_binder"]  # type: ignore[no-any-return]


def _default(argument: Argument) -> Any:
    default = call_default(argument) if argument.has_default else None
    return torch_dtype(default) if isinstance(default, np.dtype) else default


def bind(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    values = binder_of(op).bind(args, kwargs)
    if values is None:
        _refuse_binding(op, args, kwargs)
    return values


def values_as_given(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Of a call of a torch op whose arguments begin as the op's do. None stands for a default."""
    return [*args, *map(kwargs.get, info_of(op).names[len(args) :])]


def call_as_given(fn: Any, args: Sequence[Any], kwargs: Any, op: Op, values: list[Any]) -> Any:
    """Calls `fn` with other values in the places of those of `values_as_given`."""
    by_name = dict(zip(info_of(op).names, values, strict=True))
    return fn(*values[: len(args)], **{name: by_name.get(name, v) for name, v in kwargs.items()})


def _refuse_binding(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
    op._bind(*args, **kwargs)  # It says what is wrong, before it looks at any type.
    raise CallError(f"{op.name}: the arguments do not fit {op.schema}")


def call_with(op: Op, values: list[Any]) -> Any:
    """What the op returns for these values, which are in schema order."""
    args, kwargs = info_of(op).split(values)
    return op(*args, **kwargs)


def packed_results(op: Op, values: list[Any], outputs: list[Any]) -> Any:
    """What the op returns, given the outputs of its functional form."""
    info, own = info_of(op), iter(outputs)
    return info.pack(
        [values[role.sources[0]] if role.kind == "written" else next(own) for role in info.returns]
    )


def checked(op: Op, values: list[Any], kind: Any = torch.Tensor) -> list[Any]:
    """The values checked and converted, but for torch's own. Tensors are of `kind`, and stay."""
    info, values = info_of(op), list(values)
    for i in info.device_at if op._arrays == "torch" else ():
        if type(values[i]) in (str, int):  # Such as "meta", which is none of opreg's.
            values[i] = torch_device(values[i])
    stand_ins = [
        map_leaves(lambda _: _ANY_TENSOR, value, kind)
        if i in info.tensor_at
        else map_leaves(lambda own: _STAND_INS[type(own)], value, _OWN)
        for i, value in enumerate(values)
    ]
    args, kwargs = info.split(stand_ins)
    found = info.join(*op._bind(*args, **kwargs))
    for i, value in enumerate(values):
        if i in info.tensor_at:
            found[i] = wrap_typed(value, info.types[i], lambda tensor: tensor)
        elif leaves(value, _OWN):
            found[i] = value
    return found


def in_numpy(values: Any) -> Any:
    """With opreg's dtypes, devices and names in place of torch's."""

    def convert(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return numpy_dtype(value)
        if isinstance(value, torch.device):
            return device_of(value)
        return str(value).removeprefix("torch.")

    kinds = (torch.dtype, torch.device, torch.layout, torch.memory_format)
    return map_leaves(convert, values, kinds)


def in_torch(op: Op, values: list[Any]) -> list[Any]:
    """With torch's dtypes, devices and layouts in place of opreg's."""
    converted = binder_of(op).converted
    if not converted:
        return values
    values = list(values)
    for i, base in converted:
        values[i] = to_torch(base, values[i])
    return values


def to_torch(base: str, value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [to_torch(base, item) for item in value]
    if isinstance(value, np.dtype):
        return torch_dtype(value)
    if base == "Device" and isinstance(value, (str, Device)):
        return torch_device(value)
    return getattr(torch, value, value) if base in _NAMED and isinstance(value, str) else value


def refuse_numpy_generators(op: Op, values: list[Any]) -> None:
    for i, base in binder_of(op).converted:
        if base == "Generator" and leaves(values[i], np.random.Generator):
            raise CallError(
                f"{op.name}: argument {info_of(op).names[i]!r} is a np.random.Generator, but the "
                'impl has arrays="torch". Pass a torch.Generator, or None for the default one.'
            )


def refuse_other_arrays(op: Op, info: SchemaInfo, values: list[Any]) -> None:
    """PyTorch would know neither of a gradient nor of a write in another library's array."""

    def check(value: Any, name: str) -> None:
        if isinstance(value, (list, tuple, dict)):
            for item in value.values() if isinstance(value, dict) else value:
                check(item, name)
        elif not isinstance(value, torch.Tensor) and hasattr(value, "shape"):
            getattr(value, "data_ptr", None)  # What a backward did not save says so here.
            cure = "torch.as_tensor(x.numpy())" if type(value) is Tensor else "torch.as_tensor(x)"
            raise CallError(
                f"{op.name}: argument {name!r} is {describe(value)}, in a call with torch values. "
                f"Pass {cure}, or NumPy's values throughout. An impl that passes torch tensors "
                'on says arrays="torch".'
            )

    for i in info.tensor_at:
        check(values[i], info.names[i])


def check_writable(op: Op, info: SchemaInfo, values: list[Any]) -> None:
    for i in info.written_at:
        for tensor in leaves(values[i], torch.Tensor):
            if has_flags(tensor):
                what = "is conjugated, negated or zero only by a flag"
            elif isinstance(op, _private.CustomOpDef):
                continue  # Left to its kernel, as mutates_args="unknown" marks what is only read.
            elif tensor.is_inference() and not torch.is_inference_mode_enabled():
                what = "was made in inference mode"
            elif tensor.layout is torch.strided and _is_expanded(tensor):
                what = "is expanded, so its elements share memory"
            else:
                continue
            raise ReadOnlyError(
                f"{op.name}: argument {info.names[i]!r} is written, but it {what}. Write to a "
                "clone() of it."
            )


def has_flags(tensor: torch.Tensor) -> bool:
    """Whether its memory does not hold its values."""
    return tensor.is_conj() or tensor.is_neg() or _private.is_zero_tensor(tensor)


def _is_expanded(tensor: torch.Tensor) -> bool:
    if any(type(size) is int and size == 0 for size in tensor.shape):
        return False
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return any(type(stride) is int and stride == 0 and size > 1 for size, stride in pairs)
