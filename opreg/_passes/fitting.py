"""Fits the results of a recorded piece to the outputs that it stands in for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._core import CPU
from opreg._core.describe import describe
from opreg._core.schema_info import map_leaves
from opreg._errors import ResultError
from opreg._ir.nodes import Node, Value, values_in
from opreg._ir.symbols import Substitution, symbols_given
from opreg._ops.basics import ITEM, REQUIRE, SCALAR
from opreg._ops.views import RESHAPE
from opreg._passes.editor import Editor, Piece
from opreg._symbolic import (
    Sym,
    SymBool,
    SymFloat,
    as_symbol,
    expect,
    known,
    same,
    same_shape,
    symbols_of,
)


def fit(editor: Editor, piece: Piece, wanted: Any, source: str, who: str) -> Piece:
    """The piece with results that have the very sizes of `wanted`, which later nodes name."""

    def error() -> ResultError:
        return ResultError(
            f"{who} gives {_shown(piece.results)} at {source}, where the graph has "
            f"{_shown(wanted)}. Make their shapes, dtypes and devices agree."
        )

    sizes: list[tuple[Any, Any]] = []
    if not _pair(wanted, piece.results, sizes):
        raise error()
    sizes = [(old, new) for old, new in sizes if isinstance(old, Sym) or not same(old, new)]
    if not sizes:
        return piece
    nodes, results = list(piece.nodes), piece.results
    given = {s for node in nodes for s in symbols_given(node) if s not in editor.bound}
    # A size that the piece's own data decides is the old size, by another name.
    renaming = Substitution()
    for old, new in sizes:
        if (symbol := as_symbol(new)) in given and type(old) in (int, type(new)):
            renaming.setdefault(symbol, old)
    if renaming:
        for node in nodes:
            renaming.update_node(node)
        results = renaming.apply(results)
        given = {s for node in nodes for s in symbols_given(node)}
    for old, new in sizes:
        new = renaming.apply(new)
        unbound = {s for s in symbols_of(old) if editor.env._made_by_data(s)}
        if unbound := {s for s in unbound if s not in given and s not in editor.bound}:
            nodes += _binding(old, new, source)
            given |= unbound
        elif not same(old, new):
            nodes += _assertion(editor, old == new, source, error)
    olds = iter(values_in(wanted))
    results = map_leaves(lambda new: _reshaped(new, next(olds), nodes, source), results, Value)
    return Piece(nodes, results)


def _pair(old: Any, new: Any, sizes: list[tuple[Any, Any]]) -> bool:
    """Whether all agrees but the sizes and numbers, which it adds to `sizes`."""
    if type(old) is Value:
        if type(new) is not Value or _kind(old) != _kind(new):
            return False
        sizes += [(a, b) for a, b in zip(old.shape, new.shape, strict=True) if a is not b]
        return True
    if isinstance(old, dict):
        return (
            isinstance(new, dict)
            and list(old) == list(new)
            and _pair(list(old.values()), list(new.values()), sizes)
        )
    if isinstance(old, (list, tuple)):
        return (
            isinstance(new, (list, tuple))
            and len(old) == len(new)
            and all(_pair(a, b, sizes) for a, b in zip(old, new, strict=True))
        )
    if isinstance(old, (Sym, int, float)):
        sizes.append((old, new))
        return isinstance(new, (Sym, int, float))
    return type(new) is not Value and bool(old == new)


def _kind(value: Value) -> tuple[Any, ...]:
    return value.dtype, value.device, value.ndim


def _binding(old: Any, new: Any, source: str) -> list[Node]:
    """Nodes from which a run learns that the size `old` is `new`."""
    kind = bool if isinstance(old, SymBool) else float if isinstance(old, SymFloat) else int
    number = Value((), np.dtype(kind), CPU)
    return [
        Node(SCALAR, [new, number.dtype, CPU], [number], source),
        Node(ITEM, [number], [old], source),
    ]


def _assertion(
    editor: Editor, condition: Any, source: str, error: Callable[[], Exception]
) -> list[Node]:
    if known(condition) is False:
        raise error()
    if not any(map(editor.env._made_by_data, symbols_of(condition))):
        expect(condition, error)
        return []
    return [Node(REQUIRE, [condition, str(error())], (), source)]


def _reshaped(new: Value, old: Value, nodes: list[Node], source: str) -> Value:
    if same_shape(new.shape, old.shape):
        return new
    result = Value(old.shape, old.dtype, old.device)
    nodes.append(Node(RESHAPE, [new, list(old.shape)], [result], source))
    return result


def _shown(nest: Any) -> str:
    if type(nest) is Value:
        return describe(nest)
    if isinstance(nest, (list, tuple)):
        return _shown(nest[0]) if len(nest) == 1 else f"({', '.join(map(_shown, nest))})"
    return str(nest)
