"""What `checked` needs for calls on torch tensors, of opreg's ops and of `torch.library`'s."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Final

import torch

from opreg._core import Array, Op
from opreg._core.quiet import quiet
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import SchemaError, UnsupportedError
from opreg.testing._cases import Slot, result_slots
from opreg.testing._contract import Call, has_fake, is_adopted
from opreg.testing._torch.examples import place_of
from opreg.testing._torch.fakes import check_fake
from opreg.testing._torch.guards import is_plain, run_inside, tensor_in
from opreg.testing._torch.mirror import Mirror
from opreg.torch import _eager, _kernels, _private
from opreg.torch._adopt import forwarded, op_for
from opreg.torch._arrays import to_array
from opreg.torch._storages import torch_tensors
from opreg.torch._tracing import SYMBOLIC, is_traced
from opreg.torch._values import bind, in_numpy

_PYTORCHS_OWN: Final = frozenset(
    """aten prim prims debugprims rngprims inductor inductor_prims export profiler streams triton
    debug_mode_ops flex_lib torch_attn onnx onnx_symbolic static_runtime sparse semi_structured ao
    quantized _quantized quantization quantized_decomposed mkl mkldnn mkldnn_prepacked onednn c10d
    c10d_functional _c10d_functional _c10d_functional_autograd _dtensor device_mesh fsdp symm_mem
    bucketing cplib pippy _native _inductor_debug""".split()  # noqa: SIM905
)
Check = Callable[[Op, "TorchCall", Callable[[], Any]], Any]


class TorchCall:
    """Shows the values of one call as NumPy's."""

    def __init__(self, op: Op, values: list[Any]) -> None:
        self.op, self.values, self._mirror = op, values, Mirror()
        self._place = place_of(op, values)

    def arrays(self, values: list[Any]) -> list[Any] | None:
        """As they are now. None if NumPy cannot show them."""
        tensors = leaves(values, torch.Tensor)
        with _private.unwatched(), contextlib.suppress(UnsupportedError):
            if all(map(is_plain, tensors)) and not leaves(values, SYMBOLIC):
                return map_leaves(self._mirror.array_of, in_numpy(values), torch.Tensor)  # type: ignore[no-any-return]
        return None

    def run(self) -> Any:
        """The call of one of opreg's ops, short of PyTorch's dispatcher, which mends results."""
        info = info_of(self.op)
        if (target := forwarded(self.op)) is not None:
            args, kwargs = info.split(self.values)
            return target(*args, **kwargs)
        tensors = torch_tensors(self.values, info.tensor_at)
        return _eager.call(self.op, self.values, tensors, _kernels.run)

    def kernel(self) -> str:
        impl = _kernels.chosen(self.op, info_of(self.op), self.values)
        if impl is None or is_adopted(self.op):
            return "its kernel"
        kind = "Composite" if impl.key == "Composite" else f"{impl.key} kernel"
        return f"the {kind} at {impl.location}"

    def check_fake(self, call: Call, values: list[Any], returned: list[Slot], results: Any) -> None:
        impl = _kernels.chosen(self.op, info_of(self.op), self.values)
        if has_fake(self.op) and (impl is None or impl.key != "Composite"):
            devices = [tensor.device for tensor in leaves(results, torch.Tensor)]
            check_fake(call, values, returned, devices, self._place, bool(impl and impl.contiguous))

    def watch(self, results: list[Any]) -> list[Callable[[], Array | None]]:
        """For each fresh result on the CPU, what gives it again as long as its memory lasts."""
        kinds = [role.kind for role in info_of(self.op).returns]
        fresh = [slot.value for slot in result_slots(self.op, results) if kinds[slot.at] == "fresh"]
        return [
            partial(
                _if_alive,
                weakref.ref(t.untyped_storage()),
                (t.dtype, t.storage_offset(), t.shape, t.stride()),
                t.untyped_storage().nbytes(),
            )
            for t in fresh
            if t.is_cpu
        ]


def _if_alive(reference: Any, layout: tuple[Any, ...], nbytes: int) -> Array | None:
    storage = reference()
    if storage is None or storage.nbytes() != nbytes:
        return None
    with _private.unwatched():
        return to_array(tensor_in(storage, *layout))


@contextlib.contextmanager
def watching(check: Check, is_over: Callable[[], bool]) -> Iterator[None]:
    """Hands `check` each call of a `torch.library` op in this thread."""
    mode, thread = _Watcher(check, is_over), threading.get_ident()
    try:
        _private.push_mode(mode)
        yield
    finally:
        if threading.get_ident() == thread:  # Else it is out of reach, and passes each call on.
            for each in _private.dispatch_modes():  # A Ctrl-C may have left others behind.
                if each is mode or (isinstance(each, _Watcher) and each._is_over()):
                    _private.leave_mode(each)


class _Watcher(_private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, check: Check, is_over: Callable[[], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._check, self._is_over = check, is_over

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or `torch.compile` would run its function eagerly."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_foreign = isinstance(func, _private.OpOverload) and func.namespace not in _PYTORCHS_OWN
        if not is_foreign or self._is_over() or not _has_data(leaves((args, kwargs), torch.Tensor)):
            return func(*args, **kwargs)
        run = partial(run_inside, self, func, args, kwargs)
        op = _adopted(func)
        return run() if op is None else self._check(op, TorchCall(op, bind(op, args, kwargs)), run)


def _has_data(tensors: list[torch.Tensor]) -> bool:
    """A copy to the host would also spoil a CUDA graph that is being recorded."""
    is_captured = any(t.is_cuda for t in tensors) and torch.cuda.is_current_stream_capturing()
    return not (is_captured or is_traced(tensors))


def _adopted(func: Any) -> Op | None:
    """None for one of opreg's own, whose kernel shows the call to opreg's modes."""
    if func.namespace.partition("_")[0] == "opreg":
        return None
    try:
        with quiet():  # The slips in a schema are for `opcheck` to warn of.
            op = op_for(func)
    except SchemaError:  # It has a type that only PyTorch knows.
        return None
    return op if is_adopted(op) else None
