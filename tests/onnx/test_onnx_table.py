"""Every row of the table of built-in functions, exported and run, against NumPy."""

import re

import numpy as np
import onnx
import pytest

import opreg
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
from tests.numpy.table import NARROW, REAL, SIZES, all_rows
from tests.onnx.models import FAILURES, Model, NoKernel

pytestmark = pytest.mark.peer

# All the rows that export refuses, by the op that its message names.
REFUSED = {
    "opreg::svdvals": r"linalg-(norm-(-?2|nuc)-of-2d-None|svd-values|svdvals|matrix_rank(-tol)?)",
    "opreg::svd": r"linalg-svd(-full|-reduced)?",
    "opreg::inv": r"linalg-(inv|matrix_power-inverse)",
    "opreg::solve": r"linalg-solve(-vector)?",
    "opreg::slogdet": r"linalg-slogdet",
    "opreg::cholesky": r"linalg-cholesky(-upper)?",
    "opreg::eigh": r"linalg-eigh(-upper)?",
    "opreg::eigvalsh": r"linalg-eigvalsh",
    "opreg::qr": r"linalg-qr(-tall|-complete|-r)?",
    "opreg::pinv": r"linalg-pinv(-rtol)?",
    "opreg::lstsq": r"linalg-lstsq(-vector)?",
    "opreg::i?[rh]?fft": r"linalg-i?[rh]?fft[2n]?(-.*)?",
    # These two make complex numbers of real ones.
    "prim::convert": r"creation-asarray",
    "opreg::multiply": r"ufuncs-weak complex",
}
# What onnxruntime may lack, besides kernels in bfloat16: onnx.reference then runs the model.
LACKING = {"Erf": "DOUBLE", "Det": "DOUBLE", "BitCast": "FLOAT8E4M3FN"}
# It computes float16 in float32, and does not round a result that is widened at once.
UNROUNDED = "ufuncs-out casts"
# The ends of int64 cancel in a sum of floats, so its order decides the result.
ILL_CONDITIONED = {"reductions-mean", "reductions-sum-float64", "reductions-nanmean-where"}


def culprit_of(row):
    return next((op for op, rows in REFUSED.items() if re.fullmatch(rows, row.id)), None)


def is_tried(row):
    return row.traced and not set(row.dtypes).isdisjoint(REAL)


def runner(row, model, dtype):
    if row.id == UNROUNDED and dtype == np.float16:
        return model.by_reference
    try:
        return model.session and model
    except NoKernel as error:
        held = dtypes_in(model)
        lacks = (f" {op}(" in str(error) and name in held for op, name in LACKING.items())
        if "BFLOAT16" not in held and (dtype == np.float32 or not any(lacks)):
            raise
    return model.by_reference


def dtypes_in(model):
    codes = {a.i for node in model.graph.node for a in node.attribute if a.name == "to"}
    codes |= {each.type.tensor_type.elem_type for each in [*model.graph.input, *model.graph.output]}
    return set(map(onnx.TensorProto.DataType.Name, codes))


def assert_model_matches(row, model, run, graph, **inputs):
    arrays, expected = row.inputs(**inputs), run_numpy(row, row.inputs(**inputs))
    if expected.error is not None:
        with pytest.raises((*FAILURES, IndexError)):
            run(*arrays)
        return
    try:
        outputs = dict(zip(model.outputs, run(*arrays), strict=True))
    except FAILURES:
        if not row.pins or inputs.get("sizes", SIZES[0]) is SIZES[0]:
            raise
        with pytest.raises(opreg.GuardError):
            opreg.decompose(graph)(*arrays)
        return
    # onnx.reference computes Erf in float32.
    coarse = run is not model and "Erf" in model.operators and inputs["dtype"].itemsize == 8
    loosen = 1e8 if coarse else 4
    for name, before, after in zip(model.inputs, arrays, expected.inputs, strict=True):
        assert_same(row, outputs.pop(f"{name}.new", before), after, loosen=loosen)
    wanted = [x for x in leaves(expected.result) if is_array(x) or isinstance(x, int | float)]
    for got, want in zip(outputs.values(), wanted, strict=True):
        assert_same(row, got, want, loosen=loosen)


def check_row(row, dtype, symbolic, prepare=lambda graph: graph):
    with case(f"exported in {dtype}"):
        graph = prepare(capture(row, dtype, dynamic=symbolic))
        model = Model(graph)
        run = runner(row, model, dtype)
    for sizes in SIZES if symbolic else SIZES[:1]:
        with case(f"in {dtype}, at {sizes}"):
            assert_model_matches(row, model, run, graph, dtype=dtype, sizes=sizes)
    if row.special and not (row.id in ILL_CONDITIONED and dtype == np.int64):
        with case(f"in {dtype}, on special values"):
            assert_model_matches(row, model, run, graph, dtype=dtype, special=True)


@each_row(lambda row: is_tried(row) and not culprit_of(row))
def test_export_gives_what_numpy_gives(row):
    for dtype in accepted_dtypes(row, REAL):
        check_row(row, dtype, symbolic=dtype in (np.float32, np.int64, row.dtypes[0]))


@each_row(lambda row: is_tried(row) and not culprit_of(row) and not row.opaque)
def test_export_of_primitives_gives_what_numpy_gives(row):
    """Export of a whole graph meets few primitives, since it has ONNX's own word for most ops."""
    for dtype in accepted_dtypes(row, [np.dtype("int64"), np.dtype("float32"), NARROW[1]]):
        check_row(row, dtype, dtype == np.float32, opreg.decompose)


@each_row(lambda row: is_tried(row) and culprit_of(row))
def test_what_onnx_lacks_is_refused_by_op_and_line(row, tmp_path):
    for dtype in accepted_dtypes(row, REAL):
        with case(dtype), pytest.raises(opreg.ExportError) as refusal:
            opreg.onnx.export(capture(row, dtype), tmp_path / "model.onnx")
        assert re.search(rf"{culprit_of(row)}, called at .*rows_\w+\.py:\d+, ", str(refusal.value))
    assert not list(tmp_path.iterdir())


def test_the_exceptions_name_rows_that_exist():
    ids = {row.id for row in all_rows()}
    assert all(any(re.fullmatch(rows, each) for each in ids) for rows in REFUSED.values())
    assert {UNROUNDED, *ILL_CONDITIONED} <= ids
