"""`vmap` against a Python loop: axes, writes, effects, and sizes that data decides."""

import dataclasses
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg
import opreg.numpy as xp
from opreg import vmap
from tests.transforms.ops import cube, odd, scale_

ROWS = np.array([[1.0, -2.0, 3.0, 4.0], [-1.0, -2.0, 0.5, -4.0], [2.0, 2.0, 2.0, -1.0]])
WAYS = {
    "eagerly": lambda fn: fn,
    "captured": lambda fn: lambda *xs: opreg.capture(fn)(*(x * 0 + 1 for x in xs))(*xs),
    "compiled": opreg.compile,
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def loop(fn, *batches):
    return np.stack([fn(*elements) for elements in zip(*batches, strict=True)])


@dataclasses.dataclass
class Layer:
    w: np.ndarray
    b: np.ndarray


def test_axes_follow_nests_and_may_be_negative():
    def fn(layer, extra, *, by):
        return {"y": layer.w * extra["x"] + layer.b, "z": (by * 2, layer.b)}

    mapped = vmap(fn, (Layer(-1, None), {"x": 0}), {"y": 1, "z": (0, None)})
    found = mapped(Layer(ROWS.T, ROWS[0]), {"x": ROWS}, by=np.arange(3))
    assert_array_equal(found["y"], (ROWS * ROWS + ROWS[0]).T)
    assert_array_equal(found["z"][0], [0, 2, 4])
    assert_array_equal(found["z"][1], ROWS[0])


def test_what_does_not_vary_is_repeated_into_an_array_of_its_own():
    shared = np.arange(2.0)
    same, number, nothing, given = vmap(lambda x, w: (w, 1.5, None, x), (0, None))(ROWS, shared)
    assert_array_equal(same, [shared] * 3)
    assert_array_equal(number, [1.5] * 3)
    assert nothing is None
    same[0] = given[0] = 9
    assert (same[1, 0], shared[0], ROWS[0, 0]) == (0, 0, 1)


def test_results_are_bare_unless_an_argument_is_a_tensor():
    assert type(vmap(np.add)(ROWS, ROWS)) is np.ndarray
    assert type(vmap(np.add)(ROWS, opreg.tensor(ROWS))) is opreg.Tensor
    like = vmap(lambda x: cube(x).sum())(opreg.abstract((3, "n"), "float32"))
    assert (like.shape, like.dtype) == ((3,), np.float32)


def test_nested_maps_keep_their_axes_apart():
    outer = vmap(vmap(lambda a, b: cube(a - b).sum(), (None, 0)), (0, None))
    assert_allclose(outer(ROWS, ROWS[:2]), ((ROWS[:, None] - ROWS[:2]) ** 3).sum(-1))
    closing = vmap(lambda a: vmap(lambda b: a @ b)(ROWS[:2]))
    assert_allclose(closing(ROWS), ROWS @ ROWS[:2].T)


def test_an_empty_batch_gives_empty_results():
    found = vmap(lambda x: (cube(x)[:2], x[x > 0].sum(), x.sum().item() * x))(ROWS[:0])
    assert [each.shape for each in found] == [(0, 2), (0,), (0, 4)]


def test_a_graph_keeps_the_size_of_the_batch_free():
    def fn(x):
        opreg.require((x > -9).all())
        return np.sort(x) * x[np.argmax(x)]

    graph = opreg.capture(vmap(fn), dynamic=True)(ROWS)
    more = np.concatenate([ROWS, ROWS + 1])
    assert_allclose(graph(more), loop(fn, more))
    with pytest.raises(opreg.RequirementError):
        graph(more - 20)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: vmap(3), opreg.CallError, "takes a function"),
        (lambda: vmap(np.sin, "0"), opreg.CallError, "in_axes holds ints and None"),
        (lambda: vmap(np.add, (0,))(ROWS, ROWS), opreg.CallError, "does not fit the arguments"),
        (lambda: vmap(np.sin, None)(ROWS), opreg.CallError, "no argument is mapped"),
        (lambda: vmap(np.add)(ROWS, 2.0), opreg.CallError, r"args\[1\].* None in in_axes"),
        (lambda: vmap(np.sin, 2)(ROWS), opreg.ShapeError, "has no axis 2"),
        (lambda: vmap(np.add)(ROWS, ROWS[:2]), opreg.ShapeError, r"has 3 and .*\[1\] has 2"),
        (lambda: vmap(np.sin, 0, None)(ROWS), opreg.ShapeError, "differs among the elements"),
        (lambda: vmap(np.sin, 0, 2)(ROWS), opreg.ShapeError, "out_axes has 2"),
        (lambda: vmap(lambda x: x if x[0] else -x)(ROWS), opreg.ConversionError, "np.where"),
        (lambda: vmap(lambda x: len(x[x > 0]))(ROWS), opreg.ConversionError, r"x.shape\[0\]"),
        (lambda: vmap(lambda x: x[x > 0])(ROWS), opreg.UnsupportedError, "cannot be stacked"),
    ],
)
def test_a_bad_call_names_cause_and_cure(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_stored_value_fails_when_it_is_used():
    stored = []
    vmap(lambda x: stored.extend([x * 2, x[x > 0].shape[0]]))(ROWS)
    for use in (lambda: stored[0] + 1, lambda: int(stored[1])):
        with pytest.raises(opreg.OpregError, match=r"ended|outside"):
            use()


def writing(x, by):
    own = np.zeros(4)
    own[1:] = x[:-1]
    scale_(odd(x), by[:2])
    x[0] += own.sum()
    return own


@each_way
@pytest.mark.parametrize("axis", [0, 1])
def test_writes_reach_each_element_of_the_callers_array(way, axis):
    wanted, given = ROWS.copy(), np.moveaxis(ROWS, 0, axis).copy()
    results = loop(lambda x: writing(x, ROWS[0]), wanted)
    assert_allclose(way(vmap(writing, (axis, None)))(given, ROWS[0]), results)
    assert_allclose(np.moveaxis(given, axis, 0), wanted)


def test_an_element_of_a_vector_can_be_written():
    out = np.zeros(3)
    vmap(lambda x, out: np.sum(x, out=out))(ROWS, out)
    assert_array_equal(out, ROWS.sum(axis=1))


def add_to_shared(x, shared):
    x += 1
    shared += x


def count_in_shared(x, shared):
    x += 1
    shared += 1


def fail_after_a_write(x, shared):
    x += 1
    return x + np.ones(7)


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (add_to_shared, opreg.UnsupportedError, r"a batched value into args\[1\]"),
        (count_in_shared, opreg.UnsupportedError, "after reading it"),
        (fail_after_a_write, opreg.ShapeError, "broadcast"),
    ],
)
def test_a_call_that_fails_writes_nothing(fn, error, message):
    x, shared = ROWS.copy(), np.zeros(4)
    with pytest.raises((error, ValueError), match=message):
        vmap(fn, (0, None))(x, shared)
    assert (x == ROWS).all()
    assert not shared.any()


def test_a_closed_over_tensor_takes_no_batched_value():
    total = xp.zeros(4)
    with pytest.raises(opreg.UnsupportedError, match="closed-over"):
        vmap(lambda x: np.add(total, x, out=total))(ROWS)


def test_a_shared_argument_takes_what_each_element_would_write():
    shared = np.zeros(4)
    vmap(lambda x, shared: shared[:2].fill(7), (0, None))(ROWS, shared)
    assert_array_equal(shared, [7, 7, 0, 0])


def test_a_write_that_another_element_would_see_is_refused():
    x = ROWS.copy()
    for other, axis in [(x[::-1], 0), (x[0], None), (x[:, :3], 1)]:
        with pytest.raises(opreg.UnsupportedError, match="shares memory"):
            vmap(lambda a, b: np.add(a, b[0], out=a), (0, axis))(x, other)
    assert (x == ROWS).all()


def test_arguments_that_overlap_within_each_element_alias():
    def fn(a, b):
        a += 1
        return b.copy()

    x = ROWS.copy()
    assert_array_equal(vmap(fn)(x[:, :2], x[:, 1:]), ROWS[:, 1:] + [1, 0, 0])


LOG = []


@opreg.custom_op("vmapped::note(Tensor x) -> ()", effectful=True)
def note(x):
    LOG.append(x.tolist())


@each_way
def test_an_effect_happens_for_each_element_in_turn(way):
    LOG.clear()
    way(vmap(lambda x, w: (note(x[0]), note(w[0])), (0, None)))(ROWS, np.array([5.0]))
    assert LOG == [1, -1, 2, 5, 5, 5]


def positives_doubled(x):
    y = x.copy()
    y[y > 0] *= 2
    return y


def tail_cleared(x):
    y = x.copy()
    y[(x > 0).sum().item() :] = 0
    return y


RAGGED = [
    positives_doubled,
    tail_cleared,
    lambda x: cube(x[x > 0]).mean(),
    lambda x: (x[x > 0] * np.arange((x > 0).sum().item())).sum(),
    lambda x: np.unique(x).shape[0],
    lambda x: x * x.max().item(),
    lambda x: np.sort(x[x > 0])[-1],
    lambda x: vmap(lambda row: row[row > x[0]].sum() + x[x > 0].size)(ROWS),
    lambda x: vmap(lambda each: each * 2)(np.outer(np.ones(2), x[x > 0])).sum(),
]


@each_way
@pytest.mark.parametrize("fn", RAGGED)
def test_sizes_and_numbers_may_differ_among_the_elements(fn, way):
    assert_allclose(way(vmap(fn))(ROWS), loop(fn, ROWS))


def test_a_gradient_passes_sizes_that_differ():
    def total(rows):
        return vmap(lambda x: cube(x[x > 0]).sum())(rows).sum()

    wanted = np.where(ROWS > 0, 3 * ROWS**2, 0)
    assert_allclose(opreg.vjp(total, ROWS)[1](1.0)[0], wanted)
    assert_allclose(opreg.jvp(total, (ROWS,), (ROWS,))[1], (wanted * ROWS).sum())
    of_each = vmap(lambda x: opreg.vjp(lambda x: cube(x[x > 0]).sum(), x)[1](1.0)[0])
    assert_allclose(of_each(ROWS), wanted)


def test_python_may_read_a_size_on_which_all_elements_agree():
    def fn(x):
        kept = x[x > 0]
        return kept.sum() if kept.shape[0] % 2 else -kept.sum()

    assert_allclose(vmap(fn)(ROWS), loop(fn, ROWS))


@each_way
def test_a_requirement_holds_for_each_element(way):
    def fn(x):
        opreg.require(x[x > 0].shape[0] >= 2)
        return x.sum()

    assert_allclose(way(vmap(fn))(ROWS[::2]), ROWS[::2].sum(axis=1))
    with pytest.raises(opreg.RequirementError):
        way(vmap(fn))(ROWS)


def inverse_or_zeros(x):
    try:
        return np.linalg.inv(x[:1, None] - 1)
    except np.linalg.LinAlgError:
        return np.zeros((1, 1))


def required_or_zero(x):
    try:
        opreg.require(x[0] > 0)
    except opreg.RequirementError:
        return 0 * x
    return x


def caught_around_an_inner_map(x):
    try:
        return vmap(lambda y: y[x.argmax()])(np.ones((2, 3)))
    except IndexError:
        return np.zeros(2)


@pytest.mark.parametrize("fn", [inverse_or_zeros, required_or_zero, caught_around_an_inner_map])
def test_the_error_of_one_element_sends_no_other_into_an_except(fn):
    with pytest.raises(opreg.OpregError) as caught:
        vmap(fn)(ROWS)
    assert "only some elements" in caught.value.__notes__[-1]


@pytest.mark.parametrize("text", [lambda k: f"w{k}", lambda k: "w" + str(k.item())])
def test_text_that_differs_is_refused(text):
    with pytest.raises(opreg.ConversionError):
        vmap(lambda k: {"w0": 1.0}.get(text(k), -1.0))(np.arange(2))


def test_python_gets_the_answers_of_a_loop():
    w = opreg.tensor([1.0, 2.0], requires_grad=True)
    w.sum().backward()

    def fn(q, k, other, w):
        layout = np.zeros_like(q.reshape(2, 2).T).flags.c_contiguous
        return q is k, q is other, isinstance(q.argmax().item(), int), layout, w.grad.sum()

    found = vmap(fn, (0, 0, None, None))(ROWS, ROWS, ROWS, w)
    assert [each.tolist()[0] for each in found] == [True, False, True, False, 2]


def test_an_empty_batch_writes_nothing():
    shared = np.zeros(2)
    vmap(lambda x, shared: shared.fill(1), (0, None))(ROWS[:0], shared)
    assert not shared.any()


def fill_rows(cache, x, at):
    cache[at] = x
    for row in range(1, 3):
        cache[row] += cache[row - 1]


def test_a_graph_writes_a_batch_in_place():
    cache, wanted, at = np.zeros((3, 20_000, 4)), np.zeros((3, 20_000, 4)), np.array([0, 1, 7])
    graph = opreg.capture(vmap(fill_rows))(cache, ROWS, at)
    graph(cache.copy(), ROWS, at)
    tracemalloc.start()
    graph(cache, ROWS, at)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    for elements in zip(wanted, ROWS, at, strict=True):
        fill_rows(*elements)
    assert_array_equal(cache, wanted)
    assert graph.copies() == []
    assert peak < cache.nbytes / 10


def test_a_write_through_another_item_size_holds_wherever_the_batch_lies():
    def fn(x):
        y = x + 1
        y.view(np.int32)[1::2] = 0
        return y

    assert_array_equal(vmap(fn, 1)(ROWS), loop(fn, ROWS.T))
