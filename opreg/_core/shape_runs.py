"""Runs a user's impl for its shapes. Untraced code makes no such run, so it must leave no trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from opreg._context import context
from opreg._core.reachable import reachable_from
from opreg._pystate.trials import run_trial
from opreg._pystate.watch import Watch

if TYPE_CHECKING:
    from opreg._core.op import Op


def run_for_shapes(op: Op, key: str, objects: Sequence[Any], call: Callable[[], Any]) -> Any:
    """`call()`, which runs the impl for `key`. `objects` are the arguments that are no tensors."""
    guards = context.get().state_guards
    if key == "Abstract" and guards is None:
        return call()
    fn = op._python_of(key)
    survey = reachable_from(op, key)
    if survey.is_pure and all(map(_is_inert, objects)):
        if guards is not None:
            guards += survey.guards
        return call()
    if key == "Composite":
        return run_trial(f"the Composite of {op.name}", fn, objects, call)
    # What an Abstract impl changes is its own affair, and no change of the function's.
    watch = Watch()
    watch.add(fn, "self")
    return watch.run(call)


def _is_inert(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_inert, value))
    return (
        type(value).__module__.partition(".")[0] in ("builtins", "opreg")
        and type(value) is not dict
    )
