"""Checks a module's call against the guards of its graph, as `_compile/guards.py` does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np
import torch

from opreg._compile import guards
from opreg._core.describe import describe
from opreg._errors import GuardError
from opreg._ir.signature import CallGuards, Signature, Slot, SourceSpec
from opreg._symbolic import Sym, SymFloat, symbols_of
from opreg.torch import _private, _sizes
from opreg.torch._arrays import torch_dtype
from opreg.torch._sizes import Bindings
from opreg.torch._tracing import SYMBOLIC

_PLAIN: Final = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Binder:
    """`binder(leaves)` gives the sources and the bindings of a call, or raises `GuardError`."""

    def __init__(self, signature: Signature, call: CallGuards | None) -> None:
        self._signature, self._call = signature, call
        self._slots = [
            (slot, *_expected(signature.sources[slot.content]))
            if slot.kind == "array"
            else (slot, None, None)
            for slot in signature.slots
        ]
        self._guards = [(guard, _sizes.evaluator(guard.condition)) for guard in signature.guards]

    def __call__(self, leaves: Sequence[Any]) -> tuple[list[torch.Tensor], Bindings]:
        specs, bindings, sources, sizes = self._signature.sources, Bindings(), [], []
        for (slot, dtype, shape), leaf in zip(self._slots, leaves, strict=True):
            if dtype is None:
                check_other(slot, leaf, bindings)
                continue
            spec = specs[slot.content]
            if not isinstance(leaf, torch.Tensor) or leaf.dtype is not dtype or not _is_dense(leaf):
                raise _misfit(spec, leaf)
            if leaf.ndim != spec.value.ndim or (shape is not None and leaf.shape != shape):
                raise _misfit(spec, leaf)
            if shape is None:
                sizes += [
                    (*pair, spec, leaf) for pair in zip(spec.value.shape, leaf.shape, strict=True)
                ]
            sources.append(leaf)
        _solve(sizes, bindings)
        self._check_facts(bindings)
        if self._call is not None:
            self._check_call(self._call, leaves)
        return sources, bindings

    def _check_facts(self, bindings: Bindings) -> None:
        for symbol in self._signature.symbols:
            for holds, claim in _sizes.bounds(symbol, bindings) if symbol.kind == "int" else ():
                _expect(holds, lambda: f"{claim}, but is {bindings[symbol]}")  # noqa: B023
        for guard, evaluate in self._guards:
            try:
                holds = evaluate(bindings)
            except (ArithmeticError, ValueError):
                holds = False
            term, line = guard.condition, guard.location
            _expect(holds, lambda: f"{line} assumed {term}, which fails{_where(term, bindings)}")  # noqa: B023

    def _check_call(self, call: CallGuards, leaves: Sequence[Any]) -> None:
        names = [slot.name for slot in self._signature.slots]
        for i, j in call.same:
            if leaves[i] is not leaves[j]:
                raise GuardError(f"{names[i]} and {names[j]} were one object in the capture")
        seen: dict[int, int] = {}
        for i in call.distinct:
            if (j := seen.setdefault(id(leaves[i]), i)) != i:
                raise differs(f"{names[i]} is {names[j]}, which the function may test with `is`")
        for i, name, value in call.fields:
            if getattr(leaves[i], name) is not value:
                raise differs(f"{names[i]}.{name} has changed since the capture")


def _expected(spec: SourceSpec) -> tuple[torch.dtype, tuple[int, ...] | None]:
    shape = spec.value.shape
    is_static = not any(isinstance(size, Sym) for size in shape)
    return torch_dtype(spec.value.dtype), tuple(shape) if is_static else None


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def differs(problem: str) -> GuardError:
    return GuardError(f"{problem}. Capture again with these arguments.")


def _misfit(spec: SourceSpec, given: Any, where: str = "") -> GuardError:
    wanted = f"{spec.name} must be a {describe(spec.value).removesuffix(' cpu')} tensor"
    if not isinstance(given, torch.Tensor):
        cure = ". Pass torch.as_tensor(x)." * isinstance(given, (np.ndarray, np.generic))
        return GuardError(f"{wanted}, but is of type {type(given).__name__}{cure}")
    if not _is_dense(given):
        return GuardError(f"{wanted}, but is sparse or nested. Call to_dense().")
    dtype = str(given.dtype).removeprefix("torch.")
    return GuardError(f"{wanted}, but is {tuple(given.shape)} {dtype}{where}")


def check_other(slot: Slot, leaf: Any, bindings: Bindings) -> None:
    """For an argument that is no array."""
    kind = _PLAIN.get(type(leaf))
    if slot.kind == "passed" and isinstance(leaf, torch.Generator):
        if bindings.setdefault(slot.content, leaf) is not leaf:
            raise GuardError(f"{slot.name} must be the same Generator as {slot.content.name}")
    elif kind is None or slot.kind == "passed":
        guards.check_other(slot, leaf, bindings)
    elif slot.kind == "constant":
        holds = kind is type(slot.content) and leaf == slot.content
        _expect(holds, lambda: f"{slot.name} is the constant {slot.content!r} in this graph")
    elif kind is (float if isinstance(slot.content, SymFloat) else int):
        _sizes.solve(slot.content, leaf, bindings)
    else:
        raise GuardError(f"{slot.name} must not be a Python {kind.__name__}")


def _solve(sizes: list[Any], bindings: Bindings) -> None:
    """Binds lone symbols first, as a size such as `n + m` needs them."""
    while sizes:
        later = []
        for entry in sizes:
            want, have, spec, tensor = entry
            if not _sizes.solve(want, have, bindings):
                later.append(entry)
            elif (size := _sizes.evaluate(want, bindings)) is not have and not _holds(size == have):
                raise _misfit(spec, tensor, _where(want, bindings))
        if len(later) == len(sizes):
            raise _misfit(*later[0][2:])
        sizes = later


def _where(term: Any, bindings: Bindings) -> str:
    known = sorted(f"{s.name} = {bindings[s]}" for s in symbols_of(term) if s in bindings)
    return f", where {', '.join(known)}" if known else ""


def _holds(condition: Any) -> bool:
    """On PyTorch's symbols this makes a guard, or a check in each run if data decides them."""
    if isinstance(condition, SYMBOLIC) and condition.node.hint is None:
        _private.check(condition)
        return True
    return bool(condition)


def _expect(condition: Any, problem: Callable[[], str]) -> None:
    if not _holds(condition):
        raise GuardError(problem())
