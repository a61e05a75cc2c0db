"""Run-time checks, for what NumPy refuses and XLA would compute all the same.

A rule only notes its condition. `enforce` then ties all those of a run to its results, by one
primitive with no effect in JAX's eyes. So a jitted call keeps its fast path, and a check lives as
long as a result or a gradient does. The primitive is batched as a whole, and only its lowering
branches, so the host is called on a failure alone.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from opreg.jax._lax.runs import CURRENT, Run


class Check(NamedTuple):
    ok: Any  # A 0-d bool.
    error: Exception


@contextmanager
def checking() -> Iterator[list[Check]]:
    """The scope of one run. It gives the list in which checks on traced values gather."""
    run = Run()
    token = CURRENT.set(run)
    try:
        yield run.checks
    finally:
        CURRENT.reset(token)


def check(ok: Any, error: Exception) -> None:
    """Raises `error` unless all of `ok` holds: now, or else when the traced program runs."""
    if isinstance(ok, jax.Array) and ok.ndim:
        ok = jnp.all(ok)
    if not isinstance(ok, jax.core.Tracer):
        if not np.all(ok):
            raise error
        return
    run = CURRENT.get()
    assert run is not None, "a rule was traced outside checking()"
    run.checks.append(Check(ok, error))


def located(problem: str) -> str:
    """A message that names the op and the line of the current rule."""
    run = CURRENT.get()
    if run is None or run.node is None:
        return problem
    line = f", called at {run.node.source}" if run.node.source else ""
    return f"{run.node.op.original.name}{line}: {problem}"


def insist(ok: Any, kind: type[Exception], problem: str) -> None:
    """`check` for a rule."""
    check(ok, kind(located(problem)))


def enforce(checks: Sequence[Check], results: Any) -> Any:
    """`results`, a pytree, such that to compute them or their derivatives makes the checks."""
    if not checks:
        return results
    errors = tuple(each.error for each in checks)
    if not any(isinstance(each.ok, jax.core.Tracer) for each in checks):
        _raise_first(errors, [np.all(each.ok) for each in checks])
        return results
    flat, tree = jax.tree.flatten(results)
    places = [i for i, leaf in enumerate(flat) if isinstance(leaf, jax.Array)]
    ok = jnp.stack([each.ok for each in checks])
    tied = _CHECK.bind(ok, *[flat[i] for i in places], errors=errors)
    for i, array in zip(places, tied, strict=True):
        flat[i] = array
    return jax.tree.unflatten(tree, flat)


def _raise_first(errors: Sequence[Exception], ok: Any) -> None:
    """The last axis of `ok` has an entry for each error. Any others are those of `vmap`."""
    passed = np.reshape(ok, (-1, len(errors))).all(0)
    if not passed.all():
        error = errors[int(passed.argmin())]
        raise type(error)(*error.args)  # A compiled program fails any number of times.


def _evaluate(ok: Any, *arrays: Any, errors: Any) -> Any:
    _raise_first(errors, np.asarray(ok))
    return arrays


def _tie(ok: Any, linear: Sequence[Any], errors: Any) -> list[Any]:
    """Ties those tangents or cotangents that are not known to be zero."""
    given = [x for x in linear if type(x) is not ad.Zero]
    tied = iter(_CHECK.bind(ok, *given, errors=errors) if given else ())
    return [x if type(x) is ad.Zero else next(tied) for x in linear]


def _jvp(primals: Any, tangents: Any, *, errors: Any) -> Any:
    return _CHECK.bind(*primals, errors=errors), _tie(primals[0], tangents[1:], errors)


def _transpose(cotangents: Any, ok: Any, *arrays: Any, errors: Any) -> Any:
    pairs = zip(_tie(ok, cotangents, errors), arrays, strict=True)
    return [None, *[tied if ad.is_undefined_primal(x) else None for tied, x in pairs]]


def _batch(arguments: Any, axes: Any, *, errors: Any) -> Any:
    ok = arguments[0] if axes[0] is None else jnp.moveaxis(arguments[0], axes[0], 0)
    return _CHECK.bind(ok, *arguments[1:], errors=errors), axes[1:]


def _fail_on_host(errors: Any, ok: Any) -> None:
    jax.debug.callback(partial(_raise_first, errors), ok)


def _fail_without_python(errors: Any, ok: Any) -> None:
    """An exported program can call no Python, and StableHLO has no op that fails.

    So this calls a kernel that every CPU runtime has, with the message in place of the name of an
    attribute. XLA refuses that call, and quotes the name.
    """

    def fail(error: Exception) -> None:
        one = jnp.ones((1, 1), np.float32)
        results = [jax.ShapeDtypeStruct(one.shape, one.dtype), jax.ShapeDtypeStruct((), np.int32)]
        call = jax.ffi.ffi_call("lapack_spotrf_ffi", results, has_side_effect=True)
        call(one, **{f"{type(error).__name__}: {error}": np.uint8(0)})

    passed = jnp.all(ok, tuple(range(ok.ndim - 1)))
    lax.switch(lax.argmin(passed, 0, np.int32), [partial(fail, error) for error in errors])


def _lower(ctx: Any, ok: Any, *arrays: Any, errors: Any) -> Any:
    module = ctx.module_context
    is_portable = module.lowering_parameters.for_export and set(module.platforms) == {"cpu"}
    fail = partial(_fail_without_python if is_portable else _fail_on_host, errors)

    def branch(ok: Any) -> tuple[()]:
        lax.cond(jnp.all(ok), lambda ok: None, fail, ok)
        return ()

    mlir.lower_fun(branch)(ctx.replace(avals_in=ctx.avals_in[:1], avals_out=[]), ok)
    return arrays


_CHECK = Primitive("check_all")
_CHECK.multiple_results = True
_CHECK.def_impl(_evaluate)
_CHECK.def_abstract_eval(lambda ok, *arrays, errors: arrays)
ad.primitive_jvps[_CHECK] = _jvp
ad.primitive_transposes[_CHECK] = _transpose
batching.primitive_batchers[_CHECK] = _batch
mlir.register_lowering(_CHECK, _lower, cacheable=False)
