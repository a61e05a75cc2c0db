"""Every row as a graph with symbolic sizes, whole and decomposed, against NumPy."""

import pytest

import opreg
from tests.numpy.compare import accepted_dtypes, assert_graph_matches, capture, case, each_row
from tests.numpy.table import REAL, SIZES


def check_at_all_sizes(row, graph, **options):
    for sizes in SIZES:
        with case(sizes):
            try:
                assert_graph_matches(row, graph, sizes=sizes, **options)
            except opreg.GuardError:
                if not row.pins or sizes is SIZES[0]:
                    raise


@pytest.mark.slow
@each_row(lambda row: row.traced)
def test_symbolic_graph_runs_at_other_sizes(row):
    with case("capture"):
        graph = capture(row, dynamic=True)
    assert not any(node.op.schema.is_mutable for node in graph.nodes)
    check_at_all_sizes(row, graph)


@pytest.mark.slow
@each_row(lambda row: row.traced and not row.opaque and set(row.dtypes) & set(REAL))
def test_decomposes_to_primitives(row):
    primitives = set(opreg.primitives())
    for dtype in accepted_dtypes(row, REAL):
        symbolic = dtype == row.main_dtype
        with case(f"decomposed in {dtype}"):
            graph = opreg.decompose(capture(row, dtype, dynamic=symbolic))
            assert {node.op for node in graph.nodes} <= primitives
            if symbolic:
                check_at_all_sizes(row, graph, loosen=4)
            else:
                assert_graph_matches(row, graph, dtype=dtype, loosen=4)
        if row.special:
            with case(f"decomposed in {dtype}, on special values"):
                assert_graph_matches(row, graph, dtype=dtype, special=True, loosen=4)
