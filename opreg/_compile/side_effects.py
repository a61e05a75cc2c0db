"""What a traced function does beside its ops: to Python state, and to its arguments' containers."""

from __future__ import annotations

import collections
import gc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opreg._compile.recapture import Obstacle
from opreg._compile.stand_ins import StandIns
from opreg._core import CPU, Tensor, is_floating, needs_grad, root_of
from opreg._core.modes import open_entries
from opreg._core.origins import SIZED, data_of
from opreg._core.pytree import container_pairs, contents_of, set_contents
from opreg._pystate.guards import ABSENT, same
from opreg._pystate.places import Change
from opreg._pystate.stores import Substitution
from opreg._pystate.watch import Watch
from opreg._symbolic import Sym, simplify, symbols_of
from opreg._transforms.functionalize.functionalizer import Functionalize
from opreg._transforms.functionalize.tracing import call_user
from opreg._transforms.record.recorder import Record
from opreg._transforms.record.snapshots import RETURN_IT
from opreg.numpy._ordinary.numpy_module import Factory


class Argument(NamedTuple):
    """One pytree leaf of the arguments."""

    name: str
    given: Any
    inner: Any  # What the function gets in its place.


class SideEffects:
    """One run of a function under a watch."""

    def __init__(
        self,
        fn: Callable[..., Any],
        tracer: Functionalize,
        record: Record,
        call: Any,
        leaves: Sequence[Argument],
        is_live: bool,
    ) -> None:
        self._fn, self.call, self.leaves = fn, call, leaves
        self.tracer, self.record = tracer, record
        # The caller's modes see the calls, but are no part of the function.
        muted = {getattr(entry.mode.dispatch, "__code__", None) for entry in open_entries()}
        self.stand_ins = StandIns(self, is_live)
        self.watch = Watch(self._copy_array, self.stand_ins.answer, muted)
        self.argument_changes: list[Change] = []  # Made to stand-ins, and so far to them alone.
        self.stored: dict[int, Any] = {}  # The traced values in the state, by id.
        self.holders: list[Change] = []  # The changes that put them there.
        self.obstacle: Obstacle | None = None
        self.originals: dict[int, Any] = {}  # By the id of a container's copy.
        self._pairs: list[Any] = []  # Holds those copies, so that no new object gets such an id.
        self._pinned: dict[int, tuple[Tensor, Any]] = {}
        self._new: set[int] = set()  # The ids of the objects that the changes have stored.

    @property
    def changes(self) -> list[Change]:
        return [*self.watch.changes, *self.argument_changes]

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the function. Whatever becomes of it, no traced value is left in the state."""
        watch = self.watch
        pairs = self._pairs = list(container_pairs(self.call, (args, kwargs)))
        self.originals = {id(copy): original for original, copy in pairs}
        before = [contents_of(copy) for _, copy in pairs]
        for name, given, inner in self.leaves:
            if inner is given:
                watch.add(given, name)
            elif type(given) is Tensor:
                inner._grad = given._grad
        for kind in {type(original) for original, _ in pairs} - {tuple, list, dict}:
            watch.add(kind, kind.__name__)
        watch.add(self._fn, "self")
        try:
            return watch.run(call_user, self.tracer, self._fn, args, kwargs)
        finally:
            self.argument_changes = [*self._changed(pairs, before), *self._changed_tensors()]
            self._find_stored()
            self.obstacle = self.obstacle or next(self._obstacles(pairs), None)

    def is_traced(self, value: Any) -> bool:
        if type(value) is Tensor:
            return value._owner is self.tracer
        if not issubclass(type(value), Sym):
            return False
        env = self.record.env
        return any(s.owner is not None and s.owner() is env for s in symbols_of(value))

    def is_argument(self, value: Any) -> bool:
        """Whether it is an object among the arguments that the function gets as it is."""
        return any(value is leaf.given is leaf.inner for leaf in self.leaves)

    def outlives(self, value: Any) -> bool:
        """Whether the state holds this mutable object, or the memory of this bare array."""
        escaped = self.watch.reach.escaped
        while id(value) not in escaped and id(value) not in self._new:
            if not issubclass(type(value), np.ndarray) or (value := value.base) is None:
                return False
        return not issubclass(type(value), (Tensor, tuple))

    def hand_over(self, values: Sequence[Any]) -> None:
        """Completes the changes, with a run's `values` in place of the stored traced ones."""
        real = {**self.originals, **dict(zip(self.stored, values, strict=True))}
        substitute = Substitution(lambda value: real.get(id(value), ABSENT), self.watch.known)
        for change in self.watch.changes:
            _substitute_in(change, substitute)
        for change in self.argument_changes:
            change.put(substitute(change.after))

    def _copy_array(self, array: Any) -> Any:
        exact = np.ndarray.view(array, np.ndarray)
        if exact.dtype.kind in "biuc" or is_floating(exact.dtype):
            return self.record.freeze(exact, CPU).constant  # The graph's constant, if it is one.
        return exact.copy("K")

    def _changed(self, pairs: list[Any], before: list[Any]) -> Iterator[Change]:
        for (original, copy), old in zip(pairs, before, strict=True):
            if not same(old, new := contents_of(copy)):
                name = f"the {type(copy).__name__} among its arguments"
                put, where = partial(set_contents, original), self._line()
                yield Change("store", name, where, True, original, old, new, put, True)

    def _changed_tensors(self) -> Iterator[Change]:
        for name, given, inner in self.leaves:
            if type(given) is not Tensor:
                continue
            fields: list[tuple[str, Any, Any]] = [("grad", given._grad, inner._grad)]
            if "requires_grad" in self.watch.reach.loose and not inner._version:
                fields.append(("requires_grad", needs_grad(given), needs_grad(inner)))
            for field, old, new in fields:
                if old is not new:
                    put, where = partial(setattr, given, field), self.watch.reach.loose[field].where
                    yield Change("store", f"{name}.{field}", where, True, given, old, new, put)

    def _line(self) -> str:
        codes = list(self.watch.reach.ran.values())
        return f"{codes[0].co_filename}:{codes[0].co_firstlineno}" if codes else "its call"

    def _find_stored(self) -> None:
        met: list[Any] = []

        def note(value: Any) -> Any:
            if id(value) in self.originals:
                return value
            if type(value) is Factory:
                return value.numpys
            value = self.tracer.tensor_for(value)
            if not self.is_traced(value):
                return ABSENT
            if type(value) is Tensor and (array := self._array_of_sizes(value)) is not None:
                return array
            if issubclass(type(value), Sym) and not isinstance(pinned := simplify(value), Sym):
                return pinned
            met.append(self.stored.setdefault(id(value), value))
            return value

        search = Substitution(note, self.watch.known)
        for change in self.changes:
            met.clear()
            if change not in self.argument_changes:
                _substitute_in(change, search)
            change.after = search(change.after)
            self.holders += [change] * bool(met)
            if search.obstacle is not None and self.obstacle is None:
                inside = f"inside a {type(search.obstacle).__name__} in {change.name}"
                self.obstacle = Obstacle(f"stores a traced value {inside}", RETURN_IT)
        self._new = set(search.seen)
        for name, holder in self.watch.reach.opaque:
            met.clear()
            Substitution(note, self.watch.known)(tuple(gc.get_referents(holder)))
            if met:
                self.obstacle = Obstacle(f"stores a traced value in {name}", RETURN_IT)
        for memoized, result in self.watch.memoized:
            met.clear()
            Substitution(lambda v: ABSENT if issubclass(type(v), Sym) else note(v), ())(result)
            if met:
                memoized.cache_clear()  # It has no way to drop one entry.
                where = f"the cache of {memoized.__name__}"
                self.obstacle = Obstacle(f"stores a traced Tensor in {where}", RETURN_IT)

    def _array_of_sizes(self, tensor: Tensor) -> Any:
        """What NumPy made of symbolic sizes alone, as for a cache. This pins those sizes."""
        root = root_of(tensor)
        # Two views of one array would come apart.
        is_alone = self._pinned.setdefault(id(root), (tensor, None))[0] is tensor
        if tensor._origin != SIZED or not is_alone or (data := data_of(tensor)) is tensor:
            return None
        if self._pinned[id(root)][1] is None:
            self._pinned[id(root)] = tensor, data.copy("K")
        return self._pinned[id(root)][1]

    def _obstacles(self, pairs: list[Any]) -> Iterator[Obstacle]:
        # The function has a copy of each container, which shows no change made by another way.
        counts = collections.Counter(id(original) for original, _ in pairs)
        known = self.watch.known
        owners = {id(change.holder) for change in self.changes}
        reached = {id(change.holder) for change in self.watch.changes}
        for original, _ in pairs:
            mine = {id(original), id(getattr(original, "__dict__", original))}
            is_shared = counts[id(original)] > 1 or any(
                each in known or each in reached for each in mine
            )
            if is_shared and not owners.isdisjoint(mine):
                kind = type(original).__name__
                problem = (
                    f"changes the {kind} among its arguments, which it also has by another way"
                )
                yield Obstacle(problem, "Pass it once, and use that argument alone.")


def _substitute_in(change: Change, substitute: Substitution) -> None:
    if change.is_whole and issubclass(type(change.holder), (list, dict, collections.deque)):
        substitute.within(change.holder)  # Item by item, as another thread may be adding to it.
    elif (after := substitute(change.after)) is not change.after:
        change.put(after)
