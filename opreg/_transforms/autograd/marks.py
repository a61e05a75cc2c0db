"""Puts a gradient mark on the tape as the call that it stands for."""

from __future__ import annotations

from typing import Any

from opreg._core import Device, Op, Tensor
from opreg._core.registry import find
from opreg._core.results import wrap_typed
from opreg._core.schema_info import info_of, map_tensors
from opreg._ops.marks import WITH_GRADIENT
from opreg._transforms.autograd.edges import carries_grad, edge_of
from opreg._transforms.autograd.nodes import Call, Node, SavedTensor, blocked
from opreg._transforms.autograd.saved import keep_output
from opreg._transforms.autograd.tape import _keep_inputs, _saves


def _record(results: list[Tensor], values: list[Any], device: Device) -> None:
    _, inputs, call = values
    edges = [edge_of(tensor) for tensor in inputs]
    if call is not None:
        if not any(edges):
            return
        node = _node_of(call, inputs, results, edges, device)
        edges = [(node, i) for i in range(len(results))]
    for result, edge in zip(results, edges, strict=True):
        if carries_grad(result.dtype):
            result._edge = edge


def _node_of(
    call: Any, inputs: list[Tensor], results: list[Tensor], edges: list[Any], device: Device
) -> Node:
    name, arguments, outputs = call
    op = find(name)
    if op is None or (problem := _problem(op, arguments, outputs)) is not None:
        why = "it is not defined. Import the module that defines it." if op is None else problem
        return blocked(WITH_GRADIENT, edges, f"it stands for {name}, but {why}")
    info, impl = info_of(op), op._impl("Autograd")
    saves = _saves(op, info, impl)
    values = list(arguments)
    for i in info.tensor_at:
        values[i] = wrap_typed(values[i], info.types[i], inputs.__getitem__)
    node = Call(op, _keep_inputs(info, values, saves, (), False), edges, device, [])
    for i, (output, declared) in enumerate(zip(outputs, op.functional.schema.returns, strict=True)):
        keep = keep_output if i in saves else SavedTensor
        node.outputs.append(
            map_tensors(keep, wrap_typed(output, declared.type, results.__getitem__))
        )
    return node


def _problem(op: Op, arguments: Any, outputs: Any) -> str | None:
    if arguments is None:
        return "its written arguments overlap others. Pass copies that do not."
    if op._impl("Autograd") is None:
        return "that has no Autograd impl here. Import the module that registers it."
    if len(outputs) != len(op.functional.schema.returns) or (
        len(arguments) != len(op.schema.arguments) and not op.schema.is_vararg
    ):
        return "its schema has changed. Capture and decompose again."
    return None


WITH_GRADIENT._tape_rule = _record
