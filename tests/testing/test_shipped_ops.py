"""Every built-in op, and every op of the examples, passes `opcheck`."""

import re
from pathlib import Path

import numpy as np
import pytest

import opreg
from examples import tour
from examples.dask_cluster.kernels import standardize_
from examples.gpt2 import graphs
from examples.gpt2 import ops as gpt2
from examples.quantize.layers import fake_quantize
from opreg._core.registry import all_ops
from tests.testing.builtin_calls import builtin_calls
from tests.testing.samples import BF16, normal

# The op of a foreign ufunc exists only once some other test has called that ufunc.
BUILT_IN = [op.name for op in all_ops() if op._builtin and not op.name.startswith("ufunc::")]


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_op(name):
    calls = builtin_calls()[name]
    for args, kwargs in calls[:1] + calls[1:][-1:]:
        assert opreg.opcheck(name, args, kwargs).skipped == ()


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16])
def test_built_in_ops_whose_order_numpy_leaves_open(dtype):
    x = (normal(3, 40) * 2).astype(np.int8).astype(dtype)
    opreg.opcheck("opreg::partition", (x, [1, -3], 1))
    opreg.opcheck("opreg::argpartition", (x, [1, -3], 1))
    opreg.opcheck("opreg::argsort", (x, 1, None))
    opreg.opcheck("opreg::unique", (x, False, False))


@pytest.mark.parametrize("mode", ["reflect", "symmetric"])
def test_odd_padding_of_bools_far_beyond_their_length(mode):
    x = (np.arange(16)[:, None] >> np.arange(4)) % 2 == 1
    opreg.opcheck("opreg::pad", (x, [0, 0, 9, 14], mode, [], [], True))


def test_an_inverse_real_transform_of_no_points_is_zero():
    for transform in (np.fft.irfft, np.fft.hfft):
        assert not transform(opreg.numpy.zeros((3, 0)), 6).numpy().any()


def floats(*shapes, dtype):
    return [normal(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]


EXAMPLES = {
    tour.softplus: lambda t: floats((3, 4), dtype=t),
    tour.append: lambda t: [*floats((4, 3), (3,), dtype=t), 2],
    gpt2.layer_norm: lambda t: [*floats((2, 3, 5), (5,), (5,), dtype=t), 1e-5],
    standardize_: lambda t: floats((3, 4), dtype=t),
    gpt2.gelu: lambda t: floats((3, 4), dtype=t),
    gpt2.write_cache: lambda t: [
        *floats(*[(2, 3, 6, 4)] * 2, *[(2, 3, 4)] * 2, dtype=t),
        np.int64(1),
    ],
    gpt2.attention: lambda t: [
        *floats((2, 3, 5, 4), *[(2, 3, 7, 4)] * 2, dtype=t),
        np.arange(1, 6),
    ],
}
NATIVE = {
    "rms_norm": lambda t: floats((3, 40), (40,), dtype=t),
    "cache_write": lambda t: [*floats((6, 4), (3, 4), dtype=t), np.array([5, 0, 2])],
    "axpy": lambda t: [*floats((3, 4), (3, 4), dtype=t), 0.5],
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", EXAMPLES, ids=lambda op: op.name)
def test_an_example_op(op, dtype):
    report = opreg.opcheck(op, EXAMPLES[op](dtype))
    has_gradient = op not in (tour.append, standardize_)
    assert any("finite differences" in line for line in report.tried) == has_gradient


def test_the_straight_through_op_skips_only_its_gradient():
    args = normal(3, 4, dtype=np.float32), np.float32(0.3)
    opreg.opcheck(fake_quantize, args, skip=["gradient"])
    with pytest.raises(opreg.OpCheckError, match=r"\[gradient\]"):
        opreg.opcheck(fake_quantize, args)


@pytest.mark.peer
@pytest.mark.parametrize("name", NATIVE)
def test_a_native_example_op(native_kernels, name):
    for dtype in (np.float32, np.float64, np.float16, BF16)[: 2 if name == "axpy" else 4]:
        report = opreg.opcheck(getattr(native_kernels, name), NATIVE[name](dtype))
        assert any("finite differences" in line for line in report.tried)


def test_no_op_of_the_examples_is_left_out():
    files = Path(tour.__file__).parent.rglob("*")
    texts = [path.read_text() for path in files if path.suffix in (".py", ".c", ".cpp")]
    defined = {name for text in texts for name in re.findall(r'"(\w+::\w+)\(', text)}
    native = {f"native_kernels::{name}" for name in NATIVE}
    assert defined == {op.name for op in [*EXAMPLES, fake_quantize]} | native


@pytest.mark.peer
def test_distilgpt2_passes_under_checked(distilgpt2):
    def continuation(make_step):
        cache = distilgpt2.new_cache(8)
        return list(graphs.generate(make_step(cache), cache, [464, 1266], 3))

    expected = continuation(lambda cache: distilgpt2.step)
    with opreg.checked():
        assert continuation(lambda cache: distilgpt2.step) == expected
        assert continuation(lambda cache: graphs.capture_step(distilgpt2, cache)) == expected
