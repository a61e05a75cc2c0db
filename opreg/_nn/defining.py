"""How one function and one shape rule become an op."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._core import Op, Tensor, abstract_tensor, define_builtin, is_floating
from opreg._core.accumulation import as_dtype, working_dtype
from opreg._errors import CallError, ShapeError
from opreg._ops.shapes import show
from opreg._symbolic import expect

Function = Callable[..., Any]


def held(x: Any) -> Any:
    """`x` with no gradient."""
    return x.detach() if type(x) is Tensor else x


def need(condition: Any, problem: str) -> None:
    """For a shape rule. The op adds its name and the shapes that it got."""
    expect(condition, lambda: ShapeError(problem))


def need_shape(name: str, x: Any, shape: Any) -> None:
    """Passes for an optional argument that is absent."""
    if x is not None:
        need(x.ndim == len(shape), f"{name} must have {len(shape)} axes")
        for have, want in zip(x.shape, shape, strict=True):
            need(have == want, f"{name} must have shape {show(shape)}")


def layer(
    schema: str,
    shape: Function,
    *,
    kernel: Function | None = None,
    integers: bool = False,
    indexed: bool = False,
) -> Callable[[Function], Op]:
    """Defines an op whose result has the dtype of its first argument.

    The function gets each floating argument in the working dtype of the first. `shape` checks the
    arguments and gives the result's shape. `kernel` replaces the function on bare arrays.
    With `indexed`, the last argument holds positions.
    """
    name = f"opreg::{schema.partition('(')[0]}"

    def check(x: Any, *rest: Any) -> Any:
        arrays = [each for each in (x, *rest) if hasattr(each, "shape")]
        if not is_floating(x.dtype) and not (integers and x.dtype.kind in "iu"):
            raise CallError(f"{name} does not take {x.dtype}. Convert it to a real float.")
        if indexed and arrays[-1].dtype.kind not in "iu":
            raise CallError(
                f"{name} takes integer positions, not {arrays[-1].dtype}. Convert them."
            )
        for each in arrays[:-1] if indexed else arrays:
            if each.dtype not in (x.dtype, bool) and not all(
                map(is_floating, (each.dtype, x.dtype))
            ):
                raise CallError(f"{name} does not mix {x.dtype} with {each.dtype}. Convert one.")
        try:
            return shape(x, *rest)
        except ShapeError as error:
            shapes = ", ".join(show(each.shape) for each in arrays)
            raise ShapeError(f"{name}: {error}, but the shapes are {shapes}") from None

    def run(fn: Function, x: Any, *rest: Any) -> Any:
        check(x, *rest)
        working = working_dtype(x.dtype)
        values = [
            as_dtype(each, working) if hasattr(each, "shape") and is_floating(each.dtype) else each
            for each in (x, *rest)
        ]
        with np.errstate(all="ignore"):
            return as_dtype(fn(*values), x.dtype)

    def define(fn: Function) -> Op:
        op = define_builtin(
            f"opreg::{schema} -> Tensor",
            cpu=lambda *values: run(kernel or fn, *values),
            abstract=lambda x, *rest: abstract_tensor(check(x, *rest), x.dtype, x.device),
            composite=lambda *values: run(fn, *values),
        )
        op.__doc__ = inspect.getdoc(fn)
        return op

    return define
