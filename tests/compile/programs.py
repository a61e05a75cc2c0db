"""Small ops, and a comparison of a function with its graph, for the tests of capture."""

import numpy as np

import opreg
from opreg import custom_op


@custom_op("cap::inc(Tensor(a!) x) -> Tensor(a!)")
def inc(x):
    x += 1
    return x


@custom_op("cap::fill(Tensor(a!) x, float value) -> ()")
def fill(x, value):
    x[...] = value


@custom_op("cap::fill_head(Tensor(a!) buf, SymInt n) -> Tensor(a)")
def fill_head(buf, n):
    buf[:n] = 1
    return buf[:n]


@custom_op("cap::accumulate(Tensor(a!) out, Tensor x) -> ()")
def accumulate(out, x):
    out += 1
    out += x


@custom_op("cap::reverse(Tensor x, Tensor(a!) out) -> ()")
def reverse(x, out):
    for i in range(len(x)):
        out[i] = x[len(x) - 1 - i]


@custom_op("cap::two(Tensor(a!) a, Tensor(b!) b, Tensor c) -> ()")
def write_two(a, b, c):
    a += c
    b -= c


@custom_op("cap::evens(Tensor(a) x) -> Tensor(a)")
def evens(x):
    return x[::2]


@custom_op("cap::sine(Tensor x) -> Tensor")
def sine(x):
    return np.sin(x)


fill_head.impl_abstract(lambda buf, n: buf[:n])
evens.impl_abstract(lambda x: x[::2])
sine.impl_abstract(lambda x: np.empty_like(x))


def names(graph):
    return [node.op.name for node in graph.nodes]


def arrays_in(nest):
    if isinstance(nest, (tuple, list)):
        return [array for item in nest for array in arrays_in(item)]
    return [nest] if isinstance(nest, (np.ndarray, np.generic)) else []


def check(fn, make_arguments, **options):
    """Holds the graph of `fn` against `fn` on plain NumPy: values, writes and aliasing."""
    examples = make_arguments()
    graph = opreg.capture(fn, **options)(*examples)
    for example, untouched in zip(arrays_in(examples), arrays_in(make_arguments()), strict=True):
        np.testing.assert_array_equal(example, untouched)
    assert not any(node.op.schema.is_mutable for node in graph.nodes)
    for run in (graph, opreg.functionalize(fn)):
        ours, theirs = make_arguments(), make_arguments()
        got = arrays_in([run(*ours), ours])
        want = arrays_in([_bare(fn(*theirs)), theirs])
        for a, b in zip(got, want, strict=True):
            np.testing.assert_array_equal(a, b, strict=True)
        assert _sharing(got) == _sharing(want)
    return graph


def _bare(nest):
    if isinstance(nest, (tuple, list)):
        return [_bare(item) for item in nest]
    return np.asarray(nest) if isinstance(nest, opreg.Tensor) else nest


def _sharing(arrays):
    return [[bool(np.shares_memory(a, b)) for a in arrays] for b in arrays]
