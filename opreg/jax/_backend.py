"""The `xla` backend: XLA compiles each part of a graph, and each op of an eager call."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import ml_dtypes
import numpy as np

from opreg._backends import Backend
from opreg._core import Array, Device, Op, Tensor
from opreg._core.abstract_eval import infer
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._ir.nodes import Block, Node, Value, operands, values_in
from opreg._lowering.program import lower
from opreg._ops.basics import SCALAR
from opreg._ops.gather import NONZERO
from opreg._passes.target import may_be_compiled
from opreg.jax._backend_buffers import Buffer, Recycled, Spares, borrowed, donated, own_settings
from opreg.jax._backend_functions import Function
from opreg.jax._host import JaxHost
from opreg.jax._lax import RULES

_MAX_KERNELS = 1024  # Compiled ops that eager calls keep.
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_INEXACT = ["float16", ml_dtypes.bfloat16, "float32", "float64", "complex64", "complex128"]


class Xla(Backend):
    name = "xla"
    dtypes = tuple(map(np.dtype, ["bool", *_INTEGERS, *_INEXACT]))
    # The backward of an op that XLA runs may need one that it does not.
    cpu_fallback = True

    def __init__(self) -> None:
        self._devices = jax.local_devices()
        self._spares = Spares()
        self._kernels: OrderedDict[str, Callable[..., Any]] = OrderedDict()

    def upload(self, array: Array, index: int) -> Buffer:
        with own_settings():
            return Buffer(jax.device_put(_canonical(array), self._devices[index]), index)

    def borrow(self, array: Array, index: int) -> Buffer:
        return borrowed(_canonical(array), index, self._devices[index])

    def download(self, buffer: Buffer) -> Array:
        with jax.transfer_guard_device_to_host("allow"):
            return np.asarray(buffer.array)

    def donate(self, buffer: Buffer) -> Array:
        if isinstance(buffer, Recycled) and buffer.slot.device.platform == "cpu":
            return donated(buffer)
        return self.download(buffer).copy()

    def index_of(self, buffer: Buffer) -> int:
        return buffer.index

    def device_count(self) -> int:
        return len(self._devices)

    def supports(self, node: Node) -> bool:
        return RULES.find(node) is not None

    def compile(self, graph: Any) -> Function:
        graph = lower(graph, JaxHost())
        block = graph._block._replace(outputs=list(graph.outputs))
        return Function(block, self._devices, self._spares)

    def _has_kernel(self, op: Op, values: Sequence[Any], results: Any) -> bool:
        return op is NONZERO or self._takes(_node(op, values, results))

    def _takes(self, node: Node) -> bool:
        return may_be_compiled(node, self) and self.supports(node)

    def _kernel(self, op: Op, values: Sequence[Any]) -> Callable[..., Any] | None:
        if op is SCALAR:  # Compiled, it would be so for each value.
            return lambda value, dtype, device: self.upload(np.array(value, dtype), device.index)
        if op is NONZERO:
            return lambda mask: self.upload(NONZERO.kernel("CPU")(self.download(mask)), mask.index)
        if op.name not in RULES:
            return None
        key = f"{op.name}{map_leaves(lambda t: (t.shape, t.dtype, t.device), [*values], Tensor)}"
        if (kernel := self._kernels.get(key) or self._new_kernel(op, values)) is not None:
            self._kernels[key] = kernel
            if len(self._kernels) > _MAX_KERNELS:
                self._kernels.popitem(last=False)
        return kernel

    def _new_kernel(self, op: Op, values: Sequence[Any]) -> Callable[..., Any] | None:
        info, places = info_of(op), leaves([*values], (Tensor, Device))
        device = getattr(places[0], "device", places[0]) if places else Device(self.name)
        node = _node(op, values, infer(op, info, [*values], device)[0])
        if not self._takes(node):
            return None
        block = Block(operands(node), [node], values_in(node.outputs))
        function = Function(block, self._devices, None)

        def kernel(*arguments: Any) -> Any:
            results = iter(function(*leaves(arguments, Buffer)))
            return info.pack(map_leaves(lambda _: next(results), node.outputs, Value))

        return kernel


def _canonical(array: Array) -> Array:
    """NumPy takes any byte but 0 for True, and XLA only 1."""
    return np.asarray(array.view(np.uint8) != 0) if array.dtype.kind == "b" else array


def _node(op: Op, values: Sequence[Any], results: Any) -> Node:
    call = map_leaves(lambda t: Value(t.shape, t.dtype, t.device), [[*values], results], Tensor)
    return Node(op, call[0], call[1], "")
