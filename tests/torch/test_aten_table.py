"""Every row of the table of built-in functions through `to_module`, against NumPy."""

import re
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.func import grad, jvp, vmap

import opreg
import opreg._nn
from opreg._core.registry import all_ops
from opreg.torch._aten import RULES
from tests.numpy import test_table_gradient as gradient
from tests.numpy.compare import (
    accepted_dtypes,
    assert_same,
    capture,
    case,
    is_array,
    leaves,
    run_numpy,
)
from tests.numpy.table import NARROW, SIZES, all_rows
from tests.torch.aten_runs import array, assert_close, tensors

pytestmark = pytest.mark.peer

# LAPACK leaves the sign of each vector open, and PyTorch has another LAPACK than NumPy.
OPEN_SIGNS = r"linalg-(eigh(-upper)?|svd(-full|-reduced)?)"
# Where NumPy's own answer is an accident, by row: the dtypes, and whether on special values only.
ACCIDENTS = {
    # The ends of int64 cancel in a sum of floats, so its order decides the result.
    "reductions-sum-float64": (["int64"], True),
    # Whether a complex infinity turns to NaN is up to the BLAS.
    "products-matmul": (["complex64", "complex128"], True),
    # For an empty matrix alone, NumPy keeps the integer dtype.
    "linalg-pinv": (["int64"], False),
}
# The dtypes that only PyTorch's kernels set apart, after those of the table that they are like.
KIN = {
    "uint8": ("uint16", "uint32", "int16"),
    "float8_e4m3fn": ("float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
}
# They need the data of a size or an index, which vmap and the meta device do not have.
NEED_DATA = {"prim::item", "prim::nonzero", "opreg::lstsq"}


def unsigned(row):
    if not re.fullmatch(OPEN_SIGNS, row.id):
        return row
    return replace(row, fn=lambda xp, *xs: [abs(x) for x in row.fn(xp, *xs)])


def lot(row):
    return zlib.crc32(row.id.encode())


def each_row(wanted=lambda row: True):
    """A row that is not `traced` has no graph."""
    rows = [unsigned(row) for row in all_rows() if row.traced and wanted(row)]
    return pytest.mark.parametrize("row", rows, ids=[row.id for row in rows])


def assert_module_matches(row, module, **inputs):
    given, expected = tensors(*row.inputs(**inputs)), run_numpy(row, row.inputs(**inputs))
    if expected.error is not None:
        with pytest.raises((opreg.OpregError, *expected.caught_by)):
            module(*given)
        return
    try:
        got = [*leaves(module(*given)), *given]
    except opreg.GuardError:
        if not row.pins or inputs.get("sizes", SIZES[0]) is SIZES[0]:
            raise
        return
    for mine, want in zip(got, [*leaves(expected.result), *expected.inputs], strict=True):
        if is_array(want):
            assert_same(row, array(mine), want, loosen=4)
        else:
            assert mine == want or (mine != mine and want != want)


def check_row(row, dtype, symbolic, prepare=lambda graph: graph):
    dtypes, on_special = ACCIDENTS.get(row.id, ((), False))
    is_accident = dtype.name in dtypes
    with case(f"lowered in {dtype}"):
        module = opreg.torch.to_module(prepare(capture(row, dtype, dynamic=symbolic)))
    for sizes in SIZES[: 3 if is_accident and not on_special else None] if symbolic else SIZES[:1]:
        with case(f"in {dtype}, at {sizes}"):
            assert_module_matches(row, module, dtype=dtype, sizes=sizes)
    if row.special and not is_accident:
        with case(f"in {dtype}, on special values"):
            assert_module_matches(row, module, dtype=dtype, special=True)


@each_row()
def test_a_module_gives_what_numpy_gives(row):
    kin = [KIN[dtype.name][lot(row) % 3] for dtype in row.dtypes if dtype.name in KIN]
    row = replace(row, dtypes=(*row.dtypes, *map(np.dtype, kin)))
    for dtype in accepted_dtypes(row, row.dtypes):
        check_row(row, dtype, symbolic=dtype in (np.float32, np.int64, row.dtypes[0]))


@each_row(lambda row: not row.opaque)
def test_a_module_of_primitives_gives_what_numpy_gives(row):
    """A whole graph meets few primitives, since most ops have a rule of their own."""
    main = np.dtype("float32") if np.float32 in row.dtypes else row.main_dtype
    other = [np.dtype("int8"), np.dtype("uint64"), NARROW[1]][lot(row) % 3]
    for dtype in accepted_dtypes(row, [main, other]):
        check_row(row, dtype, dtype == main, opreg.decompose)


def loss_by_varied(row, module):
    """`gradient.loss` as a function of the varied arguments, and those."""
    given, places = tensors(*row.inputs()), gradient.varied(row)

    def loss(*varied):
        moved = dict(zip(places, varied, strict=True))
        copies = [moved.get(place, x).clone() for place, x in enumerate(given)]
        total = torch.zeros((), dtype=torch.float64)
        for place, value in enumerate([*leaves(module(*copies)), *copies]):
            if isinstance(value, torch.Tensor) and value.dtype == torch.float64:
                flat = torch.where(value.isnan(), 0.0, value).reshape(-1)
                total = total + (flat.arcsinh() + torch.arange(len(flat)) + place).sin().sum()
        return total

    return loss, tuple(given[place] for place in places)


@each_row(gradient.differentiable)
def test_gradients_are_opregs_own(row):
    loss, varied = loss_by_varied(row, opreg.torch.to_module(capture(row)))
    varied = [x.requires_grad_() for x in varied]
    with case("reverse"):
        wanted = gradient.gradients(row, gradient.as_leaves(row, row.inputs()))
        got = torch.autograd.grad(loss(*varied), varied, materialize_grads=True)
    for mine, want in zip(got, wanted, strict=True):
        assert_close(mine, want)


def is_sampled(row):
    return (
        row.topic in ("layers", "internal") or row.opaque or "prod" in row.name or lot(row) % 8 < 1
    )


@each_row(lambda row: gradient.differentiable(row) and row.grad > 1 and is_sampled(row))
def test_second_derivatives_are_opregs_own_in_both_modes(row):
    loss, varied = loss_by_varied(row, opreg.torch.to_module(capture(row)))
    arrays, everything = row.inputs(), tuple(range(len(varied)))
    ours, steps = gradient.as_leaves(row, arrays), gradient.direction(row, arrays, 1)
    tangents = tuple(tensors(*steps))

    def slope(*xs):
        return jvp(loss, xs, tangents)[1]

    with case("second order"):
        first = gradient.along(gradient.gradients(row, ours, create_graph=True), steps)
        wanted = opreg.grad([first], [ours[place] for place in gradient.varied(row)])
        assert_close(slope(*varied), first)
        seconds = [
            jvp(grad(loss, everything), varied, tangents)[1],
            grad(slope, everything)(*varied),
        ]
        if row.id in ("linalg-eigh", "linalg-eigh-upper"):
            # ATen's tangent of the vectors divides by 0 on a diagonal that it then overwrites.
            assert seconds.pop()[0].isnan().any()
        for got in seconds:
            for mine, want in zip(got, wanted, strict=True):
                assert_close(mine, want, 1e-7)


def needs_data(graph):
    """A number that is only required to be true is checked as an array."""
    nodes = opreg.decompose(graph).nodes
    checked = [node.args[0] for node in nodes if node.op.name == "prim::require"]
    return any(
        node.op.name in NEED_DATA and not any(node.outputs[0] is each for each in checked)
        for node in nodes
    )


@each_row(lambda row: row.args and (is_sampled(row) or "average" in row.name))
def test_a_module_runs_under_vmap_and_on_meta(row):
    graph, given = capture(row), tensors(*row.inputs())
    module = opreg.torch.to_module(graph)

    def results(*xs):
        return [x for x in leaves(module(*[x.clone() for x in xs])) if isinstance(x, torch.Tensor)]

    if needs_data(graph):
        with pytest.raises((RuntimeError, NotImplementedError), match=r"(?i)meta|nonzero"):
            results(*[x.to("meta") for x in given])
        return
    with case("transformed"):
        batched = vmap(results)(*[torch.stack([x, x]) for x in given])
        shapes = results(*[x.to("meta") for x in given])
        for want, batch, meta in zip(results(*given), batched, shapes, strict=True):
            torch.testing.assert_close(batch[1], want, equal_nan=True)
            assert (meta.shape, meta.dtype, meta.is_meta) == (want.shape, want.dtype, True)


def test_each_primitive_layer_and_opaque_op_has_a_rule():
    ops = [op for op in all_ops() if op._builtin and not op.name.startswith("ufunc::")]
    opaque = {op.name for op in ops if "Composite" not in {*op._impls, *op.functional._impls}}
    layers = {getattr(opreg._nn, name).name for name in opreg._nn.__all__}
    assert {op.name for op in opreg.primitives()} < opaque
    assert {name for name in opaque | layers if name not in RULES} == {
        "prim::with_gradient",  # The host bridges it.
        "opreg::grouped_linear",  # ATen has no such layer for all devices and dtypes.
    }


def test_the_exceptions_name_rows_that_exist():
    ids = {row.id for row in all_rows()}
    assert ACCIDENTS.keys() <= ids
    assert sum(bool(re.fullmatch(OPEN_SIGNS, each)) for each in ids) == 5
