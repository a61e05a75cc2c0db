"""Custom ops for the tests of transforms. Each has only the impls that its name says."""

import numpy as np

import opreg


@opreg.custom_op("transforms::cube(Tensor x) -> Tensor")
def cube(x):
    """Only a kernel, its shapes and a backward."""
    return np.asarray(x**3)


cube.impl_abstract(lambda x: np.empty_like(x))
cube.impl("Autograd")(lambda ctx, grad: 3 * ctx.inputs.x**2 * grad)


@opreg.custom_op("transforms::rounded(Tensor x) -> Tensor")
def rounded(x):
    """Its gradient is that of `x * x`, which its kernel and its Composite are far from."""
    return np.asarray(np.rint(x))


rounded.impl("Composite")(lambda x: np.rint(x))
rounded.impl("Autograd")(lambda ctx, grad: 2 * ctx.inputs.x * grad)


@opreg.custom_op("transforms::scale_(Tensor(a!) x, Tensor by) -> ()")
def scale_(x, by):
    x *= by


scale_.impl("Autograd", saves=["x", "by"])(
    lambda ctx, grad: (grad * ctx.inputs.by, grad * ctx.inputs.x)
)


@opreg.custom_op("transforms::odd(Tensor(a) x) -> Tensor(a)")
def odd(x):
    return x[..., 1::2]


odd.impl_abstract(lambda x: x[..., 1::2])


@odd.impl("Autograd")
def _(ctx, grad):
    whole = np.zeros(ctx.inputs.x.shape)
    whole[..., 1::2] = grad
    return whole


def slope(fn, x, direction, step=1e-5):
    return (fn(x + step * direction) - fn(x - step * direction)) / (2 * step)


def jacobian(fn, x, step=1e-5):
    """With the axes of `x` last."""
    columns = [slope(fn, x, one.reshape(x.shape), step) for one in np.eye(x.size)]
    return np.stack(columns, -1).reshape(*columns[0].shape, *x.shape)


def bare(x):
    return x.detach().numpy() if isinstance(x, opreg.Tensor) else x
