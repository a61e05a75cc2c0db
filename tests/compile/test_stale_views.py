"""Views and bools that traced code could read wrongly, held to the same code on plain arrays."""

import gc
import types

import numpy as np
import pytest

import opreg
import opreg.numpy as xp


class Tagged(np.ndarray):
    pass


def from_torch(y):
    import torch

    return torch.from_numpy(y)[1:]


VIEWS = [
    memoryview,
    lambda y: memoryview(y[1:]),
    np.frombuffer,
    lambda y: np.ma.array(y, mask=[0, 0, 1]),
    lambda y: y.view(Tagged),
    lambda y: np.ndarray.view(y, Tagged),
    np.ctypeslib.as_ctypes,
    pytest.param(from_torch, marks=pytest.mark.peer),
]
MAKERS = [lambda: np.zeros(3), lambda: np.random.default_rng(0).normal(size=3)]


@pytest.mark.slow
@pytest.mark.parametrize("generation", [None, 0, 1])
@pytest.mark.parametrize("view", VIEWS)
def test_a_foreign_view_of_an_open_array_is_refused(view, generation):
    def fn(x):
        y = np.zeros(3)
        old = view(y)
        if generation is not None:
            gc.collect(generation)
        np.zeros(3)[:] = x
        y[:] = x
        return x * float(old[1])

    with pytest.raises(opreg.CaptureError, match="of it is still in use"):
        opreg.capture(fn)(np.ones(3))


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_that_is_gone_or_of_a_copy_does_no_harm(view, make):
    def fn(x):
        y = make()
        first, kept = float(view(y)[1]), view(y.copy())
        xp.asarray(y)[:] = x
        return y * (2 + first + float(kept[1]))

    x = np.arange(3.0)
    np.testing.assert_array_equal(opreg.capture(fn)(x * 0)(x), fn(x))


@pytest.mark.parametrize(
    "iterate",
    [
        lambda y: np.nditer(y),
        lambda y: np.nditer([y, y]),
        lambda y: np.nested_iters(y[None], [[0], [1]])[1],
        lambda y: np.broadcast(y, y),
        lambda y: np.ndenumerate(y),
        lambda y: y.flat,
    ],
)
def test_an_iterator_over_an_open_array_ends_before_a_traced_write(iterate):
    def fn(x, ends_first):
        y = np.zeros(3)
        items = list(map(str, iterate(y))) if ends_first else iterate(y)
        y[:] = x
        return y, list(items)

    x = np.ones(3)
    assert repr(opreg.compile(fn)(x, True)) == repr(fn(x, True))
    with pytest.raises(opreg.CaptureError, match="of it is still in use"):
        opreg.compile(fn)(x, False)


def test_a_released_memoryview_does_no_harm():
    def fn(x):
        y = np.zeros(3)
        with memoryview(y) as view:
            view[0] = 5.0
        y[1:] = x
        return y

    assert opreg.compile(fn)(np.ones(2)).tolist() == [5, 1, 1]


@pytest.mark.parametrize(
    ("keep", "read"),
    [
        (lambda y: y[1:], lambda old: float(old[0])),
        (lambda y: y[::-1], lambda old: old * 2),
        (lambda y: {"rows": [(y[1:],)]}, lambda old: old["rows"][0][0].sum()),
        (lambda y: types.SimpleNamespace(tail=y[1:]), lambda old: old.tail.tolist()[0]),
        (lambda y: (lambda tail: lambda: tail.max())(y[1:]), lambda old: old()),
        (memoryview, lambda old: old[0]),
        (np.ma.array, lambda old: old.sum()),
    ],
)
def test_a_view_of_an_array_that_is_written_through_asarray_is_refused(keep, read):
    def fn(x):
        y = np.random.default_rng(0).normal(size=3)
        old = keep(y)
        xp.asarray(y)[...] += x
        return x * read(old)

    with pytest.raises((opreg.CaptureError, opreg.ConversionError)):
        opreg.capture(fn)(np.ones(3))


def test_views_that_are_the_same_or_apart_stay_right():
    def fn(x):
        y = np.random.default_rng(0).normal(size=4)
        head, same, tail = y[:2], y[:2], y[2:]
        xp.asarray(head)[...] += x
        return same * 2 + float(tail[0])

    x = np.arange(2.0)
    np.testing.assert_array_equal(opreg.capture(fn)(x * 0)(x), fn(x))


def _same(a, b):
    return np.array_equal(a, b)


def _by_variable(x):
    close = np.allclose(x, 1)
    also = close
    return x + 1 if also is not False else x


def _by_match(x):
    match np.array_equal(x, x):
        case True:
            return x + 1
    return x


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + 1 if np.allclose(x, 1, atol=0.1) is True else x,
        lambda x: x + 1 if np.array_equal(x, x * 2) is False else x,
        lambda x: x + 1 if _same(x, x) is True else x,
        lambda x: x + 1 if (same := _same(x, x)) is True else x * same,
        lambda x: x + 1 if x.any().item() is True else x,
        _by_variable,
        _by_match,
    ],
)
def test_is_on_numpys_bools_is_a_branch_on_data(fn):
    x = np.ones(2)
    assert fn(x).tolist() == opreg.functionalize(fn)(x).tolist() == [2, 2]
    assert fn(opreg.tensor(x)).tolist() == [2, 2]
    with pytest.raises(opreg.ConversionError, match="branch on data"):
        opreg.compile(fn)(x)


def test_is_on_a_comparison_of_sizes_is_a_guard():
    compiled = opreg.compile(lambda x: x + 1 if (x.shape[0] > 2) is True else x, dynamic=True)
    assert [compiled(np.ones(size))[0] for size in (3, 2, 4)] == [2, 1, 2]


def test_is_on_another_value_leaves_them_traced():
    def fn(x, flag=True):
        close = np.allclose(x, 1)
        return np.where(close, x, -x) if flag is True else x

    graph = opreg.capture(fn)(np.ones(2))
    assert graph(np.full(2, 3.0)).tolist() == [-3, -3]
