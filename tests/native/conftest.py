import os
import shlex
import subprocess
from pathlib import Path

import pytest

import opreg

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def probe(_private_build_cache):
    """The namespace of probe.cpp's ops. The headers must compile without a warning."""
    warnings = ["-Wall", "-Wextra", "-Wshadow", "-Wpedantic", "-Werror"]
    with opreg.load_inline("probe", (HERE / "probe.cpp").read_text(), flags=["-O0", *warnings]):
        yield opreg.ops.probe


@pytest.fixture
def compile_c(tmp_path):
    """Builds a shared library as a vendor would, with no help from opreg."""

    def build(source, name="plugin", include=None, *flags):
        library = tmp_path / f"{name}.so"
        compiler = [*shlex.split(os.environ.get("CC", "cc")), "-std=c99", "-shared", "-fPIC"]
        line = [*compiler, f"-I{include or opreg.get_include()}", *flags, "-xc", "-", "-o", library]
        subprocess.run(line, input=source, text=True, check=True)
        return library

    return build
