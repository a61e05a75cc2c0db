"""`profile`: where the time of a program's op calls goes."""

from __future__ import annotations

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

from opreg._backends.discovery import usable_backend
from opreg._backends.events import Event, observe_mode
from opreg._core import CPU, Device, Op
from opreg._core.explain import choose
from opreg._core.modes import Mode
from opreg._core.schema_info import info_of
from opreg._core.stack import current_tracer
from opreg._core.values import device_of_value, tensor_arguments
from opreg._serialize import as_path
from opreg._serialize.container import write_atomically
from opreg.testing._cases import is_torch_call
from opreg.testing._tables import format_table


class Row(NamedTuple):
    """All the calls that one kernel of one op took."""

    op: str
    kernel: str
    calls: int
    seconds: float


class _Call(NamedTuple):
    op: str
    kernel: str
    start: int  # Nanoseconds.
    length: int
    thread: int


class profile(Mode):
    """A mode that times each op call, and counts fallbacks and transfers. `print` shows a table.

    It waits for a device after each call there, so that the time is that call's own.
    """

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._events: list[tuple[Event, int, int]] = []
        self._start = time.perf_counter_ns()

    def __enter__(self) -> Self:
        super().__enter__()
        observe_mode(self._observe)
        return self

    def _observe(self, event: Event) -> None:
        self._events.append((event, time.perf_counter_ns(), threading.get_ident()))

    def dispatch(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kernel, wait = _kernel_of(op, args, kwargs)
        wait()
        start = time.perf_counter_ns()
        try:
            result = op(*args, **kwargs)
            wait()
            return result
        finally:
            length = time.perf_counter_ns() - start
            self._calls.append(_Call(op.name, kernel, start, length, threading.get_ident()))

    @property
    def rows(self) -> list[Row]:
        """One for each op and kernel, the slowest in all first."""
        calls, lengths = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        for call in self._calls:
            calls[call.op, call.kernel] += 1
            lengths[call.op, call.kernel] += call.length
        return [Row(*key, calls[key], length / 1e9) for key, length in lengths.most_common()]

    @property
    def fallbacks(self) -> Counter[str]:
        """How often each op, by name, ran on the CPU in a device's place."""
        return Counter(event.op for event, _, _ in self._events if event.kind == "fallback")

    @property
    def transfers(self) -> list[Event]:
        """Each upload and download, in order, with its `kind`, `device` and `nbytes`."""
        return [event for event, _, _ in self._events if event.kind != "fallback"]

    def __str__(self) -> str:
        rows = self.rows
        total = sum(row.seconds for row in rows) or 1
        cells = [
            (op, kernel, calls, f"{s * 1e3:.3f}", f"{s / calls * 1e6:.1f}", f"{s / total:.0%}")
            for op, kernel, calls, s in rows
        ]
        tables = [format_table(("op", "kernel", "calls", "ms", "us/call", "share"), cells, 2)]
        if self.fallbacks:
            tables.append(format_table(("fallback", "calls"), self.fallbacks.most_common(), 1))
        counts, sizes = Counter[tuple[str, Device]](), Counter[tuple[str, Device]]()
        for event in self.transfers:
            counts[event.kind, event.device] += 1
            sizes[event.kind, event.device] += event.nbytes
        if counts:
            moves = [(*key, count, sizes[key]) for key, count in counts.items()]
            tables.append(format_table(("transfer", "device", "count", "bytes"), moves, 2))
        return "\n\n".join(tables)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a Chrome trace, which Perfetto and chrome://tracing open."""

        def entry(name: str, kind: str, at: int, thread: int, **fields: Any) -> dict[str, Any]:
            since = (at - self._start) / 1e3
            return dict(name=name, cat=kind, ts=since, pid=os.getpid(), tid=thread, **fields)

        entries = [
            entry(op, "op", start, thread, ph="X", dur=length / 1e3, args={"kernel": kernel})
            for op, kernel, start, length, thread in self._calls
        ]
        for event, at, thread in self._events:
            facts = {"device": str(event.device), "bytes": event.nbytes, "op": event.op}
            entries.append(entry(event.kind, event.kind, at, thread, ph="i", s="t", args=facts))
        text = json.dumps({"traceEvents": entries, "displayTimeUnit": "ms"})
        write_atomically(as_path(path, "save"), [text.encode()])


def _kernel_of(op: Op, args: Any, kwargs: dict[str, Any]) -> tuple[str, Callable[[], object]]:
    """The kernel of a call, and what waits for its device."""
    if current_tracer():
        return "traced", partial(_wait_for, CPU)
    if is_torch_call(op, values := info_of(op).join(args, kwargs)):
        from opreg.testing._torch.timing import kernel_in_torch

        return kernel_in_torch(op, values)
    # A bare constant follows the others. Any real mix is for the call to refuse.
    devices = [device_of_value(x) or CPU for _, x in tensor_arguments(op.schema, args, kwargs)]
    devices = devices or [v for v in (*args, *kwargs.values()) if isinstance(v, Device)]
    device = next((device for device in devices if device is not CPU), CPU)
    kernel = choose(op, device, args, kwargs).kernel
    return kernel, partial(_wait_for, CPU if kernel == "Abstract" else device)


def _wait_for(device: Device) -> None:
    if device is not CPU and (backend := usable_backend(device)) is not None:
        backend.synchronize(device.index)
