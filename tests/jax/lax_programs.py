"""What the tests of JAX's rules share."""

import jax
import numpy as np

import opreg
import opreg.jax


def wrap(fn, *examples, **options):
    return opreg.jax.wrap(opreg.capture(fn, **options)(*examples))


def jitted(fn, *arrays):
    """`fn` of NumPy arrays, as XLA's ops with all of its rewrites."""
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, jax.jit(wrap(fn, *arrays))(*arrays))


def assert_identical(got, want):
    """Equal in dtype, in value, and in the signs of zeros."""
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind not in "biu":
        got, want = got.astype(np.float64), want.astype(np.float64)
        assert np.array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))
    np.testing.assert_array_equal(got, want)


def own_gradients(fn, *arrays):
    """opreg's gradient of the sum of `fn` for each argument."""
    tensors = [opreg.tensor(x, requires_grad=True) for x in arrays]
    return [each.numpy() for each in opreg.grad([fn(*tensors).sum()], tensors)]


def jax_gradients(fn, *arrays):
    with jax.enable_x64(True):
        total = wrap(lambda *xs: fn(*xs).sum(), *arrays)
        return [np.asarray(x) for x in jax.jit(jax.grad(total, range(len(arrays))))(*arrays)]
