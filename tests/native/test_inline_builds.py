"""`load_inline`: its cache, its errors, and editing a source."""

import subprocess
import sys
from pathlib import Path

import pytest

import opreg

pytestmark = pytest.mark.peer


def source(value, schema="() -> int", name="inlined::f"):
    """In C, which compiles in a moment."""
    return f"""
#include <opreg/opreg.h>
static int f(void* context, OpregCall* call, const OpregValue* values, int32_t count) {{
  values[count - 1].as.result->as.integer = {value};
  return 0;
}}
static const OpregEntry all[] = {{
    {{.kind = OPREG_ENTRY_DEFINE, .text = "{name}{schema}"}},
    {{.kind = OPREG_ENTRY_KERNEL, .op = "{name}", .text = "CPU", .kernel = f}}}};
OPREG_EXPORT_ENTRIES(all)
"""


def load(text, name="inlined", **options):
    return opreg.load_inline(name, text, language="c", **options)


def result_of(text, **options):
    with load(text, **options):
        return opreg.ops.inlined.f()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPREG_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


@pytest.fixture
def builds(cache, tmp_path, monkeypatch):
    """Counts the runs of the compiler, in any process."""
    log, compiler = tmp_path / "log", tmp_path / "counting-cc"
    log.touch()
    compiler.write_text(f'#!/bin/sh\nprintf x >> "{log}"\nexec cc "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    return lambda: log.stat().st_size


def test_the_source_and_the_flags_are_the_key(builds):
    calls = [("1", []), ("2", []), ("1", []), ("N", ["-DN=3"]), ("N", ["-DN=4"]), ("N", ["-DN=3"])]
    assert [result_of(source(value), flags=flags) for value, flags in calls] == [1, 2, 1, 3, 4, 3]
    assert builds() == 4


def test_an_edited_header_is_noticed(builds, tmp_path):
    header = tmp_path / "my headers" / "value.h"
    header.parent.mkdir()
    for value in (1, 1, 2):
        header.write_text(f"#define VALUE {value}\n")
        text = '#include "value.h"\n' + source("VALUE")
        assert result_of(text, flags=["-I", header.parent]) == value
    assert builds() == 2


@pytest.mark.parametrize("pattern", ["*/*.so", "*/manifest.json"])
def test_a_damaged_cache_is_rebuilt(builds, cache, pattern):
    assert result_of(source(5)) == 5
    (file,) = cache.glob(pattern)
    content = file.read_bytes()
    file.unlink()  # The loaded library keeps the old one.
    file.write_bytes(content[:50])
    assert result_of(source(5)) == 5
    assert builds() == 2


def test_processes_that_race_build_once(builds):
    program = f"import opreg; opreg.load_inline('inlined', {source(6)!r}, language='c')"
    line = [sys.executable, "-c", program + "; print(opreg.ops.inlined.f())"]
    root = Path(__file__).parents[2]
    racers = [subprocess.Popen(line, cwd=root, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    assert [racer.communicate()[0] for racer in racers] == ["6\n"] * 4
    assert builds() == 1


def test_an_edited_source_replaces_the_last_one(cache):
    first = load(source(1))
    op = opreg.ops.inlined.f
    assert load(source(1)) is first
    with opreg.Library("inlined") as library:
        abstract = library.impl(op, "Abstract")(lambda: 0)
        load(source(2))
        assert (op(), op.kernel("Abstract")) == (2, abstract)
    with pytest.raises(opreg.RegistrationError, match="cannot return str"):
        load(source(3, "() -> str"))
    with pytest.raises(opreg.DuplicateRegistrationError):
        load(source(4), name="another")
    with load(source(9, name="inlined::unrelated")):
        assert op() == 2
    load(source(5, "(int x) -> int"))
    assert opreg.ops.inlined.f(0) == 5
    with load(source(1)):
        assert opreg.ops.inlined.f() == 1
    assert not hasattr(opreg.ops.inlined, "f")


def test_a_failed_build_shows_the_compiler_s_message_and_is_not_cached(builds):
    for _ in range(2):
        with pytest.raises(opreg.BuildError, match=r"inlined\.c:4:.*undeclared_name"):
            load(source("undeclared_name"))
    assert builds() == 2


def test_no_compiler_and_no_cache_are_named(cache, monkeypatch):
    cache.touch()
    with pytest.raises(opreg.BuildError, match="Set OPREG_CACHE_DIR"):
        load(source(1))
    monkeypatch.setenv("CXX", "absent-c++")
    monkeypatch.setenv("CUDACXX", "absent-nvcc")
    with pytest.raises(opreg.BuildError, match=r"absent-c\+\+.* CXX"):
        opreg.load_inline("f", "// __global__")
    with pytest.raises(opreg.BuildError, match=r"absent-nvcc.* CUDACXX"):
        opreg.load_inline("f", "__global__ void f() {}")


@pytest.mark.parametrize(
    "change",
    [{"name": "../up"}, {"name": ""}, {"source": b""}, {"language": "rust"}, {"flags": "-O2"}],
)
def test_bad_requests_touch_nothing(cache, change):
    with pytest.raises(opreg.CallError, match="load_inline takes"):
        opreg.load_inline(**{"name": "f", "source": ""} | change)
    assert not cache.exists()


def test_an_exception_while_a_cpp_plugin_registers():
    text = """#include <opreg/opreg.hpp>
OPREG_PLUGIN(m) { m.def("inlined::g() -> ()"); throw std::runtime_error("no driver"); }"""
    with pytest.raises(opreg.PluginError, match="no driver"):
        opreg.load_inline("throws", text, flags=["-O0"])
    assert not hasattr(opreg.ops, "inlined") or not hasattr(opreg.ops.inlined, "g")
