"""Products of matrices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from opreg._core.accumulation import working_dtype
from opreg._ir.nodes import Node
from opreg._lowering.rules import Rule
from opreg.jax._lax.numerics import DType, Function, cast, fence, widened
from opreg.jax._lax.table import RULES, dtype_of


def dot(x: Any, y: Any, contract: Function, dtype: DType) -> Any:
    """`contract(x, y)`, such as `jnp.matmul`, with NumPy's precision on every device."""
    if dtype.kind == "b":
        return dot(x, y, contract, np.dtype(np.float32)) != 0
    return cast(wide_dot(x, y, contract, dtype), dtype)


def wide_dot(x: Any, y: Any, contract: Function, dtype: DType) -> Any:
    """`dot`, before a narrow float is rounded from float32."""
    x, y = cast(x, dtype), cast(y, dtype)
    if dtype.itemsize == 1:  # Devices multiply 16-bit floats as they are, but few take float8.
        x, y = widened(x), widened(y)
    exact = {"precision": lax.Precision.HIGHEST, "preferred_element_type": working_dtype(dtype)}
    return contract(fence(x), fence(y), **exact)


@RULES.maker("prim::matmul", "opreg::matmul", "opreg::dot")
def _product(node: Node) -> Rule:
    contract = jnp.dot if node.op.name == "opreg::dot" else jnp.matmul
    return partial(dot, contract=contract, dtype=dtype_of(node))


@RULES.maker("opreg::einsum")
def _complex_einsum(node: Node) -> Rule | None:
    """By real products. XLA's complex one ends with a factor of 1, which makes NaN of inf."""
    dtype, (_, operands, optimize) = dtype_of(node), node._values
    if dtype.kind != "c" or len(operands) != 2 or optimize:
        return None

    def einsum(subscripts: str, operands: Sequence[Any], optimize: None) -> Any:
        x, y = (cast(each, dtype) for each in operands)
        real = partial(dot, contract=partial(jnp.einsum, subscripts), dtype=x.real.dtype)
        return lax.complex(
            real(x.real, y.real) - real(x.imag, y.imag), real(x.real, y.imag) + real(x.imag, y.real)
        )

    return einsum
