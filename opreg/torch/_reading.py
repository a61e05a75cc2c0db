"""What the code of an impl in torch may do, found by reading it. Torch's own is taken on trust."""

from __future__ import annotations

import types
from typing import Any, Final

import torch

from opreg._core import Op, registry
from opreg._core.reachable import reachable_from
from opreg._pystate.survey import Survey
from opreg.torch import _private

_CONSTANTS: Final = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo)
_CODE: Final = (type, types.FunctionType, _private.OpOverload, _private.OpOverloadPacket)
_DRAWS: Final = frozenset(
    [f"rand{kind}{like}" for kind in ("", "n", "int") for like in ("", "_like")]
    + [f"{name}_" for name in ("bernoulli", "normal", "uniform", "exponential", "random")]
    + ["randperm", "bernoulli", "multinomial", "normal", "poisson", "dropout", "gumbel_softmax"]
)


def _package_of(value: Any) -> str:
    name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    return str(name).partition(".")[0]


def _is_trusted(value: Any) -> bool:
    if isinstance(value, (*_CODE, types.ModuleType)) and _package_of(value) in ("torch", "triton"):
        return True
    return isinstance(value, _CONSTANTS) or _package_of(type(value)) == "triton"


def reading_of(op: Op, key: str) -> Survey:
    return reachable_from(op, key, _is_trusted)


def only_reads(op: Op, key: str) -> bool:
    """False too if it holds an object such as a Module, whose state torch's own code reads."""
    found = reading_of(op, key)
    held = [each for each in found.objects if not isinstance(each, torch.Tensor)]
    return found.only_reads and not any(
        _package_of(base) == "torch" for each in held for base in type(each).__mro__
    )


def has_effects(op: Op, key: str) -> bool:
    """Whether the impl for `key` may change Python's state, or call an effectful op."""
    found = reading_of(op, key)
    ops = [each for each in found.objects if isinstance(each, Op)] + named_ops(found.names)
    return not only_reads(op, key) or any(each.effectful for each in ops)


def named_ops(names: Any) -> list[Op]:
    """Those that code with these names may reach by `torch.ops` or `opreg.ops`."""
    ops = registry.all_ops() if "ops" in names else []
    return [op for op in ops if not op._builtin and {*op.schema.name.split("::")} <= {*names}]


def draws(op: Op) -> bool:
    """Whether a kernel names one of torch's random functions, though the op does not say so."""
    keys = [key for key, row in op._declared.items() if row[0].takes_torch(op)]
    kernels = {*keys} - {"Abstract", "Autograd", "JVP", "Vmap", "Composite"}
    return any(not _DRAWS.isdisjoint(reading_of(op, key).names) for key in kernels)
