"""Splits items between two sides so that the nets that span both cost the least: a minimum cut."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable

Net = tuple[Collection[Hashable], int]  # Its members, and the cost if they are not on one side.
Capacities = dict[Hashable, dict[Hashable, float]]


def cheapest_side(nets: Iterable[Net], here: Hashable, there: Hashable) -> set[Hashable]:
    """The items that go with `here`. Where it costs the same, an item goes with `there`."""
    left: Capacities = defaultdict(lambda: defaultdict(float))
    for i, (members, cost) in enumerate(nets):
        if len(members) < 2 or (here in members and there in members):
            continue  # No choice changes what it costs.
        # All flow among the members passes one edge, so a net costs once however it is split.
        entry, exit_ = ("in", i), ("out", i)
        left[entry][exit_] = cost
        for member in members:
            left[member][entry] = left[exit_][member] = math.inf
    while there in (reached := _reach(left, here, there)):
        path, at = [], there
        while at != here:
            path.append((reached[at], at))
            at = reached[at]
        flow = min(left[a][b] for a, b in path)
        for a, b in path:
            left[a][b] -= flow
            left[b][a] += flow
    return set(reached)


def _reach(left: Capacities, start: Hashable, goal: Hashable) -> dict[Hashable, Hashable]:
    """Each vertex that can still be reached, with the one before it. It stops at `goal`."""
    reached, queue = {start: start}, deque([start])
    while queue and goal not in reached:
        at = queue.popleft()
        for vertex, capacity in left[at].items():
            if capacity > 0 and vertex not in reached:
                reached[vertex] = at
                queue.append(vertex)
    return reached
