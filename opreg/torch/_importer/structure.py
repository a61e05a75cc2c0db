"""The model's nests of arguments and results, from PyTorch's descriptions to opreg's."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opreg._core.pytree import flatten, unflatten
from opreg._serialize import classes
from opreg.torch._private import SUPPORTED_NODES

_CONTAINERS = (dict, list, tuple, collections.deque)


class Structure:
    def __init__(self, spec: Any) -> None:
        # A constructor may check its fields, so it gets arrays. Each tells its position.
        marks = (np.array([position]) for position in range(spec.num_leaves))
        found, self._tree = flatten(_build(spec, marks))
        self._order = [
            leaf if type(leaf) is not np.ndarray else Position(leaf[0]) for leaf in found
        ]

    def nest(self, values: Sequence[Any]) -> Any:
        """The nest of leaves that are in PyTorch's order."""
        leaves = (values[at] if type(at) is Position else at for at in self._order)
        return unflatten(self._tree, leaves)

    def leaves(self, nest: Any) -> dict[int, Any]:
        pairs = zip(self._order, flatten(nest)[0], strict=True)
        return {at: leaf for at, leaf in pairs if type(at) is Position}


class Position(int):
    """Of a leaf, in PyTorch's order. Any other value is a field that PyTorch left out."""


def _build(spec: Any, leaves: Iterator[Any]) -> Any:
    if spec.is_leaf():
        return next(leaves)
    kind, context = spec.type, spec.context
    children = [_build(child, leaves) for child in spec.children()]
    if kind.__module__ == "torch.return_types":  # A saved graph could not build one.
        fields = list(kind.__match_args__)
        return classes.stand_in(__name__, kind.__name__, "namedtuple", fields)(*children)
    if kind.__module__.startswith("torch.") and issubclass(kind, dict):
        return dict(zip(context, children, strict=True))
    is_known = (
        not isinstance(kind, type)
        or issubclass(kind, _CONTAINERS)
        or dataclasses.is_dataclass(kind)
    )
    if is_known and not kind.__module__.startswith("torch."):
        return SUPPORTED_NODES[kind].unflatten_fn(children, context)
    # A graph cannot take any other class apart, so its fields stand for it.
    has_names = isinstance(context, (list, tuple)) and len(context) == len(children)
    if has_names and all(type(key) is str for key in context):
        return dict(zip(context, children, strict=True))
    return children
