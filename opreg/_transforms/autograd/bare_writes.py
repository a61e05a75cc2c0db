"""Refuses a call that would write a value which needs a gradient into a bare array."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from opreg._context import using
from opreg._core import Device, Op, Tensor, abstract_like, is_floating, needs_grad, root_of
from opreg._core.abstract_eval import AbstractEval
from opreg._core.closures import try_out
from opreg._core.eval import run_composite
from opreg._core.schema_info import SchemaInfo, info_of, map_arguments, tensors_in
from opreg._errors import ConversionError, OpregError
from opreg._transforms.autograd.nodes import Junction


def refuse_bare_writes(op: Op, info: SchemaInfo, values: list[Any], device: Device) -> None:
    """For a custom op on the tape. State that no gradient reaches may be bare: a running mean."""
    bare = [i for i in info.written_at if any(map(_is_bare_float, tensors_in(values[i])))]
    reached = _reached(op, info, values, device) if bare else ()
    for i in reached:
        if i in bare:
            raise ConversionError(
                f"{op.name} writes a value that needs a gradient into {info.names[i]!r}, a bare "
                "array, where that would be lost. Make the array with np.zeros_like(x), or wrap it "
                "with opreg.numpy.asarray(bare). If that is meant, detach() the other arguments."
            )


def _is_bare_float(tensor: Tensor) -> bool:
    return root_of(tensor)._bare and (is_floating(tensor.dtype) or tensor.dtype.kind == "c")


def _reached(op: Op, info: SchemaInfo, values: list[Any], device: Device) -> Iterable[int]:
    """The positions of the written arguments whose new value may need a gradient."""
    if op._impl("Autograd") is not None:
        first = sum(role.kind != "written" for role in info.returns)
        ignored = ignored_gradients(op)
        return [i for k, i in enumerate(info.written_at, first) if k not in ignored]

    def stand_in(tensor: Tensor) -> Tensor:
        like = abstract_like(tensor)
        like._edge = (Junction([None]), 0) if needs_grad(tensor) else None
        return like

    likes = map_arguments(stand_in, info, values)
    results: list[Any] = []
    with suppress(OpregError), using(stack=AbstractEval().stack):  # It may need data.
        try_out(op, lambda: results.append(run_composite(op, info, likes, device)))
    if not results or results[0] is NotImplemented:
        return info.written_at
    return [i for i in info.written_at if any(map(needs_grad, tensors_in(likes[i])))]


def ignored_gradients(op: Op) -> frozenset[int]:
    """The positions of the written outputs whose gradient the Autograd impl never looks at.

    Such a state, as a running maximum, needs no history. Under PyTorch it must get none: that frees
    each step's graph, and would fail when the next step's backward walked into it.
    """
    if "ignored" not in op._derived:
        info, impl = info_of(op), op._impl("Autograd")
        first = sum(role.kind != "written" for role in info.returns)
        written = range(first, first + len(info.written_at))
        op._derived["ignored"] = frozenset(
            i
            for i in written
            if impl and impl.key == "Autograd" and _never_reads(impl.declared.fn, i + 1)
        )
    return op._derived["ignored"]  # type: ignore[no-any-return]


def _never_reads(fn: Any, position: int) -> bool:
    if not inspect.isfunction(fn) or {"locals", "vars", "eval"} & set(fn.__code__.co_names):
        return False
    code = fn.__code__
    is_named = position < code.co_argcount
    name = code.co_varnames[position if is_named else code.co_argcount + code.co_kwonlyargcount]
    for instruction in dis.get_instructions(code):
        named = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
        if "LOAD_FAST" in instruction.opname and name in named:
            return False
    return name not in code.co_cellvars
