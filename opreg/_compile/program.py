"""A block as a program for the C++ loop.

A *direct* program works on NumPy arrays and calls the built-in kernels themselves. Any other works
on Tensors through ordinary op calls, so devices, modes, the tape and captures all see it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from opreg._C import Loop
from opreg._compile.assembler import BINDINGS, Assembler
from opreg._compile.checks import has_dtype_view, result_check
from opreg._compile.fusing import fused_pairs, own_kernel
from opreg._core import CPU, Op, Tensor, abstract_tensor, call, constant
from opreg._core.abstract_eval import AbstractEval
from opreg._core.call_errors import as_opreg_error
from opreg._core.schema_info import info_of, map_tensors
from opreg._core.stack import GradMode, current_tracer, grad_enabled, nested_grad_mode, setting
from opreg._ir.errstate import under_errstate
from opreg._ir.nodes import Block, Node, Value, values_in
from opreg._ops.functional_forms import expand_functional
from opreg._symbolic import Symbol, same_shape


class Program:
    """`program(bindings, inputs)` gives the outputs of a block."""

    def __init__(self, block: Block, symbols: Sequence[Symbol], direct: bool) -> None:
        assembler = _Assembler(block.inputs, symbols, direct)
        assembler.add_all(block.nodes, block.outputs)
        result = assembler.operand(block.outputs)
        translate = partial(_translate, assembler.ops)
        self._loop = Loop(assembler.slots, assembler.steps, result, translate)

    def __call__(self, bindings: Any, sources: Sequence[Any]) -> Any:
        return self._loop.run(bindings, *sources)


def _translate(ops: dict[int, Op], index: int, error: Exception) -> Exception:
    return as_opreg_error(ops[index], error) if index in ops else error


class _Assembler(Assembler):
    def __init__(self, sources: Sequence[Value], symbols: Sequence[Symbol], direct: bool) -> None:
        super().__init__(sources, symbols)
        self.direct = direct
        self.ops: dict[int, Op] = {}  # The steps that are built-in kernels.
        self._kernels: dict[Op, Any] = {}

    def constant(self, value: Value) -> int:
        assert value.constant is not None, "a node reads a value that nothing gives"
        if self.direct:
            return self.fixed(value.constant)
        return self.step(_DeviceConstant(value), [])

    def add_all(self, nodes: Sequence[Node], wanted: Any) -> None:
        fused = fused_pairs(nodes, wanted) if self.direct else {}
        reads_bytes = cache(partial(has_dtype_view, nodes, wanted))
        for at, node in enumerate(nodes):
            if at in fused:
                self._add_fused(fused[at], node, nodes[at + 1])
            elif at - 1 not in fused:
                self._add(node, reads_bytes)

    def _add(self, node: Node, reads_bytes: Callable[[], bool]) -> None:
        op, outputs = node.op, node.outputs
        arguments = tuple(map(self.operand, node._values))
        if op not in self._kernels:
            self._kernels[op] = own_kernel(op) if self.direct else None
        kernel = self._kernels[op]
        if kernel is None:
            slot = self.step(under_errstate(node, self._caller(node)), arguments)
        else:
            self.ops[len(self.steps)] = op
            step = under_errstate(node, kernel) if node.errstate else kernel
            slot = self.step(step, arguments, _reusable(kernel, node))
        if type(kernel) is np.ufunc and len(outputs) == 1 and outputs[0].shape:
            self.places[outputs[0]] = slot  # A ufunc gives no new sizes.
            return
        new = self.new_symbols(outputs)
        if new or (outputs and not op._builtin):
            self.step(result_check(node, new, reads_bytes), [slot, BINDINGS])
        self.unpack(outputs[0] if len(outputs) == 1 else outputs, slot)
        # In place of a 0-d array NumPy gives a scalar, which no later kernel could write.
        for value in values_in(outputs) if kernel is not None else ():
            if not value.shape:
                self.places[value] = self.step(np.asarray, [self.places[value]])

    def _caller(self, node: Node) -> Callable[..., Any]:
        op = node.op
        if self.direct and op._arrays == "torch" and not node.inputs:
            return partial(_call_for_arrays, op)
        if self.direct:
            return partial(_call_with_keywords, op) if info_of(op).keywords else op
        if node.no_grad:
            return partial(_call_without_grad, op, node._grad_mode)
        return partial(call, op)

    def _add_fused(self, kernel: Callable[..., Any], compute: Node, store: Node) -> None:
        target, _, path = store._values
        arguments = [self.operand(value) for value in (target, path, *compute._values)]
        self.ops[len(self.steps)] = compute.op
        self.step(under_errstate(compute, kernel), arguments)


def _reusable(kernel: Any, node: Node) -> int:
    if type(kernel) is not np.ufunc or kernel.signature is not None or kernel.nout != 1:
        return 0
    result = node.outputs[0]
    mask = 0
    for i, value in enumerate(node._values if result.shape else ()):
        if value.dtype == result.dtype and (
            value.shape is result.shape or same_shape(value.shape, result.shape)
        ):
            mask |= 1 << i
    return mask


def _call_for_arrays(op: Op, *values: Any) -> Any:
    """Called by itself with no array, an op in torch would give torch tensors."""
    return map_tensors(lambda tensor: tensor._buffer, call(op, *values))


def _call_with_keywords(op: Op, /, *values: Any) -> Any:
    args, kwargs = info_of(op).split(values)
    return op(*args, **kwargs)


def _call_without_grad(op: Op, grad_mode: GradMode, /, *values: Any) -> Any:
    with setting(grad_enabled, nested_grad_mode(grad_enabled.get(), grad_mode)):
        return expand_functional(op, list(values)) if op._original else call(op, *values)


class _DeviceConstant:
    """A constant as a Tensor on its device. A real run uploads it once."""

    def __init__(self, value: Value) -> None:
        self.value = value
        self.uploaded: Tensor | None = None

    def __call__(self) -> Tensor:
        value, tracer = self.value, current_tracer()
        if isinstance(tracer, AbstractEval):
            return abstract_tensor(value.shape, value.dtype, value.device)
        if tracer is not None or value.device is CPU:
            return constant(value.constant, value.device)
        if self.uploaded is None:
            self.uploaded = constant(value.constant, value.device)
        return self.uploaded
