"""What a vendor may rely on, and must do, for the primitives that move elements by index."""

import numpy as np
import pytest

import opreg

prim = opreg.ops.prim
X = np.arange(6.0).reshape(2, 3)
TWICE = np.array([2, 0, 2])


def test_take():
    assert prim.take(X, TWICE, 1).tolist() == [[2, 0, 2], [5, 3, 5]]


def test_the_last_update_wins_and_the_argument_is_kept():
    assert prim.scatter(X, TWICE, X + 10, 1).tolist() == [[11, 1, 12], [14, 4, 15]]
    assert X.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_updates_accumulate():
    assert prim.scatter_add(X, TWICE, X + 10, 1).tolist() == [[11, 1, 24], [17, 4, 33]]


def test_an_overwritten_update_has_no_gradient():
    x, updates = opreg.tensor(X, requires_grad=True), opreg.tensor(X, requires_grad=True)
    grads = opreg.grad(prim.scatter(x, TWICE, updates, 1), [x, updates], opreg.tensor(X + 1))
    assert [g.tolist() for g in grads] == [[[0, 2, 0], [0, 5, 0]], [[0, 1, 3], [0, 4, 6]]]


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_range_is_an_error(index):
    indices = np.array([0, 1, index])
    for call in (prim.scatter, prim.scatter_add, lambda x, i, u, axis: prim.take(x, i, axis)):
        with pytest.raises(opreg.IndexingError):
            call(X, indices, X, 1)


@pytest.mark.parametrize("held", [np.asarray, lambda a: opreg.abstract(a.shape, a.dtype)])
@pytest.mark.parametrize(
    "call",
    [
        lambda t: prim.take(t(X), t(TWICE.astype(np.int32)), 1),
        lambda t: prim.take(t(X), t(TWICE[None]), 1),
        lambda t: prim.take(t(X), t(TWICE), -1),
        lambda t: prim.scatter(t(X), t(TWICE), t(X[:1]), 1),
        lambda t: prim.scatter(t(X), t(TWICE), t(X[0]), 1),
        lambda t: prim.scatter_add(t(X), t(TWICE), t(X.astype(np.float32)), 1),
        lambda t: prim.nonzero(t(TWICE)),
        lambda t: prim.nonzero(t(X > 0)),
        lambda t: prim.concatenate([t(X), t(X.astype(np.float32))], 0),
        lambda t: prim.concatenate([t(X), t(X[:1])], 1),
    ],
)
def test_nothing_broadcasts_or_promotes(call, held):
    with pytest.raises((opreg.CallError, opreg.ShapeError)):
        call(held)
