"""The check `axes` of opcheck finds each false claim, and passes the true ones."""

import ml_dtypes
import numpy as np
import pytest

import opreg

ONE = "(Tensor x) -> Tensor"


@pytest.fixture
def make():
    with opreg.Library("split") as library:

        def define(axes, kernel, schema=ONE, key="CPU", **options):
            op = library.define(f"op{schema}", axes=axes, override=True, **options)
            library.impl(op, key, override=True)(kernel)
            return op

        yield define


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def fault_of(op, *args):
    with pytest.raises(opreg.OpCheckError) as caught:
        opreg.opcheck(op, args)
    found = [fault for fault in caught.value.faults if fault.check == "axes"]
    assert found, caught.value
    return found[0]


def softmax(x):
    e = np.exp(x)
    return e / e.sum(-1, keepdims=True)


FALSE = {
    "softmax": softmax,
    "running sum": lambda x: np.cumsum(x, -1, dtype=x.dtype),
    "running maximum": lambda x: np.maximum.accumulate(x, -1),
    "position": lambda x: x + np.arange(x.shape[-1]).astype(x.dtype),
    "parity": lambda x: x * (1 - np.arange(x.shape[-1]) % 2 * 2).astype(x.dtype),
    "block": lambda x: x + (np.arange(x.shape[-1]) // 64).astype(x.dtype),
}
EXAMPLES = {
    "random": normal(3, 4),
    "one position": normal(1, 1),
    "zeros": np.zeros((2, 4), np.float32),
    "sorted bfloat16": np.arange(8).reshape(2, 4).astype(ml_dtypes.bfloat16),
}


@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.parametrize("kernel", FALSE)
def test_an_axis_that_is_not_free(make, kernel, example):
    fault = fault_of(make("b s -> b s", FALSE[kernel]), EXAMPLES[example])
    assert "each position along s alone" in fault.claim
    assert "write [s]" in fault.cure


@pytest.mark.parametrize("kernel", FALSE)
def test_the_same_kernel_with_the_axis_in_brackets(make, kernel):
    report = opreg.opcheck(make("... [s] -> ... [s]", FALSE[kernel]), (normal(3, 4),))
    assert "axes: the shapes; ...0 split; a batch in ..." in report.tried


def test_each_axis_of_the_ellipsis(make):
    fault = fault_of(make("... -> ...", lambda x: np.cumsum(x, -2)), normal(2, 3, 4))
    assert "...1 split" in fault.happened


def test_a_running_sum_of_integer_zeros(make):
    assert fault_of(make("s -> s", np.cumsum), np.zeros(4, np.int64))


def test_a_written_argument(make):
    def accumulate(x):
        np.cumsum(x, -1, out=x)

    fault = fault_of(make("b s ->", accumulate, "(Tensor(a!) x) -> ()"), np.ones((2, 1)))
    assert "argument 'x' differs" in fault.happened


@pytest.mark.parametrize("kernel", [lambda x: x.mean(0), lambda x: np.abs(x.sum(0))])
def test_a_result_that_is_no_sum(make, kernel):
    assert "along b" in fault_of(make("b [d] -> + [d]", kernel), normal(1, 3)).claim


def test_a_long_sum_in_a_narrow_dtype(make):
    def total(x):
        assert x.dtype == ml_dtypes.bfloat16
        return x.sum(0)  # One at a time, so it stalls at 256.

    x = np.ones((600, 2), ml_dtypes.bfloat16)
    assert opreg.opcheck(make("b [d] -> + [d]", total), (x,), skip=["layouts"])
    assert fault_of(make("b [d] -> + [d]", lambda x: x.mean(0)), x)


def test_a_kernel_that_takes_one_rank(make):
    def matrices_only(x):
        _, columns = x.shape
        return x * columns

    for kernel in (matrices_only, lambda x: x - x.sum(1, keepdims=True)):
        fault = fault_of(make("... [d] -> ... [d]", kernel), normal(2, 4))
        assert "any number of axes" in fault.claim


def test_a_flag_that_makes_the_claim_false(make):
    schema = "(Tensor x, bool causal=False) -> Tensor"
    op = make("s -> s", lambda x, causal: x.cumsum() if causal else x + 1, schema)
    assert "causal=True" in fault_of(op, normal(4)).input


def test_shapes_that_are_not_those_of_the_terms(make):
    op = make("a b -> a b", lambda x: x.T.copy())
    op.impl("Abstract")(lambda x: np.empty_like(x.T))
    assert "should have size" in fault_of(op, normal(3, 3)).happened
    op = make("n, n -> n", np.add, "(Tensor x, Tensor y) -> Tensor")
    assert "the axis n has size 3 in 'x'" in fault_of(op, normal(3), normal(1)).happened


def test_it_can_be_skipped(make):
    assert opreg.opcheck(make("s -> s", softmax), (normal(3),), skip=["axes"]).skipped == ("axes",)


def test_an_effectful_op_is_never_split(make):
    report = opreg.opcheck(make("s -> s", softmax, effectful=True), (normal(3),))
    assert "axes: the shapes" in report.tried


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_rounding_is_no_fault(make, dtype):
    def kernel(g, x, w):
        if x.dtype != dtype:
            raise TypeError("one dtype only")
        return (softmax(x) @ w).astype(dtype), (g * x).reshape(-1, x.shape[-1]).sum(0)

    schema = "(Tensor g, Tensor x, Tensor w) -> (Tensor, Tensor)"
    op = make("... [d], ... [d], [d e] -> ... [e], + [d]", kernel, schema)
    args = [normal(*shape, dtype=dtype, seed=i) for i, shape in enumerate([(40, 6)] * 2 + [(6, 5)])]
    assert opreg.opcheck(op, args, skip=["layouts"])


@pytest.mark.peer
def test_kernels_in_torch(make):
    import torch

    kernels = [
        lambda x: x.softmax(-1),
        lambda x: x.cumsum(-1),
        lambda x: x + torch.arange(x.shape[-1]),
    ]
    for kernel in kernels:
        op = make("b s -> b s", kernel, key="Default", arrays="torch")
        assert "along s" in fault_of(op, torch.ones(2, 1, dtype=torch.bfloat16)).claim
    op = make("... [s] -> ... [s]", kernels[0], key="Default", arrays="torch")
    assert opreg.opcheck(op, (torch.linspace(-2, 2, 12).reshape(3, 4).half(),))
