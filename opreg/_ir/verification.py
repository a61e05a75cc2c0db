"""The verifier: the invariants of every graph."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from opreg._core import abstract_like
from opreg._core.abstract_eval import infer
from opreg._core.describe import describe
from opreg._core.schema_info import info_of, map_leaves, tensors_in
from opreg._errors import GraphError, OpregError
from opreg._ir.nodes import Node, Passed, Value, device_of, operands, sizes_in, values_in
from opreg._ir.symbols import reopened, symbols_given, symbols_in, symbols_read
from opreg._ops.basics import REQUIRE
from opreg._symbolic import Symbol, example, known

if TYPE_CHECKING:
    from opreg._compile.graph import Graph


def verify(graph: Graph) -> None:
    signature = graph._signature
    with reopened(graph) as env:
        env.on_assertion = lambda condition: None
        defined = set(graph._block.inputs)
        bound = {*signature.symbols, *signature.outer_symbols}
        for at, node in enumerate(graph.nodes):
            if (problem := _problem(node, defined, bound)) is not None:
                raise GraphError(f"node {at}, {node.op.name} at {node.source}, {problem}")
            if node.op is REQUIRE and node._values[0] is not False:
                env.assume(node._values[0])
        wanted = [graph._block.outputs, [alias.steps for alias in graph._output_spec.aliases]]
        if problem := _missing(values_in(wanted), symbols_in(sizes_in(wanted)), defined, bound):
            raise GraphError(f"the graph's end {problem}")
        for source, output in graph._output_spec.writes:
            spec, value = signature.sources[source], graph._block.outputs[output]
            if differs(spec.value, value):
                raise GraphError(f"{spec.name}, a {describe(spec.value)}, gets a {describe(value)}")


def _problem(node: Node, defined: set[Value], bound: set[Symbol]) -> str | None:
    """What is wrong with a node. It adds what the node gives to `defined` and `bound`."""
    op, info = node.op, info_of(node.op)
    if op.schema.is_mutable:
        return "writes an argument. A graph holds its functional form, op.functional."
    if len(node._values) != len(info.names) and not op.schema.is_vararg:
        return f"has {len(node._values)} arguments for the schema {op.schema}"
    if problem := _missing(operands(node), symbols_read(node), defined, bound):
        return problem
    results = values_in(node.outputs)
    if not defined.isdisjoint(results):
        return "gives a value that the graph has already"
    defined.update(results)
    bound.update(symbols_given(node))
    values = list(node._values)
    for i in info.tensor_at:
        values[i] = map_leaves(abstract_like, values[i], Value)
    if not op.original._builtin:
        values = map_leaves(lambda _: np.random.default_rng(0), values, Passed)
    try:
        likes = tensors_in(infer(op, info, values, device_of(node))[0])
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
