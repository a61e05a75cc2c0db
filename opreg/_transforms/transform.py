"""`Transform`: the base of the interpreters whose rules run on what was current before them."""

from __future__ import annotations

from typing import Any

import numpy as np

from opreg._context import context, with_stack
from opreg._core import CPU, Device, Op, Tensor, call, constant, wrap
from opreg._core.interpreter import Hint, Interpreter
from opreg._core.schema_info import SchemaInfo
from opreg._core.stack import current_stack, current_tracer, grad_enabled, nested_grad_mode, setting
from opreg._ops.basics import copy, copy_with_strides
from opreg._ops.functional_forms import expand_functional
from opreg._transforms.autograd.edges import edge_of
from opreg._transforms.autograd.nodes import Junction


class Transform(Interpreter):
    """It stands below a `Functionalize`. As it is, it passes each call on."""

    # Whether the tape outside records a backward that the function runs without `create_graph`.
    tapes_backward = False

    def __init__(self, parent: Interpreter | None) -> None:
        super().__init__(parent)
        self.grad_mode = grad_enabled.get()  # Outside. The function can only make it stricter.

    def outside(self) -> setting:
        inner = grad_enabled.get()
        if inner is None and self.tapes_backward:
            inner = True
        grad_mode = nested_grad_mode(self.grad_mode, inner)
        return setting(context, with_stack(self.parent), grad_enabled, grad_mode)

    def process(
        self, op: Op, info: SchemaInfo, values: list[Any], device: Device, hint: Hint | None = None
    ) -> Any:
        with self.outside():
            return call_pure(op, values)

    def freeze(self, array: Any, device: Device) -> Any:
        if not isinstance(array, np.ndarray):
            return wrap(array, device)
        own = copy_with_strides(array)
        if self.tracer is None and device is CPU:
            return wrap(own)
        with self.outside():
            return constant(own, device)


def call_pure(op: Op, values: list[Any]) -> Any:
    """`call`, for an op that may be a functional form."""
    if op._original is None or (current_tracer() is not None and grad_enabled.get()):
        return call(op, *values)
    return expand_functional(op, values)  # Its copies keep their places on the tape.


def writable_copy(tensor: Tensor) -> Tensor:
    """A new root with the value and the strides of `tensor`. A tracer needs no call for that."""
    tracer = current_tracer()
    if tracer is None or tensor._owner is not tracer:
        return copy(tensor, "strides")
    root = tracer.snapshot(tensor)
    if grad_enabled.get() and (edge := edge_of(tensor)) is not None:
        root._edge = (Junction([edge]), 0)
    return root


def is_recording() -> bool:
    """Whether the calls made here end up as the nodes of a graph."""
    top = current_stack()
    while top is not None and top.has_data:
        top = top.parent
    return top is not None
