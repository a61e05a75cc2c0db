"""The other forms of a torch op, for calls that PyTorch cannot hold or would miscompute.

They are `torch.ops.opreg_mylib.foo.v<hash>`, where the hash is of the schema. Any value is an
argument, as text, and a number is returned as a 0-d tensor. They are never removed, as compiled
code and saved programs hold them: they look the op up on each call.

If the op writes, that torch op is a composite of one of two others. `_in_place` copies nothing.
`_functional` returns new values for `copy_`, as PyTorch allows no backward on an op that writes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial
from typing import Any, Final

import torch

import opreg.numpy as xp
from opreg._core import Op, Tensor, hooks, registry
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import UnsupportedError
from opreg._transforms.autograd.tape import functional_outputs
from opreg.torch import _eager, _private, _writes
from opreg.torch._arrays import numpy_dtype
from opreg.torch._autocast import register_casts, rules_of
from opreg.torch._caches import note_call
from opreg.torch._checkpoints import recorded_once
from opreg.torch._dtensors import mesh_of
from opreg.torch._exporting import require_apart
from opreg.torch._fakes import fake_results
from opreg.torch._forwards import follow_forwards, note_forward
from opreg.torch._func import call_transformed
from opreg.torch._gradients import differentiate, protected
from opreg.torch._kernels import run
from opreg.torch._layouts import in_c_order
from opreg.torch._lowered import has_numpy_composite, needs_backward, run_composite
from opreg.torch._op_calls import with_copies
from opreg.torch._packing import digest, op_of, token_of, tokens_of
from opreg.torch._primitives import is_transformed, needs_tape
from opreg.torch._pullbacks import runs_only_once
from opreg.torch._sharding import shard_by_axes
from opreg.torch._signatures import Signature
from opreg.torch._storages import torch_tensors, writes_overlap
from opreg.torch._tracing import is_traced, is_watched
from opreg.torch._values import check_writable, checked, in_numpy

_TAGS: Final = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_forms: dict[str, Packed] = {}
_library: Final = functools.cache(_private.lasting_library)
# For each torch op of opreg's, the function that does the same on opreg's Tensors.
replays: dict[Any, Callable[..., Any]] = {_writes.KEEP: hooks.copy}


def define_packed(op: Op) -> None:
    """Also for the op's earlier schemas, so that a program outlives a new default."""
    with registry.lock:
        for token, count in tokens_of(op).items():
            if token not in _forms:
                _forms[token] = Packed(op, token, count)
            _forms[token].follow_casts(op)


def packed_of(op: Op) -> Packed:
    if token_of(op) not in _forms:
        define_packed(op)
    return _forms[token_of(op)]


def _pack(outputs: list[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) if outputs else None


def _once(name: str, mode: Any, target: Any, types: Any, args: Any, kwargs: Any) -> Any:
    with recorded_once(name):
        return mode.__torch_dispatch__(target, types, args, kwargs)


class Packed:
    def __init__(self, op: Op, token: str, count: int) -> None:
        self.signature = signature = Signature(op, count)
        self._token, self._roles, self._effectful = token, info_of(op), op.effectful
        namespace, _, self._name = op.schema.name.partition("::")
        self._library = _library(f"opreg_{namespace}")
        self._overload = f"{op.schema.overload}_v{digest(token)}".removeprefix("_")
        returns, writes = signature.returns, op.schema.is_mutable
        self._count = len(returns) + writes  # Of what the pure op returns.

        pure = self._define(
            "_functional" * writes, signature.arguments(False), returns + ("Tensor[]",) * writes
        )
        self._implement(pure, self._kernel, self._fake)
        self._library.impl(pure, self._autograd, "Autograd", with_keyset=True)
        shard_by_axes(pure, partial(op_of, token), self._fake, is_functional=True)
        if op.effectful:
            _private.keep_in_order(pure)
            _private.register_dispatch_rule(
                self._library, pure, _private.FunctionalTensorMode, partial(_once, op.name)
            )
        _private.register_before_levels(self._library, pure, self._transform_pure)
        self.target = self._pure = pure
        replays[pure] = self._replay_pure
        if writes:
            self.target = self._define("", signature.arguments(True), returns)
            self._library.impl(self.target, self._composite, "CompositeImplicitAutograd")
            _private.register_before_levels(self._library, self.target, self._transform)
            replays[self.target] = self._replay
        self._casts_on: set[str] = set()  # The device types with a kernel for autocast.
        self._in_place: Any = None
        if writes and all(type == "Tensor" for type in returns):  # Or PyTorch cannot take it.
            fence = ("Tensor",) * op.effectful
            self._in_place = self._define("_in_place", _writes.ARGUMENTS, returns + fence)
            self._implement(self._in_place, self._in_place_kernel, self._in_place_fake)

    def follow_casts(self, op: Op) -> None:
        for device_type in rules_of(op).keys() - self._casts_on:
            for target in {self.target, self._pure}:
                register_casts(self._library, target, device_type, partial(op_of, self._token))
            self._casts_on.add(device_type)

    def _define(self, suffix: str, arguments: str, returns: tuple[str, ...]) -> Any:
        overload = self._overload + suffix
        schema = f"{self._name}.{overload}({arguments}) -> ({', '.join(returns)})"
        try:
            self._library.define(schema, tags=_TAGS)
            return getattr(getattr(getattr(torch.ops, self._library.ns), self._name), overload)
        except (RuntimeError, AttributeError) as error:
            raise UnsupportedError(f"PyTorch does not take the op {schema}: {error}") from None

    def _implement(self, target: Any, kernel: Any, fake: Any) -> None:
        self._library.impl(target, kernel, "CompositeExplicitAutograd")
        _private.register_fake(self._library, target, fake)

    def call(self, values: list[Any]) -> Any:
        """Calls the op through PyTorch's dispatcher. Dynamo traces this."""
        returned = self.target(*self.signature.encode(values), _strided=True)
        return self.signature.finish(returned, values)

    def _outputs(self, results: list[Any], values: list[Any], strided: bool) -> list[Any]:
        """The results that are no written arguments, as the torch ops return them."""

        def convert(result: Any, dtype: torch.dtype | None) -> Any:
            if dtype is not None:
                return torch.full((), result, dtype=dtype, device="cpu")
            return result if strided else map_leaves(in_c_order, result, torch.Tensor)

        outputs = functional_outputs(self._roles, values, self._roles.pack(results))
        return list(map(convert, outputs, self.signature.numbers))

    def _run(self, values: list[Any], strided: bool) -> list[Any]:
        op = op_of(self._token)
        result = run(op, checked(op, values), True)
        note_forward(op, values)
        return self._outputs(self._roles.unpack(result), values, strided)

    def _fake_outputs(self, values: list[Any], strided: bool) -> list[Any]:
        op = op_of(self._token)
        results = fake_results(op, values, boxed=True)
        note_call(op, values, results)
        for i, role in enumerate(self._roles.returns):
            if role.kind == "value":
                results[i] = 0
            elif not strided:
                results[i] = map_leaves(lambda t: t.new_empty(t.shape), results[i], torch.Tensor)
        return self._outputs(results, values, True)

    # The pure op.

    @_private.untraced
    def _kernel(self, *args: Any, _strided: bool = False) -> Any:
        values, written_at = self.signature.decode(args), self._roles.written_at
        for i in written_at:
            values[i] = map_leaves(
                torch.clone if _strided else _writes.dense_clone, values[i], torch.Tensor
            )
        new = [torch_tensors(values, written_at)] * bool(written_at)
        return _pack(self._run(values, _strided) + new)

    def _fake(self, *args: Any, _strided: bool = False) -> Any:
        values, written_at = self.signature.decode(args), self._roles.written_at
        for i in written_at:
            values[i] = map_leaves(
                torch.clone if _strided else _writes.dense_clone, values[i], torch.Tensor
            )
        new = [torch_tensors(values, written_at)] * bool(written_at)
        return _pack(self._fake_outputs(values, _strided) + new)

    @_private.untraced
    def _autograd(self, keyset: Any, *args: Any, **kwargs: Any) -> Any:
        op, info, values = op_of(self._token), self._roles, self.signature.decode(args)
        count = len(self.signature.returns)

        def below() -> Any:
            with torch.no_grad():
                result = self._open(op, values, bool(kwargs))
            if result is NotImplemented:
                return _private.below_autograd(self._pure, keyset, args, kwargs)
            return result

        tensors = torch_tensors(values, info.tensor_at)
        if tensors and is_transformed(tensors):
            return self._transform_pure(args, kwargs)
        is_closed = needs_backward(op, tensors)
        opened = NotImplemented if is_closed else self._open(op, values, bool(kwargs))
        if opened is not NotImplemented:
            return opened
        if not self._count or not needs_tape(tensors):
            return below()
        if runs_only_once(op) and not is_traced(tensors) and not info.written_at:
            return self._eagerly(op, values, tensors, bool(kwargs))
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

    def _open(self, op: Op, values: list[Any], strided: bool) -> Any:
        """The pure op by the Composite, as PyTorch's own ops. Else NotImplemented."""
        # A saved program that has no `_strided` is promised results in C order.
        if not (strided and has_numpy_composite(op)):
            return NotImplemented
        values, written_at = with_copies(op, values), self._roles.written_at
        if (result := run_composite(op, values)) is NotImplemented:
            return result
        note_call(op, values, [])
        new = [torch_tensors(values, written_at)] * bool(written_at)
        return _pack(self._outputs(self._roles.unpack(result), values, True) + new)

    def _eagerly(self, op: Op, values: list[Any], tensors: Any, strided: bool) -> Any:
        result = _eager.call(op, checked(op, values), tensors, partial(run, for_torch_op=True))
        return _pack(self._outputs(self._roles.unpack(result), values, strided))

    # Under torch.func and forward mode.

    def _transform(self, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._transformed(self.signature.decode(args), kwargs, [])

    def _transform_pure(self, args: Any, kwargs: dict[str, Any]) -> Any:
        values, written_at = self.signature.decode(args), self._roles.written_at
        values = with_copies(op_of(self._token), values)
        new = [torch_tensors(values, written_at)] * bool(written_at)
        return self._transformed(values, kwargs, new)

    def _transformed(self, values: list[Any], kwargs: dict[str, Any], new: list[Any]) -> Any:
        op = op_of(self._token)
        if op._arrays != "torch" and not leaves(values, torch.Tensor):
            return NotImplemented  # The op itself would give NumPy's arrays.
        results = self._roles.unpack(call_transformed(op, values))
        return _pack(self._outputs(results, values, kwargs.get("_strided", False)) + new)

    # The op that writes.

    @_private.untraced
    def _composite(self, *args: Any, _strided: bool = False) -> Any:
        op, values = op_of(self._token), self.signature.decode(args)
        tensors = torch_tensors(values, self._roles.tensor_at)
        if is_transformed(tensors):
            return self._transform(args, {"_strided": _strided})
        if not (is_watched() or is_traced(tensors)):  # An exported program is being run.
            return self._eagerly(op, values, tensors, _strided)
        note_call(op, values, [])  # The ops below see only copies of what is written.
        return self._write(op, values, True, _strided)

    def write(self, values: list[Any], on_tape: bool = True) -> Any:
        """What the op returns, for a traced call. Without `on_tape`, it is below autograd."""
        return self.signature.finish(self._write(op_of(self._token), values, on_tape, True), values)

    def _write(self, op: Op, values: list[Any], on_tape: bool, strided: bool) -> Any:
        info, is_exporting = self._roles, torch.compiler.is_exporting()
        check_writable(op, info, values)
        written = torch_tensors(values, info.written_at)
        require_apart(written)
        tensors = torch_tensors(values, info.tensor_at)
        if on_tape and needs_tape(tensors):
            return self._write_by_copies(protected(op, values, _writes.KEEP), written, strided)
        if self._in_place is not None and written and not is_exporting and mesh_of(tensors) is None:
            return self._write_in_place(op, values, strided)
        if not writes_overlap(info, values):
            return self._write_by_copies(values, written, strided)
        if self._in_place is None:
            raise UnsupportedError(
                f"{op.name}: PyTorch cannot trace a call whose written arguments overlap others, "
                "of an op that returns a list or an optional. Pass a clone() of what is only read."
            )
        return self._write_in_place(op, values, strided)

    def _write_by_copies(self, values: list[Any], written: Any, strided: bool) -> Any:
        returned = self._pure(*self.signature.encode(values), _strided=strided)
        *outputs, new = [returned] if self._count == 1 else returned
        for tensor, value in zip(written, new, strict=True):
            tensor.copy_(value)
        return _pack(outputs)

    def _write_in_place(self, op: Op, values: list[Any], strided: bool) -> Any:
        after = _writes.FENCE(None) if self._effectful else None
        given = values[: len(self.signature.codecs)]
        returned = _writes.call_in_place(self._in_place, op, given, after, strided)
        if not self._effectful:
            return returned
        *outputs, done = returned if self.signature.returns else [returned]
        _writes.FENCE(done)
        return _pack(outputs)

    @_private.untraced
    def _in_place_kernel(self, text: str, bases: Any, tensors: Any, sizes: Any, after: Any) -> Any:
        values, used, strided = _writes.restored(self._roles, text, bases, tensors, sizes, False)
        outputs = self._run(self.signature.completed(values), strided)
        for base, copy in zip(bases, used, strict=True):
            if copy is not base:
                base.copy_(copy)
        return _pack(outputs if after is None else [*outputs, torch.empty_like(after)])

    def _in_place_fake(self, text: str, bases: Any, tensors: Any, sizes: Any, after: Any) -> Any:
        _private.lower_after_readers(self._in_place, keeps_apart=False)
        values, _, strided = _writes.restored(self._roles, text, bases, tensors, sizes, True)
        outputs = self._fake_outputs(self.signature.completed(values), strided)
        return _pack(outputs if after is None else [*outputs, torch.empty_like(after)])

    # From an exported program back to opreg.

    def _replay(self, *args: Any) -> Any:
        return _pack(self._replayed(self.signature.decode(args[:-1])))

    def _replay_pure(self, *args: Any) -> Any:
        values, written_at = self.signature.decode(args[:-1]), self._roles.written_at
        for i in written_at:
            values[i] = map_leaves(hooks.copy, values[i], Tensor)
        new = [leaves([values[i] for i in written_at], Tensor)] * bool(written_at)
        return _pack(self._replayed(values) + new)

    def _replayed(self, values: list[Any]) -> list[Any]:
        args, kwargs = self._roles.split(in_numpy(values))
        results = functional_outputs(self._roles, values, op_of(self._token)(*args, **kwargs))
        return [
            result if dtype is None else xp.asarray(result, dtype=numpy_dtype(dtype))
            for result, dtype in zip(results, self.signature.numbers, strict=False)
        ]
