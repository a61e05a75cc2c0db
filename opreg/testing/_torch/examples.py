"""An example of torch's values as one of NumPy's, and where its tensors were."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from opreg._core import Op
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import CallError, UnknownOpError
from opreg.testing._cases import Case, argument_slots, example_of, has_torch_values
from opreg.testing._torch.mirror import Mirror
from opreg.torch import _private
from opreg.torch._adopt import op_for
from opreg.torch._devices import main_device
from opreg.torch._storages import torch_tensors
from opreg.torch._tracing import SYMBOLIC, has_no_memory
from opreg.torch._values import bind, checked, in_numpy, refuse_other_arrays


class Place(NamedTuple):
    """Where a call's tensors are."""

    device: torch.device = torch.device("cpu")
    on_host: frozenset[int] = frozenset()  # The arguments that stay on the CPU even so.

    def of(self, at: int) -> torch.device:
        return torch.device("cpu") if at in self.on_host else self.device


def torch_op(given: Any) -> Op | None:
    """An op for one of PyTorch's, which takes no name in the registry. None for an unknown name."""
    try:
        return op_for(given)
    except UnknownOpError:
        return None


def place_of(op: Op, values: list[Any]) -> Place:
    info = info_of(op)
    device = main_device(info, values)
    on_host = (i for i in info.tensor_at if any(t.is_cpu for t in torch_tensors(values, (i,))))
    return Place(device, frozenset(() if device.type == "cpu" else on_host))


def example_in_torch(op: Op, args: Any, kwargs: Any) -> tuple[Case, list[bool], Place]:
    """`example_of`, for a call that may have torch values."""
    info = info_of(op)
    if not has_torch_values([*args, *kwargs.values()]):
        return *example_of(op, args, kwargs), Place()
    values = bind(op, tuple(args), kwargs)
    refuse_other_arrays(op, info, values)
    values = checked(op, values)
    if leaves(values, SYMBOLIC) or has_no_memory(torch_tensors(values, info.tensor_at)):
        raise CallError(
            f"opcheck runs the kernels of {op.name}, so its example needs real data, in plain "
            "tensors. It has a meta or fake tensor, or a subclass that wraps others."
        )
    given = in_numpy(values)
    arrays = map_leaves(Mirror().array_of, given, torch.Tensor)
    arrays = [each if i in info.tensor_at else given[i] for i, each in enumerate(arrays)]
    for i in info.device_at:
        arrays[i] = arrays[i] and "cpu"
    case, wanted = example_of(op, *info.split(arrays))
    asked = [getattr(slot.value, "requires_grad", False) for slot in argument_slots(op, values)]
    return case, asked if any(asked) else wanted, place_of(op, values)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Hides the caller's modes from the kernels, and what the kernels draw from the caller."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with _private.unwatched(), torch.inference_mode(False), torch.random.fork_rng(devices):
        yield
