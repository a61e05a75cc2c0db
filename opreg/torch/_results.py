"""Holds what an impl in torch returned against the schema."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from opreg._C import note_alias
from opreg._core import Op, Tensor
from opreg._core.impls import Impl
from opreg._core.results import Misfit, fit_results, fit_value, misfit_error
from opreg._core.schema_info import SchemaInfo, info_of, leaves, map_leaves
from opreg._errors import ResultError
from opreg.torch import _private
from opreg.torch._storages import shares_storage, torch_tensors
from opreg.torch._tracing import SYMBOLIC
from opreg.torch._values import NUMBERS

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_TAG_RULES = {
    torch.Tag.inplace: ". With torch.Tag.inplace, an op must return its first argument.",
    torch.Tag.out: ". With torch.Tag.out, an op must return its mutable keyword-only arguments.",
}


class TorchResultError(ResultError, RuntimeError):
    """PyTorch's own for such a result is a RuntimeError."""


def _fit(value: Any, kind: str) -> Any:
    if kind == "Tensor":
        if not isinstance(value, torch.Tensor):
            raise Misfit
        return value
    if kind in NUMBERS and isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if kind in NUMBERS and isinstance(value, SYMBOLIC):
        return value
    value = fit_value(value, kind)
    return float(value) if kind == "float" and isinstance(value, int) else value


def _fit_or_undefined(value: Any, kind: str) -> Any:
    """To `torch.library`, None is a tensor: the undefined one."""
    return None if value is None and kind == "Tensor" else _fit(value, kind)


def typed_results(op: Op, impl: Impl, values: list[Any], result: Any) -> list[Any]:
    """One entry for each return, of its declared type. A written one is the argument itself."""
    info = info_of(op)
    if result is None and impl.key == "Abstract" and is_trivial(info):
        return [values[role.sources[0]] for role in info.returns]
    try:
        fit = _fit_or_undefined if isinstance(op, _private.CustomOpDef) else _fit
        results = fit_results(op.schema, result, fit)
    except Misfit:
        cure = ""
        if leaves(result, (np.ndarray, np.generic, Tensor)):
            cure = 'It has arrays="torch", so it gets and returns torch tensors.'
        raise TorchResultError(*misfit_error(op, impl, result, cure).args) from None
    for i, (kind, sources) in enumerate(info.returns):
        if kind != "written":
            continue
        written = torch_tensors(values, sources)
        if impl.key == "Abstract" and len(written) == 1:
            results[i] = map_leaves(lambda _, only=written[0]: only, results[i], torch.Tensor)  # type: ignore[misc]
        elif (results[i] is None and written) or not all(
            any(t is w for w in written) for t in leaves(results[i], torch.Tensor)
        ):
            raise _not_written_error(op, impl, sources)
    return results


def is_trivial(info: SchemaInfo) -> bool:
    """Whether the schema alone gives the results."""
    return all(role.kind == "written" and len(role.sources) == 1 for role in info.returns)


def checked_results(op: Op, impl: Impl, values: list[Any], result: Any) -> Any:
    """The call's result. A fresh one that shares memory with an argument or another is copied."""
    info = info_of(op)
    results = typed_results(op, impl, values, result)
    taken = [(i, t) for i in info.tensor_at for t in leaves(values[i], torch.Tensor)]

    def unaliased(tensor: torch.Tensor) -> torch.Tensor:
        at, other = next((pair for pair in taken if _aliases(tensor, pair[1])), (-1, None))
        if other is not None:
            is_strict = isinstance(op, _private.CustomOpDef) and impl.key != "Composite"
            if is_strict and shares_storage(tensor, other):  # PyTorch sees no other alias.
                raise _alias_error(op, impl, at)
            if at >= 0:
                note_alias(op, at)
            tensor = tensor.clone()
        taken.append((-1, tensor))
        return tensor

    for i, role in enumerate(info.returns):
        if role.kind == "fresh":
            results[i] = map_leaves(unaliased, results[i], torch.Tensor)
    return info.pack(results)


def _aliases(result: torch.Tensor, other: torch.Tensor) -> bool:
    if _private.is_wrapped(result) or _private.is_wrapped(other):
        return result is other or _private.view_base(result) is not None
    if shares_storage(result, other):
        return True
    if any(type(t) not in _PLAIN or t.layout is not torch.strided for t in (result, other)):
        return False
    # Memory that has been through NumPy or DLPack is in a storage of its own.
    storage = other.untyped_storage()
    start = 0 if other.is_meta or result.is_meta else storage.data_ptr()
    return bool(start) and 0 <= result.data_ptr() - start < storage.nbytes()


def _not_written_error(op: Op, impl: Impl, sources: tuple[int, ...]) -> TorchResultError:
    names = " or ".join(repr(info_of(op).names[at]) for at in sources)
    rules = [_TAG_RULES.get(tag, "") for tag in vars(op).get("_tags", ())]
    return TorchResultError(
        f"{op.name}: the {impl.key} impl at {impl.location} must return the written argument "
        f"{names} itself, as the schema says: {op.schema}{''.join(rules)}"
    )


def _alias_error(op: Op, impl: Impl, at: int) -> TorchResultError:
    other = f"argument {info_of(op).names[at]!r}" if at >= 0 else "another result"
    return TorchResultError(
        f"{op.name}: a result may not alias an argument or another result, but one from the "
        f"kernel at {impl.location} shares memory with {other}. Return a clone() of it."
    )
