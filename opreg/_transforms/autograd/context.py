"""Runs one node's Autograd impl (its VJP rule): builds its `ctx`, and checks what it returns."""

from __future__ import annotations

import contextlib
import keyword
from collections.abc import Iterator, Sequence
from typing import Any

from opreg._C import all_fit
from opreg._core import CPU, Tensor, abstract_tensor, constant, is_floating
from opreg._core.abstract_eval import run_impl
from opreg._core.results import summarize
from opreg._core.schema_info import SchemaInfo, leaves, map_leaves, tensors_in
from opreg._core.stack import current_tracer, grad_enabled
from opreg._core.tensor import leaked
from opreg._core.wrong_arrays import returned_torch
from opreg._errors import CallError, GradientError, ResultError, UnknownNameError
from opreg._ops.basics import as_tensor, cast, full
from opreg._ops.shapes import show
from opreg._ops.views import sum_to
from opreg._symbolic import expect
from opreg._transforms.autograd.edges import carries_grad
from opreg._transforms.autograd.nodes import Call, SavedTensor
from opreg._transforms.autograd.saved import loss_of, recall, snapshot


class Context:
    """What a backward gets as `ctx`: `inputs.<name>`, `outputs[i]` and `needs_grad.<name>`."""

    # No __init__: `context_of` fills these in, which saves a call for each node.
    __slots__ = ("_node", "_wanted", "inputs")
    _node: Call
    _wanted: Sequence[Any]
    inputs: Any

    @property
    def outputs(self) -> Sequence[Any]:
        return _Outputs(self._node)

    @property
    def needs_grad(self) -> Any:
        return _Needs(self._node, self._wanted)


def _position(node: Call, name: str) -> int:
    names = node.info.names
    for spelling in (name, name.removesuffix("_")):  # `from_` for the keyword `from`.
        if spelling in names:
            return names.index(spelling)
    raise UnknownNameError(f"{node.op.name} has no argument {name!r}, only {', '.join(names)}")


def _show(node: Call, saved: SavedTensor, label: str | int) -> Tensor:
    if (tensor := recall(saved)) is not None:
        return tensor
    what = f"output {label}" if isinstance(label, int) else f"argument {label!r}"
    tensor = abstract_tensor(saved.shape, saved.dtype, node.device)
    if saved.watch is None:
        tensor._unsaved = (
            f"the backward of {node.op.name} reads the data of {what}, which was not saved. "
            f"Add {label!r} to `saves`."
        )
    else:
        tensor._unsaved = loss_of(saved, node.op, what)
    return tensor


def _inputs_class(info: SchemaInfo) -> type:
    """A class with a property for each argument, which is thrice as quick as `__getattr__`."""

    def reader(at: int, name: str) -> property:
        def read(inputs: Any) -> Any:
            node = inputs._Inputs__node
            value = node.values[at]
            if type(value) is not SavedTensor:
                return map_leaves(lambda saved: _show(node, saved, name), value, SavedTensor)
            if value.watch is not None and value.watch.overwritten_by is None:
                return value.tensor
            return _show(node, value, name)

        return property(read)

    members: dict[str, Any] = {name: reader(at, name) for at, name in enumerate(info.names)}
    members |= {f"{name}_": members[name] for name in info.names if keyword.iskeyword(name)}
    return type("Inputs", (), {**members, "__slots__": ("_Inputs__node",)})


class _Needs:
    def __init__(self, node: Call, wanted: Sequence[Any]) -> None:
        self.__node = node
        self.__wanted = wanted

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_Needs__"):
            raise AttributeError(name)
        node = self.__node
        at = _position(node, name)
        if at not in node.info.tensor_at or node.values[at] is None:
            return False
        if node.info.tensors_are_flat:
            return bool(self.__wanted[node.info.tensor_at.index(at)])
        flags = iter(self.__wanted[len(leaves(node.values[:at], SavedTensor)) :])
        return map_leaves(lambda _: bool(next(flags)), node.values[at], SavedTensor)


class _Outputs(Sequence[Any]):
    def __init__(self, node: Call) -> None:
        self._node = node

    def __len__(self) -> int:
        return len(self._node.outputs)

    def __getitem__(self, index: Any) -> Any:
        node = self._node
        at = range(len(node.outputs))[index]
        if isinstance(at, range):
            return [self[i] for i in at]

        def show_output(saved: SavedTensor) -> Tensor:
            tensor = _show(node, saved, at)
            is_cut_off = tensor._unsaved is None and tensor._edge is None
            if (
                is_cut_off
                and node.owns_outputs
                and grad_enabled.get()
                and carries_grad(saved.dtype)
            ):
                # The node cannot hold this edge itself: that would be a reference cycle.
                tensor = snapshot(tensor)
                tensor._edge = (node, leaves(node.outputs, SavedTensor).index(saved))
            return tensor

        return map_leaves(show_output, node.outputs[at], SavedTensor)


def context_of(node: Call, wanted: Sequence[Any]) -> Context:
    info = node.info
    if info.inputs_class is None:
        info.inputs_class = _inputs_class(info)
    ctx = Context()
    ctx.inputs = inputs = info.inputs_class()
    ctx._node = inputs._Inputs__node = node
    ctx._wanted = wanted
    return ctx


@contextlib.contextmanager
def read_only(tensors: list[Tensor]) -> Iterator[None]:
    """Around an impl. Several calls may share a gradient or a value, so none may write it."""
    writable = [tensor for tensor in tensors if not tensor._readonly]
    for tensor in writable:
        tensor._readonly = True
    try:
        yield
    finally:
        for tensor in writable:
            tensor._readonly = False


def run_autograd_impl(node: Call, grads: dict[int, Tensor], wanted: Sequence[Any]) -> Sequence[Any]:
    """The gradient for each of the node's edges, given those of its outputs by flat position."""
    info, ctx = node.info, context_of(node, wanted)
    if info.returns_one_fresh:  # Most nodes, so `read_only` is spelled out for them.
        grad, fn = grads[0], node.impl.fn
        readonly, grad._readonly = grad._readonly, True
        try:
            result = fn(ctx, grad) if info.is_builtin else run_impl(node.op, fn, (ctx, grad), {})
        finally:
            grad._readonly = readonly
    else:
        given = _output_gradients(node, grads)
        with read_only(tensors_in(given)):
            result = run_impl(node.op, node.impl.fn, (ctx, *given), {})
    gradients = (result,) if type(result) is Tensor else result
    if info.tensors_are_flat and node.device is CPU and all_fit(gradients, node.values):
        return gradients
    found: list[Any] = []
    for at, gradient in zip(node.info.tensor_at, by_argument(node, result), strict=True):
        _collect(node, at, node.values[at], gradient, wanted, found)
    return found


def _output_gradients(node: Call, grads: dict[int, Tensor]) -> list[Any]:
    positions = iter(range(len(leaves(node.outputs, SavedTensor))))

    def gradient(saved: SavedTensor) -> Tensor | None:
        found = grads.get(next(positions))
        if found is None and carries_grad(saved.dtype):
            return full(saved.shape, 0, saved.dtype, node.device)
        return found

    return [
        map_leaves(gradient, output, SavedTensor)
        if leaves(output, SavedTensor) or output == []
        else None
        for output in node.outputs
    ]


def _misfit(node: Call, problem: str) -> GradientError:
    return GradientError(f"the backward of {node.op.name}, at {node.impl.location}, {problem}")


def by_argument(node: Call, result: Any) -> Sequence[Any]:
    at = node.info.tensor_at
    if len(at) == 1 and type(result) is Tensor:
        return (result,)
    names = [node.info.names[i] for i in at]
    holds_dict = len(at) == 1 and isinstance(node.values[at[0]], dict)
    if isinstance(result, dict) and not holds_dict:
        if unknown := [name for name in result if name not in names]:
            raise _misfit(node, f"names {unknown[0]!r}, but its tensor arguments are {names}")
        return [result.get(name) for name in names]
    if result is None:
        return [None] * len(at)
    if len(at) == 1:
        nested = isinstance(node.values[at[0]], (list, tuple))
        if not isinstance(result, (tuple, list)) or (nested and not _is_wrapped(result)):
            return (result,)
    if not isinstance(result, (tuple, list)) or len(result) != len(at):
        raise _misfit(
            node,
            f"must return one gradient for each tensor argument ({', '.join(map(repr, names))}), "
            f"but returned {summarize(result)}",
        )
    return result


def _is_wrapped(result: Any) -> bool:
    """Whether the gradient of a lone list argument came inside a tuple of one."""
    return type(result) is tuple and len(result) == 1 and type(result[0]) is list


def _collect(
    node: Call, at: int, value: Any, gradient: Any, wanted: Sequence[Any], found: list[Any]
) -> None:
    if gradient is None or not (type(value) is SavedTensor or leaves(value, SavedTensor)):
        found += [None] * len(leaves(value, SavedTensor))
    elif type(value) is SavedTensor:
        check = wanted[len(found)] or (not node.op._builtin and is_floating(value.dtype))
        fitted = _fit(node, at, value, gradient) if check else None
        found.append(fitted if wanted[len(found)] else None)
    elif isinstance(value, dict) and isinstance(gradient, dict):
        for key, item in value.items():
            _collect(node, at, item, gradient.get(key), wanted, found)
    elif isinstance(gradient, (list, tuple)) and len(gradient) == len(value):
        for item, part in zip(value, gradient, strict=True):
            _collect(node, at, item, part, wanted, found)
    else:
        name = node.info.names[at]
        raise _misfit(
            node, f"must return {len(value)} gradients for {name!r}, but gave {summarize(gradient)}"
        )


def _fit(node: Call, at: int, saved: SavedTensor, gradient: Any) -> Tensor:
    def misfit() -> GradientError:
        return _misfit(
            node,
            f"returned {summarize(gradient)} for argument {node.info.names[at]!r}, whose shape is "
            f"{show(saved.shape)}. {returned_torch(gradient)}".removesuffix(". "),
        )

    result = gradient
    if type(result) is not Tensor or result._bare:
        if isinstance(result, (list, tuple, dict, str)):
            raise misfit()
        try:
            result = constant(as_tensor(result), node.device)
        except CallError:
            raise misfit() from None
    if result._unsaved is not None:
        raise GradientError(result._unsaved)
    if result._buffer is None and current_tracer() is None:
        if result._owner is not None:
            raise leaked(result)
        raise ResultError(
            f"the backward of {node.op.name}, at {node.impl.location}, returned an abstract Tensor "
            f"for argument {node.info.names[at]!r}. Compute it from the gradients that it gets."
        )
    if result._device is not node.device and not node.op._builtin:
        raise misfit()
    if node.op._builtin:
        result = sum_to(result, saved.shape)
    elif (shape := result.shape) is not saved.shape:
        if len(shape) != len(saved.shape):
            raise misfit()
        for size, wanted in zip(shape, saved.shape, strict=True):
            expect(size == wanted, misfit)
    return cast(result, saved.dtype)
