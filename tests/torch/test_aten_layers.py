"""The layers as ATen's own, where those would differ from opreg's."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import opreg
from tests.torch.aten_runs import assert_close, assert_gradients_agree, module_of, run, tensors

pytestmark = pytest.mark.peer

ops = opreg.ops.opreg


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def with_nan(x, *index):
    x = x.copy()
    x[index] = np.nan
    return x


X, QUERY, KEY = normal(2, 4, 5, 6), normal(2, 4, 5, 8), normal(2, 4, 6, 8)
# Query 1 reads nothing, and key 2 is never read.
VISIBLE = (normal(5, 6) > -0.5) & (np.arange(5) != 1)[:, None] & (np.arange(6) != 2)
MASKS = {
    "none": [],
    "bool": [VISIBLE],
    "float": [np.where(VISIBLE, normal(5, 6), -np.inf)],
    "vector": [VISIBLE[0]],
}
OPERANDS = {
    "plain": (QUERY, KEY, -KEY),
    "shared heads": (QUERY[0], KEY[:, :2], KEY[:1, :1]),
    "no features": (QUERY[..., :0], KEY[..., :0], KEY),
    "nan queries": (with_nan(QUERY, 0, 0, slice(1, 3), 0), KEY, KEY),
    "nan keys": (QUERY, with_nan(with_nan(KEY, 0, 0, 2, 0), 1, 1, 0, 0), KEY),
}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("operands", OPERANDS)
def test_attention_reads_only_what_it_may(operands, mask, causal):
    def attend(query, key, value, mask=None):
        return ops.attention(query, key, value, mask, causal, 0.3)

    arrays = [x.copy() for x in (*OPERANDS[operands], *MASKS[mask])]
    assert_close(run(attend, *arrays), attend(*arrays))
    if "nan" not in operands:
        assert_gradients_agree(attend, *arrays)


# Each has the name of ATen's op, or None where ATen cannot take it.
LAYERS = {
    "attention": (
        "scaled_dot_product_attention",
        lambda x: ops.attention(x, x, 2 * x, None, True, 0.3),
        QUERY,
    ),
    "negative scale": (None, lambda x: ops.attention(x, x, x, None, True, -0.3), QUERY),
    "linear": ("linear", ops.linear, X, normal(3, 6), normal(3)),
    "layer_norm": ("layer_norm", lambda x, b: ops.layer_norm(x, None, b, 2, 0.1), X, normal(5, 6)),
    "rms_norm": ("rms_norm", lambda x, w: ops.rms_norm(x, w, 1, 0.1), X, normal(6)),
    "group_norm": ("group_norm", lambda x, b: ops.group_norm(x, None, b, 2, 0.1), X, normal(4)),
    "batch_norm": (
        "batch_norm",
        lambda x, mean, w: ops.batch_norm(x, mean, mean * mean, w, None, 0.1),
        *(X, normal(4), normal(4) + 1),
    ),
    "convolution": (
        "conv2d",
        lambda x, w, b: ops.convolution(x, w, b, [2, 1], [1, 3], [1, 2], 2),
        *(X, normal(6, 2, 3, 2), normal(6)),
    ),
    "transposed": (
        "conv_transpose2d",
        lambda x, w: ops.transposed_convolution(x, w, None, [2, 2], [1, 3], [1, 2], [0, 0], 2),
        *(X, normal(4, 3, 3, 2)),
    ),
    "long output padding": (
        None,
        lambda x, w: ops.transposed_convolution(x, w, None, [2], [1], [1], [2], 1),
        *(X[0], normal(5, 3, 2)),
    ),
    "max_pool": ("max_pool2d", lambda x: ops.max_pool(x, *[[3, 2]] * 2, *[[1, 1]] * 2, True), X),
    "gelu": ("gelu", lambda x: ops.gelu(x, True), X),
    "softmax": ("softmax", lambda x: ops.softmax(x, 1), X),
}


class Calls(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.add(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_goes_over_whole_and_has_third_derivatives(name):
    aten, fn, *arrays = LAYERS[name]
    for dtype, tol in (("float32", 1e-4), ("bfloat16", 2e-2)):
        narrow = [x.astype(dtype) for x in arrays]
        module, given = module_of(fn, *narrow), tensors(*narrow)
        with Calls() as calls:
            result = module(*given)
        assert_close(result, fn(*narrow), tol)
        assert aten is None or aten in calls.names
    assert_gradients_agree(fn, *[x / 4 for x in arrays], order=3)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pooling_gives_the_first_of_equal_elements_the_gradient(rank):
    x = np.round(normal(2, 5, 6, 7))
    for *sizes, ceil in itertools.product((2, 3), (3,), (0, 1, 2), (1, 2), (False, True)):
        options = [*([size] * rank for size in sizes), ceil]
        assert_close(run(lambda x: ops.max_pool(x, *options), x), ops.max_pool(x, *options))  # noqa: B023
    assert_gradients_agree(lambda x: ops.max_pool(x, *[[n] * rank for n in (3, 1, 0, 1)], False), x)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x, w: x @ w.T, lambda x, w: x @ w.T),
        (lambda x, w: np.einsum("abnk,mk->abnm", x, w), lambda x, w: x @ w.T),
        (lambda x, w: ops.linear(x, w, None), torch.nn.functional.linear),
    ],
)
def test_products_count_as_pytorchs_own(ours, theirs):
    def flops(fn):
        with FlopCounterMode(display=False) as counter:
            fn(*[x.requires_grad_() for x in tensors(X, normal(3, 6))]).sum().backward()
        return counter.get_total_flops()

    assert flops(module_of(ours, X, normal(3, 6))) == flops(theirs) == 3 * 2 * X.size * 3
