"""Other libraries on Tensors."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opreg
import opreg.numpy as xp

pytestmark = pytest.mark.peer


def test_scipy_and_einops_are_captured_through_the_array_api():
    users = Path(__file__).with_name("array_api_users.py")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", users],
        env={**os.environ, "SCIPY_ARRAY_API": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stdout + run.stderr


def test_without_its_variable_scipy_is_refused_with_the_cure():
    import scipy.special

    with pytest.raises(opreg.ConversionError, match="SCIPY_ARRAY_API=1"):
        opreg.capture(scipy.special.softmax)(np.ones(3))


@pytest.mark.parametrize("dtype", ["int32", "float32", "float64", "complex64"])
def test_a_foreign_ufunc_is_one_opaque_node(dtype):
    from scipy.special import erf

    graph = opreg.decompose(opreg.capture(erf, dynamic=True)(np.ones(3, dtype)))
    assert [node.op.name for node in graph.nodes] == ["ufunc::erf.scipy"]
    x = np.arange(5).astype(dtype)
    np.testing.assert_array_equal(graph(x), erf(x), strict=True)


def test_foreign_ufuncs_take_numbers_options_and_two_results():
    from scipy import special

    def function(x):
        out = np.zeros_like(x)
        special.xlogy(2, x, out=out, where=x > 1)
        return out, *special.sici(x), special.eval_legendre(3, x), special.betainc(1.5, x, 0.5)

    x = np.array([0.5, 2, 3], np.float32)
    for results in (opreg.capture(function)(x)(x), function(xp.asarray(x))):
        for got, want in zip(results, function(x), strict=True):
            np.testing.assert_array_equal(np.asarray(got), want, strict=True)


def test_a_foreign_ufunc_has_a_gradient_once_it_is_given_one():
    from scipy.special import expit

    x = opreg.tensor([0.0], requires_grad=True)
    with pytest.raises(opreg.GradientError, match=r"ufunc::expit\.scipy"):
        expit(x).sum().backward()
    with opreg.Library("ufunc") as library:

        @library.impl("ufunc::expit.scipy", "Autograd", saves=[0])
        def _(ctx, grad):
            return grad * ctx.outputs[0] * (1 - ctx.outputs[0])

        expit(x).sum().backward()
    assert x.grad.tolist() == [0.25]


def test_the_op_of_a_foreign_ufunc_is_found_by_name():
    from scipy.special import dawsn

    from opreg.numpy._foreign import op_named

    assert op_named("ufunc::dawsn.scipy").kernel("CPU") is dawsn
    assert op_named("ufunc::dawsn.elsewhere") is op_named("ufunc::system.os") is None


def test_memory_is_shared_with_torch_through_dlpack():
    import torch

    theirs = torch.zeros(3)
    ours = xp.from_dlpack(theirs)
    ours += 1
    torch.from_dlpack(ours)[0] = 5
    assert theirs.tolist() == ours.tolist() == [5, 1, 1]


@pytest.mark.filterwarnings("error")
def test_scipy_takes_a_factory_array_of_symbolic_size_and_keeps_the_graph():
    import scipy.fft
    import scipy.sparse
    import scipy.spatial

    def fn(x):
        ones = np.ones(x.shape[0])
        distances = scipy.spatial.distance.cdist(np.eye(2), np.eye(2))
        return x @ scipy.sparse.diags(ones).toarray() + scipy.fft.fft(ones).real + distances[0, 1]

    compiled = opreg.compile(fn, dynamic=True)
    for size in (3, 3, 4, 4, 3, 3):
        np.testing.assert_allclose(compiled(np.ones(size)), fn(np.ones(size)))
