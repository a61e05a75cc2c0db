"""Puts a gradient mark on the tape as the call that it stands for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from opreg._core import Device, Tensor, abstract_tensor
from opreg._core.schema_info import info_of, leaves, map_tensors
from opreg._core.stack import grad_enabled
from opreg._ops.marks import WITH_GRADIENT, MarkedCall
from opreg._transforms.autograd.edges import carries_grad, edge_of
from opreg._transforms.autograd.engine import op_vjp
from opreg._transforms.autograd.nodes import Call, Node, Rule, SavedTensor, blocked
from opreg._transforms.autograd.saved import keep_output, recall, saved_as_is, snapshot
from opreg._transforms.autograd.tape import keep_inputs, saves_of


def _record(results: list[Tensor], values: list[Any], device: Device) -> None:
    outputs, inputs, data = values
    edges = [edge_of(tensor) for tensor in inputs]
    if data is not None:
        call = MarkedCall(*data)
        if call.has_only("JVP") and call.op._impl("Composite") is not None:
            edges = [edge_of(tensor) for tensor in outputs]
        elif any(edges):
            node = _node_of(call, inputs, results, edges, device)
            edges = [(node, i) for i in range(len(results))]
        else:
            return
    for result, edge in zip(results, edges, strict=True):
        if carries_grad(result.dtype):
            result._edge = edge


def _node_of(
    call: MarkedCall, inputs: list[Tensor], results: list[Tensor], edges: list[Any], device: Device
) -> Node:
    if (problem := call.problem("Autograd")) is not None:
        return blocked(WITH_GRADIENT, edges, problem)
    op = call.op
    info = info_of(op)
    saves = saves_of(op, info, op._impl("Autograd"))
    values = keep_inputs(info, call.values(inputs), saves, (), False)
    outputs = [
        map_tensors(keep_output if i in saves else SavedTensor, output)
        for i, output in enumerate(call.outputs(results))
    ]
    if call.batched:
        return Rule(
            edges, partial(_batched_backward, call, leaves([values, outputs], SavedTensor), device)
        )
    return Call(op, values, edges, device, outputs)


def _batched_backward(
    call: MarkedCall,
    saved: list[SavedTensor],
    device: Device,
    node: Node,
    gradients: dict[int, Tensor],
    wanted: Sequence[Any],
) -> list[Tensor | None]:
    """The op's backward for each element. An input that all of them share gets the sum."""
    from opreg._transforms.vmap.derivatives import for_each_element

    count, tensors = len(wanted), [recall(each) for each in saved]
    for at, tensor in enumerate(tensors[count:]):
        if tensor is not None and grad_enabled.get() and carries_grad(tensor.dtype):
            tensors[count + at] = tensor = snapshot(tensor)
            tensor._edge = (node, at)  # The node cannot hold this edge: that would be a cycle.

    def of_element(inputs: list[Any], rest: tuple[list[Any], dict[int, Tensor]]) -> Any:
        kept = list(map(element, saved, depths, [*inputs, *rest[0]]))
        values, outputs = call.values(kept[:count]), call.outputs(kept[count:])
        return op_vjp(call.op, values, outputs, rest[1], wanted, device)

    def element(whole: SavedTensor, depth: int, tensor: Tensor | None) -> SavedTensor:
        if tensor is not None:
            return saved_as_is(tensor)  # type: ignore[no-any-return]
        like = abstract_tensor(whole.shape[depth:], whole.dtype, device)
        return SavedTensor(like) if whole.watch is None else SavedTensor(like, like, whole.watch)

    levels = len(call.batched)
    depths = [*map(sum, zip(*call.batched, strict=True)), *[levels] * (len(saved) - count)]
    rest = tensors[count:], gradients
    return for_each_element(of_element, call.batched, tensors[:count], rest, sums=True)


WITH_GRADIENT._tape_rule = _record
