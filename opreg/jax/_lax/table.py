"""The table of rules, and the dtypes that JAX has."""

from __future__ import annotations

from functools import cache, partial
from typing import Any, Final

import jax.numpy as jnp
import numpy as np

from opreg._ir.nodes import Node
from opreg._lowering.rules import Rule, Rules
from opreg.jax._lax.runs import call_rule


class _NotingRules(Rules):
    """Each rule tells the run of its node, which errors name and proofs of ranges follow."""

    def find(self, node: Node) -> Rule | None:
        rule = super().find(node)
        return None if rule is None else partial(call_rule, node, rule)


# JAX cannot compute in the first. The second has no zero and no sign, which the rules rest on.
_UNFIT: Final = ("float6", "float8_e8m0")
RULES: Final = _NotingRules()


@cache
def holds(dtype: np.dtype[Any]) -> bool:
    """Whether JAX has arrays of this dtype, when `jax_enable_x64` is on."""
    if dtype.kind in "biufc" and issubclass(dtype.type, (np.bool_, np.number)):
        return dtype.isnative and dtype.itemsize <= (16 if dtype.kind == "c" else 8)
    return bool(jnp.issubdtype(dtype, np.floating)) and not dtype.name.startswith(_UNFIT)


def dtype_of(node: Node) -> np.dtype[Any]:
    """That of the node's first result."""
    dtype: np.dtype[Any] = node.outputs[0].dtype
    return dtype
