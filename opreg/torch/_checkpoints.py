"""Effects under activation checkpointing, which runs a forward again in the backward.

It restores only torch's default generators. Any other draw would give the backward another mask.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
import torch.fx.traceback
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from opreg._core import Op
from opreg._core.schema_info import info_of, leaves
from opreg._errors import GradientError, UnsupportedError
from opreg.torch import _private
from opreg.torch._devices import main_device
from opreg.torch._values import binder_of

_CONTROL_FLOW = ("cond", "while_loop", "scan", "associative_scan", "map")


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith("opreg."):
            yield frame
        frame = frame.f_back


def is_recomputing() -> bool:
    """By the names on the stack, so that DeepSpeed's and Megatron's checkpoints count too."""
    if _private.backward_task() < 0:
        return False
    for frame in _callers():
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_qualname
        if module in ("torch.autograd.function", "torch.autograd.graph"):
            return False  # A backward of its own has begun.
        if module == "torch.utils.checkpoint" or name.endswith("CheckpointFunction.backward"):
            return True
    return False


@contextlib.contextmanager
def repeatable(op: Op, values: list[Any]) -> Iterator[None]:
    """Around the second run of an effectful op. It raises unless that must give the same."""
    info = info_of(op)
    refusal = GradientError(
        f"a checkpoint is running {op.name} again for the backward, but it has an effect, so it "
        "may not give what the forward got. Let it draw from torch's default generator, call it "
        "outside the checkpoint, or give its torch op CheckpointPolicy.MUST_SAVE."
    )
    if leaves(values, (torch.Generator, np.random.Generator)):
        raise refusal
    draws = any(base == "Generator" for _, base in binder_of(op).converted)
    if not (info.returns or info.written_at) or (draws and op._impls is not op._declared):
        yield
        return
    device = main_device(info, values)
    before = _random_states(device)
    yield
    if all(map(torch.equal, before, _random_states(device))):
        raise refusal


def _random_states(device: torch.device) -> list[torch.Tensor]:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


@contextlib.contextmanager
def recorded_once(op: str) -> Iterator[None]:
    """Around the functionalization of an effect, which a compiled checkpoint then saves."""
    for frame in _callers():
        package, _, name = str(frame.f_globals.get("__name__")).rpartition(".")
        if package.endswith("higher_order_ops") and name in _CONTROL_FLOW:
            raise UnsupportedError(
                f"{op} has an effect, which PyTorch's compilers would drop inside torch's "
                f"{name}. Call it outside that, or use Python's own control flow."
            )
    yield
    tracer = getattr(get_proxy_mode(), "tracer", None)
    if tracer is not None and "recompute" in torch.fx.traceback.get_current_meta():
        target = torch.ops.higher_order.with_effects
        for node in tracer.graph.find_nodes(op="call_function", target=target)[-1:]:
            node.meta = _Unmarked(node.meta)
            node.meta.pop("recompute", None)


class _Unmarked(dict[str, Any]):
    """A node's notes. PyTorch saves an effect's results only if no checkpoint has marked it."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "recompute":
            super().__setitem__(key, value)
