"""JAX as a host. See "Lowering to a host" in `opreg/_lowering`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from opreg._compile.checks import result_check
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import RequirementError
from opreg._ir.nodes import Node, Value
from opreg._lowering.program import Host
from opreg._lowering.rules import Rule, Rules
from opreg._symbolic import Sym, Symbol, as_symbol
from opreg.jax._lax import RULES, check, holds
from opreg.jax._linear import with_tangents_of
from opreg.jax._scalars import is_traced, number_of


class JaxHost(Host):
    name = "JAX"
    rules: Rules = RULES
    # `_wrapping.py` sets it, as a custom op's traced impls are programs of this host in turn.
    bridge: ClassVar[Callable[[Node], Rule]]

    def holds(self, dtype: np.dtype[Any]) -> bool:
        return holds(dtype)

    def constant(self, value: Value) -> Callable[[Any], Any]:
        return lambda place: jnp.asarray(value.constant)

    def number(self, term: Sym) -> Callable[[Any], Any]:
        return number_of(term)

    def bridged(self, node: Node) -> Rule:
        return JaxHost.bridge(node)

    def without_gradient(self, node: Node, rule: Rule) -> Rule:
        written_at = info_of(node.op.original).written_at

        def run(*values: Any) -> Any:
            result = rule(*map_leaves(jax.lax.stop_gradient, values, jax.core.Tracer))
            if not written_at:
                return result
            # Such a write leaves the gradient of its target as it is.
            info, count = info_of(node.op), len(written_at)
            outputs, olds = info.unpack(result), leaves([values[i] for i in written_at], jax.Array)
            feed = iter(with_tangents_of(olds, leaves(outputs[-count:], jax.Array)))
            news = map_leaves(lambda _: next(feed), outputs[-count:], jax.Array)
            return info.pack([*outputs[:-count], *news])

        return run

    def binder(self, node: Node, symbols: list[Symbol]) -> Callable[[Any, Any], None]:
        return partial(_bind, node, symbols)


def _bind(node: Node, symbols: list[Symbol], result: Any, bindings: Any) -> None:
    results = [result] if len(node.outputs) == 1 else result
    wanted = leaves(node.outputs, (Value, Sym, int, float, complex))
    given = leaves(results, (jax.Array, np.ndarray, np.generic, int, float, complex))
    if not leaves(node.outputs, Sym):  # Only sizes, which are numbers.
        result_check(node, symbols, lambda: True)(result, bindings)
    for want, have in zip(wanted, given, strict=True):
        if isinstance(want, Sym) and (symbol := as_symbol(want)) in symbols:
            number = jax.lax.stop_gradient(have) if isinstance(have, jax.Array) else have
            bindings[symbol] = number if is_traced(number) else np.asarray(number).item()
    if not node.op._builtin:
        for symbol in symbols:
            check_bounds(symbol, bindings, RequirementError, f"{node.op.original.name} gave")


def check_bounds(symbol: Symbol, bindings: Any, kind: type[Exception], who: str) -> None:
    for bound, word, holds_for in (
        (symbol.min, "least", jnp.greater_equal),
        (symbol.max, "most", jnp.less_equal),
    ):
        if bound is not None and symbol.kind == "int":
            limit = number_of(bound)(bindings) if isinstance(bound, Sym) else bound
            error = kind(f"{who} a number for {symbol.name}, which must be at {word} {bound}")
            check(holds_for(jnp.asarray(bindings[symbol]).astype(np.int64), limit), error)
