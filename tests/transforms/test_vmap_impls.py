"""How a custom op is batched: by its Vmap impl, by its Composite, or by a loop."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg
from opreg import vmap

ROWS = np.arange(12.0).reshape(3, 4)
SEEN = []


@pytest.fixture
def library():
    SEEN.clear()
    with opreg.Library("batching") as library:
        yield library


def counted(library, schema, kernel, **options):
    op = library.define(schema, **options)
    op.impl("CPU")(lambda *args, **kwargs: SEEN.append("kernel") or kernel(*args, **kwargs))
    return op


def test_an_impl_gets_the_batch_first_and_is_told_which_arguments_have_it(library):
    schema = "mix(Tensor x, Tensor[] more, Tensor? none, *, int by) -> (Tensor, int)"
    op = counted(library, schema, lambda x, more, none, by: (x + by * sum(more), by))

    @op.impl("vmap")
    def _(ctx, x, more, none, *, by):
        SEEN.append((ctx.size, x.shape, ctx.batched.x, ctx.batched.more, ctx.batched.none))
        return op(x, more, none, by=by)

    found, _ = vmap(lambda x, y: op(x, [ROWS[0], y], None, by=2), (1, 0))(ROWS.T, ROWS)
    assert_array_equal(found, 3 * ROWS + 2 * ROWS[0])
    assert SEEN == [(3, (3, 4), True, [False, True], False), "kernel"]


def test_an_impl_writes_a_batch_even_where_the_target_had_none(library):
    op = counted(
        library, "add_(Tensor(a!) out, Tensor x) -> ()", lambda o, x: o.__iadd__(x)[0:0].fill(0)
    )

    @op.impl("Vmap")
    def _(ctx, out, x):
        SEEN.append((ctx.batched.out, out.shape))
        op(out, x)

    def fn(x):
        out = np.ones(6)
        op(out[1:5], x)
        return out

    assert_array_equal(vmap(fn)(ROWS), np.pad(ROWS, [(0, 0), (1, 1)]) + 1)
    assert SEEN == [(True, (3, 4)), "kernel"]


def test_a_view_from_an_impl_can_be_written_through(library):
    op = counted(library, "head(Tensor(a) x) -> Tensor(a)", lambda x: x[..., :2])
    op.impl_abstract(lambda x: x[..., :2])
    op.impl("Vmap")(lambda ctx, x: op(x))
    x = ROWS.copy()
    vmap(lambda row: op(row).fill(-1))(x)
    assert_array_equal(x, np.where(np.arange(4) < 2, -1, ROWS))


def test_without_an_impl_the_composite_serves_and_then_a_loop(library):
    op = counted(library, "norm(Tensor x) -> Tensor", lambda x: x / x.sum())
    wanted = ROWS / ROWS.sum(axis=1, keepdims=True)
    op.impl("Vmap")(lambda ctx, x: NotImplemented)
    assert_allclose(vmap(op)(ROWS), wanted)
    assert SEEN == ["kernel"] * 3
    op.impl("Composite")(lambda x: x / x.sum())
    assert_allclose(vmap(op)(ROWS), wanted)
    assert SEEN == ["kernel"] * 3


def test_a_composite_that_reads_its_data_is_looped(library):
    op = library.define("signed(Tensor x) -> Tensor")
    op.impl("Composite")(lambda x: x * 1 if x[0] > 3 else -x)
    assert_array_equal(vmap(op)(ROWS), ROWS * [[-1], [1], [1]])


def test_a_composite_that_draws_does_so_for_each_element(library):
    op, rng = library.define("noisy(Tensor x) -> Tensor"), np.random.default_rng(0)
    op.impl("Composite")(lambda x: x + rng.normal(size=4))
    assert_array_equal(vmap(op)(ROWS), ROWS + np.random.default_rng(0).normal(size=(3, 4)))


def test_an_op_that_takes_a_generator_draws_for_each_element(library):
    op = counted(library, "draw(Generator rng) -> Tensor", lambda rng: rng.normal(size=4))
    rng = np.random.default_rng(0)
    found = vmap(lambda x: x + op(rng))(ROWS)
    assert_array_equal(found, ROWS + np.random.default_rng(0).normal(size=(3, 4)))


def test_a_composite_may_close_over_an_element(library):
    def fn(x):
        op = library.define("times(Tensor y) -> Tensor")
        op.impl("Composite")(lambda y: y * x)
        return op(ROWS[1])

    assert_array_equal(vmap(fn)(ROWS), ROWS * ROWS[1])


def test_a_looped_kernel_gets_the_memory_order_of_a_plain_loop(library):
    op = counted(library, "raw(Tensor x) -> Tensor", lambda x: x.ravel("K").copy())
    flip = counted(library, "flip(Tensor x) -> Tensor", lambda x: np.array(x, order="F"))

    def fn(x, shared):
        return op(x.T * 2), op(shared.T + x[0, 0]), op(flip(x)), op(flip(x) + 1)

    batch, shared = ROWS.reshape(2, 2, 3), ROWS[:2, :3].copy()
    wanted = zip(*(fn(x, shared) for x in batch), strict=True)
    for found, column in zip(vmap(fn, (0, None))(batch, shared), wanted, strict=True):
        assert_array_equal(found, column)


@pytest.mark.parametrize("key", ["Vmap", "Composite"])
def test_the_ops_own_derivatives_hold_over_those_of_what_batches_it(library, key):
    op = counted(library, "snap(Tensor x, Tensor w) -> Tensor", lambda x, w: np.rint(x * w))
    op.impl(key)(lambda *args: np.rint(args[-2] * args[-1]))
    op.impl("Autograd")(lambda ctx, grad: (grad * ctx.inputs.w, grad * ctx.inputs.x))
    mapped, w = vmap(op, (0, None)), ROWS[1] / 7
    dx, dw = opreg.vjp(mapped, ROWS, w)[1](np.ones((3, 4)))
    assert_allclose(dx, [w] * 3)
    assert_allclose(dw, ROWS.sum(axis=0))
    assert_allclose(opreg.jvp(mapped, (ROWS, w), (ROWS, w))[1], 2 * ROWS * w)
    assert SEEN == []


def test_a_saved_graph_keeps_the_gradient_of_a_batched_op(library, tmp_path):
    op = library.define("snap(Tensor x) -> Tensor")
    op.impl("Composite")(lambda x: np.rint(x))
    op.impl("Autograd")(lambda ctx, grad: grad * ctx.inputs.x.sum())
    opreg.capture(vmap(op))(ROWS).save(tmp_path / "graph")
    (found,) = opreg.vjp(opreg.Graph.load(tmp_path / "graph"), ROWS)[1](np.ones((3, 4)))
    assert_allclose(found, np.repeat(ROWS.sum(axis=1), 4).reshape(3, 4))


def test_a_compiled_function_follows_a_new_impl(library):
    op = counted(library, "twice(Tensor x) -> Tensor", lambda x: x * 2)
    op.impl_abstract(lambda x: np.empty_like(x))
    compiled = opreg.compile(vmap(op))
    compiled(ROWS)
    op.impl("Vmap")(lambda ctx, x: op(x))
    SEEN.clear()
    assert_array_equal(compiled(ROWS), ROWS * 2)
    assert SEEN == ["kernel"]


def test_a_result_with_no_batch_first_is_refused(library):
    op = counted(library, "twice(Tensor x) -> Tensor", lambda x: x * 2)
    op.impl("Vmap")(lambda ctx, x: op(x.T))
    with pytest.raises(opreg.ResultError, match="batch of 3 as its first axis"):
        vmap(op)(ROWS)


def test_results_of_different_ranks_are_refused(library):
    op = counted(library, "odd(Tensor x) -> Tensor", lambda x: np.zeros([1] * int(x[0])))
    with pytest.raises(opreg.UnsupportedError, match="Python loop"):
        vmap(op)(ROWS)


def test_an_impl_does_not_hide_the_derivative_of_the_composite_or_the_lack_of_one(library):
    op = counted(library, "fast(Tensor x) -> Tensor", np.sin)
    op.impl("Vmap")(lambda ctx, x: op(x.detach()))

    def derivatives():
        yield lambda: opreg.vjp(vmap(op), ROWS)[1](np.ones((3, 4)))[0]
        yield lambda: opreg.jvp(vmap(op), (ROWS,), (np.ones((3, 4)),))[1]

    for derivative in derivatives():
        with pytest.raises(opreg.GradientError, match="batching::fast"):
            derivative()
    op.impl("Composite")(lambda x: np.sin(x))
    for derivative in derivatives():
        assert_allclose(derivative(), np.cos(ROWS))


def test_a_composite_that_counts_does_so_for_each_element(library):
    op, state = library.define("counting(Tensor x) -> Tensor"), {"calls": 0}

    @op.impl("Composite")
    def _(x):
        state["calls"] += 1
        return x + state["calls"]

    assert_array_equal(vmap(op)(np.zeros(3)), [1, 2, 3])


def test_an_impl_cannot_write_what_the_op_only_reads(library):
    op, x = counted(library, "twice(Tensor x) -> Tensor", lambda x: x * 2), ROWS.copy()
    op.impl("Vmap")(lambda ctx, x: np.multiply(x, 2, out=x))
    with pytest.raises(opreg.ReadOnlyError):
        vmap(op)(x)
    assert (x == ROWS).all()


def test_numbers_of_different_kinds_are_refused(library):
    op = counted(library, "some(Tensor x) -> Scalar", lambda x: 1 if x[0] else 0.5)
    with pytest.raises(opreg.UnsupportedError, match="0-d Tensor"):
        vmap(op)(ROWS)


@pytest.mark.parametrize("has_backward", [False, True])
def test_a_graph_runs_an_impl_that_writes_in_place(library, has_backward):
    op = library.define("put(Tensor(a!) cache, Tensor row) -> ()")

    @op.impl("CPU")
    def _(cache, row):
        SEEN.append(np.shares_memory(cache, given))
        cache[..., 0, :] = row

    op.impl("Vmap")(lambda ctx, cache, row: op(cache, row))
    if has_backward:
        op.impl("Autograd")(lambda ctx, grad: (grad * [[0], [1]], grad[0]))
    given = np.zeros((3, 2, 4))
    graph = opreg.capture(vmap(op))(given, ROWS)
    graph(given, ROWS)
    assert_array_equal(given[:, 0], ROWS)
    assert (SEEN, graph.copies()) == ([True], [])


def test_the_result_of_a_composite_that_writes_has_the_layout_of_a_loop(library):
    op = library.define("clear(Tensor(a!) out, Tensor x) -> Tensor")
    op.impl("Composite")(lambda out, x: out.fill(0) or x * 2)
    is_dense = counted(library, "is_dense(Tensor x) -> bool", lambda x: x.flags.c_contiguous)

    def fn(x):
        picked = op(x[:1], x[None, 1:])[[0, 0]]
        return is_dense(picked), picked.strides

    dense, strides = vmap(fn)(ROWS.copy())
    assert (dense.all(), *(each[0] for each in strides)) == (True, 24, 8)


def test_a_kernels_result_has_its_layout_under_another_transform_too(library):
    flip = counted(library, "flip(Tensor x) -> Tensor", lambda x: np.array(x, order="F"))
    is_c = counted(library, "is_c(Tensor x) -> bool", lambda x: x.flags.c_contiguous)
    mapped = vmap(lambda x: is_c(flip(x) + 1))
    assert not opreg.vjp(mapped, ROWS.reshape(2, 2, 3))[0].any()
