"""The expressions behind symbolic values.

A *term* is a Python number or a `Node`. Nodes are interned, so "the same expression" is identity,
and hashing one is cheap and decides nothing. Whether two are equal at run time is for `Facts`.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Container, Iterator
from typing import Any, Literal, TypeAlias

Kind: TypeAlias = Literal["int", "float", "bool"]
# A number or a Node. Which of them an operator takes depends on kinds that mypy cannot follow.
Term: TypeAlias = Any
# Atoms, newest first, each as often as its power. An atom is any integer node but a polynomial.
Monomial: TypeAlias = "tuple[Node, ...]"
Terms: TypeAlias = "dict[Monomial, int]"

_serials = itertools.count()
_interned: weakref.WeakValueDictionary[object, Node] = weakref.WeakValueDictionary()
_lock = threading.RLock()
_KINDS: dict[type, Kind] = {int: "int", float: "float", bool: "bool"}


class Node:
    """An operator on terms. The operands of a "poly" are its atoms, and `terms` gives the sum."""

    __slots__ = ("__weakref__", "args", "kind", "op", "serial", "symbols", "terms", "wrapper")

    def __init__(self, op: str, kind: Kind, args: tuple[Term, ...], terms: Terms | None) -> None:
        self.op = op
        self.kind = kind
        self.args = args
        self.terms: Terms = {(self,): 1} if terms is None else terms
        self.serial = next(_serials)
        self.wrapper: Any = None
        symbols: frozenset[Symbol] = frozenset()
        for arg in args:
            if isinstance(arg, Node) and not arg.symbols <= symbols:
                symbols = symbols | arg.symbols if symbols else arg.symbols
        self.symbols: frozenset[Symbol] = symbols


class Symbol(Node):
    """An unknown: an input of a graph, or a value that data decides. Equal only to itself.

    `min` and `max` are inclusive bounds of an integer: ints, symbolic sizes or None. Under
    `vmap`, a symbol with a `batch` has one value for each element: see `batch_of`.
    """

    __slots__ = (
        "batch",
        "declared",
        "example",
        "from_data",
        "hashed",
        "max",
        "min",
        "name",
        "origin",
        "owner",
    )

    def __init__(
        self,
        name: str,
        kind: Kind = "int",
        from_data: bool = False,
        min: Any = None,
        max: Any = None,
        example: Any = None,
        origin: str = "an unknown place",
    ) -> None:
        super().__init__("symbol", kind, (), None)
        self.symbols = frozenset((self,))
        self.name = name
        self.from_data = from_data
        self.min = min
        self.max = max
        self.example = example
        self.origin = origin
        self.declared = False  # by a Dim, which makes name and bounds its identity
        self.hashed = False  # so it may be in a key of a cache that outlives its capture
        self.batch: Any = None
        # The ShapeEnv that made it. Weak, or the table of nodes would keep every capture alive.
        self.owner: Any = None

    def __repr__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: object) -> Symbol:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.declared:
            return declared_symbol, (self.name, self.min, self.max)
        fields = self.name, self.kind, self.from_data, self.min, self.max, self.example
        return Symbol, (*fields, self.origin)


def declared_symbol(name: str, low: int | None, high: int | None) -> Symbol:
    """The one symbol with this name and these bounds."""
    with _lock:
        symbol = _interned.get(("symbol", name, low, high))
        if not isinstance(symbol, Symbol):
            symbol = Symbol(name, "int", False, low, high, None, "the shape of an abstract tensor")
            symbol.declared = True
            _interned["symbol", name, low, high] = symbol
        return symbol


def key_of(term: Term) -> object:
    """Tells apart what `==` would merge (1, 1.0 and True; the two zeros), and joins NaNs."""
    return term if isinstance(term, Node) or type(term) is int else (repr(term),)


def make(op: str, kind: Kind, *args: Term) -> Node:
    """The node for exactly this operator and these operands."""
    key = (op, *map(key_of, args))
    with _lock:
        node = _interned.get(key)
        if node is None:
            node = _interned[key] = Node(op, kind, args, None)
        return node


def rank(monomial: Monomial) -> tuple[int, list[int]]:
    """An order of monomials that multiplication keeps, as long division needs."""
    return len(monomial), [atom.serial for atom in monomial]


def polynomial(terms: Terms) -> Term:
    """The normal form of a sum: an int, an atom or a "poly" whose leading monomial is first."""
    items = [item for item in terms.items() if item[1]]
    if not items:
        return 0
    if len(items) == 1:
        monomial, factor = items[0]
        if not monomial:
            return factor
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    key = frozenset(items)
    with _lock:
        node = _interned.get(key)
        if node is None:
            items.sort(key=lambda item: rank(item[0]), reverse=True)
            atoms = dict.fromkeys(atom for monomial, _ in items for atom in monomial)
            node = _interned[key] = Node("poly", "int", tuple(atoms), dict(items))
        return node


def terms_of(term: Term) -> Terms:
    if isinstance(term, Node):
        return term.terms
    return {(): term} if term else {}


def kind_of(term: Term) -> Kind:
    return term.kind if isinstance(term, Node) else _KINDS[type(term)]


def walk(root: Node, done: Container[Node]) -> Iterator[Node]:
    """Nodes not in `done`, operands first. The caller adds each to `done` as it comes.

    It does not recurse, since a loop in user code can make an expression of any depth.
    """
    stack = [(root, False)]
    while stack:
        node, ready = stack.pop()
        if node in done:
            continue
        if ready:
            yield node
        else:
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args) if isinstance(arg, Node))
