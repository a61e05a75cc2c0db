"""Any nest of values as text, tensors and sizes, which is all that a torch op can take."""

from __future__ import annotations

import hashlib
import json
import uuid
from typing import Any

import numpy as np
import torch

from opreg._core import Device, Op, registry
from opreg._errors import UnknownOpError, UnsupportedError
from opreg._schema import Schema
from opreg.torch._arrays import torch_dtype

# What text cannot spell stays here, for as long as compiled code may ask for it.
_held: dict[str, Any] = {}
_tokens: dict[int, str] = {}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _hold(value: Any) -> str:
    token = _tokens.setdefault(id(value), uuid.uuid4().hex)
    _held[token] = value
    return token


def _fetch(token: str) -> Any:
    if token not in _held:
        raise UnsupportedError(
            "this program holds a Python object, such as a Generator or a leaf, of the process "
            "that exported it. Export it again here."
        )
    return _held[token]


def tokens_of(op: Op) -> dict[str, int]:
    """Each names the op in every process that defines it with the same schema.

    The first is of the whole schema. The others are of the earlier ones, which lacked its last
    arguments that have a default. Each comes with its number of arguments.
    """
    if "tokens" not in op._derived:
        schema, count = op.schema, len(op.schema.arguments)
        tokens = {} if registry.find(op.name) is op else {_hold(op): count}
        while registry.find(op.name) is op:
            parts = schema.arguments[:count], schema.returns, schema.is_vararg, schema.is_varret
            earlier = Schema(schema.name, schema.overload, *parts)
            tokens[f"{op.name} {digest(f'{earlier} {op.effectful}')}"] = count
            count -= 1
            last = schema.arguments[count] if count >= 0 else None
            if last is None or not last.has_default or last.is_mutable:
                break
        op._derived["tokens"] = tokens
    return op._derived["tokens"]  # type: ignore[no-any-return]


def token_of(op: Op) -> str:
    return next(iter(tokens_of(op)))


def op_of(token: str) -> Op:
    """The op of today, so that compiled code follows a reload."""
    name, listed, _ = token.partition(" ")
    op: Op = registry.lookup(name) if listed else _fetch(token)
    if listed and token not in tokens_of(op):
        raise UnknownOpError(
            f"{name} was compiled or exported with another schema than today's, {op.schema}. "
            "Do that again."
        )
    return op


def pack(value: Any) -> tuple[str, list[torch.Tensor], list[Any]]:
    tensors: list[torch.Tensor] = []
    sizes: list[Any] = []

    def encode(value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is list:
            return [encode(item) for item in value]
        if kind is tuple:
            return {"tuple": [encode(item) for item in value]}
        if kind is dict:
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return {"tensor": len(tensors) - 1}
        if kind is torch.SymInt:
            sizes.append(value)
            return {"size": len(sizes) - 1}
        return _encode_atom(value)

    return json.dumps(encode(value), separators=(",", ":")), tensors, sizes


def _encode_atom(value: Any) -> Any:
    if isinstance(value, torch.SymFloat):
        return float(value)
    if isinstance(value, torch.SymBool):
        return bool(value)
    if type(value) is complex:
        return {"complex": [value.real, value.imag]}
    if isinstance(value, (torch.dtype, np.dtype)):
        dtype = value if isinstance(value, torch.dtype) else torch_dtype(value)
        return {"dtype": str(dtype).removeprefix("torch.")}
    if isinstance(value, (torch.layout, torch.memory_format)):
        return str(value).removeprefix("torch.")
    if isinstance(value, (torch.device, Device)):
        return {"device": str(value)}
    return {"op": token_of(value)} if isinstance(value, Op) else {"held": _hold(value)}


def unpack(text: str, tensors: Any = (), sizes: Any = ()) -> Any:
    decoders = {
        "tuple": tuple,
        "dict": dict,
        "tensor": tensors.__getitem__,
        "size": sizes.__getitem__,
        "complex": lambda parts: complex(*parts),
        "dtype": lambda name: getattr(torch, name),
        "device": torch.device,
        "op": op_of,
        "held": _fetch,
    }

    def decode(record: dict[str, Any]) -> Any:
        ((kind, content),) = record.items()
        return decoders[kind](content)

    return json.loads(text, object_hook=decode)
