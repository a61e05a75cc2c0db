"""`Record`: the interpreter that turns each pure call into a node."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._bits import is_frozen, same_bits
from opreg._core import CPU, Array, Device, Op, Tensor, hooks, wrap
from opreg._core.abstract_eval import Inferred, infer
from opreg._core.describe import user_line
from opreg._core.interpreter import Hint, Interpreter
from opreg._core.memory.overlap import address
from opreg._core.memory.views import Path, Step
from opreg._core.schema_info import SchemaInfo, info_of, leaves, map_leaves
from opreg._core.stack import depend_on_impl, grad_enabled
from opreg._errors import CaptureError
from opreg._ir.errstate import current_errstate
from opreg._ir.layouts import Layouts
from opreg._ir.nodes import Node, Passed, Value, sizes_in
from opreg._ir.sources import Source
from opreg._ops.basics import REQUIRE, copy_with_strides
from opreg._ops.views import RESHAPE_COPY
from opreg._ops.writes import ASSIGN
from opreg._symbolic import (
    ShapeEnv,
    Sym,
    Symbol,
    data_symbol,
    is_solvable,
    symbols_of,
)
from opreg._transforms.record.constant_folding import Folder, decide_scalar

_SMALL = 64  # Bytes. Constants up to this size are found again by content, others by address.


class Record(Interpreter):
    """A capture's bottom interpreter. Only a `Functionalize` calls it, with a hint."""

    value_types = (Value,)
    has_data = False
    on_custom_call: Callable[[Op], None] | None = None

    def __init__(self, env: ShapeEnv, sources: list[Source]) -> None:
        super().__init__(None)
        self.env = env
        self.nodes: list[Node] = []
        self.layouts = Layouts(self.nodes, sources)
        self.passed: dict[int, Passed] = {}
        self._constants: dict[Any, Value] = {}
        self._known_symbols: set[Symbol] = set()  # Those that some node's output gives.
        self._seen_symbols = 0
        self._first_values: dict[Value, Value] = {}  # For a written array's value, its first.
        self._folder = Folder()
        self._assertions: list[tuple[Any, str]] = []
        env.on_assertion = self._assert

    def infer(self, op: Op, info: SchemaInfo, values: list[Any], device: Device) -> Inferred:
        if info.is_builtin:
            return infer(op, info, values, device)
        if op.schema.is_varret:
            raise CaptureError(f"{op.name} returns `...`: spell out its returns to capture it")
        depend_on_impl(op, "Abstract")
        results, aliases = infer(op, info, values, device)
        for i, declared in enumerate(op.schema.returns):
            if "float" in str(declared.type):
                # No shape rule can know such a result, whatever stand-in it returns.
                results[i] = map_leaves(lambda _: data_symbol("float"), results[i], (int, float))
        return results, aliases

    def process(
        self, op: Op, info: SchemaInfo, values: list[Any], device: Device, hint: Hint | None = None
    ) -> Any:
        likes, line = hint or (None, "")
        assert likes is not None
        original = None if info.is_builtin else op._original
        if original is ASSIGN and self._is_write_back(*values):
            return values[1]
        if info.returns_one_fresh:
            like = likes[0]
            outputs = [Value(like._shape, like._dtype, like._device)]
        else:
            outputs = map_leaves(
                lambda t: Value(t.shape, t.dtype, t.device), likes, (Tensor, Value)
            )
        if not info.is_builtin and not op.original._builtin:
            values = self._freeze_objects(op, values)
            if self.on_custom_call is not None:
                self.on_custom_call(op.original)
        self.nodes.append(Node(op, values, outputs, line, grad_enabled.get(), current_errstate()))
        if original is not None:
            self._note_updates(original, values, outputs)
        if len(self.env.data_symbols) > self._seen_symbols:
            self._bind_symbols(op, outputs)
        return outputs[0] if len(outputs) == 1 else info.pack(outputs)

    def _freeze_objects(self, op: Op, inputs: list[Any]) -> list[Any]:
        """Arguments that are no tensors, safe from what the function does to them later."""

        def frozen(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(frozen, value))
            if type(value) is dict:
                return {key: frozen(item) for key, item in value.items()}
            if isinstance(value, np.ndarray):
                return value if is_frozen(value) else value.copy()
            return self.passed.get(id(value), value)

        return [frozen(value) for value in inputs] if info_of(op).has_others else inputs

    def _note_updates(self, op: Op, inputs: list[Any], outputs: list[Any]) -> None:
        written_at = info_of(op).written_at
        olds = leaves([inputs[i] for i in written_at], Value)
        for old, new in zip(olds, leaves(outputs[-len(written_at) :], Value), strict=True):
            self._first_values[new] = self._first_values.get(old, old)

    def _is_write_back(self, base: Value, value: Value, path: Path, views: None) -> bool:
        """Whether all of an array gets an update of itself, as at the end of an inner transform.

        The update has its strides already. With no node here, the writes can be made in place.
        """
        first = None if path or grad_enabled.get() is False else self._first_values.get(value)
        return first is self._first_values.get(base, base)

    def _bind_symbols(self, op: Op, outputs: list[Any]) -> None:
        """Notes the sizes that this node's results give, and asserts what waited for them."""
        self._seen_symbols = len(self.env.data_symbols)
        for size in sizes_in(outputs):
            unknown = self._unknown(size)
            if unknown and not (len(unknown) == 1 and is_solvable(size, unknown[0])):
                raise CaptureError(
                    f"the Abstract impl of {op.name} gives the size {size}, from which a run "
                    "cannot tell its dynamic sizes. Return opreg.dynamic_size() for that size."
                )
            self._known_symbols.update(unknown)
        waiting, self._assertions = self._assertions, []
        for condition, line in waiting:
            # One that names a size from inside an Abstract impl is that impl's own business.
            if not self._unknown(condition):
                self._emit_assertion(condition, line)

    def _unknown(self, term: Any) -> list[Symbol]:
        made = self.env._made_by_data
        return [s for s in symbols_of(term) if made(s) and s not in self._known_symbols]

    def note_view(self, value: Value, base: Value, path: Path) -> None:
        self.layouts.note_view(value, base, path)

    def can_replay(self, path: Path) -> bool:
        return not any(self._unknown(size) for size in leaves(path, Sym))

    def _assert(self, condition: Any) -> None:
        if self._unknown(condition):
            self._assertions.append((condition, user_line()))
        else:
            self._emit_assertion(condition, user_line())

    def _emit_assertion(self, condition: Any, line: str) -> None:
        message = f"the requirement {condition} at {line} does not hold"
        self.nodes.append(Node(REQUIRE, [condition, message], (), line))

    def lift(self, tensor: Tensor, device: Device) -> Value:
        return Value(tensor.shape, tensor.dtype, tensor.device)

    def freeze(self, array: Any, device: Device) -> Value:
        if not isinstance(array, np.ndarray):
            array = hooks.driver.transfer(wrap(array, device), CPU)._buffer
        small = array.nbytes <= _SMALL
        where = array.tobytes() if small else address(array)
        key = (where, array.shape, array.strides, array.dtype, device)
        value = self._constants.get(key)
        if value is None or not (small or _unchanged(array, value.constant)):
            if not is_frozen(array):
                array = copy_with_strides(array)
                _seal(array)
            value = self._constants[key] = Value(array.shape, array.dtype, device, array)
        return value

    def from_sizes(self, value: Value) -> Array | None:
        return self._folder.fold(value, self.layouts)

    def decided(self, value: Value) -> Array | None:
        return decide_scalar(self.nodes, value)

    def is_view(self, old: Value, step: Step, new: Value) -> bool | None:
        answer = self.layouts.is_view(old, step)
        if answer is False:
            node = self.layouts.producer(new)
            node.op, node._values = RESHAPE_COPY, [old, list(new.shape)]
        return answer

    def strides(self, value: Value) -> tuple[int, ...] | None:
        self.layouts.assume_c_order(value)
        return self.layouts.strides(value)

    def is_contiguous(self, value: Value) -> bool:
        return self.layouts.is_contiguous(value)


def _unchanged(array: Array, frozen: Any) -> bool:
    return (is_frozen(array) and address(array) == address(frozen)) or same_bits(array, frozen)


def _seal(array: Any) -> None:
    while isinstance(array, np.ndarray):
        array.flags.writeable = False
        array = array.base
