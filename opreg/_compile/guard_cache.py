"""The guard cache: recognises a call on bare CPU arrays like one that passed a graph's guards.

A call's fingerprint holds all that the guards can see of it, so they would give the same answer.
The one exception is Python state and the identity of arrays, which the caller checks each time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opreg._C import fingerprint
from opreg._compile.guards import Bindings
from opreg._core import Array, Tensor
from opreg._core.stack import grad_enabled
from opreg._ir.signature import Signature, canonical

_LIMIT = 64

CacheEntry = tuple[Bindings, tuple[bool, ...]]  # With which sources are NumPy scalars.


class GuardCache:
    def __init__(self, signature: Signature, parameters: Sequence[Tensor]) -> None:
        self._positional, self._parameters = signature.positional, tuple(parameters)
        self._written = tuple(i for i, spec in enumerate(signature.sources) if spec.written)
        self._is_joint = any(spec.differentiated for spec in signature.sources)
        # The signature keeps these alive, so no other object can come to have their addresses.
        self._constants = {id(slot.content) for slot in signature.slots if slot.kind == "constant"}
        self._entries: dict[bytes, CacheEntry] = {}

    def find(self, args: Any, kwargs: Any) -> tuple[list[Array], CacheEntry] | None:
        """The call's sources, and what `add` was told of a call like it."""
        if not self._entries or (found := self._fingerprint(args, kwargs)) is None:
            return None
        entry = self._entries.get(found[0])
        return entry and (found[1], entry)

    def add(self, args: Any, kwargs: Any, sources: list[Tensor], bindings: Bindings) -> None:
        found = self._fingerprint(args, kwargs)
        if found is None or not self._constants.issuperset(map(id, found[2])):
            return
        if len(self._entries) >= _LIMIT:
            self._entries.clear()
        self._entries[found[0]] = dict(bindings), tuple(tensor._scalar for tensor in sources)

    def _fingerprint(self, args: Any, kwargs: Any) -> tuple[bytes, list[Array], list[Any]] | None:
        call = canonical(self._positional, args, kwargs) if kwargs else (args, kwargs)
        ignores_edges = not self._is_joint and not grad_enabled.get()
        return fingerprint(call, self._parameters, self._written, ignores_edges)
