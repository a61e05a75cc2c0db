"""Runs one impl of an op on copies of a case, and records all that it did."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opreg._backends import Backend
from opreg._C import count_overruns
from opreg._core import CPU, Array, Device, Op, Tensor, wrap
from opreg._core.buffers import buffer_ops
from opreg._core.contiguous import run_contiguous
from opreg._core.eval import run_composite
from opreg._core.impls import Impl
from opreg._core.results import wrap_typed
from opreg._core.schema_info import info_of, map_leaves, map_tensors
from opreg._core.sites import Site
from opreg._errors import ResultError
from opreg._native.kernel import NativeKernel, Options
from opreg.testing._cases import Case, Slot, fingerprint, private, result_name, result_slots
from opreg.testing._memory import FILLS, GUARD, Block, filled_allocations, padding, stage, view_in

if TYPE_CHECKING:
    from opreg.testing._torch.examples import Place


class Declined(Exception):
    """A kernel's `when` is false, or a Composite returned NotImplemented."""


class Misreturned(Exception):
    """The call path refused what the impl returned."""


class TooSlow(BaseException):
    """Raised inside a kernel, which must not catch it by accident."""

    def __str__(self) -> str:
        return "it did not return in time"


class Output(NamedTuple):
    """A copy of a result, or of a written argument after the call."""

    name: str
    kind: str  # That of its return, or "argument".
    value: Any


@dataclass
class Run:
    runner: Runner
    case: Case
    fill: int
    arguments: list[Any] = field(default_factory=list)  # The buffers that the impl got.
    returned: list[Slot] = field(default_factory=list)  # The buffers that it gave, never copied.
    results: list[Any] = field(default_factory=list)  # One entry for each return, on the host.
    outputs: list[Output] = field(default_factory=list)
    changes: dict[int, str] = field(default_factory=dict)  # By position among the tensors.
    overruns: list[str] = field(default_factory=list)
    changed_values: dict[int, Any] = field(default_factory=dict)  # Of arguments with no tensor.
    handed: list[Slot] = field(default_factory=list)  # The fresh results that a caller would get.
    relaid: dict[int, str] = field(default_factory=dict)  # What else of a torch tensor it changed.
    devices: list[Any] = field(default_factory=list)  # Of the torch tensors that it returned.


class Runner:
    """One kernel or the Composite. It runs as the impl of a twin op, so the call path checks it."""

    takes_torch = False
    place: Place | None = None  # Of the torch tensors that it lends, unless that is the CPU.

    def __init__(self, op: Op, impl: Impl | None, backend: Backend | None = None) -> None:
        self.op, self.impl, self.backend = op, impl, backend
        self.key = "Composite" if impl is None else impl.key
        self.is_composite = self.key == "Composite"
        self.is_native = impl is not None and isinstance(impl.fn, NativeKernel)
        self.trusts_sizes = self.is_native  # So an input that it does not expect may crash it.
        self.when = None if impl is None else impl.when
        self.device = CPU if backend is None else Device(backend.name)
        self.has_views = backend is None or backend._has_views
        self.buffers = buffer_ops(self.device._key)
        self.patience = math.inf
        location = "opreg" if impl is None else impl.location
        kind = "Composite" if self.is_composite else f"{self.key} kernel"
        self.name = f"the {'native ' * self.is_native}{kind}{' with `when`' * bool(self.when)}"
        self.name += "" if impl is None else f" at {location}"
        spy = Impl("CPU" if self.takes_torch else self.key, self._spy)
        spy.site, spy.arrays, spy.origin = Site(location), "numpy", impl and impl.origin
        self._key = spy.key
        self._twin: Op = Op(op.schema, op.effectful, op._arrays)
        self._twin._install([spy])
        self._frozen: list[Array] = []
        self._returned: list[Any] = []
        self._made: list[tuple[Any, int]] = []

    def run(self, case: Case, fill: int = FILLS[0], *, frozen: int | None = None) -> Run:
        """`frozen` is the position of an argument to make read-only."""
        info, run = info_of(self.op), Run(self, case, fill)
        is_bound = self.backend is not None and not (self.has_views and case.layouts)
        layouts = ("C",) * len(case.arrays) if is_bound else case.layouts
        blocks = stage(case.arrays, layouts)
        views = {k: view for block in blocks for k, view in block.members.items()}
        plain = [i for i in range(len(case.values)) if i not in info.tensor_at]
        with self.backend._on(self.device) if self.backend else nullcontext():
            with filled_allocations(fill):
                flats = self._send(run, blocks, views, layouts)
                values = case.holding(run.arguments)
                for i in plain:
                    is_device = i in info.device_at and values[i] is not None
                    values[i] = self.device if is_device else private(values[i])
                pairs = zip(case.slots, run.arguments, strict=True)
                self._frozen = [buffer for slot, buffer in pairs if slot.at == frozen]
                before = [fingerprint(values[i]) for i in plain]
                with _deadline(self.patience) if case.wild else nullcontext():
                    results = self._call(run, values)
            self._fetch(run, blocks, views, flats)
            self._inspect(run, blocks, views)
            self._collect(run, results, views)
        after = ((i, fingerprint(values[i])) for i in plain)
        run.changed_values = {
            i: new for (i, new), old in zip(after, before, strict=True) if new != old
        }
        return run

    def _send(
        self, run: Run, blocks: list[Block], views: dict[int, Array], layouts: Sequence[str]
    ) -> list[Any]:
        """Fills `run.arguments`. On a device with views, gives each block's buffer."""
        ordered, backend = [views[k] for k in range(len(views))], self.backend
        if backend is None:
            run.arguments = [view.view() for view in ordered]
        elif not self.has_views:
            run.arguments = [backend.upload(view.copy(), 0) for view in ordered]
        else:
            trios = list(zip(blocks, ordered, layouts, strict=True))
            flats = [backend.upload(b.memory.view(view.dtype).copy(), 0) for b, view, _ in trios]
            for flat, (block, view, layout) in zip(flats, trios, strict=True):
                run.arguments.append(view_in(flat, block.start, view.shape, layout))
            return flats
        return []

    def _fetch(self, run: Run, blocks: list[Block], views: dict[int, Array], flats: Any) -> None:
        if self.backend is None:
            return
        self.backend.synchronize(0)
        for k, buffer in enumerate(run.arguments):
            if flats:
                blocks[k].memory.view(views[k].dtype)[...] = self.backend.download(flats[k])
            else:
                views[k][...] = self.backend.download(buffer)

    def _call(self, run: Run, values: list[Any]) -> list[Any]:
        info = info_of(self.op)
        args, kwargs = info.split(values)
        if self.when is not None and not self.when(*args, **kwargs):
            raise Declined
        self._returned, self._made, self._fill = [], [], run.fill
        try:
            if self._key == "Composite":
                held = _with_tensors(self.op, values)
                result = map_tensors(_data, run_composite(self._twin, info, held, CPU))
            else:
                result = self._twin._run(self._key, args, kwargs)
        except ResultError as error:
            if not self._returned:
                raise
            problem = str(error).removeprefix(f"{self.op.name}: ").partition("\n")[0]
            raise Misreturned(problem.rstrip(".")) from None
        if result is NotImplemented:
            raise Declined
        run.returned = result_slots(self.op, info.unpack(map_tensors(_data, self._returned[0])))
        return info.unpack(result)

    def _spy(self, /, *args: Any, **kwargs: Any) -> Any:
        impl = self.impl
        for buffer in self._frozen:  # Only now, as the call path would refuse it.
            buffer.flags.writeable = False
        if impl is None:
            result = self.op._tensor_rule(*args)  # type: ignore[misc]
        elif self.is_native:
            empty = None if self.backend is None else self._empty
            options = Options(empty=empty, contiguous=impl.contiguous)
            values = info_of(self.op).join(args, kwargs)
            result = impl.fn.run(self.op, self.key, values, options)  # type: ignore[attr-defined]
        elif impl.contiguous:
            result = run_contiguous(self.op, self.key, impl.fn, args, kwargs)
        else:
            result = impl.fn(*args, **kwargs)
        self._returned = [result]
        return result

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """A result for a native kernel on a device, whose memory NumPy's allocator never sees."""
        assert self.backend is not None
        count = math.prod(shape)
        pad = padding(count * dtype.itemsize, dtype.itemsize) if self.has_views else 0
        host = np.full((count + 2 * pad) * dtype.itemsize, GUARD, np.uint8).view(dtype)
        host[pad : pad + count].view(np.uint8)[...] = self._fill
        if not pad:
            return self.backend.upload(host.reshape(shape), 0)
        self._made.append((self.backend.upload(host, 0), pad))
        return view_in(self._made[-1][0], pad, shape, "C")

    def _inspect(self, run: Run, blocks: list[Block], views: dict[int, Array]) -> None:
        slots, written_at = run.case.slots, info_of(self.op).written_at
        for block in blocks:
            changes, overrun = block.inspect([slot.at in written_at for slot in slots])
            run.changes |= changes
            if overrun:
                run.overruns.append(" or ".join(repr(slots[k].name) for k in block.members))
        for k, buffer in enumerate(run.arguments if self.backend is None else ()):
            for field_ in ("shape", "dtype", "strides"):
                old, new = getattr(views[k], field_), getattr(buffer, field_)
                if old != new and (field_ != "strides" or buffer.size):
                    run.changes.setdefault(k, f"its {field_}, from {old} to {new}")
        zones = [
            np.asarray(self.backend.download(zone)).view(np.uint8)  # type: ignore[union-attr]
            for flat, pad in self._made
            for zone in (flat[:pad], flat[-pad:])
        ]
        if count_overruns() or any((zone != GUARD).any() for zone in zones):
            run.overruns.append("a result, or another array that was allocated for the call")

    def _collect(self, run: Run, results: list[Any], views: dict[int, Array]) -> None:
        op, info = self.op, info_of(self.op)
        download = np.asarray if self.backend is None else self.backend.download

        def to_host(buffer: Any) -> Array:
            return np.array(download(buffer))

        kinds = [role.kind for role in info.returns]
        run.handed = [s for s in result_slots(op, results) if kinds[s.at] == "fresh"]
        if op.schema.is_varret:
            run.results = map_leaves(to_host, results, np.ndarray)
        else:
            pairs = zip(results, op.schema.returns, strict=True)
            run.results = [wrap_typed(value, r.type, to_host) for value, r in pairs]
        run.outputs = outputs_of(run.case, run.results, views)


def outputs_of(case: Case, results: list[Any], arguments: Mapping[int, Array]) -> list[Output]:
    """Of a call, from its results and its tensor arguments as it left them, all on the host."""
    op, info = case.op, info_of(case.op)
    kinds = [role.kind for role in info.returns]
    outputs = [
        Output(slot.name, kinds[slot.at], np.asarray(slot.value))
        for slot in result_slots(op, results)
        if kinds[slot.at] != "written"
    ]
    for k, slot in enumerate(case.slots):
        if slot.at in info.written_at:
            outputs.append(Output(f"argument {slot.name!r}", "argument", arguments[k]))
    for i, kind in enumerate(kinds):
        if kind == "value":
            outputs.append(Output(result_name(op, i), kind, private(results[i])))
    return outputs


def _with_tensors(op: Op, values: list[Any]) -> list[Any]:
    info = info_of(op)
    return [
        wrap_typed(value, info.types[i], wrap) if i in info.tensor_at else value
        for i, value in enumerate(values)
    ]


def _data(tensor: Tensor) -> Any:
    return tensor._buffer


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """Stops Python code that runs too long, as an iteration may outside its domain."""
    thread, lock, running = ctypes.c_ulong(threading.get_ident()), threading.Lock(), True

    def interrupt() -> None:
        with lock:
            if running:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(TooSlow))

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), interrupt)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        with lock:
            running = False
        timer.cancel()
