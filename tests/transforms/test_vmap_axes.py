"""`vmap` of an op with `axes`: one call, and the values and derivatives of a loop."""

import itertools

import numpy as np
import pytest

import opreg
from opreg import custom_op, vmap

CALLS = []


def noted(name, *arrays):
    assert all(array.flags.c_contiguous for array in arrays)
    CALLS.append(name)


@custom_op("merged::scale(Tensor x, Tensor w) -> Tensor", axes="... [d], [d] -> ... [d]")
def scale(x, w):
    CALLS.append("scale")
    return np.sin(x).cumsum(-1) * w


@custom_op(
    "merged::scale_grad(Tensor g, Tensor x, Tensor w) -> (Tensor, Tensor)",
    axes="... [d], ... [d], [d] -> ... [d], + [d]",
)
def scale_grad(g, x, w):
    CALLS.append("scale_grad")
    of_w = (g * np.sin(x).cumsum(-1)).reshape(-1, len(w)).sum(0)
    return (g * w)[..., ::-1].cumsum(-1)[..., ::-1] * np.cos(x), of_w


@scale.impl("Autograd")
def _(ctx, grad):
    return scale_grad(grad, ctx.inputs.x, ctx.inputs.w)


@custom_op(
    "merged::mix(Tensor q, Tensor[] ks, Tensor? bias) -> (Tensor, Tensor)",
    axes="[s] b h, h [s] b, b -> h b, b [s] h",
)
def mix(q, ks, bias):
    noted("mix", q, *ks)
    y = q.transpose(1, 0, 2) * sum(ks).transpose(2, 1, 0)
    return y.sum(1).T + (0 if bias is None else bias), y.cumsum(1)


@custom_op("merged::turn_(Tensor(a!) x, Tensor table) -> Tensor(a!)", axes="... s [d], s [d] ->")
def turn_(x, table):
    noted("turn_", x)
    x[...] = x[..., ::-1] * table
    return x


@pytest.fixture(autouse=True)
def _no_calls():
    CALLS.clear()


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def calls():
    found, CALLS[:] = CALLS[:], []
    return found


def looped(fn, flags):
    def run(*args):
        count = next(x.shape[0] for x, flag in zip(args, flags, strict=True) if flag)
        rows = [[x[i] if f else x for x, f in zip(args, flags, strict=True)] for i in range(count)]
        return np.stack([fn(*row) for row in rows])

    return run


def pulled(fn, *args):
    y, pull = opreg.vjp(fn, *args)
    return pull(np.cos(np.arange(y.size)).reshape(y.shape))


def assert_close(found, wanted):
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-9)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_one_call_whichever_axis_is_mapped(axis):
    x, w = normal(256, 2, 3), normal(3)
    found = vmap(scale, (axis, None))(np.moveaxis(x, 0, axis), w)
    assert calls() == ["scale"]
    assert_close([found], [looped(scale, (1, 0))(x, w)])


@pytest.mark.parametrize("flags", [f for f in itertools.product((0, 1), repeat=4) if any(f)])
def test_any_operands_may_be_shared(flags):
    def fn(q, k, other, bias):
        y, z = mix(q, [k, other], bias)
        return y.T[:, None] + z + mix(q, [k], None)[0].sum()

    shapes = [(4, 2, 3), (3, 4, 2), (3, 4, 2), (2,)]
    args = [normal(*(5,) * f, *s) + i for i, (s, f) in enumerate(zip(shapes, flags, strict=True))]
    found = vmap(fn, tuple(0 if flag else None for flag in flags))(*args)
    assert calls() == ["mix"] * 2
    assert_close([found], [looped(fn, flags)(*args)])


@pytest.mark.parametrize("tables", [(0, 0), (0, None), (None, 0), (None, None)])
def test_nested_maps_of_an_op_that_writes(tables):
    x = normal(4, 5, 2, 3, 6)
    table = normal(*[n for n, axis in zip((4, 5), tables, strict=True) if axis == 0], 3, 6)
    spread = table.reshape(4 if tables[0] == 0 else 1, 5 if tables[1] == 0 else 1, 1, 3, 6)
    wanted, moved = x[..., ::-1] * spread, x.transpose(1, 2, 0, 3, 4).copy()
    found = vmap(vmap(turn_, (0, tables[1])), (2, tables[0]))(moved, table)
    assert calls() == ["turn_"]
    assert_close([found, moved.transpose(2, 0, 1, 3, 4)], [wanted] * 2)


def test_a_shared_argument_is_not_written():
    x = normal(3, 6)
    with pytest.raises(opreg.UnsupportedError, match="which all elements share"):
        vmap(turn_, (None, 0))(x, normal(5, 3, 6))
    assert_close([x], [normal(3, 6)])


def test_a_loop_where_no_free_axis_serves():
    x, w = normal(4, 2, 3), normal(4, 3)
    assert_close([vmap(scale)(x, w)], [np.sin(x).cumsum(-1) * w[:, None]])
    assert calls() == ["scale"] * 4
    sums = vmap(scale_grad, (0, 0, None))(x, x, w[0])[1]
    assert calls() == ["scale_grad"] * 4
    assert_close([sums], [(x * np.sin(x).cumsum(-1)).sum(1)])


def test_the_order_of_batching():
    with opreg.Library("merged") as library:
        op = library.define("twice(Tensor x) -> Tensor", axes="... -> ...")
        library.impl(op, "CPU")(lambda x: CALLS.append("kernel") or 2 * x)
        library.impl(op, "Composite")(lambda x: CALLS.append("composite") or 2 * x)
        library.impl(op, "Vmap")(lambda ctx, x: 2 * x if ctx.size == 2 else NotImplemented)
        for size, wanted in ((2, []), (3, ["kernel"])):
            assert_close([vmap(op)(np.ones(size))], [np.full(size, 2)])
            assert calls() == wanted
        log = library.define("log(Tensor x) -> ()", axes="... ->")
        library.impl(log, "CPU")(lambda x: CALLS.append(x.item()))
        vmap(log)(np.arange(3))
        assert calls() == [0, 1, 2]


def test_an_empty_batch_calls_nothing():
    x, w = normal(0, 2, 3), normal(3)
    assert vmap(scale, (0, None))(x, w).shape == x.shape
    assert_close(pulled(vmap(scale, (0, None)), x, w), [x, np.zeros(3)])
    assert calls() == []


def test_a_write_through_a_reshape_of_a_result():
    def fn(x):
        y = scale(x, np.ones(3))
        y.reshape(-1)[1] = 7
        return y

    assert_close([vmap(fn)(normal(4, 2, 3))], [looped(fn, [1])(normal(4, 2, 3))])


def test_a_symbolic_batch_is_not_pinned():
    def fn(x, w):
        turned = vmap(lambda x, table: turn_(x.copy(), table))(x, x)
        return turned, *opreg.vjp(vmap(scale, (0, None)), x, w)[1](x)

    graph = opreg.capture(fn)(opreg.abstract(("b", 2, 3), "float64"), normal(3))
    for size in (1, 6):
        x, w = normal(size, 2, 3), normal(3)
        found = graph(x, w)
        assert calls() == ["turn_", "scale", "scale_grad"]
        assert_close(found, [x[..., ::-1] * x, *scale_grad(x, x, w)])
        calls()


def test_the_gradient_of_nested_maps_is_one_call():
    x, w = normal(4, 5, 2, 3), normal(3)
    found = pulled(vmap(vmap(scale, (0, None)), (0, None)), x, w)
    assert calls() == ["scale", "scale_grad"]
    assert_close(found, pulled(scale, x, w))


BACKWARDS = {
    "clips by the norm": lambda dx, dw: (dx / np.linalg.norm(dx), dw),
    "clips the sum": lambda dx, dw: (dx, np.clip(dw, -0.3, 0.3)),
    "reads data": lambda dx, dw: (np.asarray(dx) ** 2, dw if dw.sum() > 0 else None),
}


@pytest.mark.parametrize("name", BACKWARDS)
def test_a_custom_gradient_sees_one_element(name):
    x, w = normal(3, 4, 2, 3), normal(3)
    with opreg.Library("merged") as library:

        @library.impl(scale, "Autograd", override=True)
        def _(ctx, grad):
            return BACKWARDS[name](*scale_grad(grad, ctx.inputs.x, ctx.inputs.w))

        found = pulled(vmap(vmap(scale, (0, None)), (0, None)), x, w)
        assert calls().count("scale") == 1
        assert_close(found, pulled(looped(looped(scale, (1, 0)), (1, 0)), x, w))


@pytest.mark.parametrize("data", [lambda x: x, np.asarray], ids=["traced", "reads data"])
def test_tangents_pass(data):
    x, w, dx = normal(4, 2, 3), normal(3), normal(24).reshape(4, 2, 3)
    with opreg.Library("merged") as library:

        @library.impl(scale, "JVP")
        def _(ctx, dx, dw):
            return (np.cos(ctx.inputs.x) * data(dx)).cumsum(-1) * ctx.inputs.w

        of_map = opreg.jvp(lambda x: vmap(scale, (0, None))(x, w), (x,), (dx,))[1]
        assert calls() == ["scale"]
    wanted = (scale(x + 1e-6 * dx, w) - scale(x - 1e-6 * dx, w)) / 2e-6
    np.testing.assert_allclose(of_map, wanted, atol=1e-6)
