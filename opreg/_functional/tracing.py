"""Calls a user's function on traced Tensors."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType
from typing import Any

from opreg._core.roles import leaves as leaves_in
from opreg._core.state import call_device, interpreter, setting, with_transform
from opreg._core.tensor import compares
from opreg._errors import CaptureError, ConversionError, OpregError
from opreg._functional.functionalizer import Functionalizer
from opreg._functional.outputs import Ending, describe_ending
from opreg._functional.trees import Tree, flatten, unflatten
from opreg._symbolic import Sym


def run_traced(
    tracer: Functionalizer, fn: Callable[..., Any], tree: Tree | None, leaves: list[Any]
) -> tuple[Ending, list[Any], Tree | None]:
    """Gives the ending of `fn`, its final values and the structure of its result."""
    arguments = unflatten(tree, iter(leaves))
    try:
        with setting(interpreter, with_transform(tracer)), setting(call_device, None):
            returned, out_tree = flatten(_call(tracer, fn, *arguments))
            _refuse_symbolic_keys(out_tree)
            after, tree_after = flatten(arguments)
            if tree_after != tree or any(a is not b for a, b in zip(leaves, after, strict=True)):
                raise CaptureError(
                    "the function changes a list, dict or record among its arguments, which a "
                    "graph cannot do. Return the new value, or write into the array: x[...] = new."
                )
            ending, finals = describe_ending(tracer, returned, leaves)
            tracer.check_closures()
            tracer.check_bare_writes()
            return ending, finals, out_tree
    finally:
        tracer.closed = True
        tracer.refusal = None


def _refuse_symbolic_keys(tree: Tree | None) -> None:
    if tree is not None:
        if leaves_in(tree.keys, Sym):
            raise CaptureError("a graph cannot return a dict with a symbolic key. Use its int().")
        for child in tree.children:
            _refuse_symbolic_keys(child)


def _call(tracer: Functionalizer, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return fn(*args, **kwargs)
    except (ValueError, TypeError, IndexError) as error:
        refusal = tracer.refusal
        if isinstance(error, OpregError) or refusal is None or not _hides(error, *refusal):
            raise
        raise refusal[0].with_traceback(error.__traceback__) from None
    finally:
        # Whatever the function did next, it did on a wrong answer.
        if tracer.refusal is not None and compares(tracer.refusal[1]):
            raise ConversionError(
                f"np.{tracer.refusal[1][0].co_name} answers False for traced Tensors inside a list "
                "or tuple. Use opreg.numpy.array_equal, or join them with np.stack first."
            )


def _hides(error: Exception, refusal: Exception, instruction: tuple[Any, int]) -> bool:
    """Whether NumPy swallowed `refusal` and raised `error` from the same instruction."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    return isinstance(last, TracebackType) and (
        error.__cause__ is refusal or (last.tb_frame.f_code, last.tb_lasti) == instruction
    )
