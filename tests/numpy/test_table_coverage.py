"""A function or an op that no row reaches fails here."""

from collections import Counter
from types import ModuleType

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from opreg._core.registry import all_ops
from opreg.numpy._protocols import FUNCTIONS
from tests.numpy.compare import case
from tests.numpy.table import all_rows


def is_function(value):
    return callable(value) and not isinstance(value, type)


def public_functions():
    for module in (xp, xp.linalg, xp.fft):
        for name in getattr(module, "__all__", vars(module)):
            if not name.startswith("_") and is_function(getattr(module, name)):
                yield f"{module.__name__}.{name}", getattr(module, name)


class Watched:
    """A namespace that notes which functions a row takes from it."""

    def __init__(self, module, seen):
        self.module, self.seen = module, seen

    def __getattr__(self, name):
        value = getattr(self.module, name)
        self.seen.add(id(value))
        return Watched(value, self.seen) if isinstance(value, ModuleType) else value


class OpLog(opreg.Mode):
    """Notes each op that is called, and each that its Composite calls."""

    def __init__(self, names):
        self.names = names

    def dispatch(self, op, args, kwargs):
        self.names[op.name] += 1
        # A Composite takes different ways for different dtypes, but a few calls show them.
        if self.names[op.name] < 4 and op._impl("Composite") and not op.schema.is_mutable:
            with OpLog(self.names):
                op.kernel("Composite")(*args, **kwargs)
        return op(*args, **kwargs)


def noting(function, seen):
    def wrapper(*args, **kwargs):
        seen.add(id(function))
        return function(*args, **kwargs)

    return wrapper


def reach(rows):
    """The ids of the functions that the rows call, and the names of the ops."""
    functions, log = set(), OpLog(Counter())
    with pytest.MonkeyPatch.context() as patch, log:
        for key, function in FUNCTIONS.items():
            patch.setitem(FUNCTIONS, key, noting(function, functions))
        for row in rows:
            with case(row.id):
                row.fn(Watched(xp, functions), *map(xp.asarray, row.inputs()))
                if row.protocol and row.oracle is None and row.args:
                    row.fn(np, *map(xp.asarray, row.inputs()))
    return functions, set(log.names)


@pytest.fixture(scope="module")
def reached():
    return reach(all_rows())


def test_every_function_has_a_row(reached):
    assert [name for name, value in public_functions() if id(value) not in reached[0]] == []


def test_every_implemented_numpy_function_has_a_row(reached):
    assert [key for key, value in FUNCTIONS.items() if id(value) not in reached[0]] == []


def test_every_builtin_op_has_a_row(reached):
    names = {op.name for op in all_ops() if op._builtin and op._original is None}
    # The op of a foreign ufunc exists only once some other test has called that ufunc.
    assert sorted(name for name in names - reached[1] if not name.startswith("ufunc::")) == []


def test_a_missing_row_is_noticed():
    functions, ops = reach([row for row in all_rows() if row.id == "products-vdot"])
    assert id(xp.vdot) in functions
    assert id(xp.dot) not in functions
    assert "opreg::dot" in ops
    assert "prim::matmul" in ops
    assert "opreg::sum" not in ops


def test_rows_have_distinct_names():
    counts = Counter(row.id for row in all_rows())
    assert [name for name, count in counts.items() if count > 1] == []
