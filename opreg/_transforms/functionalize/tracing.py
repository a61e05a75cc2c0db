"""Calls a user's function on traced Tensors."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType
from typing import Any

from opreg._context import using
from opreg._core.interpreter import traced_by
from opreg._core.pytree import Tree, flatten, unflatten
from opreg._core.schema_info import leaves as leaves_in
from opreg._core.stack import setting
from opreg._core.tensor import Tensor, compares
from opreg._errors import CaptureError, ConversionError, OpregError
from opreg._ir.output_spec import OutputSpec
from opreg._symbolic import Sym
from opreg._transforms.functionalize.functionalizer import Functionalize
from opreg._transforms.functionalize.outputs import output_spec_of

# A function's output spec, its flat outputs and the pytree structure of its result.
Traced = tuple[OutputSpec, list[Any], Tree | None]


def run_traced(
    tracer: Functionalize,
    fn: Callable[..., Any],
    tree: Tree | None,
    leaves: list[Any],
    keeps_modes: bool = True,
) -> Traced:
    arguments = unflatten(tree, iter(leaves))
    try:
        with tracing(tracer, keeps_modes):
            result = call_user(tracer, fn, *arguments)
            after, tree_after = flatten(arguments)
            if tree_after != tree or any(a is not b for a, b in zip(leaves, after, strict=True)):
                raise changed_arguments()
            returned, out_tree = flatten(result)
            return finish(tracer, returned, out_tree, lambda leaf: _is_among(leaf, leaves))
    finally:
        tracer.closed, tracer.refusal = True, None


def changed_arguments() -> CaptureError:
    return CaptureError(
        "the function changes a list, dict or record among its arguments, which a traced one "
        "cannot do. Return the new value, or write into the array: x[...] = new."
    )


def _is_among(leaf: Any, leaves: list[Any]) -> bool:
    return not issubclass(type(leaf), (Tensor, Sym)) and any(leaf is each for each in leaves)


def tracing(tracer: Functionalize, keeps_modes: bool = True) -> setting:
    """Without `keeps_modes`, the current modes stay below the tracer and see the calls it makes."""
    return using(stack=traced_by(tracer) if keeps_modes else tracer.stack, device=None)


def finish(
    tracer: Functionalize, returned: list[Any], tree: Tree | None, is_opaque: Callable[[Any], bool]
) -> Traced:
    """Ends a trace. A pytree leaf for which `is_opaque` is true is returned as that very object."""
    _refuse_symbolic_keys(tree)
    output_spec, flat_outputs = output_spec_of(tracer, returned, is_opaque)
    tracer.check_closures()
    tracer.check_bare_writes()
    return output_spec, flat_outputs, tree


def _refuse_symbolic_keys(tree: Tree | None) -> None:
    if tree is not None:
        if leaves_in(tree.keys, Sym):
            raise CaptureError("a graph cannot return a dict with a symbolic key. Use its int().")
        for child in tree.children:
            _refuse_symbolic_keys(child)


def call_user(tracer: Functionalize, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`fn(*args, **kwargs)`. A refusal is raised even if `fn` catches it, or NumPy hides it."""
    met: list[Exception] = []
    try:
        with using(refusals=met):
            result = tracer.run(fn, args, kwargs)
        raise_if_caught(met, "The function caught this, and went on as the plain one would not.")
        return result
    except (ValueError, TypeError, IndexError) as error:
        refusal = tracer.refusal
        if type(error) is TypeError and "unhashable type: 'Tensor'" in str(error):
            raise ConversionError(
                "a traced value has no data, so it cannot be a key of a dict or be in a set. Index "
                "an array with it, or return it and look it up outside."
            ).with_traceback(error.__traceback__) from None
        if isinstance(error, OpregError) or refusal is None or not _hides(error, *refusal):
            raise
        raise refusal[0].with_traceback(error.__traceback__) from None
    finally:
        met.clear()
        # Whatever the function did next, it did on a wrong answer.
        if tracer.refusal is not None and compares(tracer.refusal[1]):
            raise ConversionError(
                f"np.{tracer.refusal[1][0].co_name} answers False for traced Tensors inside a list "
                "or tuple. Use opreg.numpy.array_equal, or join them with np.stack first."
            )


def raise_if_caught(errors: list[Exception], note: str) -> None:
    for caught in filter(_is_caught_by_user, errors):
        caught.add_note(note)
        raise caught


def _is_caught_by_user(error: Exception) -> bool:
    """A traceback begins at the frame that caught its error."""
    frame = error.__traceback__ and error.__traceback__.tb_frame
    # The array API's way to learn whether an array has data is to try `bool` on it.
    if frame is None or frame.f_code.co_name == "is_lazy_array":
        return False
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("opreg", "numpy")


def _hides(error: Exception, refusal: Exception, instruction: tuple[Any, int]) -> bool:
    """Whether NumPy swallowed `refusal` and raised `error` from the same instruction."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    return isinstance(last, TracebackType) and (
        error.__cause__ is refusal or (last.tb_frame.f_code, last.tb_lasti) == instruction
    )
