"""`decompose` traces a repeated call once, and only where the copy is what a trace would give."""

import numpy as np
import pytest

import opreg
from opreg._passes import expansion
from opreg._passes.editor import Editor

X = np.linspace(-1, 2, 12).reshape(3, 4)


def repeated(x, y):
    for _ in range(5):
        x = np.mean(x * y, axis=0) + x
    return x


def sharing_operands(x, y):
    return [np.hypot(a, b) for a, b in [(x, x), (x, y), (y, x), (y, y)]]


def equal_numbers(x, y):
    x = x.astype(np.float32)
    return [np.full_like(x, number) * x for number in (0.0, -0.0, 1, True, 1.0)]


def other_modes(x, y):
    results = []
    for mode in ("ignore", "warn"):
        with np.errstate(divide=mode):
            results.append(np.mean(x / y))
    return results


def writes(x, y):
    x = x.copy()
    for i in (0, 1, 0, 1):
        x[i] += y[i].sum()
    return x


PROGRAMS = [repeated, sharing_operands, equal_numbers, other_modes, writes]


@pytest.mark.parametrize("fn", PROGRAMS)
def test_the_graph_is_that_of_a_trace_for_each_call(fn, monkeypatch):
    graph = opreg.capture(fn)(X, X + 3)
    copied = opreg.decompose(graph)
    monkeypatch.setattr(expansion, "record_once", lambda editor, node, record: record())
    assert str(copied) == str(opreg.decompose(graph))
    np.testing.assert_allclose(copied(X, X + 3), fn(X, X + 3), rtol=1e-6)


def test_a_loop_is_traced_as_often_as_its_body(monkeypatch):
    def traces(count):
        def fn(x):
            for _ in range(count):
                x = np.mean(x * x, axis=0) + x
            return x

        seen.clear()
        opreg.decompose(opreg.capture(fn)(X))
        return len(seen)

    seen, record = [], Editor.record
    monkeypatch.setattr(Editor, "record", lambda *a, **k: seen.append(1) or record(*a, **k))
    assert traces(20) == traces(1) > 0


def test_a_composite_that_reads_strides_is_traced_for_each_call(lib):
    graph = opreg.capture(lambda x: [np.hypot(a, a) for a in (x, x.T)])(np.ones((2, 2)))
    lib.impl(graph.nodes[-1].op, "Composite", override=True)(lambda a, b: a * a.strides[0])
    assert [each[0, 0] for each in opreg.decompose(graph)(np.ones((2, 2)))] == [16, 8]
