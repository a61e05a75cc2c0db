"""Keeps compiled code, in memory and on disk, from outliving what it has built in of an op.

PyTorch's caches know an op only by its name, which stays. But Dynamo runs the fake of each call
that it traces, and that is where a graph gets its guards, and the disk caches' keys their part.
"""

from __future__ import annotations

from typing import Any

import torch

from opreg._core import Op
from opreg._core.schema_info import info_of, leaves
from opreg.torch import _private
from opreg.torch._baked import Baked, baked_now
from opreg.torch._fingerprints import fingerprint, traced_keys
from opreg.torch._layouts import agreed_of
from opreg.torch._overlaps import guard_writes
from opreg.torch._packing import digest
from opreg.torch._reading import only_reads, reading_of
from opreg.torch._storages import torch_tensors


def note_call(op: Op, values: list[Any], results: list[Any]) -> None:
    """From a fake."""
    output = _private.dynamo_output()
    if output is not None or torch.compiler.is_compiling():
        agreed_of(op).add(0)
        op._derived.pop("torch layouts", None)
    if output is None or torch.compiler.is_exporting():
        return
    graph = next((f for f in _private.finalizers(output) if isinstance(f, _Graph)), None)
    if graph is None:
        output.add_graph_finalizer(graph := _Graph(output, baked_now()))
    graph.ops[op] = None
    # An Abstract impl may rest on anything, such as the environment, so its answers count too.
    graph.results += [
        (t.shape, t.stride() if t.layout is torch.strided else (), t.dtype)
        for t in leaves(results, torch.Tensor)
    ]
    graph.written += torch_tensors(values, info_of(op).written_at)


class _Graph:
    """The calls in one of Dynamo's graphs. It is called once that is whole."""

    def __init__(self, output: Any, baked: Any) -> None:
        self.output = output
        self.baked: Baked = baked
        self.ops: dict[Op, None] = {}
        self.results: list[Any] = []
        self.written: list[torch.Tensor] = []

    def __call__(self, module: Any) -> None:
        _private.show_dual_levels(module)
        overlaps = guard_writes(self.output, self.written)
        versions = {"opreg": digest(repr([self.results, overlaps, self.baked.digest()]))}
        reached: dict[Op, None] = {}
        for op in self.ops:
            versions[f"opreg {op.name}"], others = fingerprint(op)
            reached |= dict.fromkeys([op, *others])
        _private.add_to_cache_keys(versions)
        unchanged = _Unchanged(list(reached), self.baked)
        _private.add_guard(self.output, "opreg_ops_are_unchanged", unchanged)


class _Unchanged:
    def __init__(self, ops: list[Op], baked: Baked) -> None:
        # A change to an op empties these. One of its kernels matters only beside a Composite
        # that is traced.
        opened = {op for op in ops if "Composite" in traced_keys(op) or baked.has(op, "Composite")}
        tables = [op._cache if op in opened else op._derived for op in ops]
        self._baked = baked
        self._stamps = [(table, table.setdefault("torch stamp", object())) for table in tables]
        surveys = [
            reading_of(op, key) for op in ops for key in traced_keys(op) if only_reads(op, key)
        ]
        self._guards = [each.guards for each in surveys if each.guards]

    def __call__(self) -> bool:
        for table, stamp in self._stamps:
            if table.get("torch stamp") is not stamp:
                return False
        return self._baked.are_current() and all(each.failure() is None for each in self._guards)
