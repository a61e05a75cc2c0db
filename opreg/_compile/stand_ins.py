"""Where a function could tell what it gets under a trace from what it gets untraced.

It has a traced Tensor for an array, and a copy for each container among its arguments. `type` and
`isinstance` get the untraced answers. Anything else that tells them apart is an obstacle.
"""

from __future__ import annotations

import abc
import operator
import types
import typing
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from opreg._compile.guards import added_names
from opreg._compile.recapture import CHANGE, Obstacle
from opreg._core import Tensor
from opreg._core.origins import untraced_class
from opreg._pystate.native import is_installed, namespace_of
from opreg._pystate.stores import holds
from opreg._symbolic import Sym, SymBool
from opreg._symbolic.values import NUMBER_TYPES
from opreg.numpy._ordinary.memory import OpenArray, TracedArray

if TYPE_CHECKING:
    from opreg._compile.side_effects import Argument, SideEffects


class StandIns:
    """The stand-ins of one run. `is_live` is for `compile`, which can fall back to eager.

    A snapshot can only refuse, so it takes a library's `is` and `id` to be of other things.
    """

    def __init__(self, effects: SideEffects, is_live: bool) -> None:
        self._effects, self._is_live = effects, is_live
        self._ids: list[str] = []  # The lines that have taken the `id` of a stand-in.
        self._bools: list[str] = []  # Those that may have asked `is True` of one.
        self._types: list[str] = []  # Those that were given another type than its own.

    def answer(self, where: str, function: Any, value: Any, classes: Any = None) -> Any:
        """As `Watch` asks for it. None leaves the answer to Python."""
        if function is operator.is_:
            known = self._effects.watch.known
            parts = namespace_of(value) if id(value) in known else None  # Such as `self`.
            if holds((value, *(parts or {}).values()), lambda item: type(item) is SymBool, known):
                self._bools.append(where)
            return None
        cls = self._untraced_type(value)
        if function is id:
            if cls is not None or id(value) in self._effects.originals:
                self._ids.append(where)
            return None
        if cls is None or cls is type(value):
            return None
        if function is type:
            self._types.append(where)
            return cls
        members = list(_members(classes))
        # A snapshot may be called on Tensors too, so for it the function is one of Tensors.
        if not all(type(each) in (type, abc.ABCMeta) for each in members) or (
            Tensor in members and not self._is_live
        ):
            return None
        self._types += [where] * (Tensor in members)
        return issubclass(cls, tuple(members))

    def _untraced_type(self, value: Any) -> type | None:
        if type(value) in (OpenArray, TracedArray):
            return np.ndarray
        if not self._effects.is_traced(value):
            return None
        if issubclass(type(value), Sym):
            return NUMBER_TYPES[value.node.kind]
        return untraced_class(value) or Tensor

    @property
    def arrays(self) -> dict[int, Argument]:
        """The array arguments, by their places among the pytree leaves."""
        leaves = enumerate(self._effects.leaves)
        return {i: leaf for i, leaf in leaves if type(leaf.inner) is Tensor}

    @property
    def uses_is(self) -> bool:
        return any(map(self._counts, self._effects.watch.identity_tests))

    def _counts(self, where: str) -> bool:
        return self._is_live or not is_installed(where)

    def containers_with_identity(self) -> list[Any]:
        """The containers among the arguments that the function may tell from equal ones."""
        uses_is, (_, keywords) = self.uses_is, self._effects.call
        given = [each for each in self._effects.originals.values() if each is not keywords]
        return [
            each
            for each in given
            if type(each) is not tuple and (uses_is or _hashes_by_identity(type(each)))
        ]

    def obstacles(self, error: Exception | None) -> Iterator[Obstacle]:
        """`error` is what the function has raised."""
        for where in self._effects.watch.numpy_bool_tests:
            if not is_installed(where):
                problem = f"tests for one of NumPy's booleans with `is` at {where}"
                yield Obstacle(f"{problem}, which no traced value passes", "Choose with np.where.")
        for where in filter(self._counts, self._bools):
            problem = f"may ask `is True` or `is False` of a symbolic bool at {where}"
            yield Obstacle(problem, "Test its truth alone, or convert it with bool().")
        for where in filter(self._counts, self._ids):
            problem = f"calls id() on a traced value at {where}, which tells it from the real one"
            yield Obstacle(problem, "Key by position or name.")
        yield from self._of_subclasses()
        yield from self._of_twins()
        if self._is_live:
            yield from self._of_text(error is not None)
            for code in self._effects.watch.reach.ran.values():
                if "geterr" in code.co_names:  # A trace sets its own: see _ir/errstate.py.
                    where = f"{code.co_filename}:{code.co_firstlineno}"
                    yield Obstacle(f"reads np.geterr() at {where}", "Pass the setting to it.")
            # A function that asks may have one way for arrays, and a traceable one for Tensors.
            for where in self._types if isinstance(error, TypeError) else ():
                if not is_installed(where):
                    problem = f"takes a way for bare arrays at {where} that cannot be traced"
                    yield Obstacle(problem, "Pass it Tensors.", CHANGE)

    def _of_text(self, has_raised: bool) -> Iterator[Obstacle]:
        watch = self._effects.watch
        for where, use in sorted(self._effects.tracer.texts):
            if not {"kept": False, "raised": has_raised, "shown": not watch.has_files}[use]:
                problem = f"makes text of a traced value at {where}, which has no data yet"
                yield Obstacle(problem, "Keep the value itself, and format it outside.")

    def _of_subclasses(self) -> Iterator[Obstacle]:
        reach = self._effects.watch.reach
        for name, given, _ in self.arrays.values():
            if isinstance(given, np.ndarray) and type(given) is not np.ndarray:
                bases = [c for c in type(given).__mro__ if c not in np.ndarray.__mro__]
                is_asked = any(id(base) in reach.escaped for base in bases)
                is_asked |= self._is_live and any(not is_installed(at) for at in self._types)
                read = added_names(given, reach.attributes)
                if read or is_asked:
                    what = f"{name}.{read[0]}" if read else f"the class of {name}"
                    yield Obstacle(
                        f"may read {what}, which a traced {type(given).__name__} does not keep",
                        f"Pass np.asarray({name}), and the rest as arguments of their own.",
                    )

    def _of_twins(self) -> Iterator[Obstacle]:
        escaped = self._effects.watch.reach.escaped
        if self.uses_is and (where := self._effects.tracer.new_object_at):
            problem = f"uses `is`, and gets another object at {where} than it would untraced"
            yield Obstacle(problem, "Always copy an array, and compare functions with ==.")
        first: dict[int, Any] = {}
        for name, given, inner in self.arrays.values() if self.uses_is else ():
            if isinstance(given, np.generic):
                continue
            if id(given) in escaped:
                problem = f"uses `is`, and holds its argument {name} by another way too"
                yield Obstacle(problem, "Use that array either as an argument or as an attribute.")
            if (twin := first.setdefault(id(given), (name, inner)))[1] is not inner:
                problem = f"uses `is`, and has one array as both {twin[0]} and {name}"
                yield Obstacle(problem, "Give it two examples, or use opreg.compile.")
        for at, each in enumerate(self.containers_with_identity()):
            if id(each) in escaped or first.setdefault(id(each), at) != at:
                kind = type(each).__name__
                yield Obstacle(
                    f"gets a copy of the {kind} among its arguments, and may compare that with "
                    "the original, which it also has by another way",
                    "Pass it once, and tell such objects apart by a field.",
                )


def _hashes_by_identity(cls: Any) -> bool:
    return cls.__hash__ is object.__hash__


def _members(classes: Any) -> Iterator[Any]:
    """The classes in the second argument of `isinstance`."""
    origin, args = typing.get_origin(classes), typing.get_args(classes)
    if type(classes) is tuple or origin in (typing.Union, types.UnionType):
        for each in args or classes:
            yield from _members(each)
    else:
        yield classes if args else origin or classes  # `typing.Iterable` has an origin.
