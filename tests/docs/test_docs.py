"""The code in the README and the docs runs, and prints what the pages show."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)
NEEDS_A_PEER = re.compile(
    r"torch|jax|xla|onnx|scipy|einops|dask|load_inline|load_plugin|subprocess"
)


def code_of(page):
    return "\n".join(body for kind, body in BLOCK.findall(page.read_text()) if kind == "python")


def as_case(page):
    marks = [pytest.mark.peer] if NEEDS_A_PEER.search(code_of(page)) else []
    return pytest.param(page, id=page.name, marks=marks)


def without_lines(text):
    return re.sub(r"  # \S+:\d+$", "", text, flags=re.MULTILINE)


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if code_of(page)])
def test_the_code_runs(page, tmp_path):
    # A process for each page, as a reader has: pages reuse op names and load plug-ins.
    (tmp_path / "page.py").write_text(code_of(page))
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "page.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for kind, body in BLOCK.findall(page.read_text()):
        if kind == "text" and body.startswith("graph "):
            assert without_lines(body) in without_lines(done.stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text()))
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
