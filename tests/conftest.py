import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# PyTorch is an oracle here. On several threads, its first call of a function such as tanh can get
# a coarse MKL kernel (pytorch/pytorch#188792), which moves distilgpt2's logits by over 1e-3.
os.environ["MKL_NUM_THREADS"] = "1"

# Work that changes no result: Inductor's trial build for each vector ISA that the CPU lists, line
# tables for its kernels, and Python's stack in each operation that JAX hands to XLA.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
os.environ["AOT_INDUCTOR_ENABLE_LINE_TABLES"] = "0"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"

pytest_plugins = ["tests.overhead"]


def pytest_configure(config):
    """Triton decides at its import, which PyTorch's brings, whether kernels are interpreted."""
    os.environ["TRITON_INTERPRET"] = "0" if config.option.markexpr == "gpu" else "1"


def pytest_ignore_collect(collection_path, config):
    """A file that is all `peer` may import its peer at the top, so the core's run skips it."""
    if "not peer" in config.option.markexpr and collection_path.match("test_*.py"):
        return re.search(r"^pytestmark = .*mark\.peer", collection_path.read_text(), re.M) and True
    return None


@pytest.fixture(scope="session", autouse=True)
def _private_build_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPREG_CACHE_DIR", str(tmp_path_factory.mktemp("opreg-cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _verify_after_every_pass():
    from opreg._ir.graph import GraphBase

    def verified(*args, **kwargs):
        graph = result_of_pass(*args, **kwargs)
        graph.verify()
        return graph

    result_of_pass = GraphBase._with
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GraphBase, "_with", verified)
        yield


@pytest.fixture
def captures(monkeypatch):
    """The arguments of each capture that `compile` makes. A function cannot count them itself."""
    from opreg._compile.live import LiveCapture

    seen, run = [], LiveCapture.run
    monkeypatch.setattr(
        LiveCapture, "run", lambda self, *call: seen.append(call[0]) or run(self, *call)
    )
    return seen


@pytest.fixture(scope="session")
def native_kernels(tmp_path_factory):
    """The package of examples/native_kernels, built and installed by pip."""
    scratch = tmp_path_factory.mktemp("native-kernels")
    source = shutil.copytree(ROOT / "examples" / "native_kernels", scratch / "source")
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    done = subprocess.run(
        [*pip, "--no-deps", "--target", scratch / "site", source],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    sys.path.insert(0, str(scratch / "site"))
    return importlib.import_module("native_kernels")


@pytest.fixture(scope="session")
def distilgpt2():
    """The real model, for tests marked `peer`. All of them share it, so it is read-only."""
    from examples.gpt2.hub import load_model

    model = load_model()
    for weight in model.weights.values():
        weight.flags.writeable = False
    return model


@pytest.fixture
def tiny_gpt2():
    from tests.gpt2_models import random_gpt2

    return random_gpt2()
