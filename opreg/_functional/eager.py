"""`functionalize`: the same transform as in a capture, with each pure op run at once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from opreg._core import Device, Op, Tensor, call, constant, wrap
from opreg._core.abstract import infer
from opreg._core.device import device_of_buffer
from opreg._core.layout import is_contiguous, strides_of
from opreg._core.results import means_more, unplain, wrap_bare
from opreg._core.roles import Roles, roles_of
from opreg._core.state import current_transform, grad_enabled, interpreter, setting
from opreg._errors import CallError
from opreg._functional.forms import expand_functional
from opreg._functional.functionalizer import Functionalizer
from opreg._functional.outputs import (
    hand_out,
    take_results,
    view_of_tensor,
    write_back,
)
from opreg._functional.ties import Doubt
from opreg._functional.tracing import run_traced
from opreg._functional.trees import flatten, unflatten
from opreg._prims.basics import copy_with_strides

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
        if means_more(leaf):
            raise CallError(unplain(f"argument {i}", leaf))
    runner = _Runner()
    inner = [
        runner.add_source(f"argument {i}", outer := wrap_bare(leaf), outer)
        if is_array(leaf)
        else leaf
        for i, leaf in enumerate(given)
    ]
    ending, finals, out_tree = run_traced(runner, fn, tree, inner)
    outers = [source.outer for source in runner.sources]
    for source, final in ending.writes:
        write_back(outers[source], finals[final], outers[source])
    made = take_results(
        ending, outers, finals, lambda parent, h, _: view_of_tensor(parent, h, h.steps, finals)
    )
    bare = not any(type(leaf) is Tensor for leaf in given)
    pairs = zip(made, ending.handles, strict=True)
    made = [hand_out(tensor, handle.kind == "scalar", bare) for tensor, handle in pairs]
    pick = {"array": made.__getitem__, "number": finals.__getitem__, "constant": lambda c: c}
    return unflatten(out_tree, (pick[kind](content) for kind, content in ending.results))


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
        return roles_of(op).unpack(result)

    def shapes(self, op: Op, roles: Roles, values: list[Any], device: Device) -> Any:
        aliases = any(role.sources for role in roles.returns)
        return infer(op, roles, values, device) if aliases else None

    def hold(self, tensor: Tensor) -> Tensor:
        return tensor

    def freeze(self, array: Any, device: Device) -> Tensor:
        if not isinstance(array, np.ndarray):
            return wrap(array, device)
        with setting(interpreter, None):
            own = copy_with_strides(array)
            return wrap(own) if device.type == "cpu" else constant(own, device)

    def is_view(self, doubt: Doubt) -> bool:
        return doubt.values[1]._view is not None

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
