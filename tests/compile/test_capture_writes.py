"""Views and writes under capture give what NumPy gives."""

import tracemalloc

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from opreg import custom_op
from tests.compile.programs import (
    accumulate,
    check,
    evens,
    fill,
    fill_head,
    inc,
    names,
    reverse,
    sine,
    write_two,
)


def four():
    return (np.arange(4.0),)


def test_new_arrays_are_filled_in_place():
    def fn(x):
        a, b = xp.empty((3,)), np.empty_like(x)
        a[...] = 0
        b.fill(2)
        fill(x, 5.0)
        return a, b, x

    assert check(fn, four).copies() == []


def test_constants_are_returned_and_indexed():
    table = np.arange(10.0)

    def fn(i, x):
        return table, xp.asarray(table)[i], x[[0, i[1], 2]], np.take(table, 3) + x

    i, x = np.array([3, 1]), np.arange(4.0) * 2
    graph = opreg.capture(fn)(i, x)
    first = graph(i, x)
    for got, want in zip(first, (table, [3, 1], [0, 2, 4], x + 3), strict=True):
        np.testing.assert_array_equal(got, want)
    first[0][:] = -1
    np.testing.assert_array_equal(graph(i, x)[0], np.arange(10.0))


def test_an_observer_is_one_node():
    @custom_op(
        "capw::observe(Tensor x, Tensor(a!) low, Tensor(b!) high, Tensor(c!) scale, "
        "Tensor(d!) zero, float rate) -> (Tensor, Tensor)"
    )
    def observe(x, low, high, scale, zero, rate):
        low[...], high[...] = x.min(), x.max()
        scale[...] = (high - low) * rate
        zero[...] = -low / scale
        return x / scale, x > 0

    observe.impl_abstract(lambda x, *rest: (np.empty_like(x), np.empty_like(x, dtype=bool)))
    graph = check(
        lambda x, *stats: observe(x, *stats, 0.5),
        lambda: (np.array([-1.0, 3.0]), *[np.zeros(1) for _ in range(4)]),
    )
    (node,) = graph.nodes
    assert node.op is observe.functional and node.op.original is observe
    assert node.op.name.startswith(observe.name) and len(node.outputs) == 6
    assert len(graph.outputs) == 6 and graph.copies() == []


def test_strided_views_of_one_buffer():
    def fn(x, y, as_strided=xp.as_strided):
        x[...] = 0
        as_strided(x, (2, 2), (8, 24))[...] = y
        return as_strided(x, (3, 2), (16, 8)) + 0

    x, y, plain = np.ones(6), np.array([[1.0, 2], [3, 4]]), np.ones(6)
    want = fn(plain, y, np.lib.stride_tricks.as_strided)
    np.testing.assert_array_equal(opreg.capture(fn)(x, y)(x, y), want)
    np.testing.assert_array_equal(x, plain)


def test_a_write_through_a_custom_view():
    def fn(x):
        view = evens(x)
        inc(view)
        view *= 2
        return view

    graph = check(fn, four)
    assert "cap::evens" in names(graph) and graph.copies() == []


def test_a_custom_view_that_its_abstract_impl_hides():
    @custom_op("capw::head(Tensor(a) x) -> Tensor(a)")
    def head(x):
        return x[:2]

    head.impl_abstract(lambda x: np.empty_like(x, shape=(2,)))
    check(lambda x: head(x), four)
    with pytest.raises(opreg.CaptureError, match="Return that view of its argument"):
        opreg.capture(lambda x: inc(head(x)))(np.zeros(4))


def test_an_offset_input():
    def fn(x):
        inc(x[1:3])

    b = np.zeros(8)
    opreg.capture(fn)(b[2:])(b[2:])
    assert b.tolist() == [0, 0, 0, 1, 1, 0, 0, 0]


def test_a_returned_written_argument():
    def fn(x):
        y = np.zeros_like(x)
        inc(inc(y))
        return y

    assert check(fn, lambda: (np.ones(1),))(np.ones(1)) == [2]


def test_overlapping_arguments_overlap_for_the_kernel():
    y = np.ones(1)
    graph = check(lambda y: accumulate(y, y), lambda: (np.ones(1),))
    graph(y)
    assert y == [4] and graph.copies() == []
    check(lambda x: reverse(x[1:], x[:-1]), four)


def test_the_users_copy_stays():
    x = np.arange(4.0)
    check(lambda x: reverse(x.copy(), x), four)(x)
    assert x.tolist() == [3, 2, 1, 0]


def test_an_element_is_a_copy():
    def fn(v):
        old = v[-1]
        inc(v)
        return old

    result = check(fn, four)(*four())
    assert result == 3 and type(result) is np.float64


def double_then_add(x, y):
    x *= 2
    return x + y


def test_a_new_overlap_fails_a_guard_before_any_write():
    graph = opreg.capture(double_then_add)(np.ones(4), np.ones(4))
    b = np.ones(8)
    with pytest.raises(opreg.GuardError, match="x is written and overlaps y"):
        graph(b[0:4], b[2:6])
    assert b.tolist() == [1] * 8
    assert opreg.compile(double_then_add)(b[0:4], b[2:6]).tolist() == [4, 4, 3, 3]
    assert b.tolist() == [2, 2, 2, 2, 1, 1, 1, 1]


def test_a_captured_overlap_is_guarded_too():
    same = np.ones(4)
    graph = opreg.capture(double_then_add)(same, same)
    assert graph(same, same).tolist() == [4] * 4 and graph.copies() == []
    with pytest.raises(opreg.GuardError, match="just as it did"):
        graph(np.ones(4), np.ones(4))


def test_inputs_that_interleave_do_not_overlap():
    b = np.ones(8)
    graph = opreg.capture(double_then_add)(np.ones(4), np.ones(4))
    assert graph(b[::2], b[1::2]).tolist() == [3] * 4


@pytest.mark.parametrize(
    "make", [lambda x: x[:, ::2], lambda x: x[:, :2], lambda x: x.T + 1, lambda x: x]
)
def test_reshape_aliases_where_numpy_does(make):
    def fn(x):
        source = make(x)
        flat = source.reshape(-1)
        flat[1] = -1
        return source, flat

    assert check(fn, lambda: (np.arange(12.0).reshape(3, 4),)).copies() == []


def test_a_layout_that_decided_is_guarded():
    def fn(x):
        x.reshape(-1)[0] = 9

    graph = opreg.capture(fn, dynamic=True)(np.zeros((2, 3)))
    wide = np.zeros((5, 7))
    graph(wide)
    assert wide[0, 0] == 9
    with pytest.raises(opreg.GuardError, match="C order"):
        graph(np.zeros((3, 2)).T)


def test_a_layout_that_nobody_knows_is_refused():
    def fn(x, cure=lambda y: y):
        y = cure(sine(x))
        y.reshape(-1)[0] = 9
        return y

    with pytest.raises(opreg.CaptureError, match=r"reshape at .*\.copy\(\)"):
        opreg.capture(fn)(np.zeros((2, 3)))
    check(lambda x: fn(x, lambda y: y.copy()), lambda: (np.ones((2, 3)),))


def test_a_view_of_a_written_argument():
    buf = np.zeros(4)
    assert np.shares_memory(check(lambda b: fill_head(b, 2), four)(buf), buf)


def test_written_lists_and_optionals():
    @custom_op("capw::bump(Tensor(a!)?[] xs, Tensor(b!)? self=None) -> ()")
    def bump(xs, self):
        for x in [*xs, self]:
            if x is not None:
                x += 1

    def fn(x):
        bump([x[:1], None, x[2:]])
        bump([], x)

    graph = check(fn, four)
    first = next(node for node in graph.nodes if node.op.original is bump)
    assert first.outputs[0][1] is None and first.outputs[1] is None
    assert graph.copies() == []


def test_effects_keep_their_order():
    seen = []

    @custom_op("capw::log(Tensor x) -> ()")
    def log(x):
        seen.append(x)

    def fn(x):
        y = x + 1
        log(y)
        log(y * 2)
        return y * 3

    graph = opreg.capture(fn)(np.ones(1))
    assert seen == []
    graph(np.ones(1))
    assert [entry.tolist() for entry in seen] == [[2], [4]]


def test_a_closed_over_tensor_is_written_by_reference():
    state = opreg.tensor([0.0, 0.0])

    def fn(x):
        state[0] += x.sum()
        return state * 1

    graph = opreg.capture(fn)(np.ones(3))
    assert state.tolist() == [0, 0] and graph.parameters[0] is state
    graph(np.ones(3))
    state[1] = 5
    assert graph(np.ones(3)).tolist() == [6, 5]


def test_a_bare_array_is_frozen_when_it_is_used():
    def fn(x):
        c = np.zeros(100)
        a, b = x + c, x * c
        c[:] = 1
        return a, b, x + c

    graph = check(fn, lambda: (np.full(100, 2.0),))
    assert len({id(node.args[1]) for node in graph.nodes}) == 2


def assign_element(bare, x):
    bare[0] = x[0]


def add_in_place(bare, x):
    bare += x


@pytest.mark.parametrize("fn", [assign_element, add_in_place, lambda bare, x: fill(bare, 1.0)])
def test_a_closed_over_bare_array_cannot_be_written(fn):
    bare = np.zeros(4)
    with pytest.raises(opreg.OpregError, match="inside the function"):
        opreg.capture(lambda x: fn(bare, x))(np.ones(4))
    assert not bare.any()


def test_asarray_makes_a_local_array_writable():
    def fn(x):
        out = xp.asarray(np.zeros(4))
        out[1] += x.sum()
        return out

    graph = opreg.capture(fn)(np.ones(2))
    assert graph(np.ones(2)).tolist() == graph(np.ones(2)).tolist() == [0, 2, 0, 0]


def test_asarray_cannot_write_an_array_that_outlives_the_function():
    kept = np.zeros(4)

    def fn(x):
        xp.asarray(kept)[0] = x[0]

    with pytest.raises(opreg.CaptureError, match="outlives the function"):
        opreg.capture(fn)(np.ones(2))


def chained(x):
    inc(x), inc(x), inc(x)


def sliced(x):
    x[1:3] += 2


def split(x):
    a, b, c = np.split(x, 3)
    write_two(a, c, b)


def retyped(x):
    inc(x.view(np.int32)[2:4])


def two_empties(x):
    a, b = np.empty_like(x), np.empty_like(x)
    fill(a, 1.0), fill(b, 2.0)
    return a, b


@pytest.mark.parametrize("fn", [chained, sliced, split, retyped, two_empties])
@pytest.mark.parametrize("dynamic", [False, True])
def test_no_copy_is_made(fn, dynamic):
    assert check(fn, lambda: (np.arange(6.0),), dynamic=dynamic).copies() == []


def peak_of(run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def by_op(cache, row, at):
    write_two(cache[0, at], cache[1, at], row)


def by_assignment(cache, row, at):
    cache[0, at] = row
    cache[1, at] -= row


@pytest.mark.parametrize("fn", [by_op, by_assignment])
@pytest.mark.parametrize("nested", [False, True])
def test_writing_a_row_of_a_large_cache_allocates_little(fn, nested):
    cache, row = np.zeros((2, 16384, 1024), np.float32), np.ones(1024, np.float32)
    assert cache.nbytes == 128 << 20
    graph = opreg.capture(fn)(cache, row, np.int64(3))
    graph = opreg.capture(graph)(cache, row, np.int64(3)) if nested else graph
    assert graph.copies() == []
    assert peak_of(lambda: graph(cache, row, np.int64(7))) < 1 << 20
    assert cache[:, 7, 0].tolist() == [1, -1] and not cache[:, 3].any()


def test_intermediates_are_released():
    def fn(x):
        for _ in range(20):
            x = sine(x)
        return x

    x = np.ones(1 << 17)
    graph = opreg.capture(fn)(x)
    graph(x)
    assert peak_of(lambda: graph(x)) < 2.5 * x.nbytes


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_dead_buffer_is_reused_only_where_nothing_shows_it(order):
    def fn(x, y):
        return np.maximum(np.minimum(x + 1, y) * 2, 0)

    x, y = np.ones((256, 256), order=order), np.full((256, 256), 3.0)
    graph = check(fn, lambda: (x.copy(order), y))
    assert graph(x, y).strides == fn(x, y).strides
    assert peak_of(lambda: graph(x, y)) < (1.5 if order == "C" else 2.5) * x.nbytes


def test_a_needed_copy_is_listed_with_its_reason():
    graph = opreg.capture(lambda x: (inc.functional(x), x + 0))(np.ones(2))
    (copy,) = graph.copies()
    assert copy.reason == "its memory is that of x, which must not change"
    x = np.ones(2)
    assert [r.tolist() for r in graph(x)] == [[2, 2], [1, 1]] and x.tolist() == [1, 1]


def test_functionalize_writes_only_at_the_end():
    x = np.zeros(2)

    def fn(y):
        inc(y)
        assert x.tolist() == [0, 0]
        return y * 2 if y[0] > 0 else None

    assert opreg.functionalize(fn)(x).tolist() == [2, 2] and x.tolist() == [1, 1]
