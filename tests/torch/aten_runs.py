"""Runs NumPy functions through `to_module`, for the tests of the ATen rules."""

import numpy as np
import torch

import opreg
import opreg.torch
from opreg.torch._arrays import copy_of_array, to_array
from tests.numpy.compare import bare


def module_of(fn, *arrays, dynamic=False):
    return opreg.torch.to_module(opreg.capture(fn, dynamic=dynamic)(*arrays))


def tensors(*arrays):
    return [copy_of_array(np.asarray(x)) for x in arrays]


def array(x):
    return to_array(x.detach()) if isinstance(x, torch.Tensor) else np.asarray(bare(x))


def run(fn, *arrays):
    return module_of(fn, *arrays)(*tensors(*arrays))


def assert_close(got, want, tol=1e-8):
    got, want = array(got), array(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want)
    else:
        wide = complex if want.dtype.kind == "c" else float
        np.testing.assert_allclose(got.astype(wide), want.astype(wide), rtol=tol, atol=tol)


def assert_gradients_agree(fn, *arrays, order=1):
    """With opreg's own, by each float64 argument."""
    module, varies = module_of(fn, *arrays), [x.dtype == np.float64 for x in arrays]
    ours = [opreg.tensor(x, requires_grad=v) for x, v in zip(arrays, varies, strict=True)]
    theirs = [torch.tensor(x, requires_grad=v) for x, v in zip(arrays, varies, strict=True)]
    wanted, got = [fn(*ours)], [module(*theirs)]
    ours, theirs = ([x for x in xs if x.requires_grad] for xs in (ours, theirs))
    for _ in range(order):
        loss = sum(np.sin(x + 1).sum() for x in wanted)
        wanted = opreg.grad([loss], ours, create_graph=order > 1)
        loss = sum(torch.sin(x + 1).sum() for x in got)
        got = torch.autograd.grad(loss, theirs, create_graph=order > 1, materialize_grads=True)
        for mine, want in zip(got, wanted, strict=True):
            assert_close(mine, want, 1e-6)
