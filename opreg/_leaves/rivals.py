"""Leaves of one name share its kernels, and a kernel sees nothing but the node's arguments.

So if two of them compute different things from the same arguments, as layers with another `eps`
do, no kernel is right for both. Such leaves are *rivals*. Their bodies still run.
"""

from __future__ import annotations

import copy
import weakref
import zlib
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from opreg._core import Op, Tensor
from opreg._core.impls import Impl
from opreg._core.registry import lock
from opreg._core.schema_info import map_leaves
from opreg._errors import UnsupportedError
from opreg._symbolic import Sym, symbols_of

if TYPE_CHECKING:
    from opreg._leaves.body import Body

# For each body, the checksum of its calls for each description of its arguments.
_TRACES: weakref.WeakKeyDictionary[Body, dict[str, int]] = weakref.WeakKeyDictionary()
_RIVALS: weakref.WeakSet[Body] = weakref.WeakSet()
_MAX_TRACES = 256  # For one body, whose arguments may hold a number that is new in each call.


def note_trace(body: Body, arguments: list[Any], calls: list[tuple[Op, list[Any]]]) -> None:
    """Takes the calls that a body made, in a run without data."""
    key = repr(map_leaves(lambda t: (t.shape, t.dtype), arguments, Tensor))
    with lock:
        if key in (own := _TRACES.setdefault(body, {})) or len(own) >= _MAX_TRACES:
            return
        own[key] = _checksum(arguments, calls)
        kin = [other for other in _TRACES if other.declaration is body.declaration]
        others = [other for other in kin if _TRACES[other].get(key, own[key]) != own[key]]
        for each in {body, *others} - set(_RIVALS) if others else ():
            _RIVALS.add(each)
            for variant in list(each.variants.values()):
                variant._follow()  # type: ignore[attr-defined]


def _checksum(arguments: list[Any], calls: list[tuple[Op, list[Any]]]) -> int:
    numbers: dict[int, int] = {}

    def key_of(tensor: Tensor) -> Any:
        if isinstance(tensor._buffer, np.ndarray):
            return tensor.shape, tensor.dtype, zlib.crc32(tensor._buffer.tobytes())
        return numbers.setdefault(id(tensor), len(numbers))

    named = [arguments, *[[op.name, values] for op, values in calls]]
    # A size that data decides has a new name in each run.
    named = map_leaves(lambda n: any(s.from_data for s in symbols_of(n)) or n, named, Sym)
    return zlib.crc32(repr(map_leaves(key_of, named, Tensor)).encode())


def serving(body: Body, impl: Impl) -> Impl:
    """`impl`, or one that refuses if it is a kernel and the body has a rival."""
    if body not in _RIVALS or impl.key in ("Abstract", "Autograd", "JVP"):
        return impl

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"two leaves named {body.name} compute different things from the same arguments, and "
            f"the {impl.key} impl at {impl.location} cannot tell them apart. Give each a name of "
            "its own, or make the setting that differs an argument or a Tensor."
        )

    refusing = copy.copy(impl)
    refusing.fn = refuse
    return refusing
