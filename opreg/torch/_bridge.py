"""The torch op of one of opreg's: `mylib::foo` is `torch.ops.mylib.foo.default`.

It is opaque, with a kernel, a fake and a backward that each look up the op's impl of today. A call
that PyTorch cannot hold in that form, or would miscompute, takes one of those in `_packed.py`.
"""

from __future__ import annotations

import contextlib
import keyword
from typing import Any, Final

import torch

from opreg._core import Op, registry
from opreg._core.schema_info import info_of, leaves
from opreg._errors import UnsupportedError
from opreg._schema import Type
from opreg.torch import _eager, _names, _private, _writes
from opreg.torch._autocast import register_casts, rules_of
from opreg.torch._caches import note_call
from opreg.torch._checkpoints import recorded_once
from opreg.torch._exporting import require_apart
from opreg.torch._fakes import fake_results
from opreg.torch._forwards import follow_forwards, note_forward
from opreg.torch._func import call_transformed, has_other_rule
from opreg.torch._kernels import run
from opreg.torch._lowered import run_composite
from opreg.torch._packed import define_packed, packed_of, replays
from opreg.torch._primitives import is_transformed, needs_tape
from opreg.torch._reading import draws
from opreg.torch._sharding import shard_by_axes
from opreg.torch._signatures import encode_constant
from opreg.torch._storages import torch_tensors
from opreg.torch._tracing import has_no_memory, is_recording
from opreg.torch._values import NUMBERS, base_of, bind, binder_of, check_writable, checked, in_numpy

_TAGS: Final = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_PLAIN_TYPES: Final = ("Tensor", "str", "ScalarType", "Device", "Layout", "MemoryFormat", *NUMBERS)
_INT64: Final = 2**63


def bridge_of(op: Op) -> Bridge:
    with registry.lock:
        if "_bridge" not in vars(op):
            vars(op)["_bridge"] = Bridge(op)
        return vars(op)["_bridge"]  # type: ignore[no-any-return]


class Bridge:
    """Dynamo traces `refusal` and `call`."""

    def __init__(self, op: Op) -> None:
        self.op, self._info, self._binder = op, info_of(op), binder_of(op)
        self.target: Any = None
        self.library: Any = None
        self.problem = ""  # Why it has no torch op.
        self.casts: dict[str, torch.dtype] = {}  # Under each device's autocast.
        self.own_kernels: set[str] = set()
        arguments = op.schema.arguments
        self._converted = tuple(
            (i, base) for i, base in self._binder.converted if base != "Generator"
        )
        # Arguments that a graph can hold only as text.
        self._coded_at = tuple(i for i, a in enumerate(arguments) if not self._is_plain(a.type))
        self._generator_at = tuple(i for i, base in self._binder.converted if base == "Generator")
        returns = [base_of(result.type) for result in op.schema.returns]
        self._returns_reals = any(base in ("float", "bool", "SymBool") for base in returns)
        # Generated code would pass such a name by keyword, and the dispatcher ignores such a list.
        self._is_awkward = any(
            (keyword.iskeyword(a.name) and (a.kwarg_only or op.schema.is_mutable))
            or (a.type.holds_tensor and str(a.type).endswith("]?"))
            for a in arguments
        ) or (op.schema.is_mutable and any(base in NUMBERS for base in returns))
        self.define()

    def _is_plain(self, type: Type) -> bool:
        base = base_of(type)
        is_registered = (
            self.op._arrays == "torch" and base == "Class"
        )  # An opaque type of PyTorch's.
        return is_registered or (base in _PLAIN_TYPES and str(type).count("[") < 2)

    def define(self, has_name: bool = True) -> None:
        op = self.op
        text, tags = vars(op).get("_torch_definition") or (_names.schema_text(op), _TAGS)
        try:
            if op.schema.is_vararg or op.schema.is_varret:
                raise UnsupportedError("its schema has `...`")
            self.library, self.target = library, target = _names.define(op, text, tags, has_name)
        except UnsupportedError as error:
            self.problem = str(error)
            return
        library.impl(target, self._kernel, "CompositeExplicitAutograd")
        library.impl(target, self._autograd, "Autograd", with_keyset=True)
        _private.register_fake(library, target, self._fake)
        _private.register_dispatch_rule(
            library, target, _private.FunctionalTensorMode, self._functionalize
        )
        _private.register_before_levels(library, target, self._transform)
        for device_type in rules_of(op):
            register_casts(library, target, device_type, lambda: self.op)
        shard_by_axes(target, lambda: self.op, self._fake)
        _private.call_first(target, op._call_torch)
        self.own_kernels = _private.registered_kernels(target)
        if self._info.has_views and isinstance(op, _private.CustomOpDef):
            _private.track_views(library, target)  # Not among its own, so each call dispatches.
        self._is_ordered = op.effectful
        if op.effectful:
            _private.keep_in_order(target)
        replays[target] = self._replay

    def lend(self, registrar: Any) -> None:
        name = self.target.name()
        _private.DEFINITIONS[name] = _private.OWNERS[name] = registrar

    def remove(self) -> None:
        if self.target is not None:
            _private.DEFINITIONS.pop(self.target.name(), None)
            if self.op._retired:  # Else `torch.library.custom_op` is at work, and removes it.
                _private.OWNERS.pop(self.target.name(), None)
            del replays[self.target]
            if _names.remove(self.library, self.target) and self.op._retired:
                vars(self).clear()  # PyTorch never lets go of a kernel, which would keep the op.
            self.target = None

    def cast_under_autocast(self, device_type: str, dtype: torch.dtype) -> None:
        is_new = device_type not in rules_of(self.op)
        self.casts[device_type] = dtype
        if is_new and self.target is not None:
            others = _private.registered_kernels(self.target) - self.own_kernels
            register_casts(self.library, self.target, device_type, lambda: self.op)
            self.own_kernels = _private.registered_kernels(self.target) - others
        with contextlib.suppress(UnsupportedError):
            define_packed(self.op)

    # Calls through PyTorch's dispatcher.

    def takes(self, values: list[Any], is_recorded: bool, has_own_fake: bool) -> bool:
        """Whether the call can be one of `target`."""
        if self.target is None:
            return False
        if is_recorded and (self._is_awkward or (self._returns_reals and not has_own_fake)):
            return False
        for i in self._coded_at:
            is_generator = i in self._generator_at and isinstance(values[i], torch.Generator)
            if values[i] is not None and (is_recorded or not is_generator):
                return False
        return True

    def too_large(self, values: list[Any]) -> str:
        """The name of an argument whose integer PyTorch cannot hold, or nothing."""
        for i in self._binder.number_at:
            for item in values[i] if isinstance(values[i], (list, tuple)) else (values[i],):
                is_fixed = type(item) is int and _private.is_fixed(item)
                if is_fixed and not -_INT64 <= item < _INT64:
                    return self._binder.names[i]
        return ""

    def call(self, values: list[Any]) -> Any:
        values = list(values)
        for i, base in self._converted:
            if not isinstance(values[i], (torch.dtype, torch.device, torch.fx.Proxy)):
                values[i] = encode_constant(base, values[i])
        return self._call_target(values)

    def _call_target(self, values: list[Any]) -> Any:
        cut, names = self._binder.positional, self._binder.names
        return self.target(*values[:cut], **{names[i]: values[i] for i in range(cut, len(names))})

    # What the dispatcher calls.

    @_private.untraced
    def _kernel(self, /, *args: Any, **kwargs: Any) -> Any:
        op, values = self.op, bind(self.op, args, kwargs)
        result = op._run_torch(values, True) if not op.effectful else NotImplemented
        if result is NotImplemented:
            is_parsed = isinstance(op, _private.CustomOpDef)  # PyTorch's rules hold for it.
            result = run(op, values if is_parsed else checked(op, values), True)
        note_forward(op, values)
        return result

    def _open(self, values: list[Any]) -> Any:
        """Inference mode reaches an op's other rules before its Autograd kernel."""
        if (result := run_composite(self.op, values)) is not NotImplemented:
            note_call(self.op, values, [])
        return result

    def _transform(self, args: Any, kwargs: dict[str, Any]) -> Any:
        op = self.op
        gives_arrays = op._arrays != "torch" and not leaves((args, kwargs), torch.Tensor)
        if gives_arrays or has_other_rule(self.target):
            return NotImplemented
        return call_transformed(op, bind(op, args, kwargs))

    def _fake(self, /, *args: Any, **kwargs: Any) -> Any:
        op, values = self.op, bind(self.op, args, kwargs)
        skips_autograd = torch.is_inference_mode_enabled() or not self._info.tensor_at
        may_open = skips_autograd and not self._info.written_at
        if may_open and (result := self._open(values)) is not NotImplemented:
            return result
        if self._info.written_at:
            _private.lower_after_readers(self.target)
        elif not (self._is_ordered or isinstance(op, _private.CustomOpDef)) and draws(op):
            # Or a compiler would merge two draws, or draw again for a checkpoint.
            _private.keep_in_order(self.target)
            self._is_ordered = True
        results = fake_results(op, values)
        note_call(op, values, results)
        return self._info.pack(results)

    @_private.untraced
    def _autograd(self, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        op, info, values = self.op, self._info, bind(self.op, args, kwargs)
        tensors = torch_tensors(values, info.tensor_at)
        if tensors and is_transformed(tensors):
            return call_transformed(op, values)
        if (opened := _eager.open_composite(op, values, tensors)) is not NotImplemented:
            note_call(op, values, [])
            return opened

        def below(*_: Any) -> Any:
            with torch.no_grad():
                if (result := self._open(values)) is not NotImplemented:
                    return result
            is_stand_in = bool(info.written_at) and has_no_memory(tensors)
            if is_stand_in:  # For real tensors, the kernel does both.
                check_writable(op, info, values)
            result = _private.below_autograd(self.target, keyset, args, kwargs)
            if is_stand_in:
                torch.autograd.graph.increment_version(torch_tensors(values, info.written_at))
            return result

        if not needs_tape(tensors):
            return below()
        follow_forwards(op)
        if is_recording() and _eager.writes_on_tape(op, values):
            return packed_of(op).write(values)
        return _eager.on_tape(op, values, tensors, below)

    def _functionalize(self, mode: Any, target: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """PyTorch's own rule serves each call for which it is right."""
        op, info = self.op, self._info
        if _private.has_other_subclass(types):
            return NotImplemented
        if info.has_views:
            packed_of(op)  # It says why not.
        with mode:
            if (result := self._open(bind(op, args, kwargs or {}))) is not NotImplemented:
                return result
        with (
            recorded_once(op.name) if op.effectful or self._is_ordered else contextlib.nullcontext()
        ):
            if info.written_at:
                values = bind(self.op, args, kwargs or {})
                with mode:
                    if not _writes.is_plain_write(op, target, values):
                        return packed_of(op).write(values, on_tape=False)
                    require_apart(torch_tensors(values, info.written_at))
            return mode.__torch_dispatch__(target, types, args, kwargs)

    def _replay(self, *values: Any) -> Any:
        """A node of an exported program, on opreg's Tensors."""
        args, kwargs = self._info.split(in_numpy(list(values)))
        return self.op(*args, **kwargs)


def foreign_keys(bridge: Bridge) -> set[str]:
    """The dispatch keys for which others have a kernel on the torch op."""
    if bridge.target is None:
        return set()
    added = _private.registered_kernels(bridge.target) - bridge.own_kernels
    return {line.partition(":")[0] for line in added}
