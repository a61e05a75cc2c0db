"""A translated graph as ONNX's messages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import helper

from opreg._core import Array
from opreg.onnx._builder import Call
from opreg.onnx._dtypes import IR_VERSION, OPSET, code_of
from opreg.onnx._translation import Port, Program


def bytes_of(array: Array) -> Any:
    """The elements in C order, with no copy where they lie so."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def fill(tensor: Any, name: str, array: Array, with_data: bool = True) -> Any:
    tensor.name, tensor.data_type = name, code_of(array.dtype)
    tensor.dims.extend(array.shape)
    if with_data:
        tensor.raw_data = bytes(bytes_of(array))
    return tensor


def _node(call: Call) -> Any:
    attributes = {
        name: fill(onnx.TensorProto(), "", value) if isinstance(value, np.ndarray) else value
        for name, value in call.attributes.items()
    }
    node = onnx.NodeProto(op_type=call.operator, input=call.inputs, output=call.outputs)
    node.name = call.name or call.outputs[-1]
    node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
    if call.source:
        node.doc_string = call.source
    if call.domain:
        node.domain, node.overload = call.domain, call.overload
    return node


def _opsets(domains: Iterable[str]) -> list[Any]:
    names = sorted({"", *domains})
    return [helper.make_opsetid(name, 1 if name else OPSET) for name in names]


def _typed(ports: list[Port]) -> list[Any]:
    return [helper.make_tensor_value_info(p.name, code_of(p.dtype), p.shape) for p in ports]


def function_proto(domain: str, name: str, body: Program, attributes: list[str]) -> Any:
    constants = [Call("Constant", [], [n], {"value": a}, "") for n, a in body.arrays.items()]
    calls = [*constants, *[call._replace(source="") for call in body.calls]]
    inputs, outputs = ([port.name for port in ports] for ports in (body.inputs, body.outputs))
    opsets = _opsets(call.domain for call in calls)
    nodes = list(map(_node, calls))
    return helper.make_function(domain, name, inputs, outputs, nodes, opsets, attributes)


def _last_overload(like: Any) -> Any:
    """One that no node calls, so that a runtime which takes the last body for all calls fails."""
    node = helper.make_node("needs_overloads", like.input, like.output, domain=like.domain)
    opsets = _opsets([like.domain])
    return helper.make_function(
        like.domain, like.name, like.input, like.output, [node], opsets, overload="unused"
    )


def model_proto(name: str, program: Program, functions: dict[tuple[str, str, str], Any]) -> Any:
    """All of the model but its initializers. It has those `functions` that some node calls."""
    model = onnx.ModelProto(ir_version=IR_VERSION, producer_name="opreg")
    graph = model.graph
    graph.name = name
    graph.node.extend(map(_node, program.calls))
    graph.input.extend(_typed(program.inputs))
    graph.output.extend(_typed(program.outputs))
    graph.value_info.extend(_typed(program.typed))
    called, nodes = set(), list(graph.node)
    while nodes:
        node = nodes.pop()
        if (key := (node.domain, node.op_type, node.overload)) not in called:
            called.add(key)
            nodes += functions[key].node if key in functions else ()
    model.functions.extend(function for key, function in functions.items() if key in called)
    bodies = Counter(key[:2] for key in called)
    overloaded = {(f.domain, f.name): f for f in model.functions if bodies[f.domain, f.name] > 1}
    model.functions.extend(list(map(_last_overload, overloaded.values())))
    model.opset_import.extend(_opsets(domain for domain, _, _ in called))
    return model
