"""A graph's symbols in a run on torch tensors, whose sizes may be PyTorch's own symbols."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from opreg import _symbolic
from opreg._core.schema_info import leaves
from opreg._errors import RequirementError, ResultError
from opreg._ir.nodes import Node, Value
from opreg._symbolic import Sym, Symbol, symbols_of
from opreg._symbolic.evaluation import is_solvable
from opreg.torch import _private
from opreg.torch._expressions import translate
from opreg.torch._tracing import SYMBOLIC

Bindings = dict[Any, Any]


def evaluator(term: Any) -> Callable[[Bindings], Any]:
    """On PyTorch's symbols it makes no guard, as Python's `min` or `not` would."""
    plain, symbols = _symbolic.evaluator(term), tuple(symbols_of(term))
    if not symbols or isinstance(term.node, Symbol):
        return plain

    def evaluate(bindings: Bindings) -> Any:
        for symbol in symbols:
            if isinstance(bindings[symbol], SYMBOLIC):
                return translate(term, bindings.__getitem__)
        return plain(bindings)

    return evaluate


def evaluate(term: Any, bindings: Bindings) -> Any:
    return evaluator(term)(bindings)


def solve(size: Any, actual: Any, bindings: Bindings) -> bool:
    """Binds the one unbound symbol of a linear size. The caller checks that the size then fits."""
    unbound = [symbol for symbol in symbols_of(size) if symbol not in bindings]
    if len(unbound) != 1 or not is_solvable(size, unbound[0]):
        return not unbound
    if size.node is not unbound[0]:
        offset, one = (evaluate(size, {**bindings, unbound[0]: n}) for n in (0, 1))
        if one - offset == 0:
            return False
        actual = (actual - offset) // (one - offset)
    bindings[unbound[0]] = actual
    return True


def bounds(symbol: Symbol, bindings: Bindings) -> list[tuple[Any, str]]:
    """Whether its value is within each of its bounds, and what that says."""
    value, found = bindings[symbol], []
    for bound, word in ((symbol.min, "least"), (symbol.max, "most")):
        if bound is not None and symbols_of(bound) <= bindings.keys():
            limit = evaluate(bound, bindings)
            holds = value >= limit if word == "least" else value <= limit
            found.append((holds, f"the size {symbol.name} must be at {word} {limit}"))
    return found


def binder(node: Node, symbols: list[Symbol]) -> Callable[[Any, Bindings], None]:
    """Binds the sizes and numbers that the data decides, and tells PyTorch their bounds."""
    outputs = node.outputs[0] if len(node.outputs) == 1 else node.outputs
    call = f"{node.op.original.name}, called at {node.source}"

    def bind(result: Any, bindings: Bindings) -> None:
        for want, have in _sizes_of(outputs, result):
            is_new = not symbols_of(want) <= bindings.keys()
            if not solve(want, have, bindings):
                raise ResultError(f"{call}, gave the size {have}, which does not decide {want}.")
            if not is_new or not isinstance(want.node, Symbol):
                holds = evaluate(want, bindings) == have
                _check(holds, ResultError, f"{call}, gave a size that is not {want}.")
        for symbol in symbols:
            for holds, claim in bounds(symbol, bindings) if symbol.kind == "int" else ():
                _check(holds, RequirementError, f"{call}: {claim}, but is {bindings[symbol]}.")

    return bind


def _check(holds: Any, kind: type[Exception], message: str) -> None:
    if isinstance(holds, torch.SymBool):
        _private.check(holds)
    elif not holds:
        raise kind(message)


def _sizes_of(want: Any, have: Any) -> list[tuple[Sym, Any]]:
    """Each symbolic size or number in a node's outputs, with its counterpart in the result."""
    if isinstance(want, Sym):
        return [(want, have)]
    if type(want) is Value:
        return _sizes_of(want.shape, have.shape)
    if not leaves(want, (Value, Sym)):
        return []
    keys = want if isinstance(want, dict) else range(len(want))
    return [pair for key in keys for pair in _sizes_of(want[key], have[key])]
