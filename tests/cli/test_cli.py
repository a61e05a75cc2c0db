import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import opreg

MODULE = """\
import numpy as np
import opreg

print("chatter")

@opreg.custom_op("shop::twice(Tensor x) -> Tensor")
def twice(x):
    return x * 2

twice.impl_abstract(lambda x: np.empty_like(x))
opreg.impl("prim::add", "npu")(lambda x, y: x)

if __name__ == "__main__":
    opreg.capture(lambda x: twice(x))(np.ones(2)).save("saved.graph")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("command line")
    (folder / "shop.py").write_text(MODULE)
    (folder / "broken.py").write_text("raise RuntimeError('no driver')")
    (folder / "vendor-1.dist-info").mkdir()
    (folder / "vendor-1.dist-info/METADATA").write_text("Name: vendor\nVersion: 1\n")
    (folder / "vendor-1.dist-info/entry_points.txt").write_text("[opreg.backends]\nbad = broken:B")
    assert python(folder, "shop.py").returncode == 0
    return folder


def python(folder, *arguments):
    env = {**os.environ, "PYTHONPATH": str(Path(opreg.__file__).parents[1])}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def output(folder, *arguments):
    done = python(folder, "-m", "opreg", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_version_and_help(folder):
    assert output(folder, "--version") == f"opreg {opreg.__version__}\n"
    assert all(word in output(folder, "--help") for word in ("ops", "backends", "show"))


def test_ops(folder):
    header, builtin, own = [line.split() for line in output(folder, "ops", "shop").splitlines()]
    assert header == ["op", "defined", "CPU", "CUDA", "Abstract", "Autograd", "Composite", "npu"]
    assert (builtin[0], builtin[-1]) == ("prim::add", "shop.py:11")
    assert own == ["shop::twice", "shop.py:6", "shop.py:6", "-", "shop.py:10", "-", "-", "-"]
    entry = json.loads(output(folder, "ops", "shop.py", "--json"))[1]
    assert entry["schema"] == "shop::twice(Tensor x) -> Tensor"
    assert list(entry["keys"]) == ["CPU", "Abstract"] and entry["location"].endswith("shop.py:6")


def test_backends(folder):
    found = {entry["name"]: entry for entry in json.loads(output(folder, "backends", "--json"))}
    assert found["cpu"]["loaded"] and not found["bad"]["loaded"]
    assert "RuntimeError: no driver" in found["bad"]["error"]
    assert ["bad", "failed"] in [row.split()[:2] for row in output(folder, "backends").splitlines()]


def test_show(folder):
    assert "= shop::twice(x)" in output(folder, "show", "saved.graph", "--import", "shop")
    for name, start in (("g.svg", "<svg"), ("g.dot", "digraph")):
        assert output(folder, "show", "saved.graph", "-i", "shop", "-o", name) == ""
        assert (folder / name).read_text().startswith(start)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["ops", "broken"], 1, "opreg: cannot import broken: RuntimeError: no driver\n"),
        (["show", "absent"], 1, "opreg: absent: No such file or directory\n"),
        (["show", "shop.py"], 1, "opreg: cannot load shop.py"),
        (["show", "saved.graph"], 1, "--import MODULE"),
        (["show", "saved.graph", "-o", "g.bmp"], 1, "name a .txt, .svg"),
        ([], 2, "usage: opreg"),
    ],
)
def test_errors_are_plain(folder, arguments, status, message):
    done = python(folder, "-m", "opreg", *arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr and "Traceback" not in done.stderr


def test_ops_of_files_that_import_each_other(tmp_path):
    (tmp_path / "first.py").write_text("import opreg\nf = opreg.define('two::f(Tensor x) -> ()')")
    (tmp_path / "second.py").write_text("import first\nfirst.f.impl('npu')(lambda x: None)")
    for files in (["first.py", "second.py"], ["second.py", "first.py"]):
        row = output(tmp_path, "ops", *files).splitlines()[1].split()
        assert (row[:2], row[-1]) == (["two::f", "first.py:2"], "second.py:2")


def test_ops_has_columns_for_jvp_and_vmap_where_an_op_has_them(tmp_path):
    (tmp_path / "rules.py").write_text(
        "import opreg\n"
        "f = opreg.define('rules::f(Tensor x) -> Tensor')\n"
        "f.impl('npu')(lambda x: x)\n"
        "f.impl('Vmap')(lambda ctx, x: x)\n"
        "f.impl('JVP')(lambda ctx, dx: dx)\n"
    )
    header, row = (line.split() for line in output(tmp_path, "ops", "rules").splitlines())
    assert header[-4:] == ["Composite", "JVP", "Vmap", "npu"]
    assert row[-4:] == ["-", "rules.py:5", "rules.py:4", "rules.py:3"]


def test_ops_shows_kernels_that_wait_for_their_op(tmp_path):
    (tmp_path / "vendor.py").write_text("import opreg\nopreg.impl('later::f', 'npu')(lambda x: x)")
    row = output(tmp_path, "ops", "vendor").splitlines()[1].split()
    assert (row[:3], row[-1]) == (["later::f", "not", "yet"], "vendor.py:2")
    (entry,) = json.loads(output(tmp_path, "ops", "vendor", "--json"))
    assert (entry["schema"], list(entry["keys"])) == (None, ["npu"])
