"""Writes and effects that PyTorch's compilers get wrong when an op is registered plainly."""

import numpy as np
import pytest
import torch

import opreg
from opreg import custom_op
from tests.bridges.ops import LOG, append, log, scale_, wave
from tests.torch.torch_runners import RUNNERS, compiled

pytestmark = pytest.mark.peer

ADDRESSES = []


@custom_op("writes::inc(Tensor(a!) x) -> ()")
def inc(x):
    ADDRESSES.append(x.ctypes.data)
    x += 1


@custom_op("writes::inc_add(Tensor(a!) out, Tensor x) -> ()")
def inc_add(out, x):
    out += 1
    out += x.copy()


@custom_op("writes::inc_all(Tensor(a!)?[] xs, Tensor(b!)? other=None) -> ()")
def inc_all(xs, other):
    for x in [*xs, other]:
        if x is not None:
            x *= 2
            x += 1


@custom_op("writes::count(Tensor(a!) counter, Tensor x) -> (Tensor, Tensor(a!), int)")
def count(counter, x):
    counter += 1
    return x[x > 0], counter, int((x > 0).sum())


@count.impl("Abstract")
def _(counter, x):
    size = opreg.dynamic_size()
    return np.empty_like(x, shape=(size,)), counter, size


@custom_op("writes::halves(Tensor(a!) x) -> Tensor[]")
def halves(x):
    x += 1
    return [x / 2, x / 4]


@halves.impl("Abstract")
def _(x):
    return [np.empty_like(x), np.empty_like(x)]


@custom_op("writes::stamp(Tensor(a!) x, str tag) -> ()", effectful=True)
def stamp(x, tag):
    x += 1
    LOG.append((tag, x.tolist()))


@custom_op("writes::noted(Tensor x, str tag) -> Tensor", effectful=True)
def noted(x, tag):
    LOG.append((tag, x.tolist()))
    return x + 1


@noted.impl("Abstract")
def _(x, tag):
    return np.empty_like(x)


@custom_op("writes::say(str tag) -> ()")
def say(tag):
    LOG.append((tag, None))


@pytest.fixture(autouse=True)
def _fresh():
    LOG.clear()
    ADDRESSES.clear()
    torch.compiler.reset()


def of_a_temporary(x):
    y = x * 1
    inc(y[1:3])
    inc_add(y[2:], y[:-2])
    return y


def read_around(x):
    before = x + 0
    inc(x[1::2])
    return before * 100 + x


def in_another_order(x):
    y = (x.reshape(2, 4).T + 1).T.T
    inc(y[1:, 1])
    inc_add(y[:2].T, y[1:3])
    return y + 0


def old_value_outlives_the_write(x):
    old = x.clone()
    inc(x[1:3])
    new = x.clone()
    inc_add(x[::2], x[:4])
    return wave(old) + wave(new) * 10


def a_copy_stays_a_copy(x):
    inc_add(x, x.clone())
    inc_add(x[1:], x.clone()[:-1])
    y = x.clone()
    inc_add(y, x)
    x.copy_(y)


def after_a_write_of_torch_s(x):
    x[::2].mul_(2)
    y = x.clone()
    inc_add(y[2:6], x[4:])
    x.copy_(y + 1)
    inc_add(x[:4], x[2:6])
    return y + x


def of_a_clone_that_inductor_drops(x):
    inc(x)
    y = x.clone()
    inc(y[:4])
    return y + 1


# Each takes eight elements from the middle of a buffer.
PATTERNS = [
    lambda x: inc(x),
    lambda x: inc(x[1:3]),
    lambda x: inc(x[3]),
    lambda x: inc(x.reshape(2, 4)[:, 1:3].T),
    lambda x: inc(x.reshape(2, 4).diagonal()),
    lambda x: inc(x.view(torch.int32)[2:4]),
    lambda x: inc(x.detach()[2:]),
    lambda x: inc(x[4:4]),
    lambda x: inc_add(x, x),
    lambda x: inc_add(x[:4], x[2:6]),
    lambda x: inc_add(x[:4], x[4:]),
    lambda x: inc_add(x[::2], x[1::2]),
    lambda x: inc_all([x[:5], None, x[3:]], x[4:6]),
    lambda x: inc_all([None]),
    lambda x: halves(x[2:5])[1],
    lambda x: scale_(scale_(x[1:3], x[4:6]), x[6:]) + 1,
    of_a_temporary,
    read_around,
    in_another_order,
    old_value_outlives_the_write,
    a_copy_stays_a_copy,
    after_a_write_of_torch_s,
    of_a_clone_that_inductor_drops,
]


def all_patterns(*xs):
    return [PATTERNS[i](xs[i]) for i in range(len(xs))]


def outcome(fn, offset):
    buffers = [torch.arange(16.0) for _ in PATTERNS]
    results = fn(*[buffer[offset : offset + 8] for buffer in buffers])
    return [
        (b.tolist(), r if r is None else r.tolist()) for b, r in zip(buffers, results, strict=True)
    ]


def test_eager_writes_are_those_of_numpy():
    x, expected = torch.arange(8.0), np.arange(8.0)
    for array in (x, expected):
        inc_add(array[:4], array[2:6])
        inc_add(array, array)
        inc_all([array[:5], None, array[3:]], array[4:6])
    assert x.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("way", "offsets"),
    [
        ("aot_eager", (0, 3)),
        ("aot_eager", (4, 0, 2)),
        ("inductor", (4, 0, 3)),
        ("export", (3,)),
        ("strict export", (3,)),
        ("decomposed export", (3,)),
    ],
)
def test_views_and_overlaps_are_written_as_eagerly(way, offsets):
    # Dynamo has no guard on an offset, so the first one's code serves the others.
    fn = RUNNERS[way](all_patterns)
    for offset in offsets:
        pairs = zip(outcome(fn, offset), outcome(all_patterns, offset), strict=True)
        assert {i: pair for i, pair in enumerate(pairs) if pair[0] != pair[1]} == {}


def test_views_in_inference_mode_and_with_symbolic_sizes():
    def fn(x, y):
        inc_add(x[1:-1], x[2:])
        inc(y[1:, 1:].T)

    fast = compiled(fn, dynamic=True)
    with torch.inference_mode():
        for n in (5, 7):
            actual, expected = ([torch.arange(n + 2.0)[2:], torch.ones(n, 3)] for _ in range(2))
            with torch.compiler.set_stance("default" if n == 5 else "fail_on_recompile"):
                fast(*actual)
            fn(*expected)
            assert [t.tolist() for t in actual] == [t.tolist() for t in expected]


def test_inputs_that_overlap():
    actual, expected = torch.arange(8.0), np.arange(8.0)
    compiled(lambda out, x: inc_add(out, x))(actual[1:5], actual[3:7])
    inc_add(expected[1:5], expected[3:7])
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_inputs_that_overlap_only_in_some_calls(backend):
    def fn(out, x, others):
        before = others["seen"] * 2
        inc_add(out, x)
        return before + others["seen"]

    fast = compiled(fn, backend)
    # Each is a row and an offset. The first two differ in nothing but their memory.
    for places in (
        [(0, 1), (1, 3), (2, 0)],
        [(0, 1), (0, 3), (0, 0)],
        [(0, 1), (1, 3), (0, 0)],
        [(0, 1), (1, 3), (0, 2)],
        [(0, 1), (1, 3), (2, 0)],
    ):
        found = []
        for run, make in ((fast, torch.arange), (fn, np.arange)):
            rows = [make(8.0) for _ in range(3)]
            out, x, seen = (rows[row][at : at + 4] for row, at in places)
            found.append([each.tolist() for each in (run(out, x, {"seen": seen}), *rows)])
        assert found[0] == found[1], places


def test_separate_parts_of_one_tensor_share_their_compiled_code():
    graphs, rows = [], torch.ones(4, 2)
    fast = compiled(lambda out, x: inc_add(out, x), lambda graph, _: graphs.append(graph) or graph)
    for i in range(3):
        fast(rows[i + 1], rows[i])
    assert (rows[:, 0].tolist(), len(graphs)) == ([1, 3, 5, 7], 1)


def test_writes_under_torch_func():
    def fn(x):
        doubled = x * 2
        inc_add(doubled[1:], x[:-1])
        return doubled, halves(x)[1]

    actual, expected = torch.arange(4.0), np.arange(4.0)
    results = torch.func.functionalize(fn)(actual)
    assert [y.tolist() for y in (*results, actual)] == [
        y.tolist() for y in (*fn(expected), expected)
    ]
    with pytest.raises(opreg.UnsupportedError, match="overlap"):
        torch.func.functionalize(lambda x: inc_add(x[1:], x[:-1]))(actual)
    batch, rows = torch.arange(8.0).view(2, 4), np.arange(8.0).reshape(2, 4)
    results, looped = torch.vmap(fn)(batch), [*map(np.stack, zip(*map(fn, rows), strict=True))]
    assert [y.tolist() for y in (*results, batch)] == [y.tolist() for y in (*looped, rows)]
    with pytest.raises(opreg.UnsupportedError, match="overlap"):
        torch.vmap(lambda x: inc_add(x[1:], x[:-1]) or x)(batch)


def test_inductor_reads_the_old_value_before_a_write():
    def fn(a, b):
        b.copy_(a + 10)
        inc(a)

    a, b = torch.zeros(2), torch.zeros(2)
    compiled(fn, "inductor")(a, b)
    assert (a.tolist(), b.tolist(), [a.data_ptr()]) == ([1, 1], [10, 10], ADDRESSES)


def test_inductor_copies_no_state_and_keeps_effects_in_order():
    def fn(cache, x):
        log(x * 2, "first")
        inc(cache[2:])
        stamp(x * 0, "unused write")
        say("no tensor")
        noted(x, "unused result")
        noted(x, "unused result")
        inc(cache)
        stamp(x, "write")
        log(x * 2, "first")

    cache, x = torch.zeros(64), torch.ones(1)
    compiled(fn, "inductor")(cache, x)
    assert [cache[2:].data_ptr(), cache.data_ptr()] == ADDRESSES
    assert (cache[:3].tolist(), x.tolist()) == ([1, 1, 2], [2])
    assert LOG == [
        ("first", [2]),
        ("unused write", [1]),
        ("no tensor", None),
        ("unused result", [1]),
        ("unused result", [1]),
        ("write", [2]),
        ("first", [4]),
    ]


@pytest.mark.parametrize("way", ["export", "strict export", "decomposed export"])
def test_export_keeps_effects_in_order(way):
    def fn(x):
        log(x, "a")
        stamp(x * 0, "b")
        noted(x, "c")
        stamp(x, "d")
        log(x, "a")
        return x + 1

    assert RUNNERS[way](fn)(torch.ones(1)).tolist() == [3]
    assert LOG == [("a", [1]), ("b", [1]), ("c", [1]), ("d", [2]), ("a", [2])]


@pytest.mark.parametrize("way", RUNNERS)
def test_a_write_with_a_size_and_a_number_from_data(way):
    def fn(counter, x):
        kept, same, number = count(counter, x)
        return kept * 2, same * number

    counter = torch.zeros(())
    kept, product = RUNNERS[way](fn)(counter, torch.tensor([1.0, -1, 2]))
    assert (kept.tolist(), product.item(), counter.item()) == ([2, 4], 2, 1)


def test_overlaps_that_cannot_be_kept_are_refused():
    with pytest.raises(Exception, match="overlaps another by way of detach"):
        compiled(lambda x: inc_add(x[:4], x.detach()[2:6]))(torch.ones(8))
    for prepare in (RUNNERS["eager"], compiled):
        x = torch.ones(8, requires_grad=True) * 1
        with pytest.raises(Exception, match="table::scale_: its written arguments overlap others"):
            prepare(lambda x: scale_(x[:4], x[2:6]))(x)
        assert x.tolist() == [1] * 8


@pytest.mark.parametrize("way", ["eager", "aot_eager", "export"])
def test_gradients_through_written_views(way):
    def fn(x, row, scale_, append):
        y = x * 1
        scale_(y[0], y[2])
        append(y[1:], torch.sin(row), 1)
        append(y.T, y[:, 1] * 2, 0)
        return (y * y).sum()

    def gradients(loss):
        inputs = torch.linspace(1, 2, 9).reshape(3, 3), torch.linspace(0, 1, 3)
        inputs = [x.requires_grad_() for x in inputs]
        return torch.autograd.grad(loss(*inputs), inputs)

    def by_torch(x, row):
        return fn(x, row, lambda x, by: x.mul_(by.clone()), lambda x, row, at: x[at].copy_(row))

    ours = RUNNERS[way](lambda x, row: fn(x, row, scale_, append))
    torch.testing.assert_close(gradients(ours), gradients(by_torch))


@pytest.mark.parametrize("way", ["eager", "aot_eager"])
def test_a_write_to_what_torch_has_saved_is_an_error(way):
    def fn(weight, x):
        state = x * 2
        loss = (weight * state).sum()
        inc(state)
        return loss

    with pytest.raises(Exception, match="modified by an inplace operation"):
        RUNNERS[way](fn)(torch.ones(2, requires_grad=True), torch.ones(2)).backward()


def test_inductor_writes_a_view_at_a_symbolic_offset():
    def step(caches, row):
        append(caches[2], row, 1)

    caches = torch.zeros(5, 4, 3)
    torch.compile(step, dynamic=True, fullgraph=True)(caches, torch.ones(3))
    assert caches[..., 0].nonzero().tolist() == [[2, 1]]
