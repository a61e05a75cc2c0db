"""A program written against a release keeps working, so no public name may go or change."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opreg
from tests.api.listing import SNAPSHOT, listing, public_names

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.peer
def test_the_snapshot():
    now, then = listing(), SNAPSHOT.read_text().splitlines()
    assert sorted(set(then) - set(now)) == [], "these were released: keep them working"
    assert sorted(set(now) - set(then)) == [], "if users need these, run tests.api.listing"


@pytest.mark.peer
@pytest.mark.parametrize(
    "name", ["opreg", "opreg.testing", "opreg.onnx", "opreg.torch", "opreg.jax"]
)
def test_the_reference_has_every_name(name):
    module, page = importlib.import_module(name), (DOCS / "api.md").read_text()
    prefix = name.removeprefix("opreg").removeprefix(".")
    names = [n for n in public_names(module) if not n.endswith("Error")]
    assert [n for n in names if not re.search(rf"`{prefix}\.?{n}\b", page)] == []


def test_the_page_of_errors():
    rows = dict(re.findall(r"^\| `(\w+)` \| `([\w.]+)`", (DOCS / "errors.md").read_text(), re.M))
    assert set(rows) == {name for name in opreg.__all__ if name.endswith("Error")} - {"OpregError"}
    for name, builtin in rows.items():
        assert issubclass(getattr(opreg, name), opreg.OpregError)
        assert issubclass(getattr(opreg, name), eval(builtin, {"np": np}))


def test_the_import_loads_nothing_optional():
    heavy = {"torch", "jax", "onnx", "scipy", "cupy", "ml_dtypes", "tvm_ffi", "pytest"}
    code = "import opreg, sys; print(*sys.modules)"
    folder = Path(opreg.__file__).parents[1]
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True).split()
    assert "opreg" in loaded and not heavy & set(loaded)
