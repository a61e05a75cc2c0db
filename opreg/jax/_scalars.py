"""Python's arithmetic on a graph's numbers, where some are traced scalars."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Final

import jax
import jax.numpy as jnp
import numpy as np

from opreg._errors import RangeError, RequirementError, UnsupportedError
from opreg._symbolic import Sym, SymBool, evaluator, fold, symbols_of
from opreg._symbolic.operators import COMPUTE
from opreg.jax._lax import check, checking, span_of_term


def is_traced(number: Any) -> bool:
    return isinstance(number, jax.core.Tracer)


def number_of(term: Sym) -> Callable[[Any], Any]:
    """A function from a run's bindings to the value of `term`."""
    plain, symbols = evaluator(term), symbols_of(term)

    def value(bindings: Any) -> Any:
        if not any(is_traced(bindings[symbol]) for symbol in symbols):
            return plain(bindings)
        span = span_of_term(term, bindings)
        if span is not None and span.low == span.high:
            return bool(span.low) if isinstance(term, SymBool) else span.low
        # With a span no step can fail, so its checks go to a list that is dropped.
        with nullcontext() if span is None else checking():
            return fold(term, lambda leaf: bindings.get(leaf, leaf), partial(_apply, term))

    return value


def _identical(a: Any, b: Any) -> Any:
    return ((a == b) & (jnp.signbit(a) == jnp.signbit(b))) | ((a != a) & (b != b))


def _divide(a: Any, b: Any) -> Any:
    # XLA would multiply by a constant's reciprocal.
    return a.astype(np.float64) / jax.lax.optimization_barrier(b.astype(np.float64))


_ROUNDINGS: Final = {"floor": jnp.floor, "ceil": jnp.ceil, "trunc": jnp.trunc, "round": jnp.rint}
_OPERATORS: Final[dict[str, Callable[..., Any]]] = {
    **COMPUTE,
    **_ROUNDINGS,
    "truediv": _divide,
    "pow": operator.pow,
    "min": lambda a, b: jnp.where(b < a, b, a),
    "max": lambda a, b: jnp.where(b > a, b, a),
    "identical": _identical,
    "not": jnp.logical_not,
    "float": lambda a: a.astype(np.float64),
    "where": jnp.where,
}


def _apply(term: Sym, name: str, *operands: Any) -> Any:
    if not any(map(is_traced, operands)):
        return COMPUTE[name](*operands)
    if name == "round_to":
        raise UnsupportedError(f"JAX cannot compute {term} from a traced number. Use np.round.")
    arrays, compute = [*map(_widened, operands)], _OPERATORS[name]
    if name in ("truediv", "floordiv", "mod"):
        check(arrays[1] != 0, RequirementError(f"{term} divides by zero."))
    result = compute(*arrays)
    if name == "pow":
        is_real = ~jnp.isnan(result) | jnp.isnan(arrays[0] + arrays[1])
        is_defined = (arrays[1] >= 0) | ((arrays[0] != 0) & (result.dtype.kind == "f"))
        check(
            is_real & is_defined, RequirementError(f"a power in {term} has no value of its type.")
        )
    if name in _ROUNDINGS:
        _check_range(term, result)
        return result.astype(np.int64)
    if name in ("add", "sub", "mul", "pow") and result.dtype.kind == "i":
        _check_range(term, compute(*[x.astype(np.float64) for x in arrays]))
    return result


def _widened(number: Any) -> Any:
    """In the dtype of a Python number."""
    if not is_traced(number):
        return jnp.asarray(number, type(number))
    if number.dtype == np.uint64:
        check(number < np.uint64(2**63), RangeError("a traced number is too large for int64."))
    return number.astype({"b": bool, "i": np.int64, "u": np.int64}.get(number.dtype.kind, float))


def _check_range(term: Sym, estimate: Any) -> None:
    check(abs(estimate) < 2.0**63, RangeError(f"{term} is out of the range of int64."))
