"""Runs a program plain and compiled, each on state of its own, and holds the two together."""

import collections
import dataclasses
import random
import types
import warnings

import numpy as np

import opreg


def picture(value, kinds=True, seen=()):
    """Plain data that is equal for equal state. A traced value that leaked has no elements."""
    if id(value) in seen:
        return "a cycle"

    def of(item):
        return picture(item, kinds, (*seen, id(value)))

    if isinstance(value, (opreg.Tensor, np.ndarray, np.generic)):
        array = value.detach().numpy() if type(value) is opreg.Tensor else np.asarray(value)
        return type(value).__name__ * kinds, str(array.dtype), np.round(array * 1.0, 9).tolist()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, dict):
        items = [(of(k), of(v)) for k, v in value.items()]
        return type(value).__name__, items
    if isinstance(value, (list, tuple, collections.deque)):
        return type(value).__name__, [of(item) for item in value]
    if isinstance(value, set):
        return sorted(value)
    if isinstance(value, (types.FunctionType, types.ModuleType, type)):
        return value.__name__
    if hasattr(value, "__dict__") or dataclasses.is_dataclass(value):
        return type(value).__name__, of(dict(vars(value)))
    if slots := getattr(type(value), "__slots__", ()):
        return [of(getattr(value, name, None)) for name in slots]
    return type(value).__name__, value


def hold_together(program, kinds=True, **options):
    """`program(wrap)` yields what it sees as it calls `wrap(fn)`. Gives the warnings of compile."""
    want = [picture(seen, kinds) for seen in program(lambda fn: fn)]
    with warnings.catch_warnings(record=True, action="always") as caught:
        seen = program(lambda fn: opreg.compile(fn, **options))
        got = [picture(each, kinds) for each in seen]
    assert len(got) == len(want) > 0
    for step, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        assert ours == theirs, f"step {step}:\ncompiled {ours}\nplain    {theirs}"
    return [str(warning.message) for warning in caught]
