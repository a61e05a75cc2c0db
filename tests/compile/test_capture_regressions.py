"""Small programs on which the random ones found opreg wrong, wasteful or too quick to refuse."""

import tracemalloc

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from tests.compile.programs import accumulate, check, evens, inc, sine
from tests.fuzz.programs.custom_ops import OPS


def captured(fn):
    """Captures `fn` where it is called, if that is on Tensors."""

    def call(*args):
        is_plain = not any(isinstance(x, opreg.Tensor) for x in args)
        return fn(*args) if is_plain else opreg.capture(fn)(*args)(*args)

    return call


def strided(x, shape, strides):
    module = xp if isinstance(x, opreg.Tensor) else np.lib.stride_tricks
    return module.as_strided(x, shape, strides)


def halves_of(x):
    return x[:4], x[2:]


@pytest.mark.parametrize(
    "views",
    [halves_of, lambda x: (x, x[:]), lambda x: (x[:0], x[:0]), lambda x: (x[::-1][:3], x[::2])],
)
def test_an_inner_capture_takes_arguments_that_overlap(views):
    check(lambda x: captured(accumulate)(*views(x)), lambda: [np.arange(6.0)])


def test_an_inner_capture_sees_that_outer_inputs_overlap():
    check(lambda x, y: captured(accumulate)(x, y), lambda: halves_of(np.arange(6.0)))


def test_an_inner_capture_sees_the_outer_layout():
    def inner(x):
        x.reshape(-1)[0] = -1

    check(lambda x: captured(inner)(x.T), lambda: [np.arange(6.0).reshape(2, 3)])


@pytest.mark.parametrize("views", [halves_of, lambda x: (x, x)])
def test_a_graph_with_overlapping_inputs_is_captured_again(views):
    graph = opreg.capture(lambda x, out: accumulate(out, x))(*views(np.arange(6.0)))
    ours, theirs = np.arange(6.0), np.arange(6.0)
    opreg.capture(graph)(*views(ours))(*views(ours))
    accumulate(*views(theirs)[::-1])
    np.testing.assert_array_equal(ours, theirs)


def test_the_copy_of_an_inner_graph_is_listed():
    graph = opreg.capture(lambda x: captured(accumulate)(*halves_of(x)))(np.arange(6.0))
    [copy] = graph.copies()
    assert "inner graph overlap" in copy.reason


@pytest.mark.parametrize("late", [lambda b: b[4:], lambda b: b.view(np.int32)[9:], lambda b: b[:4]])
def test_a_closed_over_tensor_is_first_used_after_overlapping_writes(late):
    def program(held):
        def fn(x, y):
            view = y[1:]
            accumulate(x, y)
            held[...] += 1
            return view * 1

        return fn

    ours, theirs = np.arange(8.0), np.arange(8.0)
    got = opreg.compile(program(xp.asarray(late(ours))))(ours[:4], ours[2:6])
    np.testing.assert_array_equal(got, program(late(theirs))(theirs[:4], theirs[2:6]))
    np.testing.assert_array_equal(ours, theirs)


def test_a_failed_guard_on_memory_names_the_cure():
    x = np.ones(3)
    graph = opreg.capture(lambda x, y: accumulate(x, y))(x, x.copy())
    with pytest.raises(opreg.GuardError, match=r"overlaps y.*Capture again.*opreg\.compile"):
        graph(x, x)


def test_a_custom_view_has_the_layout_of_its_steps():
    def fn(x):
        evens(x).reshape(-1)[0] = -1  # A copy.
        evens(x[:1]).reshape(-1)[1] = -1  # A view.
        return evens(x).strides

    graph = check(fn, lambda: [np.arange(12.0).reshape(4, 3)])
    assert graph(np.ones((4, 3))) == (48, 8)


def test_the_layout_of_a_custom_result_is_checked_where_its_strides_are_read():
    def fn(x):
        y = sine(x)
        y += 1
        return strided(y, (3,), (16,))

    graph = check(fn, lambda: [np.arange(6.0).reshape(2, 3)])
    assert graph.copies() == []
    with pytest.raises(opreg.RequirementError, match=r"cap::sine .* not in C order.*\.copy\(\)"):
        graph(np.ones((3, 2)).T)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: strided(x[::2], (2, 0), (8, 8)),
        lambda x: strided(strided(x, (2, 4), (8, 8)), (2, 2), (16, 8)),
    ],
)
def test_strided_views_of_strided_views(view):
    check(view, lambda: [np.arange(8.0)])


@pytest.mark.parametrize("dtype", [np.float64, np.int32])
def test_one_of_several_overlapping_windows_is_written(dtype):
    def fn(x):
        first = strided(x, (2, 3), (8, 8))[0].view(dtype)
        inc(first[1:])

    graph = check(fn, lambda: [np.arange(4.0)])
    assert graph.copies() == []
    ours, theirs = np.arange(4.0), np.arange(4.0)
    opreg.decompose(graph)(ours)
    fn(theirs)
    np.testing.assert_array_equal(ours, theirs)


def test_a_gradient_passes_a_write_to_one_window():
    x = opreg.tensor(np.ones(4), requires_grad=True)
    y = x * 1
    strided(y, (2, 3), (8, 8))[0] *= 3
    assert opreg.grad(y.sum(), x)[0].tolist() == [3, 3, 3, 1]


def test_a_scalar_that_is_returned_beside_tensors_stays_one():
    graph = opreg.capture(lambda x, s: s)(xp.ones(2), np.float64(1))
    result = alias = graph(xp.ones(2), np.float64(1))
    alias += 1
    assert result.item() == 1


@pytest.mark.parametrize(("no_grad", "wanted"), [(False, 3), (True, 1)])
def test_a_write_keeps_its_gradient_when_only_a_parameter_needed_one(no_grad, wanted):
    weight = opreg.tensor(2.0, requires_grad=True)

    def fn(x):
        if no_grad:
            with opreg.no_grad():
                x *= 3
        else:
            x *= 3
        return weight * 1

    graph = opreg.capture(opreg.capture(fn)(np.ones(1)))(np.ones(1))
    x = opreg.tensor([1.0], requires_grad=True)
    y = x * 1
    graph(y)
    assert opreg.grad(y.sum(), x)[0].tolist() == [wanted]


def test_a_joint_graph_passes_a_composite_whose_argument_is_written_later():
    def gradient(x):
        x = x.detach()
        x.requires_grad = True
        y, out = x * 1, x * 0
        doubled = OPS.blend(out, y)
        y += 1
        return opreg.grad((doubled + out).sum(), x)[0]

    assert opreg.compile(gradient)(np.ones(2)).tolist() == [3, 3]


def test_a_dynamic_joint_graph_tells_interleaved_arguments_apart():
    def gradient(x):
        x = x.detach()
        x.requires_grad = True
        y = x * 1
        OPS.accumulate(y[::2], y[1::2])
        return opreg.grad(y.sum(), x)[0]

    assert opreg.compile(gradient, dynamic=True)(np.ones(4)).tolist() == [1, 2, 1, 2]


def peak(fn, *args):
    tracemalloc.start()
    try:
        fn(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assign_by_mask(x, out):
    mask = x > 0.5
    out.view(np.int64)[mask] = x[mask]


def write_a_wrapped_array(x, out):
    y = (xp if isinstance(x, opreg.Tensor) else np).asarray(np.ones(x.shape))
    y *= 2
    out[0] = y[0]


def wrap_after_a_temporary(x, out):
    np.concatenate([x, x])
    write_a_wrapped_array(x, out)


def wrap_before_a_write(x, out):
    y = (xp if isinstance(x, opreg.Tensor) else np).asarray(np.ones(1))
    out -= x
    y[:] = x[0, 0, :1]
    return y


THRIFTY = {
    "wrapped, after a temporary": wrap_after_a_temporary,
    "wrapped, before a write": wrap_before_a_write,
    "copyto that casts": lambda x, out: np.copyto(out, x.astype(np.float32), where=x > 0.5),
    "mask": assign_by_mask,
    "wrapped": write_a_wrapped_array,
    "where=": lambda x, out: np.add(x, 1, out=out, where=x > 0.5),
    "reversed operand": lambda x, out: x[::-1] * (x[::-1] + 1),
    "permuted operand": lambda x, out: x.swapaxes(0, 1) * (x.swapaxes(0, 1) + 1),
    "cumsum": lambda x, out: np.cumsum(x, 0, out=out),
    "cumprod": lambda x, out: np.cumprod(x, 1, out=out[::-1]),
    "clip": lambda x, out: np.clip(x, 0.2, 0.8, out=x),
    "sort": lambda x, out: x[1:].sort(),
    "concatenate": lambda x, out: np.concatenate([x[1:], x[:1]], out=out),
    "dot": lambda x, out: np.dot(x[0], x[1], out=out[0]),
    **{
        name: lambda x, out, name=name: getattr(np, name)(x, axis=0, out=out[1])
        for name in ("sum", "prod", "mean", "max", "min")
    },
}


@pytest.mark.parametrize("name", THRIFTY)
def test_a_graph_needs_no_more_memory_than_numpy(name):
    def arguments():
        return np.random.default_rng(0).random((2, 3, 128, 128))

    fn = THRIFTY[name]
    graph = check(fn, lambda: [x.copy() for x in arguments()])
    assert graph.copies() == []
    assert peak(graph, *arguments()) < peak(fn, *arguments()) + 24_000


@pytest.mark.parametrize(
    "result",
    [
        lambda x: np.sort(x[::-1]),
        lambda x: np.cumsum(x[::-1], 0),
        lambda x: np.clip(x.T, 2, 9),
        lambda x: np.concatenate([x[2:], x[:2]]),
        lambda x: np.dot(x, x),
        lambda x: x[None].sum(0).T,
        lambda x: np.broadcast_to(x.T, (2, 4, 4)).mean(0),
        lambda x: np.broadcast_to(x.T, (2, 4, 4)).max(0),
    ],
)
def test_a_result_is_assigned_to_what_it_is_computed_from(result):
    def fn(x):
        x[...] = result(x)

    check(fn, lambda: [np.random.default_rng(0).permutation(16).reshape(4, 4).astype(float)])


def test_a_temporary_is_reused_only_if_the_layout_stays():
    def fn(x, y):
        return OPS.in_memory_order((x + 1) * y)

    base = np.arange(24.0).reshape(2, 3, 4)
    layouts = [base, np.asfortranarray(base), base.swapaxes(0, 1).copy().swapaxes(0, 1)]
    for x in layouts:
        for y in (*layouts, base[::-1], base[0], base[0].T.copy().T, base[:, :1], base[0, 0]):
            np.testing.assert_array_equal(opreg.capture(fn)(x, y)(x, y), fn(x, y))


@pytest.mark.parametrize("x", [opreg.tensor([1.0]), opreg.abstract((1,), float)])
def test_a_built_in_op_refuses_a_missing_axis(x):
    with pytest.raises(opreg.AxisError, match="axis 17"):
        opreg.ops.opreg.roll(x, [1], [17])


def test_ufunc_at_refuses_a_value_with_a_further_axis():
    with pytest.raises(opreg.ShapeError, match="does not fit into 1 axes"):
        np.add.at(xp.zeros(3), [0, 1], np.ones((1, 2)))


def test_an_inner_graph_whose_unused_value_has_an_outer_size_by_another_name():
    with opreg.Library("renamed") as library:
        half = library.define("half(Tensor(a) x) -> Tensor(a)")
        for key in ("CPU", "Abstract"):
            half.impl(key)(lambda x: x[::2])

        def fn(x, y):
            row, total = y[1], x + y
            opreg.capture(lambda: (half(row), None)[1])()()
            return total

        x = np.arange(12.0).reshape(3, 4)
        np.testing.assert_array_equal(opreg.capture(fn, dynamic=True)(x, x)(x, x), x + x)
