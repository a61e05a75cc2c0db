"""Whether PyTorch is watching a call, and running a function on fakes to learn what it does."""

from __future__ import annotations

import contextlib
import logging
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, Final, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from opreg._core import Op
from opreg._core.reachable import reachable_from
from opreg._core.schema_info import leaves, map_leaves
from opreg._core.stack import isolated
from opreg.torch import _private

LIBRARY: Final = torch.library.Library("opreg", "FRAGMENT")
SYMBOLIC: Final = (torch.SymInt, torch.SymFloat, torch.SymBool)

_NO_DISPATCH: Final = torch.Tensor.__torch_dispatch__
_ANY_SIZE: Final = 3  # Stands for a size with no example. PyTorch would take 0 or 1 for a constant.


def is_watched() -> bool:
    """Whether a dispatch mode or a tracer of any kind is on, in this thread."""
    return bool(
        _private.count_dispatch_modes()
        or _private.in_functorch()
        or _private.is_jit_tracing()
        or (_private.has_function_mode() and _private.is_pre_dispatching())
    )


def is_recording() -> bool:
    """Whether calls are becoming a graph. A mode that only looks on does not count."""
    return is_watched() and bool(
        _private.is_jit_tracing() or _private.is_functionalizing() or get_proxy_mode()
    )


def has_no_memory(tensors: list[torch.Tensor]) -> bool:
    """Whether any is a fake, or a wrapper of others."""
    return any(t.is_meta or type(t).__torch_dispatch__ is not _NO_DISPATCH for t in tensors)


def is_traced(tensors: list[torch.Tensor]) -> bool:
    """Whether a call outside PyTorch's dispatcher would be lost, or would have no data."""
    return is_recording() or _private.in_functorch() or has_no_memory(tensors)


def example_of(value: Any) -> Any:
    """A number for one of PyTorch's symbols, with no guard on it."""
    if not isinstance(value, SYMBOLIC):
        return value
    node = value.node
    if node.hint is not None:
        return node.pytype(node.hint)
    return node.pytype(node.expr.subs(dict.fromkeys(node.expr.free_symbols, _ANY_SIZE)))


@contextlib.contextmanager
def faking(mode: Any) -> Iterator[None]:
    """Runs the block under this fake mode alone. What it raises is its caller's to report."""
    logger = logging.getLogger(type(mode).__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with isolated(), _private.unwatched(), mode, _private.fake_context(mode), torch.no_grad():
            yield
    finally:
        logger.disabled = was_disabled


def fakes_like(values: Any) -> Any:
    """Under `faking`: new tensors with no data, and numbers for symbols."""

    def fake(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return example_of(value)
        shape, strides = ([*map(example_of, sizes)] for sizes in (value.shape, value.stride()))
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)

    return map_leaves(fake, values, (torch.Tensor, *SYMBOLIC))


class Trial(NamedTuple):
    traces: bool  # It reads no data, and no tensor but its arguments.
    writes: bool  # As far as it got.


def is_extension(value: Any) -> bool:
    package = str(getattr(value, "__module__", None) or "builtins").partition(".")[0]
    is_known = package in ("torch", "numpy", "opreg", *sys.stdlib_module_names)
    return isinstance(value, types.BuiltinFunctionType) and not is_known


def try_on_fakes(op: Op, key: str, fn: Callable[[Any], Any], values: Any) -> Trial:
    """`fn(values)` runs the op's impl for `key`."""
    if any(map(is_extension, reachable_from(op, key).objects)):
        return Trial(False, False)  # C++ may read a fake's memory, which is at address 0.
    with faking(_private.strict_fake_mode(ShapeEnv())), torch.inference_mode(False):
        fakes, traces = fakes_like(values), False
        with contextlib.suppress(Exception), torch.no_grad():
            fn(fakes)
            traces = True
        return Trial(traces, any(map(_private.version_of, leaves(fakes, torch.Tensor))))
