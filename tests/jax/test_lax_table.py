"""Every row of the table of built-in functions, as JAX's ops under `jit`, against NumPy.

Compiling is the whole cost. So each row runs in every dtype and for its gradient, but only every
fourth on bare primitives and on empty arrays. `OPREG_FULL_SWEEP=1` runs them all, to the second
order, and with XLA's usual options.
"""

import itertools
import os
import re
import zlib
from dataclasses import replace

import jax
import numpy as np
import pytest

import opreg
import opreg.jax
import opreg.numpy as xp
from tests.numpy.compare import (
    accepted_dtypes,
    assert_same,
    capture,
    case,
    each_row,
    is_array,
    leaves,
    run_numpy,
)
from tests.numpy.table import ALL, SIZES, all_rows
from tests.numpy.test_table_gradient import as_leaves, differentiable, direction, varied

pytestmark = [pytest.mark.peer, pytest.mark.slow]

# These make compiling five times as quick, and leave XLA's own rewrites as they are.
QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_use_fusion_emitters": False,
    "xla_llvm_disable_expensive_passes": True,
}
IS_FULL = bool(os.environ.get("OPREG_FULL_SWEEP"))
OPTIONS = None if IS_FULL else QUICK

# All the rows that are refused, by the reason.
REFUSED = {
    "the data decides a size": (
        r"creation-ix_",
        r"creation-other methods",
        r"elementwise-where alone",
        r"indexing-(mask(-twice|-0-d)?|add-under-mask|compress|extract|traced-slice)",
        r"indexing-((flat)?nonzero|argwhere|bincount(-weights)?)",
        r"manipulation-(delete-(indices|mask)|repeat-traced)",
        r"numerics-sets of two",
        r"sorting-unique.*",
    ),
}
# The primitives of the first have a size that the data decides. Those of the others flush.
KEPT_WHOLE = ("opreg::grouped_linear", "opreg::nextafter", "opreg::spacing")
# Their rules do not leave derivatives to JAX, so the second order is always checked.
OWN_DERIVATIVES = r"layers-.*|linalg-(eigh|svd-full|qr(-complete)?|pinv|det)|reductions-(prod|max)"
# Equal elements may come in any order, so their gradients may too.
ANY_ORDER = "sorting-argpartition"
# The ends of int64 cancel in a sum of floats, so its order decides the result.
ILL_CONDITIONED = {"reductions-mean", "reductions-sum-float64", "reductions-nanmean-where"}


_runs = itertools.count(1)


@pytest.fixture(autouse=True)
def _x64():
    with jax.enable_x64(True):
        yield
    # JAX keeps each program mapped, and Linux allows a process only 65,530 mappings.
    if next(_runs) % 200 == 0:
        jax.clear_caches()


def is_refused(row):
    return any(re.fullmatch(rows, row.id) for each in REFUSED.values() for rows in each)


def is_tried(row):
    return row.traced and not is_refused(row)


def is_sampled(row):
    return is_tried(row) and (IS_FULL or zlib.crc32(row.id.encode()) % 4 == 0)


def wrapped(graph):
    """It returns only what `jit` can."""
    fn = opreg.jax.wrap(graph)
    return lambda *xs: [
        x for x in leaves(fn(*xs)) if hasattr(x, "astype") or isinstance(x, int | float)
    ]


def assert_outputs(row, graph, outputs, expected):
    results = [x for x in leaves(expected.result) if is_array(x) or isinstance(x, int | float)]
    written = [expected.inputs[source] for source, _ in graph._output_spec.writes]
    for got, want in zip(outputs, results + written, strict=True):
        assert_same(row, got, want, loosen=4)


def compiled(graphs):
    """One program for them all, from a list of inputs for each to a list of outputs for each."""
    functions = [wrapped(graph) for graph in graphs]
    return jax.jit(
        lambda inputs: [fn(*arrays) for fn, arrays in zip(functions, inputs, strict=True)],
        compiler_options=OPTIONS,
    )


def check(row, graphs, cases):
    """Runs the graph for each dtype on the inputs that each of `cases` asks for."""
    program = compiled(graphs.values())
    for options in cases:
        with case(options):
            inputs = {dtype: row.inputs(dtype, **options) for dtype in graphs}
            wanted = {dtype: run_numpy(row, row.inputs(dtype, **options)) for dtype in graphs}
            failing = [dtype for dtype in graphs if wanted[dtype].error is not None]
            passing = {**inputs, **{dtype: row.inputs(dtype) for dtype in failing}}
            outputs = dict(zip(graphs, program(list(passing.values())), strict=True))
        for dtype, graph in graphs.items():
            with case(f"{dtype}, {options}"):
                if dtype in failing:
                    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="called at"):
                        jax.block_until_ready(
                            program(list({**passing, dtype: inputs[dtype]}.values()))
                        )
                elif not (options.get("special") and row.id in ILL_CONDITIONED and dtype == "i8"):
                    assert_outputs(row, graph, outputs[dtype], wanted[dtype])


def values_of(row):
    return [{}, {"special": True}] if row.special else [{}]


@each_row(is_tried)
def test_jax_gives_what_numpy_gives(row):
    with case("capture"):
        graphs = {dtype: capture(row, dtype) for dtype in accepted_dtypes(row, ALL)}
    check(row, graphs, values_of(row))


def in_32_bits(row):
    """The row with no 64-bit argument or result. What it computes in between stays as it is."""

    def narrow(dtype):
        with jax.enable_x64(False):
            return jax.dtypes.canonicalize_dtype(dtype)

    def narrowing(fn):
        return lambda *xs: [
            x.astype(narrow(x.dtype)) for x in leaves(fn(*xs)) if hasattr(x, "astype")
        ]

    args = tuple(replace(arg, dtype=arg.dtype and narrow(arg.dtype)) for arg in row.args)
    return replace(row, fn=narrowing(row.fn), oracle=narrowing(row.expect), args=args)


@each_row(is_sampled)
def test_primitives_give_what_numpy_gives_without_x64(row):
    """A whole graph meets few primitives, since most ops have a rule of their own."""
    row, graphs = in_32_bits(row), {}
    with case("capture"):
        for dtype in accepted_dtypes(row, [np.dtype("int32"), np.dtype("float32")]):
            graphs[dtype] = opreg.decompose(capture(row, dtype), keep=KEPT_WHOLE)
    with jax.enable_x64(False):
        check(row, graphs, values_of(row))


@each_row(is_sampled)
def test_sizes_of_one_and_zero(row):
    cases = []
    for sizes in SIZES[2:]:
        arrays = row.inputs(sizes=sizes)
        with case(sizes):
            expected = run_numpy(row, row.inputs(sizes=sizes))
            capturing = opreg.capture(lambda *xs: row.fn(xp, *xs))
            if expected.error is None:
                cases.append((capturing(*arrays), arrays, expected))
                continue
            with pytest.raises((opreg.OpregError, jax.errors.JaxRuntimeError, *expected.caught_by)):
                jax.block_until_ready(compiled([capturing(*arrays)])([arrays]))
    with case("running"):
        outputs = compiled([each[0] for each in cases])([each[1] for each in cases])
    for got, (graph, arrays, expected) in zip(outputs, cases, strict=True):
        with case([x.shape for x in arrays]):
            assert_outputs(row, graph, got, expected)


def loss_of(row):
    """One number that depends, not linearly, on each float result and written argument."""

    def loss(*arrays):
        copies, total = [x.copy() for x in arrays], 0.0
        for place, value in enumerate([*leaves(row.fn(xp, *copies)), *copies]):
            if isinstance(value, opreg.Tensor) and value.dtype == np.float64:
                flat = xp.reshape(value, (-1,))
                flat = xp.where(xp.isfinite(flat), flat, 0.0)
                total = total + xp.sum(xp.arctan(flat + xp.arange(flat.shape[0]) + place))
        return total

    return loss


@each_row(lambda row: is_tried(row) and differentiable(row))
def test_gradients_are_opregs_own(row):
    """At ordinary values, and at whole ones, which tie."""
    is_twice = row.grad > 1 and (IS_FULL or re.fullmatch(OWN_DERIVATIVES, row.id))
    places, loss, ordinary = varied(row), loss_of(row), row.inputs()
    steps = direction(row, ordinary, 0)
    with case("capture"):
        fn = opreg.jax.wrap(opreg.capture(loss)(*ordinary))

    def derivatives(*arrays):
        def gradient(*moved):
            given = dict(enumerate(arrays)) | dict(zip(places, moved, strict=True))
            return jax.grad(fn, places)(*given.values())

        moved = [arrays[place] for place in places]
        return jax.jvp(gradient, moved, steps) if is_twice else (gradient(*moved), None)

    program = jax.jit(derivatives, compiler_options=OPTIONS)
    with case("ordinary values"):
        tensors = as_leaves(row, ordinary)
        inputs = [tensors[place] for place in places]
        first = opreg.grad([loss(*tensors)], inputs, create_graph=bool(is_twice))
        got = program(*ordinary)
        assert_gradients(got[0], first)
        if is_twice:
            along = sum((grad * step).sum() for grad, step in zip(first, steps, strict=True))
            assert_gradients(got[1], opreg.grad([along], inputs))
    whole = [
        np.rint(x * 0.6) if i in places and not row.args[i].make else x
        for i, x in enumerate(ordinary)
    ]
    with case("whole values"):
        if (
            row.special
            and row.id != ANY_ORDER
            and run_numpy(row, [x.copy() for x in whole]).error is None
        ):
            tensors = as_leaves(row, whole)
            want = opreg.grad([loss(*tensors)], [tensors[place] for place in places])
            assert_gradients(program(*whole)[0], want, np.isfinite)


def assert_gradients(got, want, is_compared=np.isreal):
    for mine, theirs in zip(got, want, strict=True):
        mine, theirs = np.asarray(mine), theirs.detach().numpy()
        kept = is_compared(theirs)
        np.testing.assert_allclose(mine[kept], theirs[kept], rtol=1e-8, atol=1e-9)


@each_row(lambda row: row.traced and is_refused(row))
def test_what_jax_lacks_is_refused_by_op_and_line(row):
    for dtype in accepted_dtypes(row, ALL):
        with case(dtype), pytest.raises(opreg.UnsupportedError, match=r"rows_\w+\.py:\d+"):
            jax.eval_shape(opreg.jax.wrap(capture(row, dtype)), *row.inputs(dtype))


def test_the_exceptions_name_rows_that_exist():
    ids = {row.id for row in all_rows()}
    patterns = [each for rows in REFUSED.values() for each in rows]
    assert all(any(re.fullmatch(rows, each) for each in ids) for rows in patterns)
    assert ids >= {ANY_ORDER, *ILL_CONDITIONED}
