"""Runs a Python function of arrays as one step of a JAX program."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import find_top_trace, take_current_trace

from opreg._backends import get_backend
from opreg._core import is_floating
from opreg.jax._loops import keep_effects_in_loops
from opreg.jax._numbers import keeping_subnormals
from opreg.jax._ordering import in_order
from opreg.jax._x64 import is_wide, packed, unpacked

# It takes a NumPy or CuPy array for each operand, and gives one for each result. It may write
# the operands that have an alias, and no other.
Host = Callable[[list[Any]], Sequence[Any]]
Results = Sequence[jax.ShapeDtypeStruct]
# It makes a JAX function of a `Host`, its results and its aliases.
Caller = Callable[[Host, Results, Mapping[int, int]], Callable[..., Any]]


def is_tracing() -> bool:
    with take_current_trace() as trace:  # It leaves the trace that evaluates in its place.
        return trace is not find_top_trace(())


def is_eager(operands: Sequence[Any]) -> bool:
    """Whether nothing is being traced, and the operands are plain arrays on one CPU."""
    return not is_tracing() and all(
        not isinstance(x, jax.core.Tracer) and jnp.asarray(x).devices() == {jax.devices("cpu")[0]}
        for x in operands
    )


def by_callback(host: Host, results: Results, aliases: Mapping[int, int]) -> Callable[..., Any]:
    callback = partial(run_on_buffers, host, aliases)
    return buffer_callback(callback, list(results), input_output_aliases=dict(aliases))  # type: ignore[no-any-return]


def call_host(
    host: Host,
    operands: Sequence[Any],
    results: Results,
    aliases: Mapping[int, int],
    caller: Caller = by_callback,
) -> Any:
    if is_eager(operands):  # XLA would compile each such call anew, and wrap its exceptions.
        return [jnp.asarray(x) for x in _on_copies(host, results, aliases, operands)]

    if any(_is_packed(x.dtype) for x in (*operands, *results)):
        return _call_unpacked(host, operands, results, caller)
    return caller(host, results, aliases)(*operands)


def _is_packed(dtype: Any) -> bool:
    return bool(jax.dtypes.itemsize_bits(dtype) < 8)


def _call_unpacked(host: Host, operands: Sequence[Any], results: Results, caller: Caller) -> Any:
    """XLA packs int4 and float4, and NumPy does not, so they cross in a wider dtype."""

    def carrier(dtype: Any) -> Any:
        return dtype if not _is_packed(dtype) else np.float32 if is_floating(dtype) else np.int8

    dtypes = [x.dtype for x in operands]

    def carried(arrays: list[Any]) -> list[Any]:
        values = host([x.astype(dtype) for x, dtype in zip(arrays, dtypes, strict=True)])
        return [x.astype(carrier(x.dtype), copy=False) for x in values]

    likes = [jax.ShapeDtypeStruct(x.shape, carrier(x.dtype)) for x in results]
    wide = [jnp.astype(x, carrier(x.dtype)) for x in operands]
    found = call_host(carried, wide, likes, {}, caller)
    return [x.astype(like.dtype) for x, like in zip(found, results, strict=True)]


def run_on_buffers(
    host: Host, aliases: Mapping[int, int], context: Any, outputs: Sequence[Any], *inputs: Any
) -> None:
    """What XLA calls, with its own buffers."""
    buffers = [*inputs, *outputs]
    if buffers and _is_cuda(buffers[0]):
        with _stream_of(context, buffers[0]):
            _fill(host, aliases, [*map(_cupy().asarray, buffers)], len(inputs))
        return
    arrays = [*map(np.asarray, buffers)]
    for array in arrays[: len(inputs)]:
        array.setflags(write=False)  # XLA hands its inputs over as writeable.
    _fill(host, aliases, arrays, len(inputs))


def _fill(host: Host, aliases: Mapping[int, int], arrays: list[Any], count: int) -> None:
    """The first `count` arrays are the operands, and the others get the results."""
    operands, targets = arrays[:count], arrays[count:]
    for at, to in aliases.items():
        operands[at] = targets[to]
    # XLA may run this on the caller's thread, whose modes are not this call's.
    values = keeping_subnormals(Context().run, host, operands)
    for target, value in zip(targets, values, strict=True):
        if value is not target:
            target[...] = value


def call_host_in_order(
    host: Host, operands: Sequence[Any], results: Results, aliases: Mapping[int, int]
) -> Any:
    """For an effect. Only this slower kind of callback keeps its place among the others."""
    if is_eager(operands):
        return call_host(host, operands, results, aliases)
    keep_effects_in_loops()
    # JAX would narrow what crosses this callback, by the setting of the thread that runs it.
    types = [(np.shape(x), x.dtype) for x in operands]
    carriers = jax.eval_shape(lambda *ys: [*map(packed, ys)], *results)

    def callback(*arrays: Any) -> Any:
        given = [
            np.ravel(np.asarray(x)).view(dtype).reshape(shape) if is_wide(dtype) else x
            for x, (shape, dtype) in zip(arrays, types, strict=True)
        ]
        values = keeping_subnormals(_on_copies, host, results, aliases, given)
        return [
            y.ravel().view(like.dtype).reshape(like.shape) if is_wide(y.dtype) else y
            for y, like in zip(values, carriers, strict=True)
        ]

    ordered = partial(io_callback, callback, carriers, ordered=True)
    found = in_order(ordered, [*map(packed, operands)])
    return [unpacked(y, like.dtype) for y, like in zip(found, results, strict=True)]


def _on_copies(
    host: Host, results: Results, aliases: Mapping[int, int], operands: Any
) -> list[Any]:
    # JAX passes a Python number on as a subclass of it that has a dtype.
    arrays = [np.array(x, x.dtype, copy=i in aliases or None) for i, x in enumerate(operands)]
    values = Context().run(host, arrays)
    return [np.asarray(x, like.dtype) for x, like in zip(values, results, strict=True)]


def _is_cuda(buffer: Any) -> bool:
    return bool(buffer.__dlpack_device__()[0] == 2)


def _cupy() -> Any:
    get_backend("cuda")  # It says what to install.
    return importlib.import_module("cupy")


@contextmanager
def _stream_of(context: Any, buffer: Any) -> Iterator[None]:
    """CuPy's work goes to XLA's stream."""
    cuda, stream = _cupy().cuda, SimpleNamespace(__cuda_stream__=lambda: (0, context.stream))
    with cuda.Device(buffer.__dlpack_device__()[1]), cuda.Stream.from_external(stream):
        yield
