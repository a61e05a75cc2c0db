"""Makes the guards on what a function has seen beside shapes, dtypes and constants."""

from __future__ import annotations

import types

import numpy as np

from opreg._compile.guards import overlaps_array
from opreg._compile.recapture import Obstacle
from opreg._compile.side_effects import SideEffects
from opreg._context import context
from opreg._core import Tensor, is_floating
from opreg._core.reachable import reachable_from
from opreg._ir.signature import CallGuards, Slot, tensor_field
from opreg._ops.basics import ITEM
from opreg._pystate.guards import ABSENT, Guard, Guards, Kind, merged
from opreg._pystate.places import Elements
from opreg._transforms.autograd.recompute import recomputes
from opreg._transforms.autograd.saved import frozen_copy
from opreg._transforms.functionalize.functionalizer import Functionalize
from opreg._transforms.record.recorder import Record


def argument_state_guards(effects: SideEffects) -> Guards:
    """For a snapshot: on the objects among the arguments, and on each Tensor's gradient."""
    roots = [(leaf.given, leaf.name) for leaf in effects.leaves if leaf.given is leaf.inner]
    found = effects.watch.reach.under(roots).settle()
    guards = [guard for guard in found if isinstance(guard, Guard) and _is_data(guard)]
    return merged([*guards, *(g for g in effects.watch.guards if type(g.holder) is Tensor)])


def _is_data(guard: Guard) -> bool:
    """False for a guard on code, which a snapshot keeps as it was captured."""
    is_code = {type(guard.owner), type(guard.holder)} & {types.FunctionType}
    if is_code or guard.kind is Kind.ENTRIES or isinstance(guard.owner, types.ModuleType):
        return False
    if not isinstance(guard.owner, type):
        return True
    is_method = guard.value is ABSENT or hasattr(type(guard.value), "__get__")
    return guard.kind is Kind.ITEM and not is_method


def closure_guards(tracer: Functionalize) -> Guards:
    """For a joint graph, on what the Composites that gave its backward can read."""
    passed = context.get().impl_dependencies or {}  # A backward notes each op that it passes.
    ops = {closure.op for closure, _ in tracer.closures if (closure.op, "Autograd") in passed}
    found = [reachable_from(op) for op in ops if recomputes(op)]
    arrays = [place for reachable in found for place in reachable.arrays]
    elements = [
        Guard(Kind.ARRAY, p.holder, None, frozen_copy(p.holder), p.name, "") for p in arrays
    ]
    return Guards([*(guard for reachable in found for guard in reachable.guards), *elements])


def call_guards(effects: SideEffects, slots: tuple[Slot, ...], is_live: bool) -> CallGuards | None:
    """`is_live` is for `compile`, which can capture again and so guards all that may matter."""
    stand_ins, reach, tracer = effects.stand_ins, effects.watch.reach, effects.tracer
    arrays = stand_ins.arrays
    first: dict[int, int] = {}
    pairs = [(first.setdefault(id(leaf.inner), i), i) for i, leaf in arrays.items()]
    names = [n for n in ("grad", "requires_grad") if n in reach.loose and reach.loose[n].is_read]
    if is_live and reads_floats(effects.record) and "requires_grad" not in names:
        names.append("requires_grad")
    is_compared = stand_ins.uses_is
    held = [v for v in reach.escaped.values() if issubclass(type(v), (Tensor, np.ndarray))]
    asked = is_live and tracer.asked_types
    written = [i for i in arrays if is_live and tracer.sources[slots[i].content].written]
    kinds = frozenset(map(type, stand_ins.containers_with_identity()))
    guards = CallGuards(
        same=tuple((i, j) for i, j in pairs if i != j),
        distinct=tuple(i for i in first.values() if is_compared and not arrays[i].inner._scalar),
        others=tuple(held) if is_compared and is_live else (),
        types=tuple((i, type(leaf.given)) for i, leaf in arrays.items() if asked),
        fields=tuple(
            (i, n, tensor_field(leaf.given, n)) for i, leaf in arrays.items() for n in names
        ),
        apart=tuple((i, array) for i in written for array in held if type(array) is not Tensor),
        kinds=kinds,
        containers=tuple(value for value in reach.escaped.values() if type(value) in kinds),
    )
    return guards if any(guards) else None


def reads_floats(record: Record) -> bool:
    """Whether the trace calls `item` on a float, as `tolist` does only without a gradient."""
    return any(node.op is ITEM and is_floating(node._values[0].dtype) for node in record.nodes)


def overlap_obstacle(effects: SideEffects) -> Obstacle | None:
    """A bare array does not show a traced write to its memory, nor an input a bare write."""
    sources = effects.tracer.sources
    written = [source for source in sources if source.written]
    changed = {id(change.holder) for change in effects.watch.changes}
    for place in effects.watch.reach.places.values() if written or changed else ():
        if type(place) is not Elements:
            continue
        for source in sources if id(place.holder) in changed else written:
            if overlaps_array(source.outer, place.holder):
                problem = f"writes memory that it has both as {source.name} and as {place.name}"
                return Obstacle(problem, "Use only the one that it writes.")
    return None
