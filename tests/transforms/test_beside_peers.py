"""The same calls give what JAX gives, and no key of PyTorch's is taken for a device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import opreg

pytestmark = pytest.mark.peer

RNG = np.random.default_rng(0)
PARAMS = {"w": RNG.normal(size=(3, 4)), "b": [RNG.normal(size=4)]}
XS = RNG.normal(size=(3, 5))


def net(lib, params, x):
    hidden = lib.tanh(x @ params["w"] + params["b"][0])
    return {"sorted": lib.sort(hidden), "loss": lib.log(lib.exp(hidden).sum()) - hidden.max()}


def mapped(t, lib):
    fn = t.vmap(lambda p, x: net(lib, p, x), (None, -1), {"sorted": 1, "loss": 0})
    return fn(PARAMS, XS)


def forward(t, lib):
    return t.jvp(lambda p, x: net(lib, p, x), (PARAMS, XS[:, 0]), (PARAMS, XS[:, 1]))


def reverse(t, lib):
    out, pullback, aux = t.vjp(lambda p: (net(lib, p, XS[:, 0]), p["b"]), PARAMS, has_aux=True)
    return out, pullback(out), aux


def per_sample_hessian_products(t, lib):
    def gradient(params, x):
        return t.vjp(lambda p: net(lib, p, x)["loss"], params)[1](1.0)

    return t.vmap(lambda x: t.jvp(lambda p: gradient(p, x), (PARAMS,), (PARAMS,)), 1)(XS)


@pytest.mark.parametrize("call", [mapped, forward, reverse, per_sample_hessian_products])
def test_a_call_gives_what_jax_gives(call):
    with jax.enable_x64(True):
        wanted, structure = jax.tree.flatten(call(jax, jnp))
    found, own = jax.tree.flatten(call(opreg, np))
    assert own == structure
    for mine, theirs in zip(found, wanted, strict=True):
        assert mine.shape == theirs.shape
        assert_allclose(mine, theirs, rtol=1e-9, atol=1e-12)


TORCH_DEVICES = [
    "CPU",
    "CUDA",
    "HIP",
    "XLA",
    "MPS",
    "IPU",
    "XPU",
    "HPU",
    "VE",
    "Lazy",
    "MTIA",
    "MAIA",
    "FPGA",
    "Vulkan",
    "Metal",
]


def test_each_dispatch_key_of_pytorch_is_a_device_or_a_role_or_refused():
    names = set(torch._C.DispatchKey.__members__) - {*TORCH_DEVICES}
    assert {"AutocastCPU", "FuncTorchBatched", "CompositeExplicitAutograd"} < names
    with opreg.Library("keys") as library:
        op = library.define("f(Tensor x) -> Tensor")
        for name in names:
            try:
                op.impl(name, override=True)(lambda *args: None)
            except opreg.RegistrationError as error:
                assert ". " in str(error), "it must say what to write"
        taken = set(op._impls)
    assert taken == {"Abstract", "Autograd", "privateuse1", "privateuse2", "privateuse3"}
