"""Collects the ONNX nodes of one graph or function, each distinct one once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opreg._core import Array
from opreg._ops.pointwise import kind
from opreg.onnx._dtypes import (
    BOOL,
    FLOAT32,
    INT64,
    DType,
    code_of,
    main_input,
    schema_of,
    working_dtype,
)

SMALL = 64  # Constants with up to this many elements are found again by content, and folded.

_GIVE_BOOL = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}
_GIVE_INDICES = {"ArgMax", "ArgMin", "NonZero", "Shape", "TopK"}


@dataclass(frozen=True, eq=False)
class Wire:
    """A tensor in the model. One that stands for a value of the graph has that value's shape."""

    name: str
    dtype: DType
    shape: Any = None
    constant: Array | None = None
    unexpanded: Wire | None = None  # What this is a broadcast of.


class Call(NamedTuple):
    """An ONNX node."""

    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    source: str
    name: str = ""
    domain: str = ""
    overload: str = ""


@dataclass
class Builder:
    checks: bool = True
    calls: list[Call] = field(default_factory=list)
    arrays: dict[str, Array] = field(default_factory=dict)
    source: str = ""  # The user's line, for the nodes that are made now.
    _faults: dict[str, Wire] = field(default_factory=dict)
    _taken: dict[str, int] = field(default_factory=dict)
    _made: dict[Any, Wire] = field(default_factory=dict)

    def name(self, wanted: str) -> str:
        """A name that nothing has yet: `wanted`, if that is free."""
        name = wanted
        while name in self._taken:
            self._taken[wanted] += 1
            name = f"{wanted}_{self._taken[wanted]}"
        self._taken[name] = 0
        return name

    def constant(self, value: Any, dtype: Any = None) -> Wire:
        array = np.asarray(value, dtype)
        code_of(array.dtype)
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= SMALL else id(array)
        if key not in self._made:
            wire = self._made[key] = Wire(self.name("const"), array.dtype, array.shape, array)
            self.arrays[wire.name] = array
        return self._made[key]

    def cast(self, x: Wire, dtype: DType) -> Wire:
        if x.dtype == dtype:
            return x
        if x.constant is not None and x.constant.size <= SMALL:
            with np.errstate(all="ignore"):
                return self.constant(x.constant.astype(dtype))
        if kind(x.dtype) == "f" and x.dtype.itemsize == 1 and dtype == BOOL:
            x = self.cast(x, FLOAT32)  # onnxruntime takes a float8 -0.0 for true.
        # A float8 overflows to NaN or infinity in NumPy, and to its largest value in ONNX.
        options = {"saturate": 0} if kind(dtype) == "f" and dtype.itemsize == 1 else {}
        made = self.emit("Cast", [x], dtype, to=code_of(dtype), **options)
        return Wire(made.name, dtype, x.shape)

    def op(self, operator: str, *inputs: Any, **attributes: Any) -> Wire:
        """An operator on any dtype: one that it lacks is widened, and the result is cast back.

        A number among the inputs takes their dtype, and a list is a vector of int64.
        """
        formals = schema_of(operator).inputs
        letters = [formals[min(i, len(formals) - 1)].type_str for i in range(len(inputs))]
        shared = [each == letters[main_input(operator)] or operator == "Pow" for each in letters]
        pairs = list(zip(inputs, shared, strict=True))
        dtype = next(x.dtype for x, is_shared in pairs if is_shared and type(x) is Wire)
        working = working_dtype(operator, dtype)
        wires = []
        for x, is_shared in pairs:
            wire = x if type(x) is Wire else self.constant(x, dtype if is_shared else INT64)
            wires.append(self.cast(wire, working) if is_shared else wire)
        if operator in _GIVE_BOOL or operator in _GIVE_INDICES:
            given = BOOL if operator in _GIVE_BOOL else INT64
            return self.emit(operator, wires, given, **attributes)
        return self.cast(self.emit(operator, wires, working, **attributes), dtype)

    def emit(self, operator: str, inputs: Sequence[Wire], dtype: DType, **attributes: Any) -> Wire:
        """Exactly this node. Of TopK's two results it gives the indices."""
        names = [x.name for x in inputs]
        key = (operator, *names, repr(attributes))
        if key not in self._made:
            outputs = [self.name(operator.lower()) for _ in range(1 + (operator == "TopK"))]
            self.calls.append(Call(operator, names, outputs, attributes, self.source))
            self._made[key] = Wire(outputs[-1], dtype)
        return self._made[key]

    def fail_if(self, fault: Wire, message: str) -> None:
        """Makes a run fail where any element of `fault` holds.

        ONNX has no assertion, but an index out of range is an error. The node that takes it is
        named `message`, which is how that reaches the user.
        """
        if self.checks and fault.name not in self._faults:
            count = self.op("ReduceSum", self.cast(fault, INT64), keepdims=0)
            inputs, zero = [self.constant([0], INT64).name, count.name], self.name("checked")
            self.calls.append(Call("Gather", inputs, [zero], {}, self.source, self.name(message)))
            self._faults[fault.name] = Wire(zero, INT64)

    def after_checks(self, x: Wire) -> Wire:
        """`x` by a way that needs every check, so that no optimizer may drop one."""
        if not self._faults:
            return x
        first, *rest = self._faults.values()
        for zero in rest:
            first = self.op("Add", first, zero)
        return self.op("Reshape", x, self.op("Add", self.op("Shape", x), first), allowzero=1)

    def finish(self, outputs: Iterable[tuple[str, Wire]]) -> list[Call]:
        """The nodes that the outputs need, giving them under their names."""
        made = {name for call in self.calls for name in call.outputs}
        names: dict[str, str] = {}
        needed, calls = set(), list(self.calls)
        for name, wire in outputs:
            if wire.name in made and wire.name not in names:
                names[wire.name] = name
                needed.add(wire.name)
            else:
                calls.append(Call("Identity", [wire.name], [name], {}, ""))
                needed.add(name)
        live = []
        for call in reversed(calls):
            if not needed.isdisjoint(call.outputs):
                needed.update(call.inputs)
                reads, gives = ([names.get(n, n) for n in each] for each in call[1:3])
                live.append(call._replace(inputs=reads, outputs=gives))
        return live[::-1]
