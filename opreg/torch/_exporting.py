"""Keeps in an exported program what `torch.export` would lose: effects, and overlaps of inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Final

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opreg._core import Op, Tensor
from opreg._core.modes import Mode
from opreg._core.schema_info import info_of, leaves
from opreg._errors import CallError, UnsupportedError
from opreg.torch import _private
from opreg.torch._storages import overlap
from opreg.torch._tracing import LIBRARY
from opreg.torch._writes import input_nodes

Record = Callable[[Op, list[Any]], Any]


class _Effects(Mode):
    """Sees the calls that have no torch value, as the bridge has taken all others."""

    def __init__(self, record: Record) -> None:
        self.record = record

    def dispatch(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op._builtin or not op.effectful or get_proxy_mode() is None:
            return op(*args, **kwargs)
        values = info_of(op).join(args, kwargs)
        gives_arrays = any(role.kind != "value" for role in info_of(op).returns)
        if gives_arrays or leaves(values, (Tensor, np.ndarray, np.random.Generator)):
            raise UnsupportedError(
                f"{op.name} has an effect, which the exported program would lack, since this is a "
                "NumPy call. Pass it torch tensors, or a torch.device."
            )
        return self.record(op, values)


def watch_effects(record: Record) -> None:
    _private.watch_non_strict_export(functools.partial(_Effects, record))


def _check_apart(written: list[torch.Tensor], others: list[torch.Tensor]) -> None:
    tensors = [*written, *others]
    if len({_private.storage_address(tensor) for tensor in tensors}) == len(tensors):
        return
    if any(overlap(a, b) for i, a in enumerate(written) for b in tensors[i + 1 :]):
        raise CallError(
            "an input that an op writes overlaps another input, which a program cannot follow "
            "after run_decompositions(). Pass a clone(), or run the program as it was exported."
        )


LIBRARY.define(
    "check_apart(Tensor[] written, Tensor[] others) -> ()", tags=[torch.Tag.flexible_layout]
)
LIBRARY.impl("check_apart", _check_apart, "CompositeExplicitAutograd")
torch.library.register_fake("opreg::check_apart", lambda written, others: None, lib=LIBRARY)
CHECK_APART: Final = torch.ops.opreg.check_apart.default
torch.fx.node.has_side_effect(CHECK_APART)


def require_apart(written: list[torch.Tensor]) -> None:
    """Makes each run of an exported functional graph check that these overlap no other input.

    Such a graph stores its writes at the end, so all other inputs would show the old values.
    """
    for node in input_nodes(written) if torch.compiler.is_exporting() else ():
        _require_apart(node)


def _require_apart(written: torch.fx.Node) -> None:
    graph = written.graph
    check = next(iter(graph.find_nodes(op="call_function", target=CHECK_APART)), None)
    if check is None:
        inputs = graph.find_nodes(op="placeholder")
        tensors = [node for node in inputs if _has_storage(node.meta.get("val"))]
        tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
        check = tracer.create_node("call_function", CHECK_APART, ([], tensors), {})
        check.meta["val"] = None
    known, others = map(list, check.args)
    if written in others:
        others.remove(written)
        check.args = ([*known, written], others)


def _has_storage(value: Any) -> bool:
    """False for the empty tensor that orders effects, which PyTorch later takes out."""
    is_strided = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return is_strided and not statically_known_true(value.numel() == 0)
