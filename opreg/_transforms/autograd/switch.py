"""`no_grad`."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, ParamSpec, Self, TypeVar, overload

from opreg._core.stack import grad_enabled, setting
from opreg._errors import CallError

P = ParamSpec("P")
R = TypeVar("R")


class no_grad(setting):
    """Turns the tape off in a `with` block, or in a function that it decorates.

    In a generator or a coroutine it is off while that runs, and not while that is suspended.
    """

    @overload
    def __new__(cls, /) -> Self: ...
    @overload
    def __new__(cls, fn: Callable[P, R], /) -> Callable[P, R]: ...  # type: ignore[misc]
    def __new__(cls, fn: Any = None, /) -> Any:
        self = super().__new__(cls, grad_enabled, False)
        return self if fn is None else self(fn)

    def __call__(self, fn: Callable[P, R]) -> Callable[P, R]:
        if not callable(fn):
            raise CallError(
                f"no_grad takes a function to decorate, or nothing, but got {type(fn).__name__}"
            )
        return functools.wraps(fn)(_wrapper(fn))


def _wrapper(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function of the same kind as `fn`, since frameworks choose by that how to call it."""

    def function(*args: Any, **kwargs: Any) -> Any:
        with no_grad():
            result = fn(*args, **kwargs)
        # Another decorator may hide what kind of function is inside.
        if isinstance(result, (types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType)):
            return _of_kind(type(result), lambda: result)()
        return result

    if inspect.isgeneratorfunction(fn):
        return _of_kind(types.GeneratorType, fn)
    if inspect.iscoroutinefunction(fn):
        return _of_kind(types.CoroutineType, fn)
    return _of_kind(types.AsyncGeneratorType, fn) if inspect.isasyncgenfunction(fn) else function


def _of_kind(kind: type, fn: Callable[..., Any]) -> Callable[..., Any]:
    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from _drive(fn(*args, **kwargs)))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await _drive(fn(*args, **kwargs))

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = fn(*args, **kwargs)
        step = inner.asend(None)
        while True:
            try:
                item = await _drive(step)
            except StopAsyncIteration:
                return
            try:
                step = inner.asend((yield item))
            except GeneratorExit:
                await _drive(inner.aclose())
                raise
            except BaseException as error:
                step = inner.athrow(error)

    if kind is types.GeneratorType:
        return generator
    return coroutine if kind is types.CoroutineType else async_generator


@types.coroutine
def _drive(inner: Any) -> Generator[Any, Any, Any]:
    """`yield from inner`, with the tape off during each of its steps."""
    resume, value = inner.send, None
    while True:
        try:
            with no_grad():
                item = resume(value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = inner.send, (yield item)
        except GeneratorExit:
            with no_grad():
                inner.close()
            raise
        except BaseException as error:
            resume, value = inner.throw, error
