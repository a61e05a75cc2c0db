"""Faults that the example's own numbers, indices and first call hide."""

import numpy as np
import pytest

import opreg
from tests.testing.samples import UNARY, assign, like, normal, shaped, then
from tests.testing.test_planted_faults import V, X, caught, table


@table(
    pointwise=(np.sin, V),
    reduction=(lambda x: np.asarray(x.sum()), X),
    mask=(lambda x: x > 0, V),
    integers=(lambda x: x * 3, np.array([100, 700, 300])),
)
def test_a_cache_keyed_by_shape(make, row):
    compute, x = row
    cache = {}
    op = make(UNARY, lambda x: cache.setdefault(x.shape, compute(x)).copy())
    caught(op, (x,), "state", "a cache keyed by shape")


@table(
    factor=("int", 2, np.repeat, lambda x, k: shaped(x, x.size * 2), "k=3"),
    step=("int", 1, lambda x, k: x[::k].copy(), like, "k=2"),
    one_of_a_list=("int[2]", [1, 1], np.pad, lambda x, k: shaped(x, x.size + 2 * k[0]), "2, 1"),
)
def test_an_abstract_impl_that_is_right_only_for_the_examples_int(make, row):
    kind, k, kernel, abstract, words = row
    op = make(f"(Tensor x, {kind} k) -> Tensor", lambda x, k: kernel(x, k), abstract)
    caught(op, (V, k), "abstract", words, "another shape")


def test_impls_that_are_right_only_for_the_examples_axis(make):
    signature = "(Tensor x, int dim) -> Tensor"
    op = make(signature, lambda x, dim: x.sum(dim), lambda x, dim: shaped(x, x.shape[0]))
    caught(op, (X, -1), "abstract", "dim=0")
    op = make(
        signature,
        lambda x, dim: x - x.mean(dim, keepdims=True),
        backward=lambda ctx, g: g - g.mean(-1, keepdims=True),
    )
    caught(op, (X, 1), "gradient", "dim=0")


def test_impls_that_forget_a_factor_of_one(make):
    signature = "(Tensor x, float a=1.0) -> Tensor"
    caught(make(signature, lambda x, a: x * a, backward=lambda ctx, g: g), (V,), "gradient", "a=2")
    op = make(signature, lambda x, a: x * a, Composite=lambda x, a: x + 0)
    caught(op, (V,), "composite", "a=2", also=["gradient"])


def test_an_alias_only_where_an_optional_is_absent(make):
    op = make("(Tensor x, Tensor? b) -> Tensor", lambda x, b: x if b is None else x + b, like)
    caught(op, (V, V + 1), "aliases", "b=None")


@pytest.mark.parametrize("rows", [5, 300])
@pytest.mark.parametrize("indices", [[3, 0, 2], [0, 1, 2]])
def test_a_gradient_that_is_wrong_only_for_repeated_indices(make, rows, indices):
    def backward(ctx, g):
        return then(assign(dx := np.zeros_like(ctx.inputs.x), g, ctx.inputs.i), (dx, None))

    op = make("(Tensor x, Tensor i) -> Tensor", lambda x, i: x[i], backward=backward)
    args = normal(rows, 4, dtype=np.float32), np.array(indices)
    caught(op, args, "gradient", "one index repeated in 'i'")


def test_a_fault_on_derived_inputs_alone_says_how_to_rule_them_out(make):
    def swap(x):
        return x[:, [2, 1, 0]]

    advice = "If the op is not meant for such an input"
    assert advice in caught(make(UNARY, swap, like), (X.T,), "abstract")
    assert advice not in caught(make(UNARY, swap, like), (X,), "abstract")
    opreg.opcheck(make(UNARY, swap, lambda x: like(x.reshape(x.shape[0], 3))), (X.T,))
