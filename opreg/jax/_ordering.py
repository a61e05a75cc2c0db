"""`in_order`: ordered callbacks, under the effects of our choice.

JAX refuses its ordered callback in a batched `cond` or `while_loop` and in a `checkpoint`. An impl
that only may have an effect must still run there, so it has `KEPT`, which JAX allows wherever it
does a debug callback. Every other ordered call has both effects, so all of them keep one order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final

import jax
from jax._src import effects
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxlib.mlir.dialects import stablehlo


class _Kept(effects.Effect):
    def __str__(self) -> str:
        return "OrderedIO"  # By this name `keep_effects_in_loops` knows it too.


KEPT: Final = _Kept()
effects.lowerable_effects.add_type(_Kept)
effects.ordered_effects.add_type(_Kept)
effects.shardable_ordered_effects.add_type(_Kept)
effects.control_flow_allowed_effects.add_type(_Kept)
effects.custom_derivatives_allowed_effects.add_type(_Kept)
effects.remat_allowed_effects.add_type(_Kept)

_in_order = core.Primitive("in_order")
_in_order.multiple_results = True


def in_order(
    fn: Callable[..., Sequence[Any]], operands: Sequence[Any], anywhere: bool = False
) -> list[Any]:
    """`fn(*operands)`, with no derivative. With `anywhere`, `KEPT` replaces its own effects."""
    return list(_in_order.bind(*operands, jaxpr=jax.make_jaxpr(fn)(*operands), anywhere=anywhere))


def _types(*_: Any, jaxpr: core.ClosedJaxpr, anywhere: bool) -> Any:
    return jaxpr.out_avals, {KEPT} if anywhere else {KEPT, *jaxpr.effects}


def _evaluate(*operands: Any, **params: Any) -> Any:
    with jax.disable_jit(False):  # Only a compiled program waits for an effect's token.
        return jax.jit(partial(_in_order.bind, **params))(*operands)


def _joined(tokens: mlir.TokenSet) -> Any:
    first, *others = dict.fromkeys(token for _, token in tokens.items())
    return stablehlo.after_all([first, *others]) if others else first


def _tokens(kinds: Any, token: Any) -> mlir.TokenSet:
    """Each gets its own, as XLA ends the process on a program that returns one token twice."""
    tokens: dict[Any, Any] = {}
    for kind in effects.ordered_effects.filter_in(kinds):
        tokens[kind] = token = stablehlo.after_all([token]) if tokens else token
    return mlir.TokenSet(tokens)


def _lower(context: Any, *operands: Any, jaxpr: core.ClosedJaxpr, **_: Any) -> Any:
    token = _joined(context.tokens_in)
    inner = context.replace(tokens_in=_tokens(jaxpr.effects, token), tokens_out=None)
    results = mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(inner, *operands)
    token = _joined(inner.tokens_out) if inner.tokens_out else token  # An empty batch has no call.
    context.set_tokens_out(_tokens([kind for kind, _ in context.tokens_in.items()], token))
    return results


def _batch(axis: Any, operands: Any, dims: Any, *, jaxpr: core.ClosedJaxpr, anywhere: bool) -> Any:
    if all(dim is None for dim in dims):
        found = _in_order.bind(*operands, jaxpr=jaxpr, anywhere=anywhere)
        return found, [None] * len(found)
    found = in_order(jax.vmap(core.jaxpr_as_fun(jaxpr), tuple(dims)), operands, anywhere)
    return found, [0] * len(found)


def _jvp(operands: Any, tangents: Any, **params: Any) -> Any:
    results = _in_order.bind(*operands, **params)
    return results, [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results]


_in_order.def_impl(_evaluate)
_in_order.def_effectful_abstract_eval(_types)
mlir.register_lowering(_in_order, _lower, cacheable=False)
batching.fancy_primitive_batchers[_in_order] = _batch
ad.primitive_jvps[_in_order] = _jvp
# Reverse mode passes over a JVP impl's call.
ad.primitive_transposes[_in_order] = lambda cotangents, *operands, **_: [None] * len(operands)
