"""A Tensor that is pickled along with a graph still belongs to it."""

import copy
import pickle

import numpy as np
import pytest

import opreg
import opreg.numpy as xp


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_write_reaches_a_parameter_that_had_gaps(clone):
    total = xp.asarray(np.zeros(6)[::2])
    graph = opreg.capture(lambda x: np.add(total, x, out=total).sum())(np.ones(3))
    twin, its_total = clone((graph, total))
    twin(np.ones(3))
    assert (its_total.tolist(), total.tolist()) == ([1, 1, 1], [0, 0, 0])
