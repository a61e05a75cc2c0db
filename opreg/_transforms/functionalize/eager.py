"""`functionalize`: the same transform as in a capture, with each pure op run at once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from opreg._core import Device, Op, Tensor, call, constant, wrap
from opreg._core.abstract_eval import infer
from opreg._core.device import device_of_buffer
from opreg._core.memory.layout import is_contiguous, strides_of
from opreg._core.pytree import flatten, unflatten
from opreg._core.results import overrides_ndarray, subclass_refusal, wrap_bare
from opreg._core.schema_info import SchemaInfo, info_of
from opreg._core.stack import current_transform, grad_enabled, interpreter, setting
from opreg._errors import CallError
from opreg._ops.basics import copy_with_strides
from opreg._ops.functional_forms import expand_functional
from opreg._transforms.functionalize.functionalizer import Functionalizer
from opreg._transforms.functionalize.may_alias import MaybeView
from opreg._transforms.functionalize.outputs import (
    take_results,
    to_caller,
    view_of_tensor,
    write_back,
)
from opreg._transforms.functionalize.tracing import run_traced

P = ParamSpec("P")
R = TypeVar("R")


def functionalize(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn` with its writes made on copies, and stored in its arguments only when it returns.

    No graph is made, so `fn` may branch on data, and its ops need no Abstract impl.
    """

    @functools.wraps(fn)
    def functionalized(*args: P.args, **kwargs: P.kwargs) -> R:
        if current_transform() is not None:
            return fn(*args, **kwargs)  # A capture does the same already.
        return _run(fn, args, kwargs)  # type: ignore[no-any-return]

    return functionalized


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, (Tensor, np.ndarray)):
        return True
    if isinstance(leaf, np.generic):
        return leaf.dtype.kind not in "SUO"
    return not isinstance(leaf, (int, float, str)) and device_of_buffer(leaf) is not None


def _run(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    given, tree = flatten((args, kwargs))
    for i, leaf in enumerate(given):
        if overrides_ndarray(leaf):
            raise CallError(subclass_refusal(f"argument {i}", leaf))
    runner = _Runner()
    inner = [
        runner.add_source(f"argument {i}", outer := wrap_bare(leaf), outer)
        if is_array(leaf)
        else leaf
        for i, leaf in enumerate(given)
    ]
    output_spec, flat_outputs, out_tree = run_traced(runner, fn, tree, inner)
    outers = [source.outer for source in runner.sources]
    for source, final in output_spec.writes:
        write_back(outers[source], flat_outputs[final], outers[source])
    made = take_results(
        output_spec,
        outers,
        flat_outputs,
        lambda parent, h, _: view_of_tensor(parent, h, h.steps, flat_outputs),
    )
    bare = not any(type(leaf) is Tensor for leaf in given)
    pairs = zip(made, output_spec.aliases, strict=True)
    made = [to_caller(tensor, alias.kind == "scalar", bare) for tensor, alias in pairs]
    pick = {"array": made.__getitem__, "number": flat_outputs.__getitem__, "constant": lambda c: c}
    return unflatten(out_tree, (pick[kind](content) for kind, content in output_spec.results))


class _Runner(Functionalizer):
    """Its values are ordinary Tensors, which nothing writes."""

    value_type = Tensor

    def __init__(self) -> None:
        super().__init__()
        self._grad = grad_enabled.get()

    def emit(
        self, op: Op, inputs: list[Any], like: list[Any] | None, no_grad: bool, line: str
    ) -> list[Any]:
        with setting(interpreter, None), setting(grad_enabled, False if no_grad else self._grad):
            result = expand_functional(op, inputs) if op._original else call(op, *inputs)
        return info_of(op).unpack(result)

    def shapes(self, op: Op, info: SchemaInfo, values: list[Any], device: Device) -> Any:
        aliases = any(role.sources for role in info.returns)
        return infer(op, info, values, device) if aliases else None

    def hold(self, tensor: Tensor) -> Tensor:
        return tensor

    def freeze(self, array: Any, device: Device) -> Tensor:
        if not isinstance(array, np.ndarray):
            return wrap(array, device)
        with setting(interpreter, None):
            own = copy_with_strides(array)
            return wrap(own) if device.type == "cpu" else constant(own, device)

    def is_view(self, maybe_view: MaybeView) -> bool:
        return maybe_view.values[1]._view is not None

    def concrete(self, tensor: Tensor) -> Tensor:
        return self.read(self.lift(tensor, tensor.device))  # type: ignore[no-any-return]

    def strides(self, tensor: Tensor) -> tuple[int, ...]:
        value = self.read(tensor)
        with setting(interpreter, None):
            return strides_of(value)

    def is_contiguous(self, tensor: Tensor) -> bool:
        value = self.read(tensor)
        with setting(interpreter, None):
            return is_contiguous(value)
