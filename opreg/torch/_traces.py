"""The traces of an op's Composite or rules, and finding the one for a call.

Eagerly, the first traces have the call's own sizes and numbers. After that, those that have varied
are symbolic, as under Dynamo. Under a compiler, just PyTorch's own symbols are.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opreg._core import Op
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import UnsupportedError
from opreg._ir.nodes import Value, values_in
from opreg._ir.symbols import symbols_given
from opreg._lowering.tracing import Free, Like, Trace
from opreg._symbolic import Symbol
from opreg.torch._arrays import numpy_dtype, torch_dtype
from opreg.torch._expressions import translate
from opreg.torch._host import TorchHost
from opreg.torch._programs import Executable
from opreg.torch._saved import Slot
from opreg.torch._tracing import SYMBOLIC
from opreg.torch._values import checked, in_numpy

_TENSORS: Final = (torch.Tensor, Slot)  # A Slot is one with no data.
_NUMBERS: Final = (int, float, *SYMBOLIC)
_MAX_CALLS: Final = 512
_STATIC_TRACES: Final = 2
# Past these, a call that can be opaque is. Dynamo gives up on a function at its eighth graph.
_MAX_TRACES: Final = 32
_MAX_CHANGES: Final = 3
_MAX_SPELLED: Final = 128  # Elements of a constant that an exported program has as nodes.
_WORTHWHILE: Final = 64  # Calls that repay a trace.

# It takes the call's nests with a `Like` or a `Free` in their places.
MakeTrace = Callable[..., Trace]


class _Host(TorchHost):
    """`run_decompositions` loses each tensor constant that it meets first, so it gets none."""

    def constant(self, value: Value) -> Callable[[Any], Any]:
        array: Any = value.constant
        tensor, dtype = super().constant(value), torch_dtype(value.dtype.newbyteorder("="))

        def constant(place: torch.device) -> Any:
            if not torch.compiler.is_exporting():
                return tensor(place)
            if array.size < 2:
                return torch.full(
                    array.shape, array.item() if array.size else 0, dtype=dtype, device=place
                )
            items = [torch.full((1,), x, dtype=dtype, device=place) for x in array.ravel().tolist()]
            return torch.cat(items).reshape(array.shape)

        return constant


class Lowered:
    """A trace as ATen ops. Without an `executable`, `reason` says why, and follows "it"."""

    def __init__(self, trace: Trace, free: dict[int, Free]) -> None:
        self.trace, self.reason, self.calls = trace, trace.reason, 0
        self._places = {each: at for at, each in free.items()}
        self.executable: Any = None
        if trace.graph is None:
            return
        try:
            self.executable = Executable(trace.graph, _Host())
        except UnsupportedError as error:
            self.reason = f"cannot be lowered ({str(error).partition('. ')[0].removesuffix('.')})"
            return
        nodes = self.executable.graph.nodes
        self.reads_data = any(map(symbols_given, nodes))
        values = values_in([[node._values for node in nodes], self.executable.graph.outputs])
        sizes = [value.constant.size for value in values if value.constant is not None]
        self.is_exportable = max(sizes, default=0) <= _MAX_SPELLED

    def bindings(self, numbers: list[Any]) -> dict[Symbol, Any] | None:
        """None if a guard fails. PyTorch learns of the guards only if all hold."""
        bindings = self.trace.bindings(lambda free: numbers[self._places[free]])
        guards = () if self.executable is None else self.executable.graph._signature.guards
        conditions = []
        for guard in guards:
            try:
                conditions.append(translate(guard.condition, bindings.__getitem__))
            except (ArithmeticError, ValueError):
                return None
            if not _holds_now(conditions[-1]):
                return None
        return bindings if all(map(bool, conditions)) else None


def _holds_now(condition: Any) -> bool:
    if not isinstance(condition, torch.SymBool):
        return bool(condition)
    hint = condition.node.hint
    return statically_known_true(condition) if hint is None else bool(hint)


class Found(NamedTuple):
    lowered: Lowered
    bindings: Any


class _Family:
    """The calls that differ only in sizes and numbers."""

    def __init__(self, first: list[Any]) -> None:
        self._first = [None if isinstance(number, SYMBOLIC) else number for number in first]
        self.varied: set[int] = set()
        self._traces: deque[tuple[str, Lowered]] = deque(maxlen=2 * _MAX_TRACES)
        self.count = 0

    def all_traces(self) -> list[Lowered]:
        return [lowered for _, lowered in [*self._traces]]

    def add(self, pattern: str, lowered: Lowered) -> None:
        self._traces.append((pattern, lowered))
        self.count += 1

    def find(self, pattern: str, numbers: list[Any]) -> Found | None:
        for name, lowered in [*self._traces]:
            if name == pattern and (bindings := lowered.bindings(numbers)) is not None:
                return Found(lowered, bindings)
        return None

    def note(self, numbers: list[Any]) -> None:
        pairs = enumerate(zip(self._first, numbers, strict=True))
        self.varied.update(at for at, (first, number) in pairs if first != number)


class Traces:
    """Those of one impl. A change to the op's impls drops this object."""

    def __init__(self, op: Op, decides_shapes: bool) -> None:
        self.op = op
        # If so, PyTorch has the guards of its branches on sizes in any case, from the fake.
        self._decides_shapes = decides_shapes
        self._calls: dict[Any, Found] = {}
        self._families: dict[str, _Family] = {}
        # The state that keeps outdating the op's traces, be they forward or backward.
        self._changes: list[str] = op._derived.setdefault("torch changes", [])

    def find(
        self, make: MakeTrace, nests: list[Any], rest: Any, is_needed: bool, is_eager: bool
    ) -> Found | str:
        """The trace for a call, or why there is none.

        `nests` begins with the op's values. `rest` is all else that `make` depends on.
        """
        if len(self._changes) > _MAX_CHANGES and not is_needed:
            return f"reads {self._changes[-1]}, which keeps changing"
        tensors = leaves(nests, _TENSORS)
        kinds = [(tensor.shape, tensor.dtype) for tensor in tensors]
        try:
            key: Any = (rest, repr(map_leaves(_has_data, nests, _TENSORS)), is_eager, *kinds)
            found = self._calls.get(key)
        except TypeError:  # A symbolic size has no hash.
            key = found = None
        if found is None or not self._is_current(found.lowered):
            searched = self._search(make, nests, rest, is_needed, is_eager)
            if isinstance(searched, str):
                return searched
            found = searched
            if key is not None and not leaves(nests, SYMBOLIC):
                if len(self._calls) >= _MAX_CALLS:
                    self._calls.clear()
                self._calls[key] = found
        found.lowered.calls += 1
        return found.lowered.reason or found

    def _is_current(self, lowered: Lowered) -> bool:
        failed = lowered.trace.guards.failure()
        if failed is None and lowered.trace.has_same_impls():
            return True
        if failed is not None:
            earlier = [] if lowered.calls > _WORTHWHILE else self._changes[-_MAX_CHANGES:]
            self._changes[:] = [*earlier, failed.name]
        self._calls, self._families = {}, {}
        return False

    def _search(
        self, make: MakeTrace, nests: list[Any], rest: Any, is_needed: bool, is_eager: bool
    ) -> Found | str:
        call = _Call(self.op, nests)
        name, numbers = f"{rest} {is_eager} {call.structure}", call.numbers
        family = self._families.setdefault(name, _Family(numbers))
        if not all(map(self._is_current, family.all_traces())):
            family = self._families[name] = _Family(numbers)
        if leaves(numbers, SYMBOLIC):
            patterns = [call.symbolic(with_examples=self._decides_shapes)]
        else:
            family.note(numbers)
            is_general = is_eager and family.varied and family.count >= _STATIC_TRACES
            patterns = [call.general(family.varied), {}] if is_general else [{}]
        found = None
        for free in patterns:
            pattern = call.name_of(free)
            if (found := family.find(pattern, numbers)) is None:
                if family.count >= _MAX_TRACES and is_eager and not is_needed:
                    return "needs another trace for each size or number"
                family.add(pattern, Lowered(make(*call.described(free)), free))
                found = family.find(pattern, numbers)
            if found is not None and not found.lowered.reason:
                break
        return found or "assumes what does not hold for all of these sizes"


def _has_data(tensor: Any) -> bool:
    return type(tensor) is not Slot


class _Call:
    """A call's sizes and numbers, in order, and all else that a trace depends on."""

    def __init__(self, op: Op, nests: list[Any]) -> None:
        values = in_numpy(checked(op, nests[0], _TENSORS))
        for at, kind in info_of(op).reals:
            values[at] = map_leaves(kind, map_leaves(_specialized, values[at], SYMBOLIC), int)
        pinned = (torch.SymFloat, torch.SymBool)  # As they are for any custom op.
        self._nests = map_leaves(_specialized, [values, *nests[1:]], pinned)
        self.numbers: list[Any] = []
        self._sizes: set[int] = set()
        self.structure = repr(self._map(self._note, _outline))

    def _note(self, number: Any, is_size: bool) -> str:
        self._sizes.update([len(self.numbers)] * is_size)
        if isinstance(number, torch.SymInt) and number.node.expr.is_Integer:
            number = int(number.node.expr)
        self.numbers.append(number)
        return "float" if type(number) is float else "int"

    def _map(self, on_number: Callable[[Any, bool], Any], on_tensor: Callable[..., Any]) -> Any:
        def convert(item: Any) -> Any:
            if isinstance(item, _TENSORS):
                shape = [on_number(size, True) for size in item.shape]
                return on_tensor(shape, numpy_dtype(item.dtype), _has_data(item))
            return on_number(item, False) if type(item) in _NUMBERS else item

        return map_leaves(convert, self._nests, (*_TENSORS, *_NUMBERS))

    def described(self, free: dict[int, Free]) -> list[Any]:
        feed = (free.get(at, number) for at, number in enumerate(self.numbers))
        return self._map(lambda *_: next(feed), Like)  # type: ignore[no-any-return]

    def name_of(self, free: dict[int, Free]) -> str:
        """Equal for the calls that one trace with these symbols can serve."""
        first: dict[Free, int] = {}
        return repr(
            [
                (first.setdefault(free[at], at), free[at].min) if at in free else number
                for at, number in enumerate(self.numbers)
            ]
        )

    def general(self, varied: set[int]) -> dict[int, Free]:
        """Equal sizes share a symbol. Those of 0 and 1 have none, as they broadcast otherwise."""
        free: dict[int, Free] = {}
        sizes: dict[int, Free] = {}
        for at in varied:
            number = self.numbers[at]
            if at in self._sizes and number > 1:
                free[at] = sizes.setdefault(number, Free(number, min=2))
            elif at not in self._sizes and abs(number) < math.inf:
                free[at] = Free(number, type(number).__name__, None)
        return free

    def symbolic(self, with_examples: bool) -> dict[int, Free]:
        """Without examples an impl cannot branch on a size, which would cost more compiles."""
        free: dict[int, Free] = {}
        known: dict[Any, Free] = {}
        for at, number in enumerate(self.numbers):
            if isinstance(number, torch.SymInt):
                # An exported program takes a size of 1, though it was traced as if for larger ones.
                lows = (0,) if torch.compiler.is_exporting() else (2, 0)
                low = next((n for n in lows if statically_known_true(number >= n)), None)
                example = number.node.hint if with_examples else None
                made = Free(example, min=0 if low is None and at in self._sizes else low)
                free[at] = known.setdefault(number.node.expr, made)
        return free


def _outline(shape: list[Any], dtype: Any, has_data: bool) -> Any:
    return len(shape), dtype, has_data


def _specialized(number: Any) -> Any:
    if number.node.hint is None:
        raise UnsupportedError("it takes a number that data decides")
    return number.node.pytype(number)
