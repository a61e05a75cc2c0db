"""Each ATen op against PyTorch: values and dtypes at several sizes, primitives, and gradients."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import opreg
from opreg.torch import from_exported
from opreg.torch._importer.expansion import pure_form
from opreg.torch._importer.flattening import BY_FLATTENING
from opreg.torch._importer.rules import RULES
from tests.torch.importer.cases import CASES, aten
from tests.torch.importer.harness import array, assert_close, decomposed, export

pytestmark = pytest.mark.peer

AFTER = ("write-through-views", "write-results", "running-statistics", "counts", "loss")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_agrees_with_pytorch(case):
    case.check()


def core_overloads():
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if namespace == "aten":
            op = getattr(getattr(aten, packet), overload or "default")
            if torch.Tag.core in op.tags:
                yield op


def is_left_out(op):
    random = op._opname in ("rand", "randn", "randperm")
    return random or any(word in op._opname for word in ("backward", "fft", "resize_", "3d"))


def test_every_core_overload_is_supported_and_has_a_case():
    wanted = {op for op in core_overloads() if not is_left_out(op)}
    assert len(wanted) > 150
    pure = {op: pure_form(op) if op.name().endswith(".out") else op for op in wanted}
    supported = {op for op in wanted if pure[op].name() in RULES or op in BY_FLATTENING}
    assert sorted(map(str, wanted - supported)) == []
    exported = {node.target for case in CASES for node in case.program.graph.nodes}
    # Export answers these itself. `test_questions_about_layout` puts them in a program by hand.
    assert {*wanted - exported} <= {*BY_FLATTENING} - {aten.as_strided.default}


def test_every_rule_is_for_an_overload_that_exists():
    importlib.import_module("transformers.integrations.moe")  # It defines one of them.
    for name in RULES:
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        assert (overload or "default") in getattr(getattr(torch.ops, namespace), packet).overloads()


def test_the_manual_lists_the_core_overloads_that_are_left_out():
    page = (Path(__file__).parents[3] / "docs" / "importing.md").read_text(encoding="utf-8")
    listed = page.partition("| left out |")[2].partition("\n\n")[0]
    left_out = {op._opname for op in core_overloads() if is_left_out(op)}
    assert set(re.findall(r"`(\w+)`", listed)) == left_out


def test_questions_about_layout():
    program = export(lambda x: x.t()[1:] * 2 * 3 * 4, torch.ones(3, 4), dynamic=[{1: Dim.DYNAMIC}])
    graph = program.graph
    view = graph.find_nodes(op="call_function", target=aten.slice.Tensor)[0]
    questions = [
        (aten.sym_stride.int, 1),
        (aten.sym_storage_offset.default,),
        (aten.sym_is_contiguous.default,),
    ]
    products = graph.find_nodes(op="call_function", target=aten.mul.Tensor)
    for product, (op, *rest) in zip(products, questions, strict=True):
        with graph.inserting_before(product):
            answer = graph.call_function(op, (view, *rest))
        answer.meta["val"] = op(view.meta["val"], *rest)
        product.target, product.args = aten.add.Tensor, (product.args[0], answer)
    x = torch.randn(3, 7)
    assert_close(from_exported(program)(array(x)), x.t()[1:] + 7 + 1 + False)


@pytest.mark.parametrize("case", [c for c in CASES if c.name in AFTER], ids=lambda case: case.name)
def test_agrees_after_pytorchs_decompositions(case):
    program = case.program.run_decompositions()
    program._guards_code = []
    case.check(program)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: F.embedding(i, x),
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.gather(0, i[None]),
        lambda x, i: x.scatter(0, i[None], 1.0),
    ],
    ids=["embedding", "index_select", "gather", "scatter"],
)
def test_an_index_that_pytorch_refuses_is_refused(fn):
    graph = from_exported(export(fn, torch.ones(3, 2), torch.tensor([0, 1])))
    for each in (graph, decomposed(graph)):
        for index in (-1, 3):
            with pytest.raises(opreg.IndexingError):
                each(np.ones((3, 2), np.float32), np.array([0, index]))


def test_a_grouped_product_takes_its_runs_from_the_data():
    x, weights = torch.randn(6, 8).bfloat16(), torch.randn(3, 8, 16).bfloat16()
    ends = torch.tensor([2, 4, 6], dtype=torch.int32)
    program = export(aten._grouped_mm, x, weights, ends, dynamic=[{0: Dim.DYNAMIC}, None, None])
    graph, x = from_exported(program), torch.randn(9, 8).bfloat16()
    for each in (graph, decomposed(graph)):
        for runs in ([0, 0, 9], [9, 9, 9], [1, 5, 9]):
            given = x, weights, torch.tensor(runs, dtype=torch.int32)
            assert_close(each(*map(array, given)), aten._grouped_mm(*given))
        for runs in ([5, 1, 9], [1, 5, 10]):
            with pytest.raises(opreg.RequirementError):
                each(array(x), array(weights), np.array(runs, np.int32))
