"""JAX as a host. See "Lowering to a host" in `opreg/_lowering`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opreg._core.schema_info import info_of, map_leaves
from opreg._ir.nodes import Node, Value
from opreg._lowering.program import Host, refusal
from opreg._lowering.rules import Rule
from opreg._ops.marks import WITH_GRADIENT
from opreg._symbolic import Symbol, solve
from opreg.jax._calls import Call
from opreg.jax._lax import RULES, holds
from opreg.jax._opaque import call_opaque


class JaxHost(Host):
    name = "JAX"
    rules = RULES

    def holds(self, dtype: np.dtype[Any]) -> bool:
        return holds(dtype)

    def constant(self, value: Value) -> Callable[[Any], Any]:
        return lambda place: jnp.asarray(value.constant)

    def bridged(self, node: Node) -> Rule:
        if node.op is WITH_GRADIENT:
            return lambda outputs, inputs, call: outputs
        op, info = node.op.original, info_of(node.op.original)
        if op is not node.op and node._values[-1] is not None:
            raise refusal(node, "writes arguments that overlap others. Pass copies.")

        def rule(*values: Any) -> Any:
            args, kwargs = info.split(values if op is node.op else values[:-1])
            return info.pack(call_opaque(Call(op, args, kwargs)))

        return rule

    def without_gradient(self, node: Node, rule: Rule) -> Rule:
        return lambda *values: rule(*map_leaves(jax.lax.stop_gradient, values, jax.Array))

    def binder(self, node: Node, symbols: list[Symbol]) -> Callable[[Any, Any], None]:
        def bind(result: Any, bindings: Any) -> None:
            (want,) = node.outputs
            if type(want) is Value:
                for size, actual in zip(want.shape, result.shape, strict=True):
                    solve(size, actual, bindings)
            else:
                solve(want, result, bindings)

        return bind
