"""The Steps that give PyTorch's symbols their values, and that check what it assumed of them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opreg._errors import UnsupportedError
from opreg._ops.basics import require
from opreg.torch._expressions import evaluate, text_of
from opreg.torch._importer.steps import Step
from opreg.torch._private import keystr

_SYMBOLIC = (torch.SymInt, torch.SymBool, torch.SymFloat)
_LAYOUT = re.compile(r"\.(stride|storage_offset)\(\)")


def _sizes_in(step: Step) -> Iterator[tuple[int | None, Any]]:
    """Each symbolic size of a result with its axis, which is None if the result is that size."""
    like = step.like
    sizes = enumerate(like.shape) if isinstance(like, torch.Tensor) else [(None, like)]
    return ((axis, size.node.expr) for axis, size in sizes if isinstance(size, _SYMBOLIC))


def _size(value: Any, axis: int | None, times: int = 1, plus: int = 0) -> Any:
    size = value if axis is None else value.shape[axis]
    return size if (times, plus) == (1, 0) else (size - plus) // times


class Sizes:
    """The symbols of one traced graph."""

    def __init__(self, add: Callable[..., Step], given: dict[Any, Any] | None = None) -> None:
        self._add = add
        self._symbols = dict(given or {})
        self.steps: list[Step] = []  # Those whose shapes are in these symbols.

    def value(self, size: Any) -> Any:
        return self._formula(size.node.expr) if isinstance(size, _SYMBOLIC) else size

    def require(self, condition: Any) -> None:
        self._add(require, [self._formula(condition)])

    def _formula(self, expression: Any) -> Step:
        names = {str(symbol): self._symbol(symbol) for symbol in expression.free_symbols}
        return self._add(evaluate, (text_of(expression), names))

    def _symbol(self, symbol: Any) -> Any:
        """It comes from the first size that is the symbol, or a derived one such as `2 * n + 1`."""
        for step in () if symbol in self._symbols else self.steps:
            for axis, size in _sizes_in(step):
                if size == symbol:
                    return self._symbols.setdefault(symbol, self._add(_size, (step, axis)))
                plus, term = size.as_coeff_Add() if size.is_integer else (0, None)
                if term is not None and (parts := term.as_coeff_Mul())[1] == symbol:
                    solved = self._add(_size, (step, axis, int(parts[0]), int(plus)))
                    return self._symbols.setdefault(symbol, solved)
        if symbol not in self._symbols:
            raise UnsupportedError(
                f"from_exported finds no size that gives the program's symbol {symbol}. Export it "
                "with a Dim for each dynamic size."
            )
        return self._symbols[symbol]

    def check_inputs(self, program: Any, inputs: Sequence[Step], paths: Sequence[str]) -> None:
        """The ranges, the equalities and the guards. `paths` are patterns for a guard's sources."""
        symbols = set()
        names: dict[str, Step] = {}
        guards = [guard for guard in program._guards_code if not _LAYOUT.search(guard)]
        for step, path in zip(inputs, paths, strict=True):
            for axis, size in _sizes_in(step):
                name, suffix = f"size{len(names)}", "" if axis is None else rf"\.size\(\)\[{axis}\]"
                names[name] = self._add(_size, (step, axis))
                self._add(lambda a, b: require(a == b), (names[name], self._formula(size)))
                guards = [re.sub(f"(?:{path}){suffix}", name, guard) for guard in guards]
                symbols |= {size, *size.free_symbols}
        for size, limits in program.range_constraints.items():
            if size in symbols:
                ends = [
                    int(end) if end.is_Integer else None for end in (limits.lower, limits.upper)
                ]
                self._add(_check_range, (self._formula(size), *ends))
        for guard in guards:
            self._add(lambda text, sizes: require(evaluate(text, sizes)), (guard, names))


def _check_range(size: Any, low: int | None, high: int | None) -> None:
    # A least size of 2 is PyTorch's default, which its own checks do not enforce.
    require(low is None or size >= (1 if low == 2 else low))
    require(high is None or size <= high)


def source_patterns(paths: Sequence[Any], names: Sequence[str]) -> list[str]:
    """For each leaf of (args, kwargs), the ways in which a guard may name it."""
    patterns = []
    for index, (where, first, *rest) in enumerate(paths):
        name = first.key if where.idx else names[first.idx]
        star, _, position = name.rpartition("_")
        ways = [re.escape(f"L[{name!r}]")]
        if where.idx:  # One of **kwargs.
            ways.append(r"L\['\w+'\]" + re.escape(f"[{name!r}]"))
        elif position.isdigit():  # One of *args.
            ways.append(re.escape(f"L[{star!r}][{position}]"))
        inside = re.escape(keystr(tuple(rest)))
        patterns.append(
            "|".join([*[way + inside for way in ways], rf"L\['flat_args'\]\[{index}\]"])
        )
    return patterns
