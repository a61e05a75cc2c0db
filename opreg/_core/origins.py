"""What the untraced function has where the traced one has a Tensor.

Origins
-------
A bare argument is traced as a Tensor, yet the function must take the branches that it takes for an
array. So each traced Tensor has an `_origin`. An operator, a method or a function of NumPy gives
its results the least origin among its operands, and `opreg.numpy` gives Tensors, just as they do
untraced. An array that NumPy made from symbolic sizes was readable untraced, and stays so: reading
it pins those sizes.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from opreg._C import TensorBase, leaves, map_leaves, unwatched
from opreg._core.stack import current_tracer
from opreg._errors import CaptureError, OpregError
from opreg._symbolic import example
from opreg._symbolic.callers import (
    asks_class_for_user,
    is_probe,
    is_traced_code,
    is_users,
    use_of_text,
)

TENSOR, ARRAY, SIZED = range(3)

# These pass the user's calls on.
_RELAYS = ("opreg.numpy._ordinary.arrays", "opreg.numpy._ordinary.factories")


def mark(result: Any, origin: int) -> Any:
    for tensor in leaves(result, TensorBase):
        if tensor._owner is not None and not tensor._origin:
            tensor._origin = origin
    return result


def _is_internal() -> bool:
    return _is_opregs(sys._getframe(3).f_globals.get("__name__", ""))


@functools.lru_cache(maxsize=256)
def _is_opregs(module: str) -> bool:
    return module.startswith("opreg.") and module not in _RELAYS


def inherit(result: Any, first: Any, second: Any = None) -> Any:
    """Gives the result of an operator the origin of its operands, of which `first` is a Tensor."""
    origin = first._origin
    if type(second) is type(first) and second._origin < origin:
        origin = second._origin
    if origin and not _is_opregs(sys._getframe(2).f_globals.get("__name__", "")):
        if type(result) is type(first):
            result._origin = result._origin or origin
        else:
            mark(result, origin)
    return result


def follow(
    ours: Callable[..., Any], numpys: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Calls `ours` on traced Tensors, or else `numpys` on the data of those made from sizes."""
    origins = [tensor._origin for tensor in leaves((args, kwargs), TensorBase)]
    if not any(origins) or _is_internal():
        return unwatched((args, kwargs), partial(ours, *args, **kwargs))
    if SIZED not in origins:
        return mark(unwatched((args, kwargs), partial(ours, *args, **kwargs)), min(origins))
    try:
        result = ours(*args, **kwargs)
    except OpregError:
        if (known := _with_data((args, kwargs))) is None:
            raise
    else:
        if not _needs_data(result, min(origins)) or (known := _with_data((args, kwargs))) is None:
            return mark(result, min(origins))
    return mark(numpys(*known[0], **known[1]), min(*origins, ARRAY))


def _needs_data(result: Any, origin: int) -> bool:
    """Python uses whole numbers as keys, and the count of a mask as a length."""
    if origin == SIZED and getattr(result, "_scalar", False) and result.dtype.kind in "biu":
        return True
    return any(example(size) is None for t in leaves(result, TensorBase) for size in t.shape)


def data_of(tensor: Any) -> Any:
    """The read-only array or the scalar that sizes alone make, or else the Tensor itself."""
    real = tensor._real() if tensor._origin == SIZED else None
    return tensor if real is None else real._buffer[()] if tensor._scalar else real._buffer


def _with_data(nest: Any) -> Any:
    """None if no Tensor in the nest has data to give."""
    known = map_leaves(data_of, nest, TensorBase)
    return known if len(leaves(known, TensorBase)) < len(leaves(nest, TensorBase)) else None


def text_of(tensor: Any) -> str:
    """What `str` gives. The text of a whole number may be a key, so it is right or refused."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("opreg._core.tensor", *_RELAYS):
        frame = frame.f_back
    is_current = tensor._owner is current_tracer()
    if not (is_current and is_traced_code(frame)):
        return repr(tensor)
    real = tensor._real()
    array = tensor._owner.decided(tensor) if real is None else real._buffer
    if array is not None:
        return str(array)
    if not tensor.shape and tensor.dtype.kind in "biu" and use_of_text(frame) == "kept":
        tensor._refuse("make text of a Tensor", "Use repr() for a line of a log.")
    return repr(tensor)


def untraced_class(tensor: Any) -> type | None:
    """The class of what the untraced function has in place of `tensor`. None if that is Tensor."""
    owner = tensor._owner
    if owner is None or owner.closed:
        return None
    owner.asked_types = True
    if not (tensor._origin or owner.has_only_arrays()):
        return None
    return tensor.dtype.type if tensor._scalar else np.ndarray


def apparent_class(tensor: Any, frame: FrameType) -> type:
    """What `__class__` is to the code in `frame`. `isinstance` goes by that."""
    if tensor._owner is None or not asks_class_for_user(frame):
        return type(tensor)
    cls = untraced_class(tensor)
    if cls is not None and frame.f_globals.get("__name__") == "abc":
        _check_abstract_base(tensor, cls, frame)
    return cls or type(tensor)


def _check_abstract_base(tensor: Any, cls: type, frame: FrameType) -> None:
    asked = frame.f_locals["cls"]
    # Such a class takes the real type too, and no answer can undo that.
    if issubclass(type(tensor), asked) and not issubclass(cls, asked):
        raise CaptureError(
            f"a traced {cls.__name__} cannot answer isinstance for {asked.__name__}. Ask for "
            "np.ndim(x) or np.isscalar(x)."
        )
    # NumPy's shuffle asks this of all but real arrays, and then swaps rows as if they were copies.
    names = frame.f_back.f_code.co_names if frame.f_back else ()
    if asked is Sequence and tensor.ndim > 1 and "shuffle" in names:
        raise CaptureError("NumPy cannot shuffle a traced array. Use x[rng.permutation(len(x))].")


class IfUntracedHasIt:
    """A member of Tensor that `hasattr` finds only if the untraced value has it."""

    def __init__(self, name: str, member: Any) -> None:
        self._name, self._member = name, member

    def __get__(self, tensor: Any, cls: type | None = None) -> Any:
        if tensor is not None and tensor._owner is not None:
            frame = sys._getframe(1)
            if is_users(frame) and is_probe(frame.f_code, frame.f_lasti):
                getattr(untraced_class(tensor) or cls, self._name)
        return self._member.__get__(tensor, cls)

    def __set__(self, tensor: Any, value: Any) -> None:
        self._member.__set__(tensor, value)
