"""The traces that one of Dynamo's graphs has built in, for its guards and its keys on disk."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path
from typing import Any

import torch

from opreg._core import Op
from opreg._ir.nodes import values_in
from opreg._lowering.tracing import Trace
from opreg.torch import _private


class Baked:
    def __init__(self) -> None:
        self.traces: dict[Trace, None] = {}
        # By op and key, whether each call that Dynamo has met was traced.
        self.calls: dict[tuple[Op, str], list[bool]] = {}
        self.is_closed = False

    def __call__(self, module: Any) -> None:
        """Dynamo's graph is whole."""
        self.is_closed = True

    def admits(self, op: Op, key: str) -> bool:
        """A cache on disk spares the later passes, so they build in only what Dynamo's has."""
        return not self.is_closed or self.has(op, key)

    def has(self, op: Op, key: str) -> bool:
        return any(self.calls.get((op, key), ()))

    def note(self, op: Op, key: str, trace: Trace | None) -> None:
        if trace is not None:
            self.traces[trace] = None
        if not self.is_closed:
            self.calls.setdefault((op, key), []).append(trace is not None)

    def are_current(self) -> bool:
        return all(trace.is_current() for trace in self.traces)

    def digest(self) -> str:
        calls = [(op.name, key, verdicts) for (op, key), verdicts in self.calls.items()]
        total = hashlib.sha256(repr(calls).encode() + (_source_digest() if self.traces else b""))
        for trace in self.traces:
            graph: Any = trace.graph
            flags = [node.no_grad for node in graph.nodes]
            total.update(f"{graph} {flags} {graph._output_spec}".encode())
            for value in values_in([[node._values for node in graph.nodes], graph.outputs]):
                if value.constant is not None:
                    total.update(value.constant.tobytes())
        return total.hexdigest()


@functools.cache
def _source_digest() -> bytes:
    """Another release of opreg may lower the same trace to other ops."""
    files = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def baked_now() -> Baked | None:
    """That of the graph that `torch.compile` is making in this thread."""
    output = _private.dynamo_output()
    if output is None or torch.compiler.is_exporting():
        return None
    found = next((f for f in _private.finalizers(output) if isinstance(f, Baked)), None)
    if found is None:
        output.add_graph_finalizer(found := Baked())
        found.is_closed = _private.is_finished(output)
    return found


def foresees_backward(op: Op) -> bool:
    """Whether to run the backward on Dynamo's fakes, so that its graph has that trace's guards."""
    baked, impl = baked_now(), op._impl("Autograd") or op._impl("Composite")
    return baked is not None and not baked.is_closed and impl is not None and impl.origin is None
