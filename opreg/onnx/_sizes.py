"""Symbolic numbers as tensors of one element: a size comes from Shape, the rest is arithmetic."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from opreg._ir.symbols import Substitution
from opreg._symbolic import Sym, Symbol, as_symbol, fold, is_solvable, symbols_of
from opreg.onnx._builder import Builder, Wire
from opreg.onnx._dtypes import BOOL, FLOAT64, INT64, Inexpressible
from opreg.onnx._exact import integer_power, reinterpret, where
from opreg.onnx._overflow import Overflows

NUMBER_DTYPES = {"bool": BOOL, "int": INT64, "float": FLOAT64}

_OPERATORS = {
    **{"add": "Add", "sub": "Sub", "mul": "Mul", "neg": "Neg", "abs": "Abs"},
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "and": "And", "or": "Or", "not": "Not"},
    **{"bitand": "BitwiseAnd", "bitor": "BitwiseOr", "bitxor": "BitwiseXor"},
}


@dataclass
class Scope(Builder):
    """A Builder that knows where the symbols come from."""

    symbols: dict[Symbol, Wire] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._overflows = Overflows(self)

    def exact(self, value: Any) -> Wire:
        """As `scalar`, for a number that no array's size vouches for."""
        self._overflows.check(self.number(value))
        return self.scalar(value)

    def number(self, value: Any) -> Wire:
        """A Python or symbolic number, in the shape (1,)."""
        return fold(value, self._leaf, self._apply)

    def scalar(self, value: Any) -> Wire:
        """A Python or symbolic number, in the shape ()."""
        x = self.number(value)
        return self.op("Squeeze", x) if x.constant is None else self.constant(x.constant[0])

    def vector(self, sizes: Iterable[Any]) -> Wire:
        parts: list[Wire] = []
        for symbolic, group in itertools.groupby(sizes, lambda size: isinstance(size, Sym)):
            run = list(group)
            parts += map(self.number, run) if symbolic else [self.constant(run, INT64)]
        if len(parts) > 1:
            return self.op("Concat", *parts, axis=0)
        return parts[0] if parts else self.constant([], INT64)

    def size_of(self, x: Wire, axis: int) -> Wire:
        size = self.emit("Shape", [x], INT64, start=axis, end=axis + 1)
        self._overflows.note_size(size)
        return size

    def require(self, condition: Any, message: str) -> None:
        if self.checks and condition is not True:
            self.fail_if(self.op("Not", self.number(condition)), message)

    def observe(self, seen: Sequence[tuple[Any, Wire, str]]) -> None:
        """Takes sizes with their values in a run, and what has each.

        A size gives its symbol where that is new, and is checked where it is not.
        """
        waiting = sorted(seen, key=lambda entry: as_symbol(entry[0]) is None)
        while waiting:
            later = [entry for entry in waiting if not self._observe(*entry)]
            if len(later) == len(waiting):
                raise Inexpressible(
                    f"has the size {later[0][0]}, from which a run cannot tell its symbols. "
                    "Give that size a name of its own."
                )
            waiting = later

    def _observe(self, size: Any, actual: Wire, what: str) -> bool:
        new = [symbol for symbol in symbols_of(size) if symbol not in self.symbols]
        if len(new) > 1 or (new and not is_solvable(size, new[0])):
            return False
        if new and as_symbol(size) is not None:
            self.symbols[new[0]] = actual
            return True
        if new:
            offset, next_size = (Substitution({new[0]: at}).apply(size) for at in (0, 1))
            rest = self.op("Sub", actual, self.number(offset))
            self.symbols[new[0]] = self._apply("floordiv", rest, self.number(next_size - offset))
        wanted = self.number(size)
        if wanted.name != actual.name:
            same = self._apply("identical", wanted, actual)
            self.fail_if(self.op("Not", same), f"{what} must be {size}")
        return True

    def check_bounds(self, symbol: Symbol, is_size: bool) -> None:
        low = None if is_size and type(symbol.min) is int and symbol.min <= 0 else symbol.min
        for bound, word, beyond in ((low, "least", "Less"), (symbol.max, "most", "Greater")):
            if bound is not None and symbols_of(bound) <= self.symbols.keys():
                fault = self.op(beyond, self.symbols[symbol], self.number(bound))
                self.fail_if(fault, f"the size {symbol.name} must be at {word} {bound}")

    def _leaf(self, value: Any) -> Wire:
        if isinstance(value, Symbol):
            if value not in self.symbols:
                raise Inexpressible(
                    f"uses the size {value.name} of an enclosing capture. Pass it as an argument."
                )
            return self.symbols[value]
        if type(value) is int and not -(2**63) <= value < 2**63:
            raise Inexpressible(f"computes with {value}, which no int64 holds. Use a float.")
        return self.constant([value], NUMBER_DTYPES[type(value).__name__])

    def _apply(self, name: str, *operands: Wire) -> Wire:
        if name not in ("add", "sub", "mul", "neg") or any(x.dtype != INT64 for x in operands):
            for x in operands:
                self._overflows.check(x)
        result = self._compute(name, *operands)
        self._overflows.note(result, name, operands)
        return result

    def _compute(self, name: str, *operands: Wire) -> Wire:
        if name in ("float", "truediv") or (
            name != "where" and any(x.dtype == FLOAT64 for x in operands)
        ):
            operands = tuple(self.cast(x, FLOAT64) for x in operands)
        if name in _OPERATORS:
            return self.op(_OPERATORS[name], *operands)
        if name not in _RULES:
            raise Inexpressible("rounds a symbolic number to decimals. Use np.round on an array.")
        return _RULES[name](self, *operands)


def _divisor(b: Builder, y: Wire) -> Wire:
    """Python refuses a zero. The division may run before that check does, and must not trap."""
    if y.constant is not None:
        return y
    is_zero = b.op("Equal", y, 0)
    b.fail_if(is_zero, f"a number is divided by zero at {b.source}")
    return b.op("Where", is_zero, 1, y)


def _divmod(b: Builder, x: Wire, y: Wire) -> tuple[Wire, Wire]:
    y = _divisor(b, y)
    if x.dtype == INT64:
        rest = b.op("Mod", x, y)
        return b.op("Div", b.op("Sub", x, rest), y), rest
    rest, sign = b.op("Mod", x, y, fmod=1), b.op("Sign", y)
    below = b.op("Less", b.op("Mul", rest, sign), 0)
    whole = b.op("Round", b.op("Div", b.op("Sub", x, rest), y))
    whole = b.op("Sub", whole, b.cast(below, FLOAT64))
    whole = where(b, b.op("Equal", whole, 0), b.op("Mul", b.op("Div", x, y), 0), whole)
    return whole, b.op("Mul", b.op("Abs", where(b, below, b.op("Add", rest, y), rest)), sign)


def _power(b: Builder, x: Wire, y: Wire) -> Wire:
    if x.dtype == INT64:
        return integer_power(b, x, y if y.constant is None else b.constant(y.constant[0]))
    result = b.op("Pow", x, y)
    finite = [b.op("Less", b.op("Abs", each), float("inf")) for each in (x, y, result)]
    fault = b.op("And", b.op("And", finite[0], finite[1]), b.op("Not", finite[2]))
    b.fail_if(fault, f"a power of numbers at {b.source} has no finite, real value")
    return result


def _extremum(operator: str, beats: str, b: Builder, x: Wire, y: Wire) -> Wire:
    # Python keeps its first operand where either is NaN.
    return b.op(operator, x, y) if x.dtype == INT64 else where(b, b.op(beats, y, x), y, x)


def _identical(b: Builder, x: Wire, y: Wire) -> Wire:
    if x.dtype != FLOAT64:
        return b.op("Equal", x, y)
    bits = b.op("Equal", reinterpret(b, x, INT64), reinterpret(b, y, INT64))
    return b.op("Or", bits, b.op("And", b.op("IsNaN", x), b.op("IsNaN", y)))


def _to_integer(operator: str | None, b: Builder, x: Wire) -> Wire:
    fits = b.op("Less", b.op("Abs", x), 2.0**63)
    b.fail_if(b.op("Not", fits), f"a float at {b.source} rounds to no int64")
    return b.cast(b.op(operator, x) if operator else x, INT64)


_RULES: dict[str, Callable[..., Wire]] = {
    "float": lambda b, x: x,
    "truediv": lambda b, x, y: b.op("Div", x, _divisor(b, y)),
    "floordiv": lambda b, x, y: _divmod(b, x, y)[0],
    "mod": lambda b, x, y: _divmod(b, x, y)[1],
    "pow": _power,
    "min": partial(_extremum, "Min", "Less"),
    "max": partial(_extremum, "Max", "Greater"),
    "identical": _identical,
    "where": where,
    "floor": partial(_to_integer, "Floor"),
    "ceil": partial(_to_integer, "Ceil"),
    "round": partial(_to_integer, "Round"),
    "trunc": partial(_to_integer, None),
}
