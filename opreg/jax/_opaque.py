"""`opreg_call`: a step as a primitive of JAX, with no derivative.

`jax.vmap` only notes a merge or a loop, as a `Mapped` step. The lowering first splits that among
the devices, and then each device merges or loops over its own part. So a batch hides no sharded
axis from XLA. Within one device's part, the primitive has a `launch`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any, Final

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from opreg._core import Op
from opreg._lowering.tracing import DECLINES
from opreg.jax import _native, _partitioning, _traces
from opreg.jax._callbacks import Caller, by_callback, call_host, call_host_in_order, is_eager
from opreg.jax._linear import detached, merged
from opreg.jax._shards import on_whole_mesh, result_types, typed_as, varying_like, without_mesh
from opreg.jax._steps import ByVmapImpl, Mapped, OpStep, Step
from opreg.jax._sums import SUM_RULES, WHOLE, Plan, Summed, rebind

# It adds one call of a step that is no plain `Mapped` to the current trace.
Launch = Callable[..., Sequence[Any]]
# `Mapped.summed` for each batch that is still to be merged, from the innermost.
Levels = tuple[frozenset[int], ...]

_KEPT: Final = 128  # Compiled steps, for calls outside `jit`.
_opened: ContextVar[tuple[Op, ...]] = ContextVar("opreg.jax_opened", default=())

_call = core.Primitive("opreg_call")
_call.multiple_results = True


def call_opaque(step: Step, operands: Sequence[Any]) -> list[Any]:
    return list(_call.bind(*varying_like(operands, operands), step=step))


def call_in_order(step: Step, operands: Sequence[Any]) -> list[Any]:
    """For a step with an effect, which happens for each element of a batch, and is never split."""

    def effect(*arrays: Any) -> Any:
        return call_host_in_order(step.host, arrays, step.results, step.aliases)

    def batch(size: int, flags: Any, *arrays: Any) -> Any:
        fronted, flags = _with_written_batched(step, arrays, flags, size, None)
        kind = ByVmapImpl if isinstance(step, OpStep) and step.has_vmap_impl(flags) else Mapped
        mapped = kind(step, flags, size)
        found = call_in_order(mapped, fronted) if size else _zeros(mapped, fronted)
        return found, [True] * len(found)

    if is_eager(operands):
        return list(effect(*operands))
    function = jax.custom_batching.custom_vmap(partial(on_whole_mesh, effect))
    function.def_vmap(batch)
    found = function(*jax.lax.stop_gradient(operands))
    return _typed(step, found, operands)


def _typed(step: Step, results: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """Results that were computed in another way, with the types that the primitive's would have."""
    return list(map(typed_as, results, _types(*map(jax.typeof, operands), step=step)))


def _zeros(step: Step, operands: Sequence[Any]) -> list[Any]:
    return _typed(step, [jnp.zeros(y.shape, y.dtype) for y in step.results], operands)


def _with_written_batched(
    step: Step, arrays: Sequence[Any], flags: Sequence[bool], size: int, mesh_axis: Any
) -> tuple[list[Any], list[bool]]:
    """Each element writes its own copy."""
    shared = [i for i in step.aliases if not flags[i]]
    copies = [batching.bdim_at_front(arrays[i], None, size, mesh_axis) for i in shared]
    return merged(arrays, shared, copies), merged(flags, shared, [True] * len(shared))


def _batch(axis: Any, arrays: Any, dims: Any, *, step: Step, **params: Any) -> Any:
    if all(dim is None for dim in dims):
        return _call.bind(*arrays, step=step, **params), [None] * len(step.results)
    size, pairs = axis.size, zip(arrays, dims, strict=True)
    arrays = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]
    flags = [dim is not None for dim in dims]
    arrays, flags = _with_written_batched(step, arrays, flags, size, axis.explicit_mesh_axis)
    if type(size) is not int:  # One of `jax.export`.
        found = _loop(lambda *xs: call_opaque(step, xs), arrays, flags)
    elif not size:
        found = _zeros(Mapped(step, flags, size), arrays)
    elif params:
        found = _batch_on_device(step, arrays, flags, size, **params)
    elif isinstance(step, OpStep):
        found = _batch_op(step, arrays, flags, size)
    else:
        found = call_opaque(Mapped(step, flags, size), arrays)
    summed = params["levels"][0] if params else step.unused
    found = [y.sum(0, y.dtype) if i in summed else y for i, y in enumerate(found)]
    return found, [None if i in summed else 0 for i in range(len(found))]


def _batch_op(step: OpStep, arrays: list[Any], flags: list[bool], size: int) -> list[Any]:
    call = step.call
    _traces.depend_on([call.op])
    if step.has_vmap_impl(flags):
        staged = _traces.vmap(call, detached(arrays), flags, size)
        if callable(staged):
            return _typed(ByVmapImpl(step, flags, size), staged(), arrays)
        if staged != DECLINES:
            return call_opaque(ByVmapImpl(step, flags, size), arrays)
    # A Composite may call its own op, for the kernel's sake.
    if step.merge(flags, size, step.unused) is None and call.op not in _opened.get():

        def element(*operands: Any) -> list[Any] | None:
            staged = _traces.composite(call, operands)
            return staged() if callable(staged) else None

        token = _opened.set((*_opened.get(), call.op))
        try:
            found = jax.vmap(element, _in_axes(flags))(*detached(arrays))
        finally:
            _opened.reset(token)
        if found is not None:
            return _typed(Mapped(step, flags, size), found, arrays)
    return call_opaque(Mapped(step, flags, size), arrays)


def _in_axes(flags: Sequence[bool]) -> tuple[int | None, ...]:
    return tuple(0 if flag else None for flag in flags)


def _on_device(step: Step, launch: Launch, *arrays: Any, levels: Levels = ()) -> list[Any]:
    """The step on one device's part of its operands."""
    if type(step) is Mapped:
        element = partial(_on_device, step.inner, launch, levels=(step.summed, *levels))
        dims = [None if i in step.summed else 0 for i in range(len(step.results))]
        found = jax.vmap(element, _in_axes(step.flags), dims)(*arrays)
        return [y[None] if i in step.summed else y for i, y in enumerate(found)]
    step, operands = step.fitted(arrays)
    return list(_call.bind(*operands, step=step, launch=launch, levels=levels))


def _batch_on_device(
    step: Step, arrays: list[Any], flags: list[bool], size: int, launch: Launch, levels: Levels
) -> list[Any]:
    run = partial(_on_device, step, launch, levels=levels[1:])
    if isinstance(step, OpStep) and (merge := step.merge(flags, size, levels[0])) is not None:
        places = step.call.tensor_operands
        tensors = merge.operands(jnp, [arrays[i] for i in places])
        found = run(*merged(arrays, places, tensors))
        return [
            y[None] if merge.is_summed(at) else merge.output(jnp, at, y)
            for at, y in zip(step.call.output_places(), found, strict=True)
        ]
    if isinstance(step, ByVmapImpl) and step.flags == tuple(flags):
        pairs = zip(arrays, flags, strict=True)
        joined = [jax.lax.collapse(x, 0, 2) if flag else x for x, flag in pairs]
        found = run(*joined)
        return [y.reshape(size, step.size, *y.shape[1:]) for y in found]
    if is_eager(arrays):
        return list(_launch(Mapped(step, flags, size), *arrays))
    return _loop(run, arrays, flags)


def _loop(fn: Callable[..., list[Any]], arrays: list[Any], flags: list[bool]) -> list[Any]:
    places = [i for i, flag in enumerate(flags) if flag]
    batches = [arrays[i] for i in places]
    return list(jax.lax.map(lambda own: fn(*merged(arrays, places, own)), batches))


def _launch(step: Step, *arrays: Any, caller: Caller = by_callback, will_meet: bool = False) -> Any:
    call = step.call if isinstance(step, OpStep) and not is_eager(arrays) else None
    if call is not None and (native := _native.function_for(call, will_meet)) is not None:
        _traces.depend_on([call.op])
        return native(*arrays)
    return call_host(step.host, arrays, step.results, step.aliases, caller)


@dataclasses.dataclass(frozen=True)
class _ByKey:
    key: Hashable
    step: Step = dataclasses.field(compare=False)


@lru_cache(_KEPT)
def _jitted(known: _ByKey) -> Callable[..., Any]:
    return jax.jit(partial(_call.bind, step=known.step))


def _evaluate(*arrays: Any, step: Step, launch: Launch | None = None, **_: Any) -> Any:
    if launch is not None:
        return launch(step, *arrays)
    if is_eager(arrays):
        return _on_device(step, _launch, *arrays)
    function = (
        _jitted(_ByKey(step.key, step)) if step.key else jax.jit(partial(_call.bind, step=step))
    )
    with jax.disable_jit(False):
        return function(*arrays)


def _lower(context: Any, *operands: Any, step: Step, launch: Launch | None = None, **_: Any) -> Any:
    if launch is None and _partitioning.may_split(context, step):

        def on_shard(caller: Caller, will_meet: bool, *arrays: Any) -> list[Any]:
            return _on_device(step, partial(_launch, caller=caller, will_meet=will_meet), *arrays)

        return _partitioning.lower_split(context, step, on_shard, operands)
    if launch is None and type(step) is Mapped:
        return without_mesh(partial(_on_device, step, _launch))(context, *operands)
    return without_mesh(partial(launch or _launch, step))(context, *operands)


def _types(*avals: Any, step: Step, **_: Any) -> list[Any]:
    return result_types(avals, step.results, step.free_axes)


def _jvp(arrays: Any, tangents: Any, **params: Any) -> Any:
    results = _call.bind(*arrays, **params)
    return results, [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results]


def _transpose(cotangents: Any, *arrays: Any, **_: Any) -> list[None]:
    """The `with_tangents` on its results has taken their cotangents."""
    assert all(type(each) is ad.Zero for each in cotangents)
    return [None] * len(arrays)


def _dce(used: list[bool], eqn: core.JaxprEqn) -> Any:
    step, inputs = eqn.params["step"], [any(used)] * len(eqn.invars)
    unused = frozenset(i for i in step.sums - step.unused if not used[i])
    if not unused or not any(used):
        return inputs, eqn if any(used) else None
    step = step.sparing(unused, [WHOLE] * len(used))
    avals = _types(*[x.aval for x in eqn.invars], step=step)
    outvars = merged(eqn.outvars, [*unused], [core.DropVar(avals[i]) for i in unused])
    return inputs, eqn.replace(outvars=outvars, params={**eqn.params, "step": step})


def _sums(eqn: core.JaxprEqn, results: list[Summed]) -> Plan:
    step = eqn.params["step"]
    if any(results[i] for i in step.sums):
        step = step.sparing(frozenset(), results)
    return partial(rebind, eqn, step=step), [WHOLE] * len(eqn.invars)


_call.def_impl(_evaluate)
_call.def_abstract_eval(_types)
mlir.register_lowering(_call, _lower, cacheable=False)
batching.fancy_primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
pe.dce_rules[_call] = _dce
SUM_RULES[_call.name] = _sums
