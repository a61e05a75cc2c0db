"""PyTorch as a host. See "Lowering to a host" in `opreg/_lowering`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from opreg._core import Op
from opreg._core.schema_info import info_of, map_leaves
from opreg._errors import UnsupportedError
from opreg._ir.nodes import Node, Value
from opreg._lowering.program import Host, refusal
from opreg._lowering.rules import Rule
from opreg._ops.marks import WITH_GRADIENT
from opreg._symbolic import Sym, Symbol
from opreg.torch import _aten, _private, _sizes
from opreg.torch._arrays import copy_of_array, torch_dtype
from opreg.torch._aten.dtypes import filled
from opreg.torch._forms import form_rule, keeping_history
from opreg.torch._grafts import graft
from opreg.torch._tracing import is_watched


class TorchHost(Host):
    name = "PyTorch"
    rules = _aten.RULES

    def __init__(self) -> None:
        self._constants: dict[Value, Constant] = {}  # The programs of one graph share them.

    def holds(self, dtype: np.dtype[Any]) -> bool:
        return _aten.holds(dtype)

    def constant(self, value: Value) -> Callable[[Any], Any]:
        if not self.holds(value.dtype):
            raise UnsupportedError(
                f"the graph has a {value.dtype} constant, and PyTorch lacks that dtype. Use "
                "astype to convert it."
            )
        return self._constants.setdefault(value, Constant(value.constant))

    def number(self, term: Sym) -> Callable[[Any], Any]:
        return _sizes.evaluator(term)

    def binder(self, node: Node, symbols: list[Symbol]) -> Callable[[Any, Any], None]:
        return _sizes.binder(node, symbols)

    def bridged(self, node: Node) -> Rule:
        if node.op is WITH_GRADIENT:
            if node.no_grad:
                return lambda outputs, inputs, call: outputs
            if node._values[2] is None:
                return lambda outputs, inputs, call: [*map(graft, outputs, inputs)]
            return self.marked(node)
        op, call = node.op.original, self.caller(node)
        if op is node.op:
            return partial(_call_with_keywords, op, call) if info_of(op).keywords else call
        return form_rule(node, call)

    def marked(self, node: Node) -> Rule:
        """The rule for the mark of a custom gradient."""
        raise refusal(node, "marks a custom gradient. Use the graph from before decompose.")

    def caller(self, node: Node) -> Rule:
        """What calls the original op of a custom node on torch tensors."""
        op = node.op.original
        if not node.inputs and not info_of(op).device_at and op._arrays != "torch":
            raise refusal(node, "takes no array, and so gives NumPy's. Give it a Device argument.")
        return op

    def without_gradient(self, node: Node, rule: Rule) -> Rule:
        # Detaching, unlike torch.no_grad(), is an op: it is exported, and stops a tangent too.
        tensor_at = info_of(node.op).tensor_at
        is_write = node.op._original is not None and node._grad_mode is False

        def detached(*values: Any) -> Any:
            given = list(values)
            for i in tensor_at:
                given[i] = map_leaves(torch.Tensor.detach, given[i], torch.Tensor)
            return rule(*given)

        return partial(keeping_history, node.op, detached) if is_write else detached


def _call_with_keywords(op: Op, call: Rule, /, *values: Any) -> Any:
    args, kwargs = info_of(op).split(values)
    return call(*args, **kwargs)


class Constant:
    """A real tensor for each device, made where no mode or transform can get at it."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._tensors: dict[torch.device, torch.Tensor] = {}

    def __call__(self, place: torch.device) -> torch.Tensor:
        if not is_watched():
            tensor = self._tensors.get(place)
            return self._real(place) if tensor is None else tensor
        if (array := self._array).size == 1 and array.dtype.kind == "c":
            # Inductor would fold it into a literal, and can write none that is not finite.
            return filled(array.shape, array.item(), torch_dtype(array.dtype), place)
        # A fake may be on a device that is not there.
        found = torch.accelerator.current_accelerator(check_available=True)
        home = place if found is not None and found.type == place.type else torch.device("cpu")
        lifted: torch.Tensor = torch.ops.aten.lift_fresh_copy.default(self._real(home))
        return lifted if home == place else lifted.to(place)

    def _real(self, place: torch.device) -> torch.Tensor:
        if place not in self._tensors:
            with torch.inference_mode(False), _private.unwatched():
                self._tensors[place] = copy_of_array(self._array).to(place)
        return self._tensors[place]
