"""The package of examples/native_kernels, installed, against NumPy and PyTorch."""

import ml_dtypes
import numpy as np
import pytest

import opreg
from tests.native.producers import LAYOUTS

pytestmark = pytest.mark.peer

TOLERANCES = {np.float64: 1e-13, np.float32: 1e-6, np.float16: 1e-3, ml_dtypes.bfloat16: 8e-3}


def normal(*shape, dtype=np.float64):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def rms_norm(x, weight, eps=1e-6):
    x, weight = x.astype(np.float64), weight.astype(np.float64)
    return x / np.sqrt((x * x).sum(-1, keepdims=True) / max(x.shape[-1], 1) + eps) * weight


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(5,), (2, 3, 32), (3, 1001), (0, 4), (2, 0)])
def test_rms_norm(native_kernels, shape, dtype):
    x, weight = normal(*shape[::-1], dtype=dtype).T, normal(shape[-1], dtype=dtype)
    result = native_kernels.rms_norm(x, weight, eps=0.01)
    assert result.dtype == dtype
    expected = rms_norm(x, weight, 0.01)
    np.testing.assert_allclose(result.astype(np.float64), expected, TOLERANCES[dtype], 1e-7)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("row", [(), (4,), (2, 3), (0,)])
def test_cache_write(native_kernels, row, layout):
    expected, rows, slots = normal(6, *row), normal(4, *row), np.array([3, 0, 5, 0])[::-1]
    cache = LAYOUTS[layout](expected)
    native_kernels.cache_write(cache, rows, slots)
    expected[slots] = rows
    np.testing.assert_array_equal(cache, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_axpy(native_kernels, dtype):
    y, x = normal(7, 11, dtype=dtype), normal(11, 7, dtype=dtype).T
    expected = y + 0.5 * x
    native_kernels.axpy(y, x, 0.5)
    np.testing.assert_array_equal(y, expected)


def test_bad_arguments_write_nothing(native_kernels):
    ops, target, x = native_kernels, np.zeros((3, 2)), np.ones((2, 2))
    for error, call in [
        (IndexError, lambda: ops.cache_write(target, x, np.array([0, 3]))),
        (IndexError, lambda: ops.cache_write(target, x, np.array([0, -1]))),
        (ValueError, lambda: ops.cache_write(target, x, np.array([0]))),
        (ValueError, lambda: ops.cache_write(target, np.ones((2, 3)), np.array([0, 1]))),
        (TypeError, lambda: ops.cache_write(target, x.astype("f4"), np.array([0, 1]))),
        (ValueError, lambda: ops.axpy(target, x, 1)),
        (TypeError, lambda: ops.axpy(target, target.astype("f4"), 1)),
        (ValueError, lambda: ops.rms_norm(x, np.ones(3))),
        (TypeError, lambda: ops.rms_norm(x, np.ones(2, "f4"))),
    ]:
        with pytest.raises(error, match="native_kernels::"):
            call()
    assert not target.any()


def test_gradients_match_finite_differences(native_kernels):
    slots = np.array([2, 0, 2])  # The first row is overwritten.

    def loss(cache, x, weight):
        cache = cache * 1
        rows = native_kernels.rms_norm(x, weight)
        native_kernels.axpy(rows, x, 0.5)
        native_kernels.cache_write(cache, rows, slots)
        return np.sum(np.sin(cache))

    arrays = [normal(4, 5), normal(3, 5), normal(5)]
    tensors = [opreg.tensor(array, requires_grad=True) for array in arrays]
    for array, gradient in zip(arrays, opreg.grad(loss(*tensors), tensors), strict=True):
        for index in np.ndindex(array.shape):
            array[index] += 1e-6
            above = loss(*arrays)
            array[index] -= 2e-6
            assert gradient[index].item() == pytest.approx((above - loss(*arrays)) / 2e-6, abs=1e-5)
            array[index] += 1e-6
