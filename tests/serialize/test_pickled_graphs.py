import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from tests.saving import samples

COPIES = [
    copy.deepcopy,
    lambda x: pickle.loads(pickle.dumps(x, 2)),
    lambda x: pickle.loads(pickle.dumps(x, 5)),
]


class Layer:
    def __init__(self):
        self.weight, self.gain = opreg.tensor(np.ones((2, 2)), requires_grad=True), 3
        self.tied = self.weight.T
        self.graph = opreg.capture(Layer.forward)(self, np.ones(2), np.negative)

    def forward(self, x, activation):
        return activation(x @ self.weight * self.gain).sum()


def in_a_fresh_process(graph, code):
    script = f"import pickle, sys, numpy as np; graph = pickle.load(sys.stdin.buffer); {code}"
    done = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps(graph),
        cwd=Path(__file__).parents[2],
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


@pytest.mark.parametrize("clone", COPIES)
def test_a_graph_that_has_run_is_copied_with_its_state(clone):
    graph, arguments = samples.tour_graph(), samples.tour()[2]
    want = repr(graph(*arguments(3), mode="fast"))
    twin = clone(graph)
    assert repr(twin(*arguments(3), mode="fast")) == want
    assert (graph.parameters[2].item(), twin.parameters[2].item()) == (1, 2)
    assert np.shares_memory(*[p.detach().numpy() for p in twin.parameters[:2]])
    assert copy.copy(graph) is graph


@pytest.mark.parametrize("clone", COPIES)
def test_an_object_copied_with_its_graph_still_fits_it(clone):
    layer = clone(Layer())
    assert layer.graph.parameters[0] is layer.weight
    assert layer.graph(layer, np.ones(2), np.negative).item() == -12
    layer.gain = 4
    with pytest.raises(opreg.GuardError, match=r"self\.gain has changed"):
        layer.graph(layer, np.ones(2), np.negative)


@pytest.mark.parametrize("clone", COPIES)
def test_a_copy_keeps_overlaps_and_a_generator(clone):
    memory, rng = np.zeros(4), np.random.default_rng(0)
    left, right = xp.asarray(memory[:3]), xp.asarray(memory[1:])

    def fn():
        noisy = samples.noise(right, rng)
        left[...] += noisy
        return right.sum()

    graph = opreg.capture(fn)()
    twin = clone(graph)
    got = [twin(), twin()]
    assert not memory.any()
    assert got == [graph(), graph()]


def test_buffers_can_travel_out_of_band():
    weight, buffers = np.arange(10_000.0), []
    graph = opreg.capture(lambda x: x @ weight)(weight)
    data = pickle.dumps(graph, 5, buffer_callback=buffers.append)
    assert len(data) < 3000
    twin = pickle.loads(data, buffers=[bytes(buffer) for buffer in buffers])
    assert twin(np.ones(10_000)) == weight.sum()


@pytest.mark.parametrize("lower", [lambda graph: graph, opreg.decompose])
def test_a_fresh_worker_imports_the_module_of_an_op(lower):
    graph = lower(opreg.capture(lambda x: samples.round_through(x * 2).sum())(np.ones(1)))
    code = "import opreg; x = opreg.tensor([.7], requires_grad=True); graph(x).backward()"
    assert in_a_fresh_process(graph, f"{code}; print(x.grad.item())") == "2.0"


@pytest.mark.peer
def test_a_fresh_worker_imports_a_foreign_ufunc():
    from scipy.special import erfc

    graph = opreg.capture(lambda x: erfc(x))(np.ones(1))
    assert in_a_fresh_process(graph, "print(graph(np.zeros(1)))") == "[1.]"


def test_a_fresh_worker_gets_the_leaves():
    graph = opreg.capture(samples.two_leaves)(np.ones(2))
    assert in_a_fresh_process(graph, "print(graph(np.ones(2)).tolist())") == "[32.0, 32.0]"
