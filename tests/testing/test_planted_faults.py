"""Each kind of fault, planted in several ways. Each must be caught, alone, with its message."""

import functools
import itertools
import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import opreg
from tests.backends.cupy_stand_in import as_cupy
from tests.backends.devices import Pure, Thrifty, installed
from tests.testing.samples import (
    BF16,
    BINARY,
    UNARY,
    VIEW,
    WRITE,
    assign,
    like,
    normal,
    positive,
    shaped,
    some,
    then,
)

X, V = normal(3, 4), normal(8)
RECORD = np.dtype([("a", "i1"), ("b", "f8", 2)], align=True)


def caught(op, args, check, *words, schema=None, also=()):
    with pytest.raises(opreg.OpCheckError) as raised:
        opreg.opcheck(op, args)
    faults, text = raised.value.faults, str(raised.value)
    assert {fault.check for fault in faults} - set(also) == {check}, text
    for pattern in words:
        assert re.search(pattern, text), text
    if schema is not None:
        assert f"corrected schema: {op.name}{schema}\n" in text + "\n"
    return text


def table(**rows):
    return pytest.mark.parametrize("row", rows.values(), ids=rows)


def test_a_whole_message(make):
    op = make(UNARY, lambda x: then(assign(x, x[1] + 0.005, 1), x * 2), like)
    where = op._impl("CPU").location
    assert caught(op, (np.full(3, 1000, np.float32),), "writes") == (
        f"{op.name} fails opcheck, with 1 fault.\n"
        f"  {op.name}(Tensor x) -> Tensor\n"
        "  [writes] the schema says that argument 'x' is not written, but the CPU kernel at "
        f"{where} changed 1 of 3 elements, first at [1], from 1000.0 to 1000.005.\n"
        "    input: the example (x=float32[3])\n"
        "    cure: declare the write, or let the kernel work on a copy.\n"
        f"    corrected schema: {op.name}(Tensor(a!) x) -> Tensor"
    )


@table(
    one_bit=(lambda x: assign(x, np.nextafter(x[-1, -1], 9), (-1, -1)), X, "the example"),
    sign_of_zero=(lambda x: np.negative(x, out=x), np.zeros(3), "from 0.0 to -0.0"),
    bfloat16=(lambda x: assign(x, x * 2), normal(5, dtype=BF16), "bfloat16"),
    one_field=(lambda x: assign(x["b"], 7, (1, 1)), np.zeros(3, RECORD), "1 of 3"),
    only_negatives=(lambda x: np.maximum(x, 0, out=x), positive(5), "both signs"),
    only_large=(lambda x: np.clip(x, -100, 100, out=x), V, "large values"),
    only_nan=(lambda x: np.nan_to_num(x, copy=False), V, "NaN"),
    only_unsorted=(lambda x: x.sort(), np.arange(5.0), "large values"),
    only_odd=(lambda x: len(x) % 2 and assign(x, 7, -1), V, "size 8 as 9"),
    only_strided=(lambda x: x.flags.c_contiguous or assign(x, 1), X, "transposed"),
    its_shape=(lambda x: x.resize((x.size,), refcheck=False), X, r"its shape, from \(3, 4\)"),
)
def test_an_undeclared_write(make, row):
    write, x, words = row
    op = make("(Tensor x) -> int", lambda x: then(write(x), 0))
    caught(op, (x,), "writes", "'x' is not written", words, schema="(Tensor(a!) x) -> int")


def test_an_undeclared_write_to_a_list_an_optional_or_under_a_flag(make):
    op = make(
        "(Tensor(a!) out, Tensor[] xs) -> ()", lambda out, xs: (xs[1].fill(0), out.fill(1))[0]
    )
    caught(
        op,
        (V, [V + 1, V + 2]),
        "writes",
        r"'xs\[1\]'",
        schema="(Tensor(a!) out, Tensor(b!)[] xs) -> ()",
    )
    op = make("(Tensor x, Tensor? y=None) -> Tensor", lambda x, y: then(y.fill(0), x + 1))
    caught(op, (V, V + 1), "writes", schema="(Tensor x, Tensor(a!)? y=None) -> Tensor")
    op = make(
        "(Tensor x, bool fast=False) -> Tensor", lambda x, fast: then(fast and x.fill(0), x * 0)
    )
    caught(op, (V,), "writes", "input: fast=True")


def test_an_undeclared_write_hidden_by_an_overlap_or_in_a_composite(make):
    op = make("(Tensor(a!) out, Tensor x) -> ()", lambda out, x: then(x.fill(0), out.fill(1)))
    caught(op, (V, V), "writes", "'x' is not written", "C-ordered copies")
    op = make(UNARY, Composite=lambda x: then(assign(x, 0, 0), x * 2))
    caught(op, (V,), "writes", "the Composite at .* changed", also=["gradient"])


@table(
    rebinds=lambda x: then(x + 1, None),
    writes_a_copy=lambda x: x.astype(float).fill(1),
    writes_a_gather=lambda x: x[[0, 1]].fill(1),
    does_nothing=lambda x: None,
)
def test_a_declared_write_that_never_happens(make, row):
    caught(
        make(WRITE, row),
        (V,),
        "writes",
        "'x' is written",
        "never happens",
        schema="(Tensor x) -> ()",
    )


def test_one_of_two_declared_writes_never_happens(make):
    op = make("(Tensor(a!) x, Tensor(b!) y) -> Tensor(b!)", lambda x, y: then(x.fill(0), y))
    caught(
        op,
        (V, V + 1),
        "writes",
        "'y' is written",
        schema="(Tensor(a!) x, Tensor(b) y) -> Tensor(b)",
    )


@table(
    itself=(lambda x: x, "it is argument 'x'"),
    a_slice=(lambda x: x[1:], "shares memory with argument 'x'"),
    when_contiguous=(lambda x: x.reshape(-1), "shares memory"),
    when_even=(lambda x: (x if len(x) % 2 == 0 else np.pad(x, 1))[: len(x) // 2], "size 3 as 4"),
    when_transposed=(np.asfortranarray, "it is argument"),
    when_positive=(lambda x: x if (x > 0).all() else np.abs(x), "positive values"),
)
def test_an_undeclared_alias(make, row):
    op = make(UNARY, lambda x: row[0](x))
    caught(op, (X,), "aliases", "the result is fresh", row[1], schema=VIEW)


def test_other_undeclared_aliases(make):
    op = make("(Tensor x) -> (Tensor, Tensor)", lambda x: (y := x + 1, y[::-1]))
    caught(op, (V,), "aliases", "result 1 is fresh", "shares memory with result 0")
    op = make("(Tensor x) -> Tensor[]", lambda x: [x + 1, x[:2]])
    caught(op, (V,), "aliases", r"the result\[1\]", schema="(Tensor(a) x) -> Tensor(a)[]")
    op = make("(Tensor(a) x, Tensor y) -> Tensor(a)", lambda x, y: y[:1])
    caught(
        op,
        (V, V + 1),
        "aliases",
        "a view of 'x'",
        "argument 'y'",
        schema="(Tensor x, Tensor(b) y) -> Tensor(b)",
    )
    caught(make(UNARY, Composite=lambda x: x[::2]), (V,), "aliases", "Composite", schema=VIEW)


def test_one_schema_mends_a_write_and_an_alias(make):
    op = make(UNARY, lambda x: np.add(x, 1, out=x), like)
    caught(
        op, (V,), "writes", "with 2 faults", schema="(Tensor(a!) x) -> Tensor(a!)", also=["aliases"]
    )


@table(
    always=(lambda x: x[1:].copy(), lambda x: x[1:], "the example"),
    unlike_reshape=(lambda x: x.ravel(), lambda x: x.reshape(-1), "strided"),
    with_no_abstract=(lambda x: x.copy(), None, "on every input"),
    with_a_fresh_abstract=(lambda x: x[[0, 1]], lambda x: shaped(x, 2, x.shape[1]), "every input"),
    when_strided=(lambda x: np.ascontiguousarray(x)[1:], lambda x: x[1:], "transposed"),
)
def test_a_declared_alias_that_is_a_copy(make, row):
    caught(
        make(VIEW, *row[:2]),
        (X,),
        "aliases",
        "is a view of 'x'",
        "returned a copy",
        row[2],
        schema=UNARY,
    )


def test_a_returned_written_argument_that_is_a_copy(make):
    op = make("(Tensor(a!) x) -> Tensor(a!)", lambda x: then(x.fill(1), x.copy()))
    caught(op, (V,), "results", "must be the written argument 'x' itself")


@table(
    shape=(
        lambda x: x.T.copy(),
        like,
        X,
        r"float64\[3, 4\] for the result.* float64\[4, 3\], another shape",
    ),
    rank=(lambda x: x.sum(), lambda x: shaped(x, 1), X, r"float64\[1\].* float64\[\]"),
    dtype=(lambda x: x > 0, like, X, r"bool\[3, 4\], another dtype"),
    constant_size=(lambda x: x + 1, lambda x: shaped(x, 3, 4), X, "input: size 3 as 4"),
    even_size=(lambda x: x[::2] + 1, lambda x: shaped(x, x.shape[0] // 2), V, "size 8 as 9"),
    twice_as_square=(lambda x: np.tile(x, 2), lambda x: shaped(x, x.size**2), V[:2], "size 2 as 3"),
    small_size=(lambda x: x[:16] + 1, like, V, "size 8 as 67"),
    size_one=(lambda x: np.squeeze(x) + 1, like, X, "size 3 as 1"),
    square=(lambda x: x.T + 1, like, normal(3, 3), "axis 0 of 'x' as 4"),
    data=(lambda x: x[x > 0], like, positive(5), "use opreg.dynamic_size"),
    raises=(lambda x: x + 1, lambda x: x.shaep, V, "raised: AttributeError"),
    above_its_bound=(
        lambda x: x[x > 0],
        lambda x: some(x, 0, 2),
        positive(3),
        "at most 2.* made it 3",
    ),
    above_on_other_data=(
        lambda x: x[x > 0],
        lambda x: some(x, 0, x.size - 1),
        V,
        "at most .*bounds",
    ),
    below_its_bound=(lambda x: x[x > 0], lambda x: some(x, 1), V, "at least 1.* made it 0"),
    above_for_a_mask=(np.flatnonzero, lambda x: some(x, 0, x.size - 1, np.int64), V > 0, "at most"),
    above_for_integers=(
        lambda x: np.unique(x),
        lambda x: some(x, 0, x.size - 1),
        np.array([5, 5, 90]),
        "at most",
    ),
)
def test_a_wrong_abstract_impl(make, row):
    op = make(UNARY, lambda x: row[0](x), row[1])
    caught(op, (row[2],), "abstract", "the Abstract impl at .*py:", row[3])


@table(
    of_a_list=(
        "Tensor[]",
        lambda x: [x + 1, x + 2],
        lambda x: [like(x)],
        "1 item .* 2 items, another count",
    ),
    at_one_size=("Tensor[]", lambda x: list(x + 1), lambda x: [x[0] + 1] * 3, "3 items .* 4 items"),
    of_returns=("(Tensor, Tensor)", lambda x: (x + 1, x + 2), like, "another count"),
    of_an_optional=("Tensor?", lambda x: None, like, "returned None"),
    a_number=("int", lambda x: x.size, lambda x: 12, "gives 12 .* returned 20"),
    a_bounded_number=(
        "SymInt",
        lambda x: x.size,
        lambda x: opreg.dynamic_size(0, 12),
        "at most 12",
    ),
    one_size_for_two=(
        "(Tensor, Tensor)",
        lambda x: (x[x > 0], x[x < 1]),
        lambda x: (y := some(x), like(y)),
        "result 1",
    ),
)
def test_a_wrong_count_or_value(make, row):
    caught(make(f"(Tensor x) -> {row[0]}", row[1], row[2]), (X,), "abstract", row[3])


def test_a_kernel_that_returns_the_wrong_count(make):
    op = make("(Tensor x) -> (Tensor, Tensor)", lambda x: (x + 1, x + 2)[: len(x)])
    caught(op, (V,), "results", "must return a tuple of 2 results", "size 8 as 1")


@table(
    offset=(lambda x: x[1:], lambda x: x[:-1], X, "at byte 0 .* at byte 32"),
    direction=(lambda x: x[::-1], lambda x: x[...], X, r"strides \(32, 8\).* strides \(-32, 8\)"),
    transpose=(lambda x: x.T, lambda x: x.reshape(x.shape[::-1]), X, "strides"),
    at_one_size=(lambda x: x[-1], lambda x: x[1], X[:2], "size 2 as 3"),
    no_view=(lambda x: x[...], like, X, "gives a new array .* a view of 'x'"),
)
def test_an_abstract_impl_with_the_wrong_view(make, row):
    caught(make(VIEW, *row[:2]), (row[2],), "abstract", "the very view", row[3])


def x_of(ctx):
    return ctx.inputs.x


@table(
    sign=(np.cos, lambda ctx, g: g * np.sin(x_of(ctx)), V),
    by_a_thousandth=(np.sin, lambda ctx, g: 1.001 * g * np.cos(x_of(ctx)), V),
    in_float32=(np.sin, lambda ctx, g: 1.01 * g * np.cos(x_of(ctx)), V.astype("f4")),
    in_float16=(np.sin, lambda ctx, g: 1.05 * g * np.cos(x_of(ctx)), V.astype("f2")),
    in_bfloat16=(np.square, lambda ctx, g: g * x_of(ctx), V.astype(BF16)),
    float32_kernel=(
        lambda x: np.sin(x).astype("f4"),
        lambda ctx, g: 1.05 * g * np.cos(x_of(ctx)),
        V.astype("f4"),
    ),
    float16_kernel=(
        lambda x: np.square(x).astype("f2"),
        lambda ctx, g: g * x_of(ctx),
        V.astype("f2"),
    ),
    ignores_grad=(np.sin, lambda ctx, g: np.cos(x_of(ctx)), V),
    right_at_ones=(np.square, lambda ctx, g: 2 * g, np.ones(4)),
    right_at_zeros=(np.sin, lambda ctx, g: g, np.zeros(4)),
    right_if_positive=(np.abs, lambda ctx, g: g, positive(4)),
    non_smooth=(lambda x: np.maximum(x, 0), lambda ctx, g: g * (x_of(ctx) < 0), np.arange(-2.0, 3)),
    one_element=(lambda x: x * 2, lambda ctx, g: then(assign(y := g * 2, 0, 500), y), normal(1000)),
    not_reversed=(lambda x: x[::-1] * 1, lambda ctx, g: g, V),
    not_transposed=(lambda x: x.T * 1, lambda ctx, g: g, normal(3, 3)),
    none=(np.sin, lambda ctx, g: None, V),
    nan=(np.sin, lambda ctx, g: g * np.nan, V),
    right_at_one_size=(np.mean, lambda ctx, g: np.ones_like(x_of(ctx)) * g / 8, V),
    straight_through=(np.rint, lambda ctx, g: g, V * 3),
    straight_through_float32=(lambda x: np.rint(x * 16) / 16, lambda ctx, g: g, V.astype("f4")),
    straight_through_float16=(np.rint, lambda ctx, g: g, (V * 3).astype("f2")),
    tiny=(lambda x: x * 1e-12, lambda ctx, g: g * 2e-12, V),
    far_from_zero=(lambda x: x * x, lambda ctx, g: g * x_of(ctx), V + 1e6),
    zero_d=(np.exp, lambda ctx, g: g, np.array(0.7)),
)
def test_a_wrong_gradient(make, row):
    op = make(UNARY, lambda x: row[0](x), backward=row[1])
    caught(op, (row[2],), "gradient", "gradient for argument 'x'", "where finite differences give")
    assert opreg.opcheck(op, (row[2],), skip=["gradient"]).skipped == ("gradient",)


def test_other_wrong_gradients(make):
    op = make(BINARY, lambda x, y: x * y, backward=lambda ctx, g: (g * ctx.inputs.y,) * 2)
    assert "argument 'x'" not in caught(op, (V, V + 1), "gradient", "argument 'y'")
    op = make(WRITE, lambda x: assign(x, x * 3), backward=lambda ctx, g: g * 2)
    caught(op, (V,), "gradient", "argument 'x'")
    op = make("(Tensor[] xs) -> Tensor", lambda xs: xs[0] - xs[1], backward=lambda ctx, g: [g, g])
    caught(op, ([V, V * 2],), "gradient", r"argument 'xs\[1\]'")
    op = make(
        "(Tensor x) -> (Tensor, Tensor)", lambda x: (x * 2, x * 3), backward=lambda ctx, a, b: a * 2
    )
    caught(op, (V,), "gradient", "argument 'x'")
    op = make(UNARY, lambda x: x.sum(0), backward=lambda ctx, g: g)
    caught(op, (X,), "gradient", r"returned float64\[4\] for argument 'x'")
    op = make(
        BINARY, lambda x, y: x + y, backward=lambda ctx, g: (g, g if ctx.needs_grad.x else None)
    )
    caught(op, (V, V + 1), "gradient", "argument 'y'", "ctx.needs_grad")


@table(
    an_argument=(UNARY, lambda x: np.sin(x), lambda ctx, g: g * np.cos(x_of(ctx)), [], "'x'"),
    an_output=(UNARY, lambda x: np.exp(x), lambda ctx, g: g * ctx.outputs[0], ["x"], "0"),
    an_old_value=(WRITE, lambda x: assign(x, x * x), lambda ctx, g: 2 * g * x_of(ctx), None, "'x'"),
)
def test_saves_lacks_what_the_backward_reads(make, row):
    op = make(row[0], row[1], backward=row[2], saves=row[3])
    caught(op, (V,), "saves", "reads the data of", f"add {row[4]} to `saves`")
    with pytest.raises(opreg.OpCheckError, match="saves"):
        opreg.opcheck(op, (V,), skip=["gradient"])


def as_if_contiguous(x):
    return as_strided(x, (x.size,), (x.itemsize,)).reshape(x.shape)


@table(
    ignores_strides=(lambda x: as_if_contiguous(x) * 2, V, "strided"),
    memory_order=(lambda x: x.ravel("K").reshape(x.shape) * 2, X, "transposed"),
    on_ones=(lambda x: x.ravel("K").reshape(x.shape) * 2, np.ones((2, 3)), "transposed"),
    on_one_row=(lambda x: x.ravel("K").reshape(x.shape) * 2, normal(1, 4), "transposed"),
    on_integers=(
        lambda x: x.ravel("K").reshape(x.shape) * 2,
        np.arange(6).reshape(2, 3),
        "transposed",
    ),
    on_float16=(lambda x: as_if_contiguous(x) * 2, X.astype("f2"), "transposed"),
    only_the_last_stride=(
        lambda x: x * 2 if x.strides[-1] != 8 else as_if_contiguous(x) * 2,
        X,
        "offset",
    ),
    absolute_stride=(lambda x: as_strided(x, x.shape, np.abs(x.strides)) * 2, V, "reversed"),
    strided_example=(lambda x: as_if_contiguous(x) * 2, X.T, "transposed"),
)
def test_a_kernel_that_is_wrong_on_strided_input(make, row):
    op = make(UNARY, row[0], like)
    caught(
        op,
        (row[1],),
        "layouts",
        "must not depend on the layout",
        "contiguous=True",
        f"input: .*{row[2]}",
    )


def test_other_layout_faults(make):
    op = make(WRITE, lambda x: x.reshape(-1).fill(1))
    caught(op, (X,), "layouts", "argument 'x' differs in 12 of 12", "transposed")
    op = make(BINARY, lambda x, y: x.ravel("K") @ y.ravel("K"))
    caught(op, (X, X + 1), "layouts", "'x' transposed")
    op = make(WRITE, lambda x: as_if_contiguous(x).fill(1))
    caught(op, (V,), "overrun", "wrote outside those of 'x'", also=["layouts"])


@table(
    formula=(np.sin, np.cos, V, "the example"),
    slightly=(np.sin, lambda x: np.sin(x) * 1.0001, V.astype("f4"), "8 of 8 elements"),
    very_slightly=(np.sin, lambda x: np.sin(x) + 1e-7, V, "8 of 8 elements"),
    float16=(np.sin, lambda x: np.sin(x) * 1.05, V.astype("f2"), "differs"),
    bfloat16=(np.square, lambda x: x * x + x, V.astype(BF16), "differs"),
    on_ones=(np.square, lambda x: x * 1, np.ones(3), "other values"),
    on_negatives=(np.abs, lambda x: x * 1, positive(4), "both signs"),
    integers=(lambda x: x // 2, lambda x: (x + 1) // 2, np.arange(5), "2 of 5 elements"),
    large_integers=(lambda x: x + 1, lambda x: x + 2, np.array([2**62]), "1 of 1"),
    at_one_size=(lambda x: x.mean(), lambda x: x.sum() / 8, V, "size 8 as 9"),
    shape=(lambda x: x.sum(0), lambda x: x.sum(0, keepdims=True), X, r"float64\[1, 4\]"),
    dtype=(lambda x: x * 2, lambda x: (x * 2).astype("f4"), X, r"float32\[3, 4\]"),
    nan=(
        lambda x: np.fmax(x, 0),
        lambda x: np.maximum(x, 0),
        np.array([np.nan, 1]),
        "nan against 0",
    ),
    raises=(np.sin, lambda x: x @ x, X, "raised ShapeError"),
)
def test_a_composite_that_disagrees(make, row):
    op = make(UNARY, lambda x: row[0](x), Composite=lambda x: row[1](x))
    words = "the Composite must agree with the CPU kernel", row[3]
    caught(op, (row[2],), "composite", *words, also=["gradient", "abstract"])


def test_a_composite_that_writes_other_values(make):
    op = make(WRITE, lambda x: assign(x, x + 1), Composite=lambda x: assign(x, x + 2))
    caught(op, (V,), "composite", "argument 'x' differs")


def test_a_second_device_that_disagrees(make):
    with installed(Pure()) as backend:
        op = make(UNARY, np.sin, like, pure=backend.kernel(np.cos))
        caught(
            op, (V,), "devices", "each device must agree with the CPU kernel", "the pure kernel at"
        )
        op = make(
            UNARY,
            np.sin,
            like,
            pure=backend.kernel(lambda x: np.where(np.arange(len(x)) < 32, np.sin(x), 0)),
        )
        caught(op, (V,), "devices", "size 8 as 67")
        op = make(UNARY, np.sin, like, pure=backend.kernel(lambda x: np.sin(x).astype("f4")))
        caught(
            op,
            (opreg.tensor(V, device="pure"),),
            "abstract",
            "pure kernel .* another dtype",
            also=["devices"],
        )


def test_a_second_device_that_breaks_the_schema(make):
    with installed(Thrifty()) as backend:
        op = make(
            UNARY,
            np.sin,
            thrifty=backend.kernel(lambda x: then(y := np.sin(x), then(x.fill(0), y))),
        )
        caught(op, (V,), "writes", "the thrifty kernel at .* changed")
        caught(make(UNARY, np.copy, thrifty=lambda x: x), (V,), "aliases", "thrifty kernel")
        op = make(UNARY, lambda x: np.sin(x), thrifty=backend.kernel(blocks_of_four))
        caught(op, (V,), "unwritten", "thrifty kernel", also=["devices"])


def test_a_cuda_kernel_that_is_wrong_on_strided_input(make):
    with as_cupy():
        op = make(
            UNARY,
            lambda x: x * 2,
            like,
            CUDA=lambda x: np.multiply(x, 2 if x.flags.c_contiguous else 3),
        )
        caught(op, (X,), "layouts", "the CUDA kernel at")


@table(
    odd=(lambda x: len(x) % 2, V, "size 8 as 9"),
    a_multiple=(lambda x: x.shape[-1] % 48 == 0, X, "as 48"),
    large=(lambda x: x.size > 30_000, V, "as 30001"),
    a_dtype=(lambda x: x.dtype == np.float16, V, "in float16"),
    a_dtype_and_a_size=(
        lambda x: x.dtype == np.int32 and len(x) == 100,
        V * 50,
        "in int32, size 8 as 100",
    ),
    a_rank=(lambda x: x.ndim == 3, X, "an axis more"),
    a_layout=(lambda x: not x.flags.c_contiguous, X, "transposed"),
    the_example=(lambda x: len(x) % 2 == 0, V, "the example"),
)
def test_a_variant_that_disagrees(make, row):
    op = make(UNARY, lambda x: x * 2, like, variants=[(row[0], lambda x: x * 3)])
    check = "layouts" if row[2] == "transposed" else "variants"
    caught(op, (row[1],), check, "CPU kernel with `when` at", f"input: .*{row[2]}")


def test_a_variant_for_other_plain_values_and_a_plain_kernel_that_the_example_misses(make):
    variant = (lambda x, n, mode: mode == "fast" and n == 2), lambda x, n, mode: x + n
    op = make("(Tensor x, int n, str mode) -> Tensor", lambda x, n, mode: x * n, variants=[variant])
    caught(op, (V, 2, "exact"), "variants", "mode='fast'")
    op = make(
        UNARY,
        lambda x: np.add(x, 1, out=x) * 1,
        variants=[(lambda x: x.size < 5000, lambda x: x + 1)],
    )
    caught(op, (V,), "writes", "size 8 as 5000")


def stateful(step):
    state = {"calls": 0, "last": 0.0}

    def kernel(x):
        state["calls"] += 1
        return step(x, state)

    return kernel


def remembering(x, state):
    state["last"] = max(state["last"], np.nanmax(x, initial=0))
    return x / state["last"]


@table(
    counter=lambda x, state: x + state["calls"],
    tiny_counter=lambda x, state: x + 1e-9 * state["calls"],
    toggle=lambda x, state: x * (state["calls"] % 2 + 1),
    first_call=lambda x, state: x * (1 + (state["calls"] == 1)),
    every_tenth=lambda x, state: x * (1 + (state["calls"] % 10 == 0)),
    after_a_while=lambda x, state: x * (1 + (state["calls"] > 20)),
    random=lambda x, state: x + np.random.default_rng().random(x.shape),
    dropout=lambda x, state: x * (np.random.default_rng().random(x.shape) > 0.1),
    running_maximum=remembering,
    its_size=lambda x, state: np.zeros(state["calls"] % 3),
)
def test_hidden_state(make, row):
    caught(make(UNARY, stateful(row)), (V,), "state", "not marked effectful", "effectful=True")
    opreg.opcheck(make(UNARY, stateful(row), effectful=True), (V,))


def test_hidden_state_in_a_number_a_written_argument_or_a_plain_one(make):
    ticks = itertools.count()
    caught(make("() -> int", lambda: next(ticks)), (), "state", "no arguments")
    caught(make(WRITE, lambda x: x.fill(next(ticks))), (V,), "state", "argument 'x' differs")
    log = []
    op = make("(Tensor x, Any log) -> Tensor", lambda x, log: then(log.append(1), x + 1))
    caught(op, (V, log), "state", "changed argument 'log', which is no tensor")
    assert log == []


def taking_turns(count):
    pools = itertools.cycle(np.empty((count, 999)))
    return lambda shape: next(pools)[: shape[0]]


@table(by_shape=functools.cache(np.empty), part_of_a_pool=taking_turns(1), ring=taking_turns(3))
def test_a_reused_buffer(make, row):
    op = make(UNARY, lambda x: np.add(x, 1, out=row(x.shape)), like)
    caught(op, (V,), "reuse", "the same buffer as in an earlier call")


def test_a_cached_constant_is_a_reused_buffer(make):
    caught(make("(int n) -> Tensor", functools.cache(lambda n: np.eye(n))), (3,), "reuse")


def blocks_of_four(x):
    out, end = np.empty_like(x), len(x) // 4 * 4
    out[:end] = np.sin(x[:end])
    return out


def filling(key, dtype=None):
    return lambda x: then(assign(out := np.empty_like(x, dtype), 1, key(x)), out)


@table(
    the_last=(filling(lambda x: slice(-1)), V, r"1 of 8 elements, first at \[7\], unwritten"),
    a_tail=(blocks_of_four, V, "size 8 as 9"),
    a_column=(filling(lambda x: (..., slice(1, None))), X, "3 of 12 elements"),
    booleans=(filling(lambda x: slice(1, None), bool), V, "1 of 8"),
    bytes=(filling(lambda x: slice(1, None), np.uint8), V, "1 of 8"),
    bfloat16=(filling(lambda x: slice(1, None), BF16), V, "1 of 8"),
    large=(filling(lambda x: slice(-1)), normal(40_000), "1 of 40000"),
    by_data=(filling(lambda x: x > 0), positive(6), "both signs"),
    at_zero=(
        lambda x: np.divide(1, x, out=np.empty_like(x), where=x != 0),
        V,
        "every element.*\n.*zeros",
    ),
    accumulates=(
        lambda x: np.add(out := np.empty_like(x), x, out=out),
        V,
        "memory that it never wrote",
    ),
)
def test_an_output_left_unwritten(make, row):
    caught(make(UNARY, row[0]), (row[1],), "unwritten", row[2])


def test_other_outputs_left_unwritten(make):
    op = make("(Tensor x) -> (Tensor y, Tensor z)", lambda x: (x + 1, np.empty_like(x)))
    caught(op, (V,), "unwritten", "all of result 'z'", "8 of 8")
    op = make(UNARY, lambda x: np.empty_like(x), Composite=lambda x: x * 2)
    caught(op, (V,), "unwritten", "every element")
    noise = filling(lambda x: slice(-1))
    op = make(
        UNARY,
        lambda x: then(assign(y := noise(x), np.random.default_rng().random(), slice(1)), y),
        effectful=True,
    )
    caught(op, (V,), "unwritten", "1 of 8")


@table(
    past_an_argument=(WRITE, lambda x: as_strided(x, (len(x) + 1,)).fill(1), "'x'"),
    past_a_result=(
        UNARY,
        lambda x: then(as_strided(y := x + 1, (len(x) + 1,)).fill(1), y),
        "a result",
    ),
)
def test_a_write_outside_the_buffers_from_python(make, row):
    caught(make(*row[:2]), (V,), "overrun", f"wrote outside those of {row[2]}")


def test_all_faults_come_at_once(make):
    op = make(
        BINARY,
        lambda x, y: then(y.fill(0), np.sin(x)),
        lambda x, y: shaped(x, 8),
        backward=lambda ctx, g: (g, None),
        Composite=lambda x, y: np.cos(x),
    )
    with pytest.raises(opreg.OpCheckError, match="with 4 faults") as raised:
        opreg.opcheck(op, (V, V + 1))
    assert [f.check for f in raised.value.faults] == ["writes", "abstract", "composite", "gradient"]
    assert isinstance(raised.value, AssertionError)
