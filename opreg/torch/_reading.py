"""What the code of an impl in torch may do, found by reading it. Torch's own is taken on trust."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import logging
import types
from typing import Any, Final

import torch

from opreg._core import Op, registry
from opreg._core.keys import ROLE_KEYS
from opreg._core.reachable import reachable_from
from opreg._core.schema_info import leaves
from opreg._errors import MissingKernelError
from opreg._pystate.effects import effect_of_call
from opreg._pystate.guards import Guard, Kind
from opreg._pystate.survey import Survey
from opreg.torch import _private
from opreg.torch._tracing import is_extension

_CONSTANTS: Final = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo)
_CODE: Final = (type, types.FunctionType, _private.OpOverload, _private.OpOverloadPacket)
_DRAWS: Final = frozenset(
    [f"rand{kind}{like}" for kind in ("", "n", "int") for like in ("", "_like")]
    + [f"{name}_" for name in ("bernoulli", "normal", "uniform", "exponential", "random")]
    + ["randperm", "bernoulli", "multinomial", "gumbel_softmax", "rsample", "trunc_normal_"]
)
# A dropout's rate may be zero, and the others are common words.
_MAY_DRAW: Final = _DRAWS | {"dropout", "dropout_p", "Dropout", "sample", "normal", "poisson"}
# No graph records these.
_UNSEEN: Final = frozenset(["manual_seed", "fork_rng", "set_rng_state", "backends", "warn"])
_READS: Final = frozenset(["item", "tolist"])  # On a fake they give symbols, and no error.
_NO_TAPE: Final = (torch.no_grad, torch.inference_mode)
_TAPE: Final = frozenset(["enable_grad", "requires_grad_"])
_MEMORY: Final = frozenset(["data_ptr", "numpy", "from_dlpack", "untyped_storage"])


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
    is_plain = found.only_reads and _UNSEEN.isdisjoint(found.names)
    return is_plain and not any(map(_acts, found.objects))


def _acts(value: Any) -> bool:
    if isinstance(value, types.BuiltinFunctionType):
        effect = effect_of_call(value, "")
        return value in (print, open, globals) or (effect is not None and effect.varies)
    if isinstance(value, logging.Logger):
        return True
    is_torch = any(_package_of(base) == "torch" for base in type(value).__mro__)
    return is_torch and not isinstance(value, (torch.Tensor, type))


def may_trace(op: Op, key: str) -> bool:
    """Whether a run on fakes shows all that it does. An `except` may hide that it read data."""
    found = reading_of(op, key)
    # Compiled code checks what was read before the forward, and a backward runs later.
    reads_late = key == "Autograd" and any(map(_is_on_data, found.guards))
    reads_data = not _READS.isdisjoint(found.names) or any(map(_catches, found.codes))
    return only_reads(op, key) and not (reads_late or reads_data)


def check_fit_for_fakes(op: Op) -> None:
    """Before a Composite stands in for the fake. It might leave a fake tensor in a cache."""
    found = reading_of(op, "Composite")
    caches = any(hasattr(each, "cache_clear") for each in found.objects if callable(each))
    stores = any(use.is_store for _, use in found.uses.values())
    if caches or stores or not _READS.isdisjoint(found.names):
        raise MissingKernelError(
            f"the Composite of {op.name} changes Python's state or reads data, so it cannot run "
            f"on fake tensors. Give its shapes with @opreg.impl_abstract({op.name!r})."
        )


def hides_derivative(op: Op, key: str) -> bool:
    """Whether its results have no history: a decorator turns the tape off, or it takes gradients by
    PyTorch's tape with no `create_graph`."""
    found = reading_of(op, key)
    if any(map(_runs_off_the_tape, found.roots)):
        return True
    words = _words(found)
    return not {"autograd", "enable_grad"}.isdisjoint(words) and "create_graph" not in words


def _runs_off_the_tape(fn: Any) -> bool:
    if not (isinstance(fn, types.FunctionType) and hasattr(fn, "__wrapped__")):
        return False
    held = inspect.getclosurevars(fn).nonlocals.values()
    is_once = fn.__code__.co_qualname.startswith("once_differentiable")
    return is_once or any(isinstance(getattr(each, "__self__", None), _NO_TAPE) for each in held)


def uses_tape(op: Op, key: str) -> bool:
    """Whether it takes gradients by PyTorch's tape, which torch.func does not allow."""
    is_replayed = getattr(op._impl(key), "scope", None) is not None and "_adopted" in vars(op)
    return is_replayed or not _TAPE.isdisjoint(reading_of(op, key).names)


def reads_memory(op: Op, key: str) -> bool:
    """Whether it may launch a kernel itself, or take a tensor to another library."""
    found = reading_of(op, key)
    launches = any(_package_of(type(guard.value)) == "triton" for guard in found.guards)
    return launches or not _MEMORY.isdisjoint(found.names) or any(map(is_extension, found.objects))


def _is_on_data(guard: Guard) -> bool:
    values = guard.value if guard.kind in (Kind.LIST, Kind.DICT) else [guard.value]
    is_special = str(getattr(guard.key, "__name__", guard.key)).startswith("__")
    return not is_special and any(isinstance(v, (int, float, str, type(None))) for v in values)


def works_in_place(op: Op, key: str) -> bool:
    """Whether it may write a tensor, by torch or by an op. A kernel's stores do not show."""
    found = reading_of(op, key)
    names = {name for name in found.names if name.endswith("_") and hasattr(torch.Tensor, name)}
    return (
        any(not name.startswith("_") for name in names)
        or any(each.schema.is_mutable for each in _ops_in(found))
        or not {"out", "inplace"}.isdisjoint(_words(found))
        or any(map(_stores, found.codes))
    )


def _words(found: Survey) -> set[str]:
    """Its names, its keywords, and the classes of the Modules that it holds."""
    modules = [each for each in found.objects if isinstance(each, torch.nn.Module)]
    classes = [type(part).__name__ for each in modules for part in each.modules()]
    classes += [getattr(root, "__name__", "") for root in found.roots]
    return {*found.names, *classes, *leaves([code.co_consts for code in found.codes], str)}


@functools.lru_cache(1024)  # A backward asks each time that it runs.
def _stores(code: types.CodeType) -> bool:
    return any(
        each.opname in ("STORE_SUBSCR", "STORE_SLICE")
        or (each.opname == "BINARY_OP" and each.argrepr.endswith("="))
        for each in dis.get_instructions(code)
    )


def _catches(code: types.CodeType) -> bool:
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    is_bare = ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names)
    return is_bare or "CHECK_EXC_MATCH" in names or "suppress" in code.co_names


def has_effects(op: Op, key: str) -> bool:
    """Whether the impl for `key` may change Python's state, or call an effectful op."""
    return not only_reads(op, key) or bool(effectful_op_in(op, key))


def effectful_op_in(op: Op, key: str) -> str:
    """The name of one that the impl may call, or nothing."""
    return next((each.name for each in _ops_in(reading_of(op, key)) if each.effectful), "")


def _ops_in(found: Survey) -> list[Op]:
    return [each for each in found.objects if isinstance(each, Op)] + named_ops(found.names)


def named_ops(names: Any) -> list[Op]:
    """Those that code with these names may reach by `torch.ops` or `opreg.ops`."""
    ops = registry.all_ops() if "ops" in names else []
    return [op for op in ops if not op._builtin and {*op.schema.name.split("::")} <= {*names}]


def draws(op: Op, surely: bool = False) -> bool:
    """Whether a kernel names one of torch's random functions, though the op does not say so."""
    keys = [key for key, row in op._declared.items() if row[0].takes_torch(op)]
    kernels = {*keys} - ROLE_KEYS
    words = _DRAWS if surely else _MAY_DRAW
    return any(not words.isdisjoint(_words(reading_of(op, key))) for key in kernels)


def may_draw(op: Op, key: str) -> bool:
    """Whether a second run of the impl for `key` may differ from the first."""
    return has_effects(op, key) or not _MAY_DRAW.isdisjoint(_words(reading_of(op, key)))
