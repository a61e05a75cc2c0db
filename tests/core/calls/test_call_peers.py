"""Arrays of other frameworks are refused with the bridge to use."""

import subprocess
import sys

import pytest

import opreg

pytestmark = pytest.mark.peer


def test_a_torch_tensor_is_refused_until_the_bridge_is_imported():
    # In a process of its own, as other tests import the bridge.
    program = """
import opreg, torch
op = opreg.define("t::f(Tensor[] xs) -> Tensor")
try:
    op([torch.nn.Parameter(torch.ones(2))])
except opreg.CallError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "'xs[0]' must be a Tensor" in done.stdout, done.stderr
    assert "`import opreg.torch` first" in done.stdout


def test_jax_arrays_and_tracers_are_refused(received):
    import jax

    for call in (lambda x: received("Tensor", x), jax.jit(lambda x: received("Tensor", x))):
        with pytest.raises(opreg.CallError, match=r"use `opreg.jax.wrap\(op\)`"):
            call(jax.numpy.ones(2))
