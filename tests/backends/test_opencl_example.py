"""examples/opencl_backend, installed by pip and found by its entry point."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from tests.backends.devices import count, events
from tests.backends.rows import check_row
from tests.numpy.table import FEW, all_rows

pytestmark = pytest.mark.peer

EXAMPLE = Path(__file__).parents[2] / "examples" / "opencl_backend"
# Where the Makefile puts a newer PoCL, if the wheel's cannot compile for this CPU.
VENDORS = Path(sys.prefix) / "pocl" / "etc" / "OpenCL" / "vendors"


@pytest.fixture(scope="module", autouse=True)
def backend(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("opencl")
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-build-isolation",
        "--no-deps",
    ]
    source = shutil.copytree(EXAMPLE, scratch / "source")
    done = subprocess.run([*pip, "--target", scratch / "site", source], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(scratch / "site")
        # Test processes that run side by side share compiled kernels, and leave none at home.
        patch.setenv("POCL_CACHE_DIR", str(tmp_path_factory.getbasetemp().parent / "pocl-cache"))
        patch.setenv("PYOPENCL_NO_CACHE", "1")
        if VENDORS.is_dir():
            patch.setenv("OCL_ICD_VENDORS", str(VENDORS))
        yield opreg.get_backend("opencl")


def test_conformance():
    report = opreg.testing.check_backend("opencl")
    assert report, report
    assert {dtype for _, dtype in report.results} == {
        "bool",
        "int32",
        "int64",
        "float32",
        "float64",
    }


def test_the_built_in_functions_need_nothing_but_its_dtypes():
    lacking = []
    rows = [row for row in all_rows() if row.devices and row.args and not row.opaque]
    for row in rows:
        try:
            check_row(row, "opencl", FEW[1:])
        except opreg.MissingKernelError as error:
            assert "never narrows a dtype" in str(error)
            lacking.append(row.id)
    assert len(lacking) < len(rows) / 10, lacking


def test_calls_return_before_the_device_has_run_them(backend):
    import pyopencl as cl
    from opreg_opencl import runtime

    x = opreg.tensor(np.arange(4.0), device="opencl")
    queue = runtime.queue(0)
    gate = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, wait_for=[gate])
    try:
        y = x * 2
        x[1:3] = -1
        z = y + x
        end = cl.enqueue_marker(queue)
        assert end.command_execution_status != cl.command_execution_status.COMPLETE
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    backend.synchronize()
    assert end.command_execution_status == cl.command_execution_status.COMPLETE
    assert z.tolist() == [0, 1, 3, 9]


def test_gradients():
    array = np.array([[0.1, 0.2], [0.3, 0.4]])
    grads = []
    for device in ("cpu", "opencl"):
        x = opreg.tensor(array, device=device, requires_grad=True)
        np.tanh(x @ x.T).sum().backward()
        grads.append(x.grad.numpy())
    np.testing.assert_allclose(*grads)


def test_distilgpt2_runs_wholly_on_the_device(distilgpt2, backend):
    tokens = np.array([[464, 1266, 835, 284, 2193, 257, 3303, 318]])
    fast = opreg.compile(distilgpt2.map(xp.asarray).forward, device="opencl")
    np.testing.assert_allclose(fast(tokens), distilgpt2.forward(tokens), rtol=0, atol=1e-3)
    with events() as seen:
        fast(tokens)
    # The tokens go up and the logits come down, so no step in between ran on the CPU.
    assert (count(seen, "upload"), count(seen, "download")) == (1, 1) and not backend.fallbacks
