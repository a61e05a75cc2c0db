"""Runs a function under a transform, from the caller's arrays to the values of its results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opreg._bits import arrays_overlap
from opreg._context import using
from opreg._core import Tensor, constant, needs_grad
from opreg._core.abstract_eval import AbstractEval
from opreg._core.describe import describe
from opreg._core.eval import fresh_result
from opreg._core.interpreter import traced_by
from opreg._core.memory.views import root_of
from opreg._core.origins import ARRAY, TENSOR, mark
from opreg._core.pytree import Tree, flatten, leaf_names, sketch
from opreg._core.reachable import survey_of
from opreg._core.results import is_array, overrides_ndarray, subclass_refusal, summarize, wrap_bare
from opreg._core.stack import current_stack, current_tracer, grad_enabled, setting
from opreg._errors import CallError, CaptureError, ShapeError
from opreg._ir.output_spec import OutputAlias
from opreg._ir.sources import Source
from opreg._ops.basics import as_tensor, cast, copy
from opreg._ops.writes import assign
from opreg._symbolic import Sym, SymFloat, expect
from opreg._transforms.autograd.edges import edge_of
from opreg._transforms.decompose import Decompose
from opreg._transforms.functionalize.functionalizer import Functionalize
from opreg._transforms.functionalize.outputs import to_caller
from opreg._transforms.functionalize.tracing import run_traced
from opreg.numpy._conversion import asarray
from opreg.numpy._ordinary import memory
from opreg.numpy._placement import is_abstract

NUMBERS = (bool, int, float, complex)


def check_function(by: str, fn: Any) -> None:
    if not callable(fn):
        raise CallError(f"{by} takes a function, but got {type(fn).__name__}")


def is_float(leaf: Any) -> bool:
    """Whether it is a Python number that a derivative can be taken for."""
    return type(leaf) in (float, complex, SymFloat)


def argument_tensor(name: str, leaf: Any) -> Tensor:
    """An array, a NumPy scalar or a Python number as a Tensor."""
    if overrides_ndarray(leaf):
        raise CallError(subclass_refusal(name, leaf))
    if type(leaf) is memory.OpenArray and current_tracer() is not None:
        return asarray(leaf)  # That follows the array, if a write turns it into a traced one.
    return as_tensor(leaf) if type(leaf) in NUMBERS or isinstance(leaf, Sym) else wrap_bare(leaf)


def beside_abstract(leaves: Sequence[Any]) -> setting:
    """Around a whole transform. If any argument has no data, no result gets any."""
    return using(stack=traced_by(AbstractEval()) if is_abstract(leaves) else current_stack())


class Kinds(NamedTuple):
    """What the caller's arrays are, and so what its results must be."""

    are_bare: bool = True
    stand_for_bare: bool = True  # See "Origins" in `_core/origins.py`.

    def including(self, leaves: Sequence[Any]) -> Kinds:
        tensors = [leaf for leaf in leaves if type(leaf) is Tensor]
        stand_for_bare = self.stand_for_bare and all(tensor._origin for tensor in tensors)
        return Kinds(self.are_bare and not tensors, stand_for_bare)

    def to_caller(self, tensor: Tensor, is_scalar: bool = False) -> Any:
        result = to_caller(tensor, is_scalar, self.are_bare)
        return mark(result, ARRAY) if self.stand_for_bare else result


class Run:
    """One call of a function. `add` each array among its arguments, and then `call` it."""

    def __init__(self, transform: Decompose, leaves: Sequence[Any]) -> None:
        """`leaves` are all that the caller passed, which decide whether results are bare."""
        self.transform, self.tracer = transform, Functionalize(transform)
        transform.above = self.tracer
        tensors = [leaf for leaf in leaves if type(leaf) is Tensor]
        self.kinds = Kinds().including(leaves)
        # The tape outside saves what an op reads, and must not see that overwritten at the end.
        self._copies = bool(grad_enabled.get()) and any(map(needs_grad, tensors))
        self._taken = {id(root_of(tensor)) for tensor in tensors}

    def close(self) -> None:
        self.tracer.close()
        self.transform.close()

    def value_for(self, outer: Tensor) -> Tensor:
        own = copy(outer, "strides") if self._copies else outer
        return self.transform.lift(own, outer.device)  # type: ignore[no-any-return]

    def add(self, name: str, leaf: Any, outer: Tensor, value: Any) -> Tensor:
        """What the function gets for a leaf, of which `outer` is the part that one call sees."""
        inner = self.tracer.add_source(name, outer, value)
        inner._origin = ARRAY if type(leaf) is not Tensor or leaf._origin else TENSOR
        return inner

    def call(
        self, fn: Callable[..., Any], tree: Tree | None, inner: list[Any], keeps_modes: bool = False
    ) -> tuple[list[Any], Tree | None]:
        """The leaves of the result, with a value for each array, and its structure."""
        spec, flat_outputs, out_tree = run_traced(self.tracer, fn, tree, inner, keeps_modes)
        sources, outputs = self.tracer.sources, iter(flat_outputs)
        self.writes = [(sources[source], flat_outputs[at]) for source, at in spec.writes]
        self._taken.update(id(root_of(source.outer)) for source in sources)
        self.scalars = [
            kind == "array" and _is_scalar(spec.aliases[at], sources) for kind, at in spec.results
        ]
        return [c if kind == "constant" else next(outputs) for kind, c in spec.results], out_tree

    def own(self, tensor: Tensor) -> Tensor:
        """A result that shares no memory with an argument or another result."""
        return fresh_result(tensor, self._taken)

    def store(self, source: Source, target: Tensor, new: Tensor) -> None:
        """Writes the last value of a source. Writes under `no_grad` alone stay off the tape."""
        edge = edge_of(source.tensor)
        is_untaped = edge is not None and edge[0] is source.leaf
        with setting(grad_enabled, False if is_untaped else grad_enabled.get()):
            assign(target, new)


def _is_scalar(alias: OutputAlias, sources: list[Source]) -> bool:
    return alias.kind == "scalar" or (alias.kind == "source" and sources[alias.at].tensor._scalar)


def split_aux(by: str, tree: Tree | None) -> tuple[int, Tree | None, Tree | None]:
    """For `has_aux`: the number of leaves in the output, its structure, and that of the rest."""
    if tree is None or tree.kind not in (tuple, list) or len(tree.children) != 2:
        what = "one value" if tree is None else sketch(tree)
        raise CallError(
            f"{by}: with has_aux, the function must return (output, aux), but gave {what}"
        )
    return len(leaf_names(tree.children[0], "")), *tree.children


def derivative_for(name: str, given: Any, like: Any) -> Tensor | None:
    """A tangent or a cotangent that the caller gave, checked against the array that it is of."""
    if given is None:
        return None
    if not is_array(given) and not isinstance(given, (*NUMBERS, Sym)):
        raise CallError(f"{name} must be an array, but is {summarize(given)}")
    tensor = argument_tensor(name, given)

    def misfit() -> ShapeError:
        return ShapeError(f"{name} must be like {describe(like)}, but is {describe(tensor)}")

    if tensor.ndim != like.ndim or (tensor.dtype.kind == "c" and like.dtype.kind != "c"):
        raise misfit()
    for size, wanted in zip(tensor.shape, like.shape, strict=True):
        expect(size == wanted, misfit)
    if tensor.device is not like.device and not tensor._bare:
        raise misfit()
    return cast(constant(tensor, like.device), like.dtype)


def matching_leaves(what: str, nest: Any, tree: Tree | None) -> list[Any]:
    """The leaves of a nest that must have the structure `tree`, in that order."""
    found, own = flatten(nest)
    arranged = spread(own, iter(found), tree, exactly=True)
    if arranged is None:
        raise CallError(f"{what} must have the structure {sketch(tree)}, but have {sketch(own)}")
    return arranged


def spread(
    prefix: Tree | None, leaves: Iterator[Any], tree: Tree | None, exactly: bool = False
) -> list[Any] | None:
    """For each leaf of `tree`, the one of `prefix` above it. None if the two do not fit.

    Dicts fit by their keys, in any order, and lists fit tuples.
    """
    if prefix is None:
        return None if exactly and tree is not None else [next(leaves)] * len(leaf_names(tree, ""))
    if tree is None or len(prefix.children) != len(tree.children):
        return None
    keys = [each.keys or range(len(each.children)) for each in (prefix, tree)]
    if set(keys[0]) != set(keys[1]):
        return None
    subtrees = dict(zip(keys[1], tree.children, strict=True))
    parts: dict[Any, list[Any]] = {}
    for key, child in zip(keys[0], prefix.children, strict=True):
        if (part := spread(child, leaves, subtrees[key], exactly)) is None:
            return None
        parts[key] = part
    return [leaf for key in keys[1] for leaf in parts[key]]


def refuse_aliased_closure(fn: Any, written: list[tuple[str, Tensor]]) -> None:
    """Writes are stored at the end, so NumPy's own calls on a closed-over array would miss them."""
    arrays = [(name, x._buffer) for name, x in written if type(x._buffer) is np.ndarray]
    for place in survey_of([fn]).arrays if arrays else ():
        for name, array in arrays:
            if arrays_overlap(place.holder, array):
                raise CaptureError(
                    f"the function writes memory that it has both as {name} and as {place.name}, "
                    "a bare array that would not show the write. Use only the argument, or pass "
                    "a copy."
                )
