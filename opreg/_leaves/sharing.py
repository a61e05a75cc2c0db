"""Results of one call that share memory, as in `return states, states[-1]`.

A schema cannot say that, and the node's outputs are apart. So the caller gets the view taken again
from the other output.
"""

from __future__ import annotations

from itertools import combinations

from opreg._core import Tensor, root_of
from opreg._core.memory.overlap import tensors_overlap
from opreg._core.memory.views import Path, Step, lineage
from opreg._core.schema_info import leaves
from opreg._errors import CaptureError
from opreg._ops.views import DETACH
from opreg._symbolic import Sym, symbols_of


def shared_results(
    name: str, results: list[Tensor], arguments: list[Tensor]
) -> tuple[tuple[int, int, Path], ...]:
    """For each result that is a view of another: its place, that one's, and the steps."""
    given = set(map(id, arguments))
    fresh = {
        i: result
        for i, result in enumerate(results)
        if not (result._bare or result._scalar or id(root_of(result)) in given)
    }
    places = {id(result): i for i, result in reversed(fresh.items())}
    views = {}
    for i, result in fresh.items():
        links = lineage(result)
        line = [*(link.parent for link in links), result]
        top = next(depth for depth, tensor in enumerate(line) if id(tensor) in places)
        path = [step for link in links[top:] for step in link.steps]
        path += [Step(DETACH, ())] * any(link.detached for link in links[top:])
        if places[id(line[top])] != i and all(map(_can_repeat, path)):
            views[i] = i, places[id(line[top])], tuple(path)
    for i, j in combinations([i for i in fresh if i not in views], 2):
        if tensors_overlap(fresh[i], fresh[j]):
            raise CaptureError(
                f"the arrays {i} and {j} that the leaf {name} returns may share memory, which the "
                "outputs of a node cannot. Return a .copy() of one, or their base as well."
            )
    return tuple(views.values())


def _can_repeat(step: Step) -> bool:
    """A size that the body's data decides has no name outside it."""
    symbols = [symbol for size in leaves(step.args, Sym) for symbol in symbols_of(size)]
    return step.op._builtin and not any(symbol.from_data for symbol in symbols)
