"""Keeps the overlap among the arguments of a call that writes, for its functional form."""

from __future__ import annotations

from typing import Any

from opreg._core import Tensor, root_of
from opreg._core.memory.overlap import paths_overlap, view_overlaps_itself
from opreg._core.memory.views import Path, path_of
from opreg._core.schema_info import SchemaInfo
from opreg._ops.functional_forms import Views, map_call


def group_overlapping(info: SchemaInfo, values: list[Any]) -> tuple[list[Any], Views]:
    """The values with their root in place of arguments that overlap a written one.

    Built-in ops need none of this: they read all their arguments before they write.
    """
    places: list[tuple[Tensor, Path, bool]] = []
    map_call(lambda _, t, written: places.append((root_of(t), path_of(t), written)), info, values)
    groups: dict[int, int] = {}
    for i, (root, path, written) in enumerate(places):
        kin = (other for j, (base, other, _) in enumerate(places) if base is root and j != i)
        if written and (
            view_overlaps_itself(root, path)
            or any(paths_overlap(root.shape, root.dtype, path, other) for other in kin)
        ):
            groups.setdefault(id(root), len(groups))
    views = tuple(
        (i, groups[id(root)], path)
        for i, (root, path, _) in enumerate(places)
        if id(root) in groups
    )
    if not views:
        return values, None
    return map_call(
        lambda i, t, _: places[i][0] if id(places[i][0]) in groups else t, info, values
    ), views
