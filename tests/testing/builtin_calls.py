"""Calls of the built-in ops, as the rows of the table of NumPy functions make them."""

import warnings
from collections import Counter, defaultdict
from functools import cache

import numpy as np

import opreg
import opreg.numpy as xp
from opreg._core.schema_info import leaves, map_leaves
from tests.numpy.table import all_rows


class Collector(opreg.Mode):
    """Keeps a copy of each call that is made, by a row or by a Composite."""

    def __init__(self, calls, opened):
        self.calls, self.opened = calls, opened

    def dispatch(self, op, args, kwargs):
        copy = map_leaves(lambda t: t.numpy().copy("K"), (args, kwargs), opreg.Tensor)
        self.opened[op.name] += 1
        if self.opened[op.name] < 4 and op._impl("Composite") and not op.schema.is_mutable:
            with Collector(self.calls, self.opened):
                op.kernel("Composite")(*args, **kwargs)
        result = op(*args, **kwargs)
        arrays = leaves(copy, np.ndarray)
        others = str(map_leaves(lambda a: (a.dtype, a.ndim), copy, np.ndarray))
        self.calls[op.name].setdefault((others, min([a.size for a in arrays] or [1]) > 0), copy)
        return result


@cache
def builtin_calls(dtypes=(None,)):
    """By the op's name, calls as (args, kwargs) that differ in dtypes, ranks or plain values."""
    calls, opened = defaultdict(dict), Counter()
    for row in all_rows():
        for dtype in dtypes:
            if dtype is not None and np.dtype(dtype) not in row.dtypes:
                continue
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                try:
                    row.expect(*row.inputs(dtype))
                except (TypeError, ValueError, OverflowError):
                    continue  # NumPy has no such loop.
                with Collector(calls, opened):
                    row.fn(xp, *map(xp.asarray, row.inputs(dtype)))
    return {name: list(found.values()) for name, found in calls.items()}
