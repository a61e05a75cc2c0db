"""Runs a `contiguous=True` kernel on arguments that are not all in C order."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg._core.buffers import BufferOps, buffer_ops
from opreg._core.values import sources_of, tensor_arguments, wrap_typed
from opreg._errors import CallError
from opreg._schema import Argument, Type

if TYPE_CHECKING:
    from opreg._core.op import Op


def run_contiguous(
    op: Op,
    key: str,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    ops: BufferOps | None = None,
) -> Any:
    """Gives the kernel copies, writes them back, and returns its result, yet to be checked."""
    ops = ops or buffer_ops(key)
    tensors = tensor_arguments(op.schema, args, kwargs)
    strided = [(argument, t) for argument, t in tensors if not ops.is_contiguous(t)]
    if not strided:
        return fn(*args, **kwargs)
    _check_copies_are_faithful(op, ops, strided, tensors)

    # One view passed twice gets one copy, so that the kernel sees the same overlap.
    copies = {_identity(tensor): ops.copy(tensor) for _, tensor in strided}

    def staged(argument: Argument, value: Any) -> Any:
        return wrap_typed(value, argument.type, lambda t: copies.get(_identity(t), t))

    positional = [a for a in op.schema.arguments if not a.kwarg_only]
    result = fn(
        *map(staged, positional, args),
        *args[len(positional) :],
        **{a.name: staged(a, kwargs[a.name]) for a in op.schema.arguments if a.kwarg_only},
    )
    originals = {}
    for argument, tensor in strided:
        if argument.is_mutable:
            copy = copies[_identity(tensor)]
            ops.assign(tensor, copy)
            originals[_identity(copy)] = tensor
    returns = op.schema.returns
    # Anything that does not fit the schema is left for the checks to refuse.
    if len(returns) == 1:
        return _restore(returns[0].type, result, originals)
    return _restore(Type("Tuple", tuple(r.type for r in returns)), result, originals)


def _identity(buffer: Any) -> object:
    if isinstance(buffer, np.ndarray):
        return buffer.__array_interface__["data"][0], buffer.shape, buffer.strides, buffer.dtype
    return id(buffer)


def _restore(type: Type, value: Any, originals: dict[object, Any]) -> Any:
    """A result with each written copy replaced by the argument that it stood for."""
    kind, elements = type.kind, type.elements
    if kind == "Optional":
        return _restore(elements[0], value, originals)
    if kind == "Dict" and isinstance(value, dict):
        return {key: _restore(elements[1], item, originals) for key, item in value.items()}
    if kind == "List" and isinstance(value, list | tuple):
        return [_restore(elements[0], item, originals) for item in value]
    if kind == "Tuple" and isinstance(value, list | tuple) and len(value) == len(elements):
        return tuple(_restore(t, v, originals) for t, v in zip(elements, value, strict=True))
    return originals.get(_identity(value), value) if kind == "Tensor" else value


def _check_copies_are_faithful(
    op: Op, ops: BufferOps, strided: list[tuple[Argument, Any]], tensors: list[tuple[Argument, Any]]
) -> None:
    schema = op.schema
    viewed = {
        schema.arguments[i].name
        for result in schema.returns
        if not result.is_mutable
        for i in sources_of(schema, result)
    }
    for argument, tensor in strided:
        problem = f"{op.name}: the kernel needs a C-ordered copy of {argument.name!r}"
        if argument.name in viewed:
            raise CallError(
                f"{problem}, but the result must be a view of it. Pass a C-ordered array, or "
                "register a kernel without contiguous=True."
            )
        for other_argument, other in tensors:
            if (
                (argument.is_mutable or other_argument.is_mutable)
                and _identity(other) != _identity(tensor)
                and ops.shares_memory(tensor, other)
            ):
                raise CallError(
                    f"{problem}, but it overlaps {other_argument.name!r} and one of them is "
                    "written. Pass a .copy() of the one that is only read."
                )
