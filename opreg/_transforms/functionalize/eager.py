"""`functionalize`: the same tracer as in a capture, with each pure op run at once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import closing
from typing import Any, ParamSpec, TypeVar

from opreg._core import Tensor
from opreg._core.interpreter import split_modes
from opreg._core.pytree import flatten, unflatten
from opreg._core.results import is_array, overrides_ndarray, subclass_refusal, wrap_bare
from opreg._core.stack import current_tracer
from opreg._errors import CallError
from opreg._transforms.functionalize.functionalizer import Functionalize
from opreg._transforms.functionalize.outputs import (
    take_results,
    to_caller,
    view_of_tensor,
    write_back,
)
from opreg._transforms.functionalize.tracing import run_traced
from opreg._transforms.transform import Transform

P = ParamSpec("P")
R = TypeVar("R")


def functionalize(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn` with its writes made on copies, and stored in its arguments only when it returns.

    No graph is made, so `fn` may branch on data, and its ops need no Abstract impl.
    """

    @functools.wraps(fn)
    def functionalized(*args: P.args, **kwargs: P.kwargs) -> R:
        if current_tracer() is not None:
            return fn(*args, **kwargs)  # That tracer functionalizes already.
        with closing(Functionalize(Transform(split_modes()[1]))) as tracer:
            return _run(tracer, fn, args, kwargs)  # type: ignore[no-any-return]

    return functionalized


def _run(tracer: Functionalize, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    given, tree = flatten((args, kwargs))
    for i, leaf in enumerate(given):
        if overrides_ndarray(leaf):
            raise CallError(subclass_refusal(f"argument {i}", leaf))
    tracer.shares_grads = True
    inner = [
        tracer.add_source(f"argument {i}", outer := wrap_bare(leaf), outer)
        if is_array(leaf)
        else leaf
        for i, leaf in enumerate(given)
    ]
    output_spec, flat_outputs, out_tree = run_traced(tracer, fn, tree, inner)
    outers = [source.outer for source in tracer.sources]
    for source, at in output_spec.writes:
        write_back(outers[source], flat_outputs[at], outers[source])
    made = take_results(
        output_spec,
        outers,
        flat_outputs,
        lambda parent, alias, _: view_of_tensor(parent, alias, alias.steps, flat_outputs),
    )
    bare = not any(type(leaf) is Tensor for leaf in given)
    pairs = zip(made, output_spec.aliases, strict=True)
    made = [to_caller(tensor, alias.kind == "scalar", bare) for tensor, alias in pairs]
    pick = {"array": made.__getitem__, "number": flat_outputs.__getitem__, "constant": lambda c: c}
    return unflatten(out_tree, (pick[kind](content) for kind, content in output_spec.results))
