"""What a pattern looks like in one graph.

A pattern is a function with no examples, and its nodes depend on the shapes and dtypes that it is
given. So it is first traced on guesses, which give *outlines*: these tell which values of the graph
might be its arguments. It is then traced on just such values, and that must match in full.
"""

from __future__ import annotations

import collections
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from opreg._core import CPU, Op, Tensor
from opreg._core.schema_info import SchemaInfo, tensors_at
from opreg._errors import CallError
from opreg._ir.nodes import Node, Value, operands, values_in
from opreg._ops.basics import REQUIRE
from opreg._passes.editor import Editor, PieceTracer
from opreg._symbolic import structure_key

_MAX_GUESSES = 300
_RANKS = (2, 1, 3, 4, 0)


class Trace(NamedTuple):
    inputs: list[Value]
    nodes: list[Node]
    returned: Any
    written: dict[int, Value]  # The new values of arguments, by position.

    @property
    def outputs(self) -> list[Value]:
        return values_in([self.returned, self.written])


def run_on(fn: Callable[..., Any], inputs: Sequence[Value], tracer: PieceTracer) -> Any:
    """What `fn` returns, and the new value of each argument that it writes."""
    tensors = tracer.stand_ins(list(inputs), writable=True)
    returned = tracer.run(fn, tensors, {})
    return returned, {i: t for i, t in enumerate(tensors) if tracer.read(t) is not inputs[i]}


def _type_of(value: Any) -> Hashable:
    return structure_key(value.shape), value.dtype, value.device


class Pattern:
    def __init__(self, editor: Editor, fn: Callable[..., Any]) -> None:
        self.editor, self.fn = editor, fn
        self._traces: dict[Hashable, Trace | None] = {}
        self._error: Exception | None = None
        # The calls of the last trace, each with the position of the argument behind each operand.
        self._calls: list[tuple[Op, list[int | None]]] = []

    def trace(self, likes: Sequence[Any]) -> Trace | None:
        """The pattern on arguments like these, or None if it does not take them."""
        key = tuple(map(_type_of, likes))
        if key not in self._traces:
            inputs = [Value(like.shape, like.dtype, like.device) for like in likes]
            undo = self.editor.savepoint()
            self._calls = []
            try:
                piece = self.editor.record(partial(self._run, inputs), "a pattern", True)
                assert piece is not None
                nodes = [node for node in piece.nodes if node.op is not REQUIRE]
                self._traces[key] = Trace(inputs, nodes, *piece.results)
            except Exception as error:  # Any code may fail on arguments that it is not meant for.
                self._traces[key], self._error = None, self._error or error
            undo()
        return self._traces[key]

    def _run(self, inputs: list[Value], tracer: PieceTracer) -> Any:
        places = {value: i for i, value in enumerate(inputs)}

        def watch(op: Op, info: SchemaInfo, values: list[Any]) -> None:
            tensors = tensors_at(values, info.tensor_at)
            self._calls.append((op, [places.get(tensor._value) for tensor in tensors]))

        tracer.watch = watch
        return run_on(self.fn, inputs, tracer)

    def outlines(self, examples: Sequence[Tensor] | None) -> list[Trace]:
        """One trace for each arrangement of ops that the pattern was seen to take."""
        calls = _calls_by_op(self.editor.graph.nodes)
        queue = collections.deque([list(examples)] if examples else self._first_guesses())
        found: dict[Hashable, Trace] = {}
        absent = False
        while queue and len(self._traces) < _MAX_GUESSES:
            guess = queue.popleft()
            if tuple(map(_type_of, guess)) in self._traces:
                continue
            if (trace := self.trace(guess)) is not None:
                found.setdefault(_outline(trace), trace)
            elif self._calls:
                absent = absent or self._calls[-1][0] not in calls
                queue += _better_guesses(guess, self._calls, calls)
            else:  # The body of an `opreg.leaf` fails before its call is seen.
                taken = [given for op in calls if op._leaf for given in calls[op].values()]
                queue += [[*given, *guess[len(given) :]][: len(guess)] for given in taken]
        if not found and not absent and self.editor.graph.nodes:
            raise CallError(
                f"rewrite found no arguments that the pattern takes: {self._error}\nIf the "
                "pattern is right, pass `examples`, with an array for each of its arguments."
            ) from self._error
        for trace in found.values():
            _check(trace)
        return list(found.values())

    def _first_guesses(self) -> Iterator[list[Any]]:
        graph = self.editor.graph
        values = [*graph.inputs, *(v for node in graph.nodes for v in operands(node))]
        dtypes = collections.Counter(value.dtype for value in values)
        count = required_arguments(self.fn)
        if not count:
            raise CallError("rewrite: the pattern must name its arguments, or come with `examples`")
        for dtype, _ in dtypes.most_common():
            for rank in _RANKS:
                yield [Value((2,) * rank, dtype, CPU)] * count


def required_arguments(fn: Callable[..., Any]) -> int | None:
    """How many positional arguments `fn` needs. None if it takes any number, or does not say."""
    if isinstance(getattr(fn, "nin", None), int):  # A ufunc.
        return fn.nin  # type: ignore[attr-defined, no-any-return]
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return None
    count = sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)
    return count or (None if any(p.kind is p.VAR_POSITIONAL for p in parameters) else 0)


def _calls_by_op(nodes: Sequence[Node]) -> dict[Op, dict[Hashable, list[Value]]]:
    """For each op, one list of operands for each set of ranks and dtypes that it is called on."""
    calls: dict[Op, dict[Hashable, list[Value]]] = {}
    for node in nodes:
        given = operands(node)
        key = tuple([(value.ndim, value.dtype) for value in given])
        calls.setdefault(node.op.original, {}).setdefault(key, given)
    return calls


def _better_guesses(guess: list[Any], tried: Any, calls: Any) -> Iterator[list[Any]]:
    """Guesses in which the pattern's ops get what they get in the graph, the failed one first."""
    for op, places in reversed(tried):
        for given in calls.get(op, {}).values():
            if len(given) == len(places):
                changes = dict(zip(places, given, strict=True))
                yield [changes.get(i, old) for i, old in enumerate(guess)]


def _outline(trace: Trace) -> Hashable:
    values = [*trace.inputs, *values_in([node.outputs for node in trace.nodes])]
    numbers = {value: i for i, value in enumerate(values)}
    return tuple((node.op, *map(numbers.get, operands(node))) for node in trace.nodes)


def _check(trace: Trace) -> None:
    read = {value for node in trace.nodes for value in operands(node)}
    unused = [i for i, value in enumerate(trace.inputs) if value not in read]
    if trace.nodes and unused:
        raise CallError(
            f"rewrite: no op of the pattern reads its argument {unused[0]}, so no match could "
            "tell what that is. Leave it out."
        )
