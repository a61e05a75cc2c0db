"""`opcheck` on Vmap and JVP impls: planted faults are caught, and right impls pass."""

import re

import numpy as np
import pytest

import opreg
from tests.backends.devices import Pure, installed
from tests.testing.samples import (
    BF16,
    BINARY,
    UNARY,
    VIEW,
    WRITE,
    assign,
    demand,
    normal,
    only,
    positive,
    softmax,
    then,
)

X, V, ROW = normal(3, 4), normal(5), normal(4)
RNG = np.random.default_rng(1)
AXIS = "(Tensor x, int axis) -> Tensor"
BIAS = "(Tensor x, *, Tensor? bias=None, float scale=1.0) -> Tensor"
LIST = "(Tensor[] xs) -> Tensor"
INDEXED = "(Tensor x, Tensor i) -> Tensor"
AXPY = "(Tensor(a!) y, Tensor x) -> ()"
PAIR = "(Tensor x) -> (Tensor, Tensor)"
COUNTED = "(Tensor x) -> (Tensor, int)"
FLAG = "(Tensor x, bool twice) -> Tensor"


def table(**rows):
    return pytest.mark.parametrize("row", rows.values(), ids=rows)


def fault_of(op, args, kwargs=None, **options):
    with pytest.raises(opreg.OpCheckError) as raised:
        opreg.opcheck(op, args, kwargs, **options)
    (fault,) = raised.value.faults
    assert fault.claim and fault.happened and fault.input and fault.cure
    return fault


def split(args):
    return (args[:-1], args[-1]) if isinstance(args[-1], dict) else (args, None)


def shapes_of(signature, kernel):
    """The transforms need the Abstract impl of a view."""
    return kernel if signature == VIEW else None


def whole(ctx, x, is_batched):
    return x if is_batched else np.broadcast_to(x, (ctx.size, *x.shape))


def biased(x, *, bias, scale):
    return x * scale if bias is None else x * scale + bias


def softmax_jvp(ctx, dx):
    y = ctx.outputs[0]
    return y * (dx - (dx * y).sum(-1, keepdims=True))


def take_vmap(ctx, x, i):
    return np.take_along_axis(whole(ctx, x, ctx.batched.x), whole(ctx, i, ctx.batched.i), 1)


def first_index_vmap(ctx, x, i):
    return whole(ctx, x, ctx.batched.x)[:, i[0] if ctx.batched.i else i]


def bias_vmap(ctx, x, *, bias, scale):
    bias = bias[:, None] if ctx.batched.bias else bias
    return biased(whole(ctx, x, ctx.batched.x), bias=bias, scale=scale)


def segment_sums(x, offsets):
    return np.array([x[offsets[j] : offsets[j + 1]].sum() for j in range(len(offsets) - 1)])


def segment_sums_vmap(ctx, x, offsets):
    """Unlike the kernel, it gives a negative sum for offsets that fall."""
    sums = np.pad(np.cumsum(whole(ctx, x, ctx.batched.x), 1), [(0, 0), (1, 0)])
    return np.diff(np.take_along_axis(sums, whole(ctx, offsets, ctx.batched.offsets), 1))


def bins(x, i):
    return then(np.add.at(out := np.zeros_like(x, shape=8), i, x), out)


# Each row: the schema, the example, the kernel, the impl, and words of the fault.
@table(
    wrong_axis=(UNARY, (V,), np.cumsum, lambda ctx, x: np.cumsum(x, 0), "element 0 the result"),
    mixes_elements=(UNARY, (X,), lambda x: x - x.max(), lambda ctx, x: x - x.max(), "differs"),
    mixes_integers=(
        UNARY,
        (np.arange(6),),
        lambda x: x - x.max(),
        lambda ctx, x: x - x.max(),
        "differs",
    ),
    reverses=(UNARY, (V,), np.sin, lambda ctx, x: np.sin(x)[::-1], "differs"),
    slightly_off=(UNARY, (V,), np.sin, lambda ctx, x: np.sin(x) * (1 + 1e-8), "differs"),
    no_batch=(UNARY, (V,), np.sum, lambda ctx, x: x.sum(), "first axis is not the batch"),
    shape=(UNARY, (V,), np.sum, lambda ctx, x: x.sum(1, keepdims=True), r"float64\[1\]"),
    dtype=(UNARY, (V,), np.sin, lambda ctx, x: np.sin(x).astype("f4"), "float32"),
    count=(PAIR, (V,), lambda x: (x + 1, x + 2), lambda ctx, x: x + 1, "another count"),
    list_length=(
        "(Tensor x) -> Tensor[]",
        (V,),
        lambda x: [x + 1, x + 2],
        lambda ctx, x: [x + 1],
        "the outputs are",
    ),
    raises=(UNARY, (V,), np.sin, lambda ctx, x: 1 / 0, "raised ZeroDivisionError"),
    squeezes=(UNARY, (V,), np.sin, lambda ctx, x: np.sin(x).squeeze(), "a batch of 1 "),
    guesses_by_size=(
        BINARY,
        (V, V),
        np.add,
        lambda ctx, x, y: x + y if len(x) != len(y) or x.ndim == y.ndim else (x.T + y.T).T,
        "a batch of 5 ",
    ),
    ignores_batched=(
        BINARY,
        (V, V),
        np.dot,
        lambda ctx, x, y: np.einsum("bi,bi->b", x, y),
        "for 'x'\n.*read ctx.batched",
    ),
    broadcasts=(BINARY, (X, ROW), np.add, lambda ctx, x, y: x + y, "every tensor"),
    list_item=(LIST, ([V, V],), sum, lambda ctx, xs: np.stack(xs).sum(0), r"for 'xs\[0\]'"),
    axis_unshifted=(AXIS, (X, -1), np.cumsum, lambda ctx, x, axis: np.cumsum(x, axis), "axis=0"),
    negative_axis=(AXIS, (X, 1), np.cumsum, lambda ctx, x, a: np.cumsum(x, a + 1), "axis=-1"),
    flag=(FLAG, (V, False), lambda x, t: x * (1 + t), lambda ctx, x, t: x * 1, "twice=True"),
    keyword=(
        BIAS,
        (X, {"bias": ROW}),
        biased,
        lambda ctx, x, *, bias, scale: bias_vmap(ctx, x, bias=bias, scale=1.0),
        "scale=2.0",
    ),
    absent_optional=(
        BIAS,
        (V, {"bias": V}),
        biased,
        lambda ctx, x, *, bias, scale: x * scale + bias,
        "bias=None",
    ),
    first_indices=(INDEXED, (V, np.array([0, 2])), np.take, first_index_vmap, "differs"),
    first_position=(INDEXED, (V, np.int64(0)), np.take, first_index_vmap, "differs"),
    no_write=(AXPY, (V, V), lambda y, x: assign(y, y + x), lambda ctx, y, x: None, "argument 'y'"),
    write_to_a_copy=(
        WRITE,
        (X,),
        lambda x: assign(x, x * 2),
        lambda ctx, x: assign(x.reshape(-1), x.reshape(-1) * 2),
        "innermost in memory",
    ),
    undeclared_write=(
        UNARY,
        (V,),
        lambda x: x * 2,
        lambda ctx, x: then(assign(x, x * 2), x),
        "wrote argument 'x'",
    ),
    view=(VIEW, (X,), lambda x: x[::-1], lambda ctx, x: x[::-1], "differs"),
    number=(COUNTED, (V,), lambda x: (x + 1, len(x)), lambda ctx, x: (x + 1, len(x)), "result 1"),
    ragged=(UNARY, (V,), lambda x: x[x > 0], lambda ctx, x: x[:, x[0] > 0], "NotImplemented"),
    shape_of_noise=(
        "(Tensor x, Generator rng) -> Tensor",
        (V, RNG),
        lambda x, rng: x + rng.random(x.shape),
        lambda ctx, x, rng: x.sum(1),
        "the outputs are",
    ),
)
def test_a_wrong_vmap_impl(make, row):
    signature, args, kernel, impl, words = row
    op = make(signature, kernel, shapes_of(signature, kernel), Vmap=impl)
    fault = fault_of(op, *split(args))
    assert fault.check == "vmap" and re.search(words, str(fault)), fault


@table(
    rounding=(UNARY, (normal(300, dtype="f4"),), np.sum, lambda ctx, x: np.cumsum(x, 1)[:, -1]),
    bfloat16=(UNARY, (X.astype(BF16),), softmax, lambda ctx, x: ctx.op(x)),
    scalar=(UNARY, (np.float64(2),), np.exp, lambda ctx, x: np.exp(x)),
    no_elements=(UNARY, (normal(0, 3),), np.exp, lambda ctx, x: np.exp(x)),
    big_endian=(UNARY, (V.astype(">f4"),), np.copy, lambda ctx, x: x * 1),
    complex=(UNARY, (V + 1j,), np.fft.fft, lambda ctx, x: np.fft.fft(x)),
    domain=(UNARY, (positive(4),), np.sqrt, lambda ctx, x: np.exp(np.log(x) / 2)),
    rejects=(
        UNARY,
        (X @ X.T + np.eye(3),),
        np.linalg.cholesky,
        lambda ctx, x: np.linalg.cholesky(x),
    ),
    only_c_order=(
        UNARY,
        (X,),
        lambda x: then(demand(x.flags.c_contiguous), x + 1),
        lambda ctx, x: ctx.op(x),
    ),
    axis=(AXIS, (X, 1), np.cumsum, lambda ctx, x, axis: np.cumsum(x, axis + (axis >= 0))),
    keywords=(BIAS, (X, {"bias": ROW}), biased, bias_vmap),
    absent_optional=(BIAS, (X,), biased, bias_vmap),
    lists=(
        "(Tensor?[] xs) -> Tensor[]",
        ([V, None, X],),
        lambda xs: [x * 2 for x in xs if x is not None],
        lambda ctx, xs: [
            whole(ctx, x, flag) * 2
            for x, flag in zip(xs, ctx.batched.xs, strict=True)
            if x is not None
        ],
    ),
    indices=(INDEXED, (V, np.array([4, 0, 2])), np.take, take_vmap),
    offsets=(
        "(Tensor x, Tensor offsets) -> Tensor",
        (V, np.array([0, 2, 5])),
        segment_sums,
        segment_sums_vmap,
    ),
    mask=(BINARY, (V, V > 0), lambda x, y: x * y, lambda ctx, x, y: x * y),
    writes=(AXPY, (V, V), lambda y, x: assign(y, y + x), lambda ctx, y, x: assign(y, y + x)),
    returns_written=(
        "(Tensor(a!) x) -> Tensor(a!)",
        (V,),
        lambda x: np.negative(x, out=x),
        lambda ctx, x: assign(x, -x),
    ),
    view=(VIEW, (X,), lambda x: x[::-1], lambda ctx, x: x[:, ::-1]),
    number=(COUNTED, (V,), lambda x: (x + 1, len(x)), lambda ctx, x: (x + 1, x.shape[1])),
    generator=(
        "(Tensor x, Generator rng) -> Tensor",
        (V, RNG),
        lambda x, rng: x + rng.random(x.shape),
        lambda ctx, x, rng: x + rng.random(x.shape[::-1]).T,
    ),
    empty=(UNARY, (V,), np.empty_like, lambda ctx, x: np.zeros_like(x)),
)
def test_a_right_vmap_impl(make, row):
    signature, args, kernel, impl = row
    report = opreg.opcheck(
        make(signature, kernel, shapes_of(signature, kernel), Vmap=impl), *split(args)
    )
    assert any(line.startswith("the Vmap impl at") for line in report.tried), report


def test_what_a_vmap_impl_declines_is_listed(make):
    op = make(BINARY, np.add, Vmap=lambda ctx, x, y: NotImplemented if ctx.batched.y else x + y)
    report = opreg.opcheck(op, (V, V))
    who = f"the Vmap impl at {op._impl('Vmap').location}"
    assert f"{who} returned NotImplemented with 'x', 'y' batched; 'y' batched" in report.not_tried
    (line,) = (line for line in report.tried if line.startswith(who))
    assert all(f"a batch of {size} for 'x'" in line for size in (2, 5, 1)) and "'y'" not in line


def test_calls_that_the_transforms_refuse_are_no_faults(make):
    dates = np.arange(3).astype("datetime64[D]")
    report = opreg.opcheck(make(UNARY, np.copy, Vmap=lambda ctx, x: x.copy()), (dates,))
    assert re.search("the Vmap impl at .*: UnsupportedError", str(report))


def test_a_view_needs_no_abstract_impl_for_its_tangent_to_be_checked(make):
    with pytest.raises(opreg.OpCheckError, match=r"\[jvp\]"):
        opreg.opcheck(make(VIEW, lambda x: x[::-1], JVP=lambda ctx, dx: dx), (V,))


def test_a_random_effectful_op_has_only_its_shapes_checked(make):
    rng = np.random.default_rng(0)

    def noisy(x):
        return x * rng.random(x.shape)

    def jvp(ctx, dx):
        return dx * ctx.outputs[0] / ctx.inputs.x

    op = make(UNARY, noisy, effectful=True, Vmap=lambda ctx, x: ctx.op(x), JVP=jvp)
    untried = "\n".join(opreg.opcheck(op, (V,)).not_tried)
    assert "the values of the Vmap impl" in untried and "the values of the JVP impl" in untried
    op = make(UNARY, noisy, effectful=True, Vmap=lambda ctx, x: x[:, 1:])
    assert fault_of(op, (V,)).check == "vmap"


def x_of(ctx):
    return ctx.inputs.x


def square_(x):
    x *= x


@table(
    sign=(UNARY, (V,), np.cos, lambda ctx, dx: dx * np.sin(x_of(ctx)), r"element \[0\]"),
    one_percent=(UNARY, (V,), np.exp, lambda ctx, dx: dx * ctx.outputs[0] * 1.01, "the slope"),
    float32=(UNARY, (V.astype("f4"),), only("f4", np.exp), lambda ctx, dx: dx, "the slope"),
    diagonal_only=(UNARY, (X,), softmax, lambda ctx, dx: dx * ctx.outputs[0], "the slope"),
    transposed=(UNARY, (V,), np.cumsum, lambda ctx, dx: np.cumsum(dx[::-1])[::-1], "the slope"),
    only_negatives=(UNARY, (positive(4),), np.abs, lambda ctx, dx: dx, "both signs"),
    not_a_number=(UNARY, (V,), np.exp, lambda ctx, dx: dx * np.nan, "nan"),
    forgets_one=(BINARY, (V, V), np.multiply, lambda ctx, dx, dy: dx * ctx.inputs.y, "from 'y'"),
    one_at_a_time=(
        BINARY,
        (V, V),
        np.add,
        lambda ctx, dx, dy: dx if ctx.needs_grad.x else dy,
        "all arguments at once",
    ),
    list_item=(LIST, ([V, V, V],), sum, lambda ctx, dxs: dxs[0] + dxs[1], r"'xs\[2\]'"),
    keyword=(
        BIAS,
        (V, {"bias": V}),
        biased,
        lambda ctx, dx, db: biased(dx, bias=db, scale=1),
        "=2",
    ),
    absent_optional=(
        BIAS,
        (V, {"bias": V}),
        biased,
        lambda ctx, dx, db: dx * ctx.inputs.scale + db,
        "bias=None",
    ),
    second_result=(PAIR, (V,), lambda x: (x + 1, x * 2), lambda ctx, dx: (dx, dx), "of result 1"),
    written=(WRITE, (V,), square_, lambda ctx, dx: 2 * dx * ctx.outputs[0], "of argument 'x'"),
    view=(VIEW, (V,), lambda x: x[::-1], lambda ctx, dx: dx, "the slope"),
    repeated_index=(
        INDEXED,
        (V, np.array([4, 0, 2, 1, 5])),
        bins,
        lambda ctx, dx, _: then(assign(t := np.zeros_like(dx, shape=8), dx, ctx.inputs.i), t),
        "one index repeated",
    ),
    affine=(UNARY, (V,), lambda x: x + 1, lambda ctx, dx: dx + 1, "linear.*tangents of zero"),
    absolute=(UNARY, (V,), lambda x: x + 1, lambda ctx, dx: abs(dx), "linear.*times -1"),
    clips=(UNARY, (V,), lambda x: x + 1, lambda ctx, dx: np.clip(dx, -99, 99), "linear.*65536"),
    not_additive=(UNARY, (V,), np.median, lambda ctx, dx: np.median(dx), "linear.*a sum of two"),
    raises=(UNARY, (V,), np.sin, lambda ctx, dx: 1 / 0, "raised ZeroDivisionError"),
    shape=(UNARY, (V,), np.sum, lambda ctx, dx: dx, "does not fit"),
    count=(PAIR, (V,), lambda x: (x + 1, x * 2), lambda ctx, dx: dx, "one tangent for each"),
)
def test_a_wrong_jvp_impl(make, row):
    signature, args, kernel, impl, words = row
    fault = fault_of(make(signature, kernel, shapes_of(signature, kernel), JVP=impl), *split(args))
    assert fault.check == "jvp" and re.search(words, str(fault)), fault


@table(
    softmax=(UNARY, (X,), softmax, softmax_jvp),
    float32=(UNARY, (X.astype("f4"),), only("f4", softmax), softmax_jvp),
    float16=(UNARY, (X.astype("f2"),), only("f2", softmax), softmax_jvp),
    rounds_first=(
        UNARY,
        (V.astype("f4"),),
        lambda x: np.exp(x.astype("f4")).astype(x.dtype),
        lambda ctx, dx: dx * ctx.outputs[0],
    ),
    on_a_kink=(UNARY, (np.zeros(4),), np.abs, lambda ctx, dx: dx * np.sign(x_of(ctx))),
    ties=(UNARY, (np.ones(4),), np.max, lambda ctx, dx: dx[np.argmax(x_of(ctx))]),
    steps=(UNARY, (np.arange(4.0),), np.floor, lambda ctx, dx: dx * 0),
    cancels=(
        UNARY,
        (V,),
        lambda x: softmax(x).sum(),
        lambda ctx, dx: (softmax(x_of(ctx)) * (dx - dx @ softmax(x_of(ctx)))).sum(),
    ),
    domain=(UNARY, (positive(4),), np.log, lambda ctx, dx: dx / x_of(ctx)),
    product=(BINARY, (X, ROW), np.matmul, lambda c, dx, dy: dx @ c.inputs.y + x_of(c) @ dy),
    mask=(BINARY, (V, (V > 0) * 1.0), np.multiply, lambda ctx, dx, _: dx * ctx.inputs.y),
    keywords=(
        BIAS,
        (X, {"bias": ROW}),
        biased,
        lambda ctx, dx, db: biased(dx, bias=db, scale=ctx.inputs.scale),
    ),
    lists=(LIST, ([V, V],), sum, lambda ctx, dxs: sum(dxs)),
    indices=(INDEXED, (V, np.array([4, 0, 2, 1, 5])), bins, lambda c, dx, _: bins(dx, c.inputs.i)),
    written=(WRITE, (V,), square_, lambda ctx, dx: 2 * dx * x_of(ctx)),
    view=(VIEW, (V,), lambda x: x[::-1], lambda ctx, dx: dx[::-1]),
    number=(COUNTED, (V,), lambda x: (x * 2, len(x)), lambda ctx, dx: (dx * 2, None)),
    dropout=(
        "(Tensor x, Generator rng) -> (Tensor, Tensor)",
        (V, RNG),
        lambda x, rng: (x * (mask := rng.random(x.shape) > 0.5), mask),
        lambda ctx, dx: (dx * ctx.outputs[1], None),
    ),
)
def test_a_right_jvp_impl(make, row):
    signature, args, kernel, impl = row
    report = opreg.opcheck(
        make(signature, kernel, shapes_of(signature, kernel), JVP=impl), *split(args)
    )
    assert any("against finite differences" in line for line in report.tried), report
    assert "reverse mode: the op's JVP impl serves forward mode only" in report.not_tried
    assert "no Autograd impl" not in str(report)


def same(ctx, derivative):
    return derivative


def test_a_straight_through_op_with_both_impls_skips_only_its_gradient(make):
    op = make(UNARY, np.rint, backward=same, JVP=same)
    assert "against the backward" in str(opreg.opcheck(op, (V,), skip=["gradient"]))
    with pytest.raises(opreg.OpCheckError) as raised:
        opreg.opcheck(op, (V,))
    assert [fault.check for fault in raised.value.faults] == ["gradient", "jvp"]
    assert all('"gradient"' in fault.cure for fault in raised.value.faults)


@pytest.mark.parametrize("factor", [0, -1, 1.01])
def test_a_jvp_impl_must_agree_with_a_custom_gradient(make, factor):
    op = make(UNARY, np.rint, backward=same, JVP=lambda ctx, dx: dx * factor)
    fault = fault_of(op, (V,), skip=["gradient"])
    assert fault.check == "jvp" and "with the backward at" in fault.claim


def test_only_the_wrong_one_of_two_derivatives_is_blamed(make):
    def twice(ctx, derivative):
        return derivative * 2

    assert (
        fault_of(make(UNARY, lambda x: x * 2, backward=same, JVP=twice), (V,)).check == "gradient"
    )
    assert fault_of(make(UNARY, lambda x: x * 2, backward=twice, JVP=same), (V,)).check == "jvp"


@table(clips=lambda ctx, g: np.clip(g, -0.1, 0.1), normalises=lambda ctx, g: g / np.linalg.norm(g))
def test_a_backward_that_is_not_linear(make, row):
    report = opreg.opcheck(make(UNARY, np.copy, backward=row), (V,), skip=["gradient"])
    assert "forward mode: jvp refuses the op" in str(report)
    assert "cannot be transposed, as it passes them through" in str(report)
    report = opreg.opcheck(make(UNARY, np.copy, backward=row, JVP=same), (V,), skip=["gradient"])
    assert "tangents from 'x' against" in str(report) and "refuses" not in str(report)
    op = make(UNARY, np.copy, backward=row, JVP=lambda ctx, dx: dx * 2)
    assert fault_of(op, (V,), skip=["gradient"]).check == "jvp"


def test_a_backward_that_is_linear_needs_no_word_on_forward_mode(make):
    assert "forward mode" not in str(opreg.opcheck(make(UNARY, np.copy, backward=same), (V,)))


def test_a_jvp_impl_may_refuse(make):
    def refuse(ctx, dx):
        raise NotImplementedError("not yet")

    report = opreg.opcheck(make(UNARY, np.copy, JVP=refuse), (V,))
    assert any(line.endswith("NotImplementedError: not yet") for line in report.not_tried)


def test_each_check_is_skipped_by_its_name(make):
    op = make(UNARY, np.sin, JVP=same, Vmap=lambda ctx, x: x + 1)
    assert fault_of(op, (V,), skip=["jvp"]).check == "vmap"
    assert fault_of(op, (V,), skip=["vmap", "gradient"]).check == "jvp"
    assert opreg.opcheck(op, (V,), skip=["jvp", "vmap"]).skipped == ("jvp", "vmap")


def test_an_op_with_only_a_device_kernel(make):
    with installed(Pure()) as backend:
        x, kernel = opreg.tensor(V, device="pure"), backend.kernel(np.exp)
        impls = {"JVP": lambda ctx, dx: dx * ctx.outputs[0], "Vmap": lambda ctx, x: ctx.op(x)}
        report = str(opreg.opcheck(make(UNARY, pure=kernel, **impls), (x,)))
        assert "against finite differences" in report and "a batch of 5" in report
        assert fault_of(make(UNARY, pure=kernel, JVP=same), (x,)).check == "jvp"
        assert fault_of(make(UNARY, pure=kernel, Vmap=same), (x,)).check == "vmap"
