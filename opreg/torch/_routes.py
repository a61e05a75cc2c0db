"""What the C++ call on torch tensors asks of Python. See csrc/torch_call.cpp."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from opreg._C import configure_torch, set_foreign_handler
from opreg._core import Op
from opreg._core.impls import Impl
from opreg._core.schema_info import info_of
from opreg._native.kernel import NativeKernel, Options
from opreg.torch import _eager, _private
from opreg.torch._adopt import forwarded
from opreg.torch._arrays import copy_of_array, from_array, numpy_dtype, torch_dtype
from opreg.torch._autocast import rules_of
from opreg.torch._backwards import closed_over
from opreg.torch._bridge import foreign_keys
from opreg.torch._devices import candidates, key_of
from opreg.torch._forwards import forwards_of
from opreg.torch._kernels import kernel_of, run, run_in_python, stops_autocast
from opreg.torch._layouts import agreed_of, conform_results
from opreg.torch._lowered import has_numpy_composite
from opreg.torch._plain_tape import plain_tape
from opreg.torch._results import checked_results
from opreg.torch._storages import TENSOR_OPS, torch_tensors
from opreg.torch._tracing import SYMBOLIC
from opreg.torch._values import NUMBERS, base_of

# C++ calls these by name.
__all__ = [
    "checked_results",
    "conform_results",
    "copy_of_array",
    "from_array",
    "numpy_dtype_of",
    "pause_autocast",
    "route_of",
    "torch_dtype",
]


TORCH_VALUES = (torch.Tensor, torch.dtype, torch.device, torch.fx.Proxy, *SYMBOLIC)


class Route(NamedTuple):
    """How calls of an op on one device run. C++ reads the fields by position."""

    kernels: tuple[tuple[Any, Any, Impl], ...]  # Those in torch that come first, with `when`.
    native: NativeKernel | None  # Takes each call that they leave,
    options: Options | None
    key: str
    on_arrays: bool  # or else the kernels for NumPy's arrays do.
    dispatches: bool  # Each call is left to Python.
    casts: bool  # So is each one under autocast.
    stops_autocast: bool
    effectful: bool
    current_device: Callable[[], int] | None  # A native kernel runs on that one.
    agreed: set[int | None]
    forwards: dict[Any, Any]
    tape: Callable[..., Any]  # Takes the values of each call that needs a gradient,
    torch_op_tape: Callable[..., Any]  # and this one those that come by the torch op.


def route_of(op: Op, tensor: torch.Tensor) -> Route:
    device = tensor.device
    impls = [impl for impl in candidates(op, device) if impl.key != "Composite"]
    count = next((i for i, impl in enumerate(impls) if not impl.takes_torch(op)), len(impls))
    kernels = tuple((kernel_of(op, impl), impl.when, impl) for impl in impls[:count])
    end = next((i + 1 for i, impl in enumerate(impls) if impl.when is None), 0)
    rest = impls[count:end] if _returns_plainly(op) and not op._builtin else []
    if count == len(impls) and has_numpy_composite(op) and info_of(op).returns_one_fresh:
        kernels += ((partial(run_in_python, op), None, op._declared["Composite"][0]),)
    native = options = None
    has_streams = device.type == "cuda" and not torch.version.hip
    if len(rest) == 1 and isinstance(rest[0].fn, NativeKernel) and (tensor.is_cpu or has_streams):
        native = rest[0].fn
        options = Options(None, partial(_empty, device), rest[0].contiguous, TENSOR_OPS)
    foreign = foreign_keys(vars(op)["_bridge"]) if "_bridge" in vars(op) else set()
    casts = bool(rules_of(op)) or any(key.startswith("Autocast") for key in foreign)
    return Route(
        kernels,
        native,
        options,
        key_of(device),
        on_arrays=tensor.is_cpu and bool(rest) and not any(i.takes_torch(op) for i in rest),
        dispatches=is_overridden(foreign)
        or forwarded(op) is not None
        or bool(closed_over(op))
        or (casts and device.type in _private.UNPROBED_AUTOCAST),
        casts=casts,
        stops_autocast=bool(kernels) and stops_autocast(op),
        effectful=op.effectful,
        current_device=torch.cuda.current_device if native and has_streams else None,
        agreed=agreed_of(op),
        forwards=forwards_of(op),
        tape=plain_tape(op, False) or partial(_on_tape, op, False),
        torch_op_tape=plain_tape(op, True) or partial(_on_tape, op, True),
    )


def is_overridden(foreign: set[str]) -> bool:
    """Whether a kernel of another library would take an ordinary call of the torch op."""
    return any(not key.startswith(("Autocast", "FuncTorch", "Meta")) for key in foreign)


def _returns_plainly(op: Op) -> bool:
    kinds = {base_of(result.type) for result in op.schema.returns}
    return not info_of(op).has_views and kinds <= {"Tensor", "str", *NUMBERS}


def _empty(device: torch.device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor:
    return torch.empty(shape, dtype=torch_dtype(dtype), device=device)


def numpy_dtype_of(tensor: torch.Tensor) -> np.dtype[Any]:
    return numpy_dtype(tensor.dtype)


def pause_autocast(op: Op) -> Callable[[], Any]:
    """Gives the function that ends the pause."""
    guard = _private.no_autocast()
    guard.__enter__()
    return partial(guard.__exit__, None, None, None)


def _on_tape(op: Op, for_torch_op: bool, *given: Any) -> Any:
    values = list(given)
    tensors = torch_tensors(values, op._info.tensor_at)
    return _eager.call(op, values, tensors, partial(run, for_torch_op=for_torch_op))


def install(handler: Callable[..., Any]) -> None:
    """`handler(op, args, kwargs)` gets each call with a torch value that C++ does not take."""
    probes = SimpleNamespace(
        handler=handler,
        tensor=torch.Tensor,
        parameter=torch.nn.Parameter,
        dtype=torch.dtype,
        device=torch.device,
        generator=torch.Generator,
        # Non-strict export is among those with a function mode.
        watchers=(
            *(_private.count_dispatch_modes, _private.has_function_mode, _private.in_functorch),
            *(_private.is_jit_tracing, _private.is_profiling, _private.dynamo_callback),
        ),
        autocasting=_private.is_autocasting,
        in_backward=_private.backward_task,
        forward_ad=_private.FORWARD_AD,
        registrations=_private.REGISTRATIONS,
        address=_private.stable_function,
        inference_mode=torch.is_inference_mode_enabled,
        requires_grad=_private.REQUIRES_GRAD,
        **_private.tensor_offsets(),
        lazy_keys=_private.LAZY_KEYS,
        storage=_private.raw_storage,
        storage_address=_private.storage_address,
        storage_users=_private.storage_users,
        empty=torch.empty,
        cpu=torch.device("cpu"),
    )
    configure_torch(sys.modules[__name__], probes)
    for kind in TORCH_VALUES:
        set_foreign_handler(kind, handler)
