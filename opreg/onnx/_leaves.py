"""A leaf is a node of its own domain. Its body, where ONNX can express it, is a function."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from opreg._compile.capture import capture
from opreg._context import using
from opreg._core import Tensor, abstract_tensor
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import OpregError
from opreg._ir.nodes import Node, Value, values_in
from opreg._ir.symbols import symbols_given
from opreg._leaves.parameter_lifting import LiftedParameters
from opreg._leaves.variants import Variant
from opreg._symbolic import Sym, Symbol, example, simplify, structure_key, sym_of
from opreg.onnx._builder import Call, Wire
from opreg.onnx._dtypes import Inexpressible, code_of
from opreg.onnx._protos import function_proto
from opreg.onnx._sizes import Scope
from opreg.onnx._translation import Program, translate


class Leaves:
    """The functions of one model. Calls of one name whose bodies differ are overloads."""

    def __init__(self, checks: bool) -> None:
        self.checks = checks
        self.functions: dict[tuple[str, str, str], Any] = {}
        self._overloads: dict[tuple[str, str], dict[bytes, str]] = {}

    def write(self, b: Scope, node: Node, arguments: list[Any]) -> list[Wire]:
        op = node.op.original
        if op.effectful:
            raise Inexpressible("has an effect, and a model has none. Take the call out.")
        if op is not node.op and arguments[-1] is not None:
            raise Inexpressible("writes an argument that overlaps another. Pass a copy.")
        domain, name = op.name.split("::")
        attributes = _attributes(node)
        overload = self._overload(domain, name, self._body(node), list(attributes))
        inputs = [
            each.name if type(each) is Wire else b.scalar(each).name
            for each in leaves(arguments, (Wire, Sym))
        ]
        results = [Wire(b.name(name), v.dtype, v.shape) for v in values_in(node.outputs)]
        outputs = [wire.name for wire in results]
        b.calls.append(Call(name, inputs, outputs, attributes, b.source, "", domain, overload))
        if not b.symbols.keys() >= set(symbols_given(node)):
            b.observe(
                [
                    (size, b.size_of(wire, axis), f"axis {axis} of {op.name} at {b.source}")
                    for wire in results
                    for axis, size in enumerate(wire.shape)
                    if isinstance(size, Sym)
                ]
            )
        return results

    def _overload(self, domain: str, name: str, body: Program | None, attributes: list[str]) -> str:
        function = None if body is None else function_proto(domain, name, body, attributes)
        overloads = self._overloads.setdefault((domain, name), {})
        key = b"" if function is None else function.SerializeToString()
        overload = overloads.setdefault(key, str(len(overloads) or ""))
        if function is not None:
            function.overload = overload
            self.functions[domain, name, overload] = function
        return overload

    def _body(self, node: Node) -> Program | None:
        """None where the body cannot be traced or expressed: then the runtime must know it."""
        sizes: dict[Any, Any] = {}

        def own(size: Any) -> Any:
            """A function learns each size from its inputs, so `n * m` is one symbol to it."""
            if not isinstance(size := simplify(size), Sym):
                return size
            symbol = Symbol("size", size.node.kind, example=example(size))
            return sizes.setdefault(structure_key(size), sym_of(symbol))

        def stand_in(item: Any) -> Any:
            if type(item) is Value:
                return abstract_tensor(tuple(map(own, item.shape)), item.dtype, item.device)
            return sym_of(Symbol("number", item.node.kind, example=example(item)))

        def body(*inputs: Any) -> list[Tensor]:
            given = iter(inputs)
            values = map_leaves(lambda _: next(given), list(node._values), (Value, Sym))
            args, kwargs = info_of(node.op).split(values)
            return leaves(node.op(*args, **kwargs), Tensor)

        examples = [stand_in(item) for item in leaves(node._values, (Value, Sym))]
        try:
            with using(shape_env=None):
                program = translate(capture(body)(*examples), self.checks, self.write, True)
        except (Inexpressible, OpregError):
            return None
        except Exception:
            # Python that needs data fails in ways of its own. Its Abstract impl says to expect it.
            if "Abstract" not in node.op.original._impls:
                raise
            return None
        return program if len(program.inputs) == len(examples) else None


def _attributes(node: Node) -> dict[str, Any]:
    """The arguments that are not inputs, and the plain settings of the leaf's object."""
    op, found = node.op.original, {}
    for argument, value in zip(op.schema.arguments, node._values, strict=False):
        if value is None or leaves(value, (Value, Sym)):
            continue
        found[argument.name] = _attribute(value)
        if found[argument.name] is None:
            raise Inexpressible(
                f"takes a {type(value).__name__} as {argument.name}, which no attribute holds. "
                "Pass numbers, strings, dtypes or arrays."
            )
    assert isinstance(op, Variant)
    for path, value in LiftedParameters(op._leaf_body.fn).settings:
        is_private = any(str(key).startswith("__") for key in path)  # A function's defaults.
        if isinstance(value, (bool, int, float, str, np.generic, np.dtype)) and not is_private:
            name = re.sub(r"\W+", "_", "_".join(map(str, path)))
            if (attribute := _attribute(value)) is not None:
                found.setdefault(name, attribute)
    return found


def _attribute(value: Any) -> Any:
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return code_of(np.dtype(value))
    items = value if isinstance(value, (list, tuple)) else [value]
    if all(isinstance(item, int) and -(2**63) <= item < 2**63 for item in items) and items:
        return list(map(int, value)) if items is value else int(value)
    if all(isinstance(item, str) for item in items) and items:
        return list(value) if items is value else value
    if all(isinstance(item, (int, float, np.number, np.bool_)) for item in items):
        # A tensor, since ONNX's float attributes have only 32 bits.
        array = np.array(value)
        return array if array.dtype.kind in "biuf" else None
    return None
