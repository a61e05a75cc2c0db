"""From a manifest and buffers to a graph. Nothing in them is trusted."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from opreg._core import CPU, Array, Device, Op, Tensor, abstract_tensor, hooks, wrap
from opreg._core.registry import find
from opreg._errors import OpregError, UnknownOpError
from opreg._ir.nodes import Passed, Value
from opreg._leaves import leaf_op
from opreg._serialize import buffers, classes, dtypes, parameters
from opreg._serialize.container import Refusal, damaged
from opreg._serialize.data import Decoder, fields
from opreg._serialize.graphs import GraphReader
from opreg._symbolic import Symbol, SymInt, from_json
from opreg._symbolic.nodes import declared_symbol
from opreg._symbolic.serialization import Budget
from opreg._transforms.autograd.edges import set_requires_grad
from opreg.numpy._foreign import op_named

if TYPE_CHECKING:
    from opreg._compile.graph import Graph

MAX_RANK = 64
MAX_STAND_INS = 100
MAX_STAND_IN_FIELDS = 2000
_MAX_SIZE = 2**63 - 1
_NONE = type(None)
_MALFORMED = (
    OpregError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)
_BOUND = (int, SymInt, _NONE)
_EXAMPLES = {"int": int, "float": float, "bool": bool}
# What an entry counts as when another refers to it.
_KINDS = {"leaf": "op", "functional": "op", "view": "tensor", "abstract": "tensor"}


class Reader(Decoder):
    """Builds the entries of the manifest's table in order. The last is the graph."""

    referable = ("expression",)

    def __init__(self, memory: Sequence[Array]) -> None:
        self.memory = memory
        self.kinds: list[str] = []
        self.entries: list[Any] = []
        self._symbols: dict[int, Symbol] = {}
        self._writable: set[int] = set()  # The buffers that must stay writable.
        self._uploadable = sum(map(len, memory))
        self._stand_ins: list[int] = []  # How many fields each has.
        self._budget = Budget()

    def read(self, cls: type[Graph], manifest: bytes) -> Graph:
        lines = enumerate(io.BytesIO(manifest))
        for index, line in lines:
            try:
                data = _parse(line)
                if type(data) is not list or not data or type(data[0]) is not str:
                    raise ValueError("it is no list that starts with its kind")
                if data[0] == "graph":
                    self._seal()
                    nodes = (_parse(line) for _, line in lines)
                    return GraphReader(self).read(cls, fields(data[1:], dict)[0], nodes)
                if data[0] not in self.readers:
                    raise ValueError("its kind is unknown")
                self.entries.append(self.readers[data[0]](self, data[1:]))
            except _MALFORMED as error:
                raise damaged(f"entry {index}: {str(error)[:500]}") from None
            self.kinds.append(_KINDS.get(data[0]) or data[0])
        raise damaged("it holds no graph")

    def _seal(self) -> None:
        # A constant whose base could be written would be copied by each capture that meets it.
        for index, buffer in enumerate(self.memory):
            if index not in self._writable:
                buffer.flags.writeable = False

    def entry(self, index: Any, *kinds: str) -> Any:
        if type(index) is int and 0 <= index < len(self.kinds) and self.kinds[index] in kinds:
            return self.entries[index]
        raise damaged(f"entry {len(self.kinds)} lacks the {kinds[0]} that it refers to")

    def _op(self, data: list[Any]) -> Op:
        name, schema, effectful, module = fields(data, str, str, bool, (str, _NONE))
        op = find(name) or op_named(name)
        if op is None:
            raise Refusal(f"it calls {name[:200]}, which is not registered. {_cure(name, module)}")
        check_schema(op, schema, effectful)
        return op

    def _leaf(self, data: list[Any]) -> Op:
        try:
            return leaf_op(*fields(data, dict))
        except UnknownOpError as error:
            raise Refusal(str(error)[:2000]) from None

    def _gradient(self, data: list[Any]) -> None:
        name, schema, effectful = fields(data, str, str, bool)
        if (op := find(name)) is not None:  # Only a backward needs it.
            check_schema(op, schema, effectful)

    def _functional(self, data: list[Any]) -> Op:
        op: Op = self.entry(*fields(data, int), "op")
        return op.functional

    def _class(self, data: list[Any]) -> type:
        module, qualname, form, names = fields(data, str, str, str, list)
        if (cls := classes.resolve(module, qualname, form, names)) is not None:
            return cls
        self._stand_ins.append(len(names))
        if len(self._stand_ins) > MAX_STAND_INS or sum(self._stand_ins) > MAX_STAND_IN_FIELDS:
            raise Refusal(
                "it names too many classes that are not defined here. Import their modules, such "
                f"as {module[:200]}, before loading it."
            )
        return classes.stand_in(module, qualname, form, names)

    def _symbol(self, data: list[Any]) -> Symbol:
        name, kind, role, low, high, example, origin = fields(
            self.decode(data), str, str, str, _BOUND, _BOUND, (*_EXAMPLES.values(), _NONE), str
        )
        if kind not in _EXAMPLES or type(example) not in (_EXAMPLES[kind], _NONE):
            raise ValueError("its kind is unknown, or is not that of its example")
        if role == "declared" and kind == "int":
            symbol = declared_symbol(name, *fields([low, high], int, (int, _NONE)))
        elif role in ("input", "data") and (kind == "int" or low is high is None):
            symbol = Symbol(name, kind, role == "data", low, high, example, origin)
        else:
            raise ValueError("its role is unknown, or does not fit its kind")
        self._symbols[len(self.entries)] = symbol
        return symbol

    def _expression(self, data: list[Any]) -> Any:
        return from_json(fields(data, list)[0], self._symbols, self._budget)

    def _type(self, data: list[Any]) -> tuple[Any, ...]:
        dtype, device, shape = fields(data, int, int, list)
        sizes = tuple(self.decode(shape))
        if len(sizes) > MAX_RANK or not all(map(_is_size, sizes)):
            raise ValueError(f"a shape is up to {MAX_RANK} sizes")
        return sizes, self.entry(dtype, "dtype"), self.entry(device, "device")

    def _array(self, data: list[Any]) -> Array:
        dtype, shape, writable, buffer, offset, strides = fields(
            data, int, list, bool, int, int, list
        )
        if len(shape) > MAX_RANK or not all(type(n) is int for n in (*shape, *strides)):
            raise ValueError(f"its shape and strides are up to {MAX_RANK} integers")
        if not 0 <= buffer < len(self.memory):
            raise ValueError(f"there is no buffer {buffer}")
        if writable:
            self._writable.add(buffer)
        array = buffers.view(
            self.memory[buffer], offset, shape, strides, self.entry(dtype, "dtype")
        )
        array.flags.writeable = writable
        return array

    def _constant(self, data: list[Any]) -> Value:
        index, device = fields(data, int, int)
        array = self.entry(index, "array")
        if array.flags.writeable:
            raise ValueError("its array must be read-only")
        return Value(array.shape, array.dtype, self.entry(device, "device"), array)

    def _tensor(self, data: list[Any]) -> Tensor:
        index, place, needs_grad, scalar, readonly = fields(data, int, int, bool, bool, bool)
        array, device = self.entry(index, "array"), self.entry(place, "device")
        if scalar and array.shape:
            raise ValueError("a scalar has no axes")
        tensor = wrap(array) if device is CPU else self._upload(array, device)
        tensor._scalar, tensor._readonly = scalar, readonly and not scalar
        set_requires_grad(tensor, needs_grad)
        return tensor

    def _upload(self, array: Array, device: Device) -> Tensor:
        self._uploadable -= array.nbytes
        if self._uploadable < 0:
            raise ValueError("the parameters on devices are larger than the file")
        try:
            return hooks.driver.transfer(wrap(array), device)
        except Exception as error:  # A vendor's, of any type.
            problem = f"it has a parameter on {device}, which cannot be put there: {error}"
            raise Refusal(problem) from error

    def _view(self, data: list[Any]) -> Tensor:
        parent, path, detached, needs_grad = fields(data, int, list, bool, bool)
        view = parameters.view_of(
            self.entry(parent, "tensor", "object"), tuple(self.decode(path)), detached
        )
        if needs_grad:
            set_requires_grad(view, True)
        return view

    def _abstract(self, data: list[Any]) -> Tensor:
        index, needs_grad = fields(data, int, bool)
        tensor = abstract_tensor(*self.entry(index, "type"))
        set_requires_grad(tensor, needs_grad)
        return tensor

    readers: dict[str, Callable[[Any, list[Any]], Any]] = {  # noqa: RUF012
        "op": _op,
        "leaf": _leaf,
        "functional": _functional,
        "gradient": _gradient,
        "class": _class,
        "dtype": lambda self, data: dtypes.decode(*fields(data, (str, dict))),
        "device": lambda self, data: Device(*fields(data, str)),
        "line": lambda self, data: fields(data, str)[0],
        "generator": lambda self, data: Passed(*fields(data, str)),
        "symbol": _symbol,
        "expression": _expression,
        "type": _type,
        "array": _array,
        "constant": _constant,
        "tensor": _tensor,
        "view": _view,
        "abstract": _abstract,
    }


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8", "surrogatepass"))
    except (ValueError, RecursionError):
        raise ValueError("a line is no JSON, or nests too deep") from None


def _is_size(size: Any) -> bool:
    return type(size) is SymInt or (type(size) is int and 0 <= size <= _MAX_SIZE)


def _cure(name: str, module: str | None) -> str:
    if name.startswith("ufunc::"):
        return f"Import the part of {name.rpartition('.')[2][:200]} that has this ufunc first."
    if name.startswith(("opreg::", "prim::")):
        return "It is built into another version of opreg: upgrade."
    if module in (None, "__main__"):
        return "Define it before loading the graph."
    return f"Import the module that defines it first. That was {str(module)[:200]}."


def check_schema(op: Op, schema: str, effectful: bool) -> None:
    if (str(op.schema), op.effectful) != (schema, effectful):
        raise Refusal(
            f"it was saved with the op\n  {schema[:2000]}{', effectful' * effectful}\nbut here "
            f"that is\n  {op.schema}{', effectful' * op.effectful}\nRestore that definition, or "
            "capture and save the graph again."
        )
