"""Where symbols come from, and the record of what one capture assumes about them."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any

from opreg._context import context

from .._errors import CallError, CaptureError, ShapeError
from .context import batch_of, current_facts, decide, oldest_first, refuse_leaks, user_location
from .facts import Facts
from .nodes import Kind, Node, Symbol, Term, declared_symbol, key_of
from .operators import as_condition, build
from .programs import example_of
from .values import Size, SymBool, SymInt, unwrap, wrap

AS_KIND: dict[str, Callable[[Any], Any]] = {"int": operator.index, "float": float, "bool": bool}
_loose_names = itertools.count()  # for data symbols outside any capture


class Dim:
    """A named size of an abstract tensor, with inclusive bounds. One name is one size."""

    # No dataclass, as importing that module would add a twentieth to opreg's own import time.
    def __init__(self, name: str, min: int = 0, max: int | None = None) -> None:
        if not isinstance(name, str):
            raise CallError(f"The name of a Dim must be a str, not {name!r}.")
        if not name.isidentifier():
            raise ShapeError(f"The name of a Dim must be an identifier, not {name!r}.")
        min, max = _as_int(name, "min", min), None if max is None else _as_int(name, "max", max)
        if min < 0 or (max is not None and max < min):
            raise ShapeError(f"Dim {name!r} needs 0 <= min <= max, but has min={min}, max={max}.")
        self._fields = name, min, max

    @property
    def name(self) -> str:
        return self._fields[0]

    @property
    def min(self) -> int:
        return self._fields[1]

    @property
    def max(self) -> int | None:
        return self._fields[2]

    def __eq__(self, other: object) -> bool:
        return self._fields == other._fields if isinstance(other, Dim) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._fields)

    def __repr__(self) -> str:
        return f"Dim(name={self.name!r}, min={self.min}, max={self.max})"


def _as_int(name: str, field: str, given: Any) -> int:
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise CallError(f"Dim {name!r}: {field} must be an int, not {given!r}.")
    return operator.index(given)


def symbol_of(dim: Dim | str) -> SymInt:
    """A size with no example. Equal names and bounds give the same one."""
    dim = dim if isinstance(dim, Dim) else Dim(dim)
    size: SymInt = wrap(declared_symbol(dim.name, dim.min, dim.max))
    return size


class Guard:
    """A condition on a graph's inputs, and the line that made capture assume it."""

    def __init__(self, condition: SymBool, location: str) -> None:
        self.condition, self.location = condition, location

    def _key(self) -> object:
        return key_of(unwrap(self.condition)), self.location

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Guard) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


class ShapeEnv:
    """The symbols, guards and facts of one capture.

    To a capture inside another, the parent's symbols are inputs and the parent's facts hold.
    """

    def __init__(self, parent: ShapeEnv | None = None) -> None:
        self.parent = parent
        self.facts: Facts = Facts(parent.facts if parent else None)
        self.guards: list[Guard] = []
        self.input_symbols: list[Symbol] = []
        self.data_symbols: list[Symbol] = []
        self.on_assertion: Callable[[SymBool], object] | None = None
        self.closed = False
        self._inputs: set[Symbol] = set()
        self._declared: dict[str, Symbol] = {}
        self._names: set[str] = set(parent._names) if parent else set()
        self._next_data = 0

    def input_symbol(
        self,
        name: str,
        example: Any,
        *,
        kind: Kind = "int",
        min: int | None = 0,
        max: int | None = None,
        origin: str | None = None,
    ) -> Any:
        """A new symbol that each run binds from the graph's arguments."""
        example = None if example is None else AS_KIND[kind](example)
        if kind != "int":
            min = max = None
        elif example is not None and (
            (min is not None and example < min) or (max is not None and example > max)
        ):
            raise ShapeError(f"The example {example} of {name} is outside min={min}, max={max}.")
        unique, count = name, 0
        while unique in self._names:
            count += 1
            unique = f"{name}_{count}"
        origin = origin or f"an input of the capture at {user_location()}"
        symbol = Symbol(unique, kind, False, min, max, example, origin)
        symbol.owner = weakref.ref(self)
        self._add_input(symbol)
        return wrap(symbol)

    def _add_input(self, symbol: Symbol) -> None:
        self._inputs.add(symbol)
        self.input_symbols.append(symbol)
        self._names.add(symbol.name)

    def adopt(self, size: Any) -> None:
        """Makes the symbols of a size inputs of this capture."""
        node = unwrap(size)
        if not isinstance(node, Node):
            return
        new = [symbol for symbol in oldest_first(node) if symbol not in self._inputs]
        declared = dict(self._declared)
        for symbol in new:
            if (
                symbol.declared
                and (other := declared.setdefault(symbol.name, symbol)) is not symbol
            ):
                raise ShapeError(
                    f"The size {symbol.name!r} is declared with min={other.min}, max={other.max} "
                    f"and with min={symbol.min}, max={symbol.max}. Use one Dim for both, or two "
                    "names."
                )
        self._declared = declared
        for symbol in new:
            self._add_input(symbol)

    def has_input(self, symbol: Symbol) -> bool:
        return symbol in self._inputs or (self.parent is not None and self.parent.has_input(symbol))

    def _add_data_symbol(self, symbol: Symbol) -> None:
        while f"u{self._next_data}" in self._names:
            self._next_data += 1
        symbol.name = f"u{self._next_data}"
        symbol.owner = weakref.ref(self)
        self._names.add(symbol.name)
        self.data_symbols.append(symbol)

    def _made_by_data(self, symbol: Symbol) -> bool:
        return symbol.from_data and symbol.owner is not None and symbol.owner() is self

    def _may_define(self, symbol: Symbol, value: Term) -> bool:
        """A definition must be computable wherever the symbol was: from inputs, or older data."""
        needs = filter(self._made_by_data, value.symbols if isinstance(value, Node) else ())
        return all(self._made_by_data(symbol) and other.serial < symbol.serial for other in needs)

    def assume(self, condition: Any) -> None:
        """Learns a condition that something else guarantees."""
        self.facts.learn(as_condition(unwrap(condition)), self._may_define)

    def record_guard(self, condition: Node) -> None:
        """Takes an open condition. It is known from then on, so it is never recorded twice."""
        self.guards.append(Guard(wrap(condition), user_location()))
        self.facts.learn(condition, self._may_define)

    def _record(self, condition: Node) -> None:
        if not any(map(self._made_by_data, condition.symbols)):
            self.record_guard(condition)
        elif self.on_assertion is None:
            raise CaptureError(f"{wrap(condition)} depends on data, and nothing can check it here.")
        else:
            self.on_assertion(wrap(condition))
            self.facts.learn(condition, self._may_define)


def data_symbol(kind: Kind = "int", min: Size | None = None, max: Size | None = None) -> Any:
    """A new value that only data decides. Whoever binds it at run time must check its bounds."""
    if kind != "int" and (min is not None or max is not None):
        raise CallError(f"Only an integer has bounds, not a {kind}.")
    low, high = _bound("min", min), _bound("max", max)
    if low is not None and high is not None and (low <= high) is False:
        raise ShapeError(f"No size lies between min={low} and max={high}.")
    symbol = Symbol("u", kind, True, low, high, None, user_location())
    if (env := context.get().shape_env) is not None:
        env._add_data_symbol(symbol)
    else:
        symbol.name = f"u{next(_loose_names)}"
    return wrap(symbol)


def _bound(name: str, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, (bool, SymBool)) or not hasattr(value, "__index__"):
        raise CallError(f"The {name} of a size must be an int or a symbolic size, not {value!r}.")
    return wrap(current_facts().simplify(unwrap(value)))


def expect(condition: Any, error: Callable[[], Exception]) -> None:
    """Makes sure of a condition that the caller needs: now if it can, else on every run."""
    if condition is True:
        return
    node = current_facts().simplify(as_condition(unwrap(condition)))
    if node is True:
        return
    env = context.get().shape_env
    if env is not None and env.closed:
        env = None
    if isinstance(node, Node) and (batch := batch_of(node, env)) is not None:
        batch.expect(wrap(node), error)
        return
    if example_of(node) is False:
        failure = error()
        # The user's code may catch it, and other sizes may not fail.
        if env is not None and isinstance(node, Node) and context.get().user_scope is not None:
            for symbol in oldest_first(node):
                decide(symbol)
        raise failure
    if env is not None:
        refuse_leaks(node, env)
        env._record(node)


def broadcast_size(a: Size, b: Size, error: Callable[[], Exception]) -> Size:
    """The size of two axes broadcast together. Only an example of 1 makes a symbol stretch."""
    if a is b:
        return a
    facts = current_facts()
    x, y = facts.simplify(unwrap(a)), facts.simplify(unwrap(b))
    if x == 1 or y == 1 or x == y:
        result = y if x == 1 else x
    elif (first := example_of(x)) != (second := example_of(y)) and 1 in (first, second):
        one, result = (x, y) if first == 1 else (y, x)
        expect(wrap(build("eq", one, 1)), error)
    else:
        expect(wrap(build("eq", x, y)), error)
        result = x if isinstance(y, Node) else y
    size: Size = wrap(facts.simplify(result))
    return size
