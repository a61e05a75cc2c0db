"""Registering a backend, and finding one by its entry point."""

import importlib
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opreg
from opreg._backends import backend_names, unregister_backend
from tests.backends.devices import Pure, Sealed, installed

VENDOR = """
import opreg
from tests.backends.devices import Pure

class Made(Pure):
    name = {name!r}

opreg.impl("prim::add", {name!r})(Made().primitive(opreg.ops.prim.add))
"""


@pytest.fixture
def offer(tmp_path, monkeypatch):
    """Installs a package whose entry point offers a device."""
    offered = []

    def install(name, source=None, *, module=None, target=":Made"):
        module = module or f"vendor_{name}"
        (tmp_path / f"{module}.py").write_text(source or VENDOR.format(name=name))
        info = tmp_path / f"{module}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {module}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[opreg.backends]\n{name} = {module}{target}\n")
        monkeypatch.syspath_prepend(tmp_path)
        offered.append((name, module))

    yield install
    for name, module in offered:
        unregister_backend(name)
        sys.modules.pop(module, None)


def doubled(device):
    x = opreg.tensor([1.0, 2.0], device=device)
    return (x + x).tolist()


def test_two_vendors_work_beside_a_third_that_fails_to_import(offer):
    offer("alpha")
    offer("broken", "raise OSError('libbroken.so is missing')")
    offer("beta")
    assert {"alpha", "beta", "broken"} <= set(backend_names())
    assert "vendor_alpha" not in sys.modules
    assert doubled("alpha") == [2, 4]
    assert "vendor_beta" not in sys.modules
    for _ in range(2):
        with pytest.raises(opreg.BackendError, match=r"vendor_broken:Made.*libbroken") as raised:
            doubled("broken")
        assert isinstance(raised.value.__cause__, OSError)
    assert doubled("beta") == doubled("alpha") == [2, 4]
    assert opreg.tensor([1.0], device="alpha").to("beta").tolist() == [1.0]
    assert np.sin(opreg.abstract((2,), "float32", "broken")).shape == (2,)


@pytest.mark.parametrize("dlpack", ["", "def __dlpack_device__(self): return 12, 0"])
def test_a_bare_buffer_loads_the_backend_of_its_package(offer, dlpack):
    source = f"""
        import opreg
        from tests.backends.devices import Pure, Sealed

        class Buffer(Sealed):
            "Its own class."
            {dlpack}

        class Made(Pure):
            name, buffer, buffer_type = "bare", Buffer, Buffer
    """
    offer("bare", textwrap.dedent(source))
    offer("other")
    buffer = importlib.import_module("vendor_bare").Buffer(np.ones(2))
    with opreg.Library("first") as library:
        op = library.define("size(Tensor x) -> int")
        library.impl(op, "bare")(lambda x: x.shape[0])
        assert op(buffer) == 2
    assert "vendor_other" not in sys.modules


def test_a_vendor_that_fails_half_way_leaves_no_kernel_behind(offer):
    source = """
        import opreg
        opreg.impl("opreg::tanh", "CPU", override=True)(lambda x: x * 0)
        raise OSError("no driver")
    """
    offer("halfway", textwrap.dedent(source))
    with pytest.raises(opreg.BackendError, match="no driver"):
        opreg.get_backend("halfway")
    assert np.tanh(opreg.tensor([9.0])).item() == np.tanh(9.0)


def test_a_call_with_a_device_argument_loads_the_backend_or_shows_why_not(offer):
    source = VENDOR.format(name="gamma") + textwrap.dedent("""
        opreg.impl("found::where", "gamma")(lambda device: str(device))
    """)
    offer("gamma", source)
    offer("quits", "raise SystemExit('no licence')")
    with opreg.Library("found") as library:
        op = library.define("where(Device device) -> str")
        assert op("gamma") == "gamma:0"
        with pytest.raises(opreg.MissingKernelError, match="SystemExit: no licence"):
            op("quits")


@pytest.mark.parametrize(
    ("name", "ending", "target"),
    [
        ("instance", "backend = Made()", ":backend"),
        ("factory", "def make(): return Made()", ":make"),
        ("importing", "opreg.register_backend(Made())", ""),
        ("both", "opreg.register_backend(Made())", ":Made"),
    ],
)
def test_the_forms_of_an_entry_point(offer, name, ending, target):
    offer(name, VENDOR.format(name=name) + ending, target=target)
    assert doubled(name) == [2, 4]


def test_an_entry_point_that_gives_something_else(offer):
    offer("misnamed", VENDOR.format(name="other"))
    offer("number", "Made = 3")
    offer("twice", module="first_vendor")
    offer("twice", module="second_vendor")
    for name, reason in (("misnamed", "of other"), ("number", "got 3"), ("twice", "both offer")):
        with pytest.raises(opreg.BackendError, match=reason):
            opreg.get_backend(name)


def test_loading_during_a_capture_records_nothing(offer):
    offer("lazy", VENDOR.format(name="lazy") + "ZEROS = opreg.numpy.zeros(2)")

    def fn(x):
        opreg.get_backend("lazy")
        return -x

    assert len(opreg.capture(fn)(np.ones(2)).nodes) == 1
    assert sys.modules["vendor_lazy"].ZEROS.tolist() == [0, 0]


def test_importing_opreg_and_running_on_the_cpu_scans_nothing():
    code = (
        "import sys, opreg; opreg.tensor([1.0]).sum(); print('importlib.metadata' in sys.modules)"
    )
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "False\n"


def test_a_device_with_no_backend():
    with installed(Pure()), pytest.raises(opreg.BackendError, match="Did you mean 'pure'"):
        opreg.tensor([1.0], device="puree")
    with pytest.raises(opreg.MissingKernelError, match="No backend serves absent"):
        opreg.numpy.zeros(2, device="absent")


def test_a_name_is_taken_once():
    with installed(Pure()) as first:
        assert opreg.register_backend(first) is first
        with pytest.raises(opreg.DuplicateRegistrationError, match=r"(?s)devices\.py.*discovery"):
            opreg.register_backend(Pure())
        assert opreg.get_backend("pure:0") is first
        assert opreg.register_backend(Pure(), override=True) is opreg.get_backend("PURE")


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (Pure, "got the class Pure"),
        (type("A", (opreg.Backend,), {})(), "needs a name"),
        (type("A", (opreg.Backend,), {"name": "a"})(), "must define upload and download"),
        (type("A", (Pure,), {"name": "cpu"})(), "cannot be named cpu"),
        (type("A", (Pure,), {"name": "autograd"})(), "not a device"),
        (type("A", (Pure,), {"dtypes": ["float33"]})(), "not a dtype"),
        (type("A", (Pure,), {"buffer_type": np.ndarray})(), "a class of its own"),
    ],
)
def test_a_backend_that_lacks_something_is_refused(backend, message):
    with pytest.raises(opreg.RegistrationError, match=message):
        opreg.register_backend(backend)
    assert not {"a", "pure"} & set(backend_names())


def test_indices():
    with installed(Pure(), device_count=lambda: 2):
        x = opreg.tensor([1.0], device="pure:1")
        assert (x + x).device == opreg.Device("pure:1") and (x + x)._buffer.index == 1
        with pytest.raises(opreg.CallError, match="one device"):
            x + x.to("pure:0")
        for make in (lambda: x.to("pure:2"), lambda: opreg.numpy.zeros(2, device="pure:2")):
            with pytest.raises(opreg.DeviceError, match="has 2 of them"):
                make()


def test_an_upload_that_narrows_is_caught():
    narrow = lambda array, index: Sealed(array.astype(np.float32))  # noqa: E731
    with installed(Pure(), upload=narrow), pytest.raises(opreg.ResultError, match="`dtypes`"):
        opreg.tensor([1.0], device="pure")


def test_a_second_thread_waits_for_the_kernels_of_a_vendor_that_is_loading(offer):
    pause = "opreg.register_backend(Made())\nimport time\ntime.sleep(0.3)\nopreg.impl("
    offer("slow", VENDOR.format(name="slow").replace("opreg.impl(", pause), target="")
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(doubled, "slow")
        while not first.done() and not hasattr(sys.modules.get("vendor_slow"), "time"):
            time.sleep(0.001)
        assert doubled("slow") == first.result() == [2, 4]
