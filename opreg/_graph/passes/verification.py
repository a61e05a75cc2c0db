"""What must hold of every graph."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._core import blank_like
from opreg._core.abstract import infer
from opreg._core.describe import describe
from opreg._core.roles import map_leaves, roles_of, tensors_in
from opreg._errors import GraphError, OpregError
from opreg._graph.graph import Graph
from opreg._graph.ir import Node, Passed, Value, device_of, operands, values_in
from opreg._graph.passes.editor import editing
from opreg._graph.passes.sizes import symbols_given, symbols_in, symbols_read
from opreg._graph.recorder import sizes_in
from opreg._prims.basics import REQUIRE
from opreg._symbolic import Symbol, example, known


def verify(graph: Graph) -> None:
    signature = graph._signature
    with editing(graph, "verify") as editor:
        editor.env.on_assertion = lambda condition: None
        defined = {spec.value for spec in signature.sources}
        bound = {*signature.symbols, *signature.outer_symbols}
        for at, node in enumerate(graph.nodes):
            if (problem := _problem(node, defined, bound)) is not None:
                raise GraphError(f"node {at}, {node.op.name} at {node.source}, {problem}")
            if node.op is REQUIRE and node._values[0] is not False:
                editor.env.assume(node._values[0])
        wanted = [graph._finals, [handle.steps for handle in graph._ending.handles]]
        if problem := _missing(values_in(wanted), symbols_in(sizes_in(wanted)), defined, bound):
            raise GraphError(f"the graph's end {problem}")
        for source, final in graph._ending.writes:
            spec, value = signature.sources[source], graph._finals[final]
            if differs(spec.value, value):
                raise GraphError(f"{spec.name}, a {describe(spec.value)}, gets a {describe(value)}")


def _problem(node: Node, defined: set[Value], bound: set[Symbol]) -> str | None:
    """What is wrong with a node. It adds what the node gives to `defined` and `bound`."""
    op, roles = node.op, roles_of(node.op)
    if op.schema.is_mutable:
        return "writes an argument. A graph holds its functional form, op.functional."
    if len(node._values) != len(roles.names) and not op.schema.is_vararg:
        return f"has {len(node._values)} arguments for the schema {op.schema}"
    if problem := _missing(operands(node), symbols_read(node), defined, bound):
        return problem
    results = values_in(node.outputs)
    if not defined.isdisjoint(results):
        return "gives a value that the graph has already"
    defined.update(results)
    bound.update(symbols_given(node))
    values = list(node._values)
    for i in roles.tensor_at:
        values[i] = map_leaves(blank_like, values[i], Value)
    if not op.original._builtin:
        values = map_leaves(lambda _: np.random.default_rng(0), values, Passed)
    try:
        likes = tensors_in(infer(op, roles, values, device_of(node))[0])
    except OpregError as error:
        return f"cannot take its arguments: {error}"
    if len(likes) != len(results) or any(map(differs, likes, results)):
        have, want = (", ".join(map(describe, each)) for each in (results, likes))
        return f"gives ({have}), but its op gives ({want})"
    return None


def _missing(
    values: list[Value], symbols: list[Symbol], defined: set[Value], bound: set[Symbol]
) -> str | None:
    for value in values:
        if value not in defined and value.constant is None:
            return f"reads a {describe(value)} that nothing before it gives"
    for symbol in symbols:
        if symbol not in bound:
            return f"reads the size {symbol.name}, which nothing before it gives"
    return None


def differs(a: Any, b: Any) -> bool:
    """True only if that is sure: not all sizes that are equal can be proven to be."""
    if (a.dtype, a.device, a.ndim) != (b.dtype, b.device, b.ndim):
        return True
    for x, y in zip(a.shape, b.shape, strict=True):
        if x is not y:
            examples = example(x), example(y)
            if known(x == y) is False or (None not in examples and examples[0] != examples[1]):
                return True
    return False
