"""The torch ops that stand for one of opreg's where PyTorch traces.

`mylib::foo` is `torch.ops.opreg_mylib.foo.v<hash>`. The namespace is opreg's own, so that it never
meets a torch op of the same name. Torch ops are never removed, as compiled code holds them: they
look the op up on each call, and a new schema has a new hash.

If the op writes, that torch op is a composite of one of two others. `_in_place` copies nothing.
`_functional` returns new values for `copy_`, as PyTorch allows no backward on an op that writes.
"""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Final

import torch

import opreg.numpy as xp
from opreg._core import Op, Tensor, hooks
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import GradientError, ResultError, UnsupportedError
from opreg._transforms.autograd.tape import functional_outputs
from opreg.torch import _eager, _writes
from opreg.torch._arrays import numpy_dtype, plain
from opreg.torch._exporting import require_apart
from opreg.torch._fakes import abstract_results, fake_results
from opreg.torch._forwards import follow_forwards, note_forward
from opreg.torch._gradients import differentiate, needs_tape, protected
from opreg.torch._kernels import check_writable, run, torch_tensors, writes_overlap
from opreg.torch._packing import digest, op_of, token_of
from opreg.torch._pullbacks import runs_only_once
from opreg.torch._signatures import Signature
from opreg.torch._tracing import fresh, is_traced, keep_in_order, untraced

_TAGS: Final = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_lock: Final = threading.RLock()
_bridges: dict[tuple[str, str], Bridge] = {}
_replays: dict[Any, Callable[..., Any]] = {_writes.KEEP: hooks.copy}


def bridge_of(op: Op, stamp: str = "") -> Bridge:
    """Another `stamp` gives other torch ops, and so other keys in PyTorch's caches."""
    key = token_of(op), stamp
    with _lock:
        if key not in _bridges:
            _bridges[key] = Bridge(op, stamp)
        return _bridges[key]


def replay_of(target: Any) -> Callable[..., Any] | None:
    """For a node of one of opreg's ops, the function that does the same on opreg's Tensors."""
    return _replays.get(target)


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    library = torch.library.Library(namespace, "FRAGMENT")
    # PyTorch aborts when it removes several overloads of one signature, so this outlives the exit.
    for reference in weakref.getweakrefs(library):
        if isinstance(reference.__callback__, weakref.finalize):
            reference.__callback__.detach()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library


def _pack(outputs: list[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) if outputs else None


def _no_func_gradient(op: Op) -> GradientError:
    return GradientError(
        f"torch.func cannot differentiate {op.name}. Use backward() or torch.autograd.grad."
    )


class Bridge:
    def __init__(self, op: Op, stamp: str) -> None:
        self.signature = signature = Signature(op)
        self._token, self._roles, self._effectful = token_of(op), info_of(op), op.effectful
        namespace, _, self._name = op.schema.name.partition("::")
        self._library = _library(f"opreg_{namespace}")
        self._overload = f"{op.schema.overload}_v{digest(self._token + stamp)}".removeprefix("_")
        self._agreed: set[Any] = set()
        returns, writes = signature.returns, op.schema.is_mutable
        self._count = len(returns) + writes  # Of what the pure op returns.

        pure = self._define(
            "_functional" * writes, signature.arguments(False), returns + ("Tensor[]",) * writes
        )
        self._implement(pure, self._kernel, self._fake)
        self._library.impl(pure, self._autograd, "Autograd", with_keyset=True)
        if op.effectful:
            keep_in_order(pure)
        self.target = self._pure = pure
        _replays[pure] = self._replay_pure
        if writes:
            self.target = self._define("", signature.arguments(True), returns)
            self._library.impl(self.target, self._write, "CompositeImplicitAutograd")
            _replays[self.target] = self._replay
        self._in_place: Any = None
        if writes and all(type == "Tensor" for type in returns):  # Or PyTorch cannot take it.
            fence = ("Tensor",) * op.effectful
            self._in_place = self._define("_in_place", _writes.ARGUMENTS, returns + fence)
            self._implement(self._in_place, self._in_place_kernel, self._in_place_fake)

    def _define(self, suffix: str, arguments: str, returns: tuple[str, ...]) -> Any:
        overload = self._overload + suffix
        schema = f"{self._name}.{overload}({arguments}) -> ({', '.join(returns)})"
        self._library.define(schema, tags=_TAGS)
        return getattr(getattr(getattr(torch.ops, self._library.ns), self._name), overload)

    def _implement(self, target: Any, kernel: Any, fake: Any) -> None:
        self._library.impl(target, kernel, "CompositeExplicitAutograd")
        # `register_fake` would read the source of its caller, for each op that is ever defined.
        entry = torch._library.simple_registry.singleton.find(target.name())
        entry.fake_impl.register(fake, __name__, lib=self._library)

    def call(self, values: list[Any]) -> Any:
        """Calls the op through PyTorch's dispatcher. Dynamo traces this."""
        return self.signature.finish(self.target(*self.signature.encode(values)), values)

    def _outputs(self, results: list[Any], fake: bool = False) -> list[Any]:
        """The results that are no written arguments, as the torch ops return them."""

        def convert(result: Any, dtype: torch.dtype | None) -> Any:
            if dtype is None:
                return result if fake else map_leaves(fresh, result, torch.Tensor)
            return torch.full((), 0 if fake else result, dtype=dtype, device="cpu")

        return list(map(convert, results, self.signature.numbers))

    def _run(self, values: list[Any]) -> list[Any]:
        op, info = op_of(self._token), self._roles
        result = run(op, info, values)
        note_forward(op, values)
        self._check_dtypes(op, values, info.unpack(result))
        return self._outputs(functional_outputs(info, values, result))

    def _check_dtypes(self, op: Op, values: list[Any], results: list[Any]) -> None:
        """Compiled code reads a result as its fake's dtype. It checks only the shape by itself."""
        found = [tensor.dtype for tensor in leaves(results, torch.Tensor)]
        key = (*[tensor.dtype for tensor in leaves(values, torch.Tensor)], None, *found)
        impl = op._impl("Abstract") or op._impl("Composite")
        if key in self._agreed or impl is None:
            return
        promised = [t.dtype for t in leaves(abstract_results(op, values)[0], Tensor)]
        if promised != (given := [numpy_dtype(dtype) for dtype in found]):
            raise ResultError(
                f"{op.name}: its kernel returned {', '.join(map(str, given))}, but PyTorch was "
                f"told {', '.join(map(str, promised))} by the impl at {impl.location}. Mend one "
                "of them."
            )
        self._agreed.add(key)

    # The pure op.

    @untraced
    def _kernel(self, *args: Any) -> Any:
        values, written_at = self.signature.decode(args), self._roles.written_at
        for i in written_at:
            values[i] = map_leaves(_writes.dense_clone, values[i], torch.Tensor)
        return _pack(self._run(values) + [torch_tensors(values, written_at)] * bool(written_at))

    def _fake(self, *args: Any) -> Any:
        values, written_at = self.signature.decode(args), self._roles.written_at
        outputs = self._outputs(fake_results(op_of(self._token), values), fake=True)
        new = [tensor.new_empty(tensor.shape) for tensor in torch_tensors(values, written_at)]
        return _pack(outputs + [new] * bool(written_at))

    @untraced
    def _autograd(self, keyset: Any, *args: Any) -> Any:
        op, info, values = op_of(self._token), self._roles, self.signature.decode(args)
        count = len(self.signature.returns)

        def below() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self._pure.redispatch(keyset & torch._C._after_autograd_keyset, *args)

        tensors = torch_tensors(values, info.tensor_at)
        if not self._count or not needs_tape(op, tensors):
            return below()
        if torch._C._are_functorch_transforms_active():
            raise _no_func_gradient(op)
        if runs_only_once(op) and not is_traced(tensors) and not info.written_at:
            return _pack(self._outputs(info.unpack(_eager.call(op, info, values, tensors))))
        follow_forwards(op)
        numbers: dict[int, torch.Tensor] = {}  # They are no tensors to a backward.

        def compute() -> list[Any]:
            outputs = [below()] if self._count == 1 else list(below())
            for i, dtype in enumerate(self.signature.numbers):
                if dtype is not None:
                    numbers[i], outputs[i] = outputs[i], None
            new = iter(outputs.pop() if info.written_at else ())
            written = [values[i] for i in info.written_at]
            return outputs + map_leaves(lambda _: next(new), written, torch.Tensor)  # type: ignore[no-any-return]

        outputs = differentiate(op, values, compute)
        new = [leaves(outputs[count:], torch.Tensor)] * bool(info.written_at)
        return _pack([numbers.get(i, outputs[i]) for i in range(count)] + new)

    # The op that writes.

    @untraced
    def _write(self, *args: Any) -> Any:
        op, info, values = op_of(self._token), self._roles, self.signature.decode(args)
        tensors = torch_tensors(values, info.tensor_at)
        if not is_traced(tensors):  # An exported program is being run.
            result = _eager.call(op, info, values, tensors)
            return _pack(self._outputs(functional_outputs(info, values, result)))
        check_writable(op, info, values)
        written = torch_tensors(values, info.written_at)
        for node in _writes.input_nodes(written) if torch.compiler.is_exporting() else ():
            require_apart(node)
        if needs_tape(op, tensors):
            return self._write_by_copies(protected(op, values, _writes.KEEP), written)
        if self._in_place is not None and not torch.compiler.is_exporting():
            return self._write_in_place(op, values, written)
        if not writes_overlap(info, values):
            return self._write_by_copies(values, written)
        if self._in_place is None:
            raise UnsupportedError(
                f"{op.name}: PyTorch cannot trace a call whose written arguments overlap others, "
                "of an op that returns a list or an optional. Pass a clone() of what is only read."
            )
        return self._write_in_place(op, values, written)

    def write_under(self, transforms: set[str], values: list[Any]) -> Any:
        """torch.func's transforms do not open a composite, and take no custom op that writes."""
        op, info = op_of(self._token), self._roles
        if "grad or jvp" in transforms:
            raise _no_func_gradient(op)
        if "vmap" in transforms:
            raise UnsupportedError(f"torch.vmap cannot map {op.name}, which writes. Use a loop.")
        check_writable(op, info, values)
        if writes_overlap(info, values):
            raise UnsupportedError(
                f"{op.name}: torch.func cannot take a call whose written arguments overlap "
                "others. Pass a clone() of what is only read."
            )
        returned = self._write_by_copies(values, torch_tensors(values, info.written_at))
        return self.signature.finish(returned, values)

    def _write_by_copies(self, values: list[Any], written: list[torch.Tensor]) -> Any:
        returned = self._pure(*self.signature.encode(values))
        *outputs, new = [returned] if self._count == 1 else returned
        for tensor, value in zip(written, new, strict=True):
            tensor.copy_(value)
        return _pack(outputs)

    def _write_in_place(self, op: Op, values: list[Any], written: list[torch.Tensor]) -> Any:
        if not written:
            return self._write_by_copies(values, written)
        after = _writes.FENCE(None) if self._effectful else None
        returned = _writes.call_in_place(self._in_place, op, values, after)
        if not self._effectful:
            return returned
        *outputs, done = returned if self.signature.returns else [returned]
        _writes.FENCE(done)
        return _pack(outputs)

    @untraced
    def _in_place_kernel(self, text: str, bases: Any, tensors: Any, sizes: Any, after: Any) -> Any:
        values, used = _writes.restored(self._roles, text, bases, tensors, sizes, is_fake=False)
        outputs = self._run(values)
        for base, copy in zip(bases, used, strict=True):
            if copy is not base:
                base.copy_(copy)
        return _pack(outputs if after is None else [*outputs, torch.empty_like(after)])

    def _in_place_fake(self, text: str, bases: Any, tensors: Any, sizes: Any, after: Any) -> Any:
        values, _ = _writes.restored(self._roles, text, bases, tensors, sizes, is_fake=True)
        outputs = self._outputs(fake_results(op_of(self._token), values), fake=True)
        return _pack(outputs if after is None else [*outputs, torch.empty_like(after)])

    # From an exported program back to opreg.

    def _replay(self, *args: Any) -> Any:
        return _pack(self._replayed(self.signature.decode(args)))

    def _replay_pure(self, *args: Any) -> Any:
        values, written_at = self.signature.decode(args), self._roles.written_at
        for i in written_at:
            values[i] = map_leaves(hooks.copy, values[i], Tensor)
        new = [leaves([values[i] for i in written_at], Tensor)] * bool(written_at)
        return _pack(self._replayed(values) + new)

    def _replayed(self, values: list[Any]) -> list[Any]:
        args, kwargs = self._roles.split(map_leaves(plain, values, (torch.dtype, torch.device)))
        results = functional_outputs(self._roles, values, op_of(self._token)(*args, **kwargs))
        return [
            result if dtype is None else xp.asarray(result, dtype=numpy_dtype(dtype))
            for result, dtype in zip(results, self.signature.numbers, strict=False)
        ]
