"""`vmap`: a function of one element as a function of a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from opreg._core import Tensor
from opreg._core.describe import describe
from opreg._core.pytree import Tree, flatten, leaf_names, sketch, unflatten
from opreg._core.results import is_array, summarize
from opreg._core.stack import current_stack
from opreg._errors import CallError, ShapeError
from opreg._ops.basics import full_like
from opreg._ops.views import getitem, moved
from opreg._symbolic import expect, known
from opreg._transforms.functionalize.tracing import raise_if_caught
from opreg._transforms.running import (
    Run,
    argument_tensor,
    beside_abstract,
    check_function,
    spread,
)
from opreg._transforms.vmap.batch import Batch
from opreg._transforms.vmap.outputs import SUM, stacked, store_writes

_CAUGHT = (
    "The function caught this under vmap, which cannot send only some elements into an `except`. "
    "Test for the case, and choose with np.where."
)


def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """`fn` for each position along an axis of its arguments, with the results stacked.

    `in_axes` has the axis of each positional argument, or None for one that all elements share. An
    entry may be a nest that follows its argument, and one int serves for all. Keyword arguments are
    mapped along axis 0. `out_axes` says in the same way where the batch goes in each result.

    The Python of `fn` runs once. What it writes into a mapped argument reaches the caller's array.
    """
    check_function("vmap", fn)
    return mapped_by(fn, _axes("in_axes", in_axes), _axes("out_axes", out_axes))


def mapped_by(fn: Callable[..., Any], in_spec: Axes, out_spec: Axes) -> Callable[..., Any]:
    """`vmap` with flattened axes. Those of the results may be `SUM`."""

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = flatten((args, kwargs))
        assert tree is not None
        positional, keywords = tree.children
        axes = _axes_of_leaves("in_axes", in_spec, "the arguments", positional)
        axes += [0] * (len(leaves) - len(axes))
        names = leaf_names(positional, "args") + leaf_names(keywords, "kwargs")
        with beside_abstract(leaves):
            return _map(fn, tree, list(zip(names, leaves, axes, strict=True)), out_spec)

    return mapped


Axes = tuple[list[Any], Tree | None]


def _axes(name: str, given: Any) -> Axes:
    axes, tree = flatten(given)
    for axis in axes:
        if axis is not None and (isinstance(axis, bool) or not isinstance(axis, (int, np.integer))):
            raise CallError(f"vmap: {name} holds ints and None, but got {axis!r}")
    return [None if axis is None else int(axis) for axis in axes], tree


def _axes_of_leaves(name: str, axes: Axes, what: str, tree: Tree | None) -> list[Any]:
    found = spread(axes[1], iter(axes[0]), tree)
    if found is None:
        raise CallError(
            f"vmap: {name} has the structure {sketch(axes[1])}, which does not fit {what}: "
            f"{sketch(tree)}. Give it one entry for each, or a single int."
        )
    return found


def _map(fn: Callable[..., Any], tree: Tree, arguments: list[Any], out_spec: Axes) -> Any:
    axes = [
        None if leaf is None else _checked_axis(name, leaf, axis) for name, leaf, axis in arguments
    ]
    batch = Batch(current_stack(), _batch_size(arguments, axes), SUM in out_spec[0])
    with closing(Run(batch, [leaf for _, leaf, _ in arguments])) as run:
        mapped: dict[int, tuple[Tensor, int]] = {}  # By the index of a source.
        inner, made_for = [], {}  # An array that is passed twice is one object inside too.
        for (name, leaf, _), axis in zip(arguments, axes, strict=True):
            if is_array(leaf) and (id(leaf), axis) not in made_for:
                whole = argument_tensor(name, leaf)
                if axis is not None:
                    mapped[len(run.tracer.sources)] = whole, axis
                made_for[id(leaf), axis] = _argument(run, batch, name, leaf, whole, axis)
            inner.append(made_for.get((id(leaf), axis), leaf))
        results, out_tree = run.call(fn, tree, inner)
        raise_if_caught(batch.errors, _CAUGHT)
        out_axes = _axes_of_leaves("out_axes", out_spec, "the result", out_tree)
        outputs = zip(leaf_names(out_tree, "result"), results, out_axes, run.scalars, strict=True)
        made = [stacked(run, batch, *each) for each in outputs]
        store_writes(fn, run, batch, mapped)
    return unflatten(out_tree, iter(made))


def _argument(
    run: Run, batch: Batch, name: str, leaf: Any, whole: Tensor, axis: int | None
) -> Tensor:
    if axis is None:
        return run.add(name, leaf, whole, run.value_for(whole))
    first = _first_element(moved(whole, axis, 0))
    return run.add(name, leaf, first, batch.input(moved(run.value_for(whole), axis, 0), first))


def _checked_axis(name: str, leaf: Any, axis: int | None) -> int | None:
    if axis is None:
        return None
    if not is_array(leaf):
        raise CallError(
            f"vmap: {name} is {summarize(leaf)}, which has no axis to map. Pass an array, or give "
            "it None in in_axes and pass it by position."
        )
    rank = len(leaf.shape)
    if not -rank <= axis < rank:
        raise ShapeError(
            f"vmap: {name} is {describe(leaf)}, which has no axis {axis}. Give it another in "
            "in_axes, or None."
        )
    return axis % rank


def _batch_size(arguments: list[Any], axes: list[int | None]) -> Any:
    pairs = zip(arguments, axes, strict=True)
    sizes = {name: leaf.shape[axis] for (name, leaf, _), axis in pairs if axis is not None}
    if not sizes:
        raise CallError("vmap: no argument is mapped. Give at least one array an axis in in_axes.")
    (first, size), *others = sizes.items()
    for name, other in others:
        expect(size == other, partial(_differing_sizes, first, size, name, other))
    return size


def _differing_sizes(first: str, size: Any, name: str, other: Any) -> ShapeError:
    return ShapeError(
        f"vmap: the mapped axes must have one size, but that of {first} has {size} and that of "
        f"{name} has {other}. For an argument that all elements share, give None in in_axes."
    )


def _first_element(whole: Tensor) -> Tensor:
    """It stands for each element, as to layout, overlap and whether it needs a gradient."""
    if known(whole.shape[0] == 0):
        whole = full_like(whole, 0, shape=[1, *whole.shape[1:]]) + whole.sum(
            axis=0, dtype=whole.dtype
        )
    return getitem(whole, (0, ...))
