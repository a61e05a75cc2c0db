"""Files of format 1 load for good. If one of these fails, mend opreg and leave the records be."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opreg
from tests.saving import format_1, format_1_model, format_1_objects, samples


@pytest.mark.parametrize("path", [format_1.GRAPH, format_1.DECOMPOSED], ids=lambda path: path.stem)
def test_a_file_of_format_1_runs(path):
    graph, (fn, parameters, arguments) = opreg.Graph.load(path), samples.tour()
    for size in (2, 5):
        given, eager = arguments(size), arguments(size)
        (hidden, rest), count = graph(*given, mode="fast")
        (want, others), _ = fn(*eager, mode="fast")
        assert count == size
        assert_allclose(hidden.detach(), want.detach())
        assert_allclose(rest["positive"], others["positive"])
        assert_allclose(rest["rest"].values, others["rest"].values)
        assert_allclose(given[1]["total"], eager[1]["total"])
        assert np.shares_memory(rest["tail"], given[1]["total"])
        got, expected = (
            opreg.grad(hidden.sum(), graph.parameters[:1]),
            opreg.grad(want.sum(), parameters[:1]),
        )
        assert_allclose(got[0], expected[0])
    assert graph.parameters[2].item() == 2
    with pytest.raises(opreg.GuardError, match=r"samples\.py"):
        graph(*arguments(1), mode="fast")
    with pytest.raises(opreg.RequirementError):
        graph(given[0]._replace(second=np.int64(0)), *given[1:], mode="fast")


def unpickled():
    return pickle.loads(format_1.GRAPH.with_suffix(".pickle").read_bytes())


def test_a_pickle_of_format_1_runs():
    (model, graph, compiled), x = unpickled(), np.array([2.0, 5.0])
    model.weight += 1
    for run in (graph, compiled, pickle.loads(pickle.dumps(compiled))):
        assert_allclose(run(model, x), format_1_model.forward(model, x))
    model, graph = pickle.loads(pickle.dumps((model, graph)))
    assert_allclose(graph(model, x), format_1_model.forward(model, x))


def test_pickled_leaves_ops_and_tensors_of_format_1_open():
    found = pickle.loads(format_1.GRAPH.with_name("format_1_objects.pickle").read_bytes())
    fresh, x = format_1_objects.record(), np.array([2.0, 0.5])
    result = found["graph"](found["leaf"], x)
    assert_allclose(result.first.detach(), [7.5, 4])
    assert_allclose(result.second, [2])
    assert_allclose(opreg.grad(result.first.sum(), found["leaf"].weight)[0], [2.5, 1])
    assert [op.name for op in found["ops of the graph"]] == [
        n.op.name for n in fresh["graph"].nodes
    ]
    for key in ("ops", "schema", "tensors", "abstract", "values", "error"):
        assert repr(found[key]) == repr(fresh[key])


@pytest.mark.parametrize("is_pickled_again", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        "model.table[0] = 5",
        "model.scales[1] = 5",
        "model.scales.clear()",
        "model.options['power'] = 3",
        "model.tags.add('more')",
        "model.inner.rate = 1",
        "model.shift = 2",
        "model.weight = model.weight * 2",
    ],
)
def test_a_pickle_of_format_1_keeps_its_guards(change, is_pickled_again):
    model, graph, _ = pickle.loads(pickle.dumps(unpickled())) if is_pickled_again else unpickled()
    exec(change)
    with pytest.raises(opreg.GuardError, match="has changed"):
        graph(model, np.ones(2))


def test_each_built_in_op_that_a_file_may_name_is_unchanged():
    recorded, present = format_1.SCHEMAS.read_text().splitlines(), format_1.built_in_schemas()
    assert set(recorded) - set(present) == set(), "saved graphs name these: add a new op instead"
    assert set(present) - set(recorded) == set(), f"add these lines to {format_1.SCHEMAS.name}"
