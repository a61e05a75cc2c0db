"""NumPy's `__array_function__` protocol: the table behind `np.<function>(tensor)`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from opreg._C import leaves, map_leaves
from opreg._core import Tensor
from opreg._core.origins import untraced_class
from opreg._errors import CallError, OpregError, UnsupportedError
from opreg._symbolic import SymBool, example
from opreg._symbolic.callers import tests_identity
from opreg.numpy._ordinary.memory import OpenArray, TracedArray, ready
from opreg.numpy._placement import beside

F = TypeVar("F", bound=Callable[..., Any])

_ABSENT = vars(np)["_NoValue"]
# Keys are NumPy's function objects, or dotted names for the modules that NumPy loads lazily.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}

# These come here only through `like=tensor`, which chooses the device.
_TAKE_LIKE = {
    getattr(np, name)
    for name in ("arange", "array", "asanyarray", "asarray", "empty", "eye", "full", "identity")
} | {np.ones, np.tri, np.zeros}
_WRITE_FIRST = {np.copyto, np.fill_diagonal, np.put, np.put_along_axis, np.putmask}
_GIVE_BOOL = {np.allclose, np.array_equal}


def implements(*functions: Callable[..., Any] | str) -> Callable[[F], F]:
    """Make the decorated function what NumPy's `functions` do when they are given a Tensor.

    It gets the caller's arguments as they are, so its parameters follow NumPy's order and names.
    One that it lacks is refused by name. A string such as "numpy.fft.fft" imports nothing.
    """

    def register(implementation: F) -> F:
        for function in functions:
            FUNCTIONS[function] = implementation
        return implementation

    return register


def unsupported(what: str) -> UnsupportedError:
    """The refusal of a NumPy function or option, with the way round it."""
    return UnsupportedError(
        f"{what} is not supported on Tensors. Wrap the call in a custom op, whose kernel gets "
        "plain arrays:\n"
        '    @opreg.custom_op("mylib::name(Tensor x) -> Tensor")\n'
        "    def name(x): ...\n"
        "and give it an Abstract impl if it is to be captured."
    )


def refuse_options(function: str, **options: object) -> None:
    """Refuse the first of `options` that the caller gave, which is any that is not None."""
    for name, value in options.items():
        if value is not None:
            raise unsupported(f"The option `{name}` of {function}")


def array_function(
    tensor: Tensor,
    function: Callable[..., Any],
    types: Sequence[type],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """Run NumPy's `function`, of whose arguments `tensor` is the first Tensor."""
    for cls in types:
        if cls not in (Tensor, TracedArray, SymBool) and not issubclass(cls, np.ndarray):
            return NotImplemented  # Another library's array is there, and may know what to do.
    if TracedArray in types or OpenArray in types:
        written = args[:1] if function in _WRITE_FIRST else kwargs.get("out")
        args, kwargs = ready(written, (args, kwargs))
    implementation = FUNCTIONS.get(function) or FUNCTIONS.get(_dotted(function))
    if implementation is None:
        raise unsupported(_dotted(function))
    if kwargs:  # Wrappers of NumPy's functions pass on its mark for an option that was not given.
        kwargs = {name: value for name, value in kwargs.items() if value is not _ABSENT}
    try:
        if function in _TAKE_LIKE:
            with beside((tensor,)):
                return implementation(*args, **kwargs)
        if function in _GIVE_BOOL:
            return _as_bool(implementation(*args, **kwargs), leaves((args, kwargs), Tensor))
        return implementation(*args, **kwargs)
    except TypeError as error:
        if not isinstance(error, OpregError):
            _check_binding(function, implementation, args, kwargs)
        raise


def _as_bool(result: Tensor, operands: list[Tensor]) -> Any:
    """Of bare arrays NumPy gives Python's bool, and `is True` needs one of Tensors too."""
    stand_for_arrays = all(map(untraced_class, operands))
    return result.item() if stand_for_arrays or tests_identity(sys._getframe(1)) else result


def _with_conditions(_: SymBool, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """To NumPy's functions a condition that data decides is a traced scalar, as in `np.where`."""
    if not all(cls is SymBool or issubclass(cls, np.ndarray) for cls in types):
        return NotImplemented
    if all(example(each) is not None for each in leaves((args, kwargs), SymBool)):
        return np.empty(0).__array_function__(function, (), args, kwargs)

    def traced(condition: SymBool) -> Any:
        return condition if example(condition) is not None else np.logical_or(condition, False)

    args, kwargs = map_leaves(traced, (args, kwargs), SymBool)
    return function(*args, **kwargs)


SymBool.__array_function__ = _with_conditions  # type: ignore[attr-defined]


def _dotted(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__name__}"


def _check_binding(
    function: Callable[..., Any],
    implementation: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> None:
    """Raise a clear error if the call failed because `implementation` lacks one of its options."""
    import inspect

    ours = inspect.signature(implementation)
    try:
        ours.bind(*args, **kwargs)
    except TypeError as error:
        try:
            given = inspect.signature(function).bind(*args, **kwargs).arguments
        except (TypeError, ValueError):  # Older NumPy has no signatures for its C functions.
            raise CallError(f"{_dotted(function)}: {error}") from None
        names = [name for name in given if name not in ours.parameters] or list(given)
        raise unsupported(f"The option `{names[-1]}` of {_dotted(function)}") from None
