"""A block as a function on the buffers of the `xla` backend."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opreg._ir.nodes import Block, operands, values_in
from opreg._lowering.program import PLACE, HostProgram
from opreg.jax._backend_buffers import (
    LARGE,
    MAX_SPARE,
    Buffer,
    Recycled,
    Slot,
    Spares,
    Window,
    own_settings,
)
from opreg.jax._host import JaxHost
from opreg.jax._lax import checking

_MAX_EMBEDDED = 64  # Elements. XLA is slow to compile around a larger constant, and copies it.


class _Compiled(NamedTuple):
    run: Any
    constants: list[jax.Array]
    errors: list[Exception]  # For each check that a run makes.


class Function:
    """It compiles on its first call, and returns when the work is done."""

    def __init__(self, block: Block, devices: Sequence[Any], spares: Spares | None) -> None:
        self._block, self._spares = block, spares
        values = values_in([block.inputs, block.outputs])
        self._index = values[0].device.index if values else 0
        self._device = devices[self._index]
        self._compiled: dict[tuple[bool, ...], _Compiled] = {}
        self._recycled: dict[int, Slot] = {}  # By the place among the outputs.
        room = 0 if spares is None else MAX_SPARE
        for i, value in enumerate(block.outputs if room else ()):
            if LARGE <= (nbytes := math.prod(value.shape) * value.dtype.itemsize) <= room:
                self._recycled[i] = Slot(value.shape, value.dtype, nbytes, self._device)
                room -= nbytes

    def __call__(self, *buffers: Buffer) -> list[Buffer]:
        arrays, spares = [buffer.array for buffer in buffers], self._spares
        key = tuple(type(array) is Window for array in arrays)
        with own_settings():
            if (compiled := self._compiled.get(key)) is None:
                compiled = self._compiled[key] = self._compile(arrays)
            donated = [spares.take(slot) for slot in self._recycled.values() if spares]
            results, passed = compiled.run(donated, arrays, compiled.constants)
            for result in results:
                result.block_until_ready()
            if passed is not None and not (passed := np.asarray(passed)).all():
                error = compiled.errors[passed.argmin()]
                raise type(error)(*error.args)  # Each run's has a traceback of its own.
        return [
            Recycled(result, self._index, spares, self._recycled[i])
            if spares and i in self._recycled
            else Buffer(result, self._index)
            for i, result in enumerate(results)
        ]

    def _compile(self, arrays: list[Any]) -> _Compiled:
        block = self._block
        errors: list[Exception] = []
        read = dict.fromkeys(value for node in block.nodes for value in operands(node))
        large = [v for v in read if v.constant is not None and v.constant.size > _MAX_EMBEDDED]
        program = HostProgram(block._replace(inputs=[*block.inputs, *large]), (), JaxHost())

        def opreg_part(donated: Any, arrays: list[Any], constants: list[Any]) -> Any:
            inputs = [
                array.opened(value.shape) if type(array) is Window else array
                for array, value in zip(arrays, block.inputs, strict=True)
            ]
            with checking() as checks:
                results = program({PLACE: None}, [*inputs, *constants])
            errors[:] = [check.error for check in checks]
            return results, jnp.stack([check.ok for check in checks]) if checks else None

        sharding = jax.sharding.SingleDeviceSharding(self._device)
        constants = [jax.device_put(value.constant, self._device) for value in large]
        with _tracing_settings():
            jitted = jax.jit(
                opreg_part,
                in_shardings=sharding,
                out_shardings=sharding,
                donate_argnums=0,
                keep_unused=True,
            )
            donated = [jax.ShapeDtypeStruct(s.shape, s.dtype) for s in self._recycled.values()]
            run = jitted.lower(donated, arrays, constants).compile()
        return _Compiled(run, constants, errors)


@contextmanager
def _tracing_settings() -> Iterator[None]:
    with (
        jax.no_tracing(False),
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.allow_f16_reductions(True),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
    ):
        yield
