"""`load_plugin` registers all or nothing, and says why."""

import hashlib
import importlib
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import opreg
from opreg._core import registry

pytestmark = pytest.mark.peer

FROZEN = Path(__file__).parent / "abi_v1"
PRELUDE = """
#include <opreg/opreg.h>
static int seven(void* context, OpregCall* call, const OpregValue* values, int32_t count) {
  values[count - 1].as.result->as.integer = SEVEN;
  return 0;
}
static int mute(void* context, OpregCall* call, const OpregValue* values, int32_t count) {
  return -3;
}
#define DEF(schema) {.kind = OPREG_ENTRY_DEFINE, .text = schema}
#define IMPL(name, key, ...) \\
  {.kind = OPREG_ENTRY_KERNEL, .op = name, .text = key, .kernel = seven, __VA_ARGS__}
#define SHAPES(name, results) {.kind = OPREG_ENTRY_ABSTRACT, .op = name, .text = results}
"""
GOOD = 'DEF("plug::good() -> int"), IMPL("plug::good", "CPU")'


@pytest.fixture
def plugin(compile_c):
    def build(entries, name="plugin", seven=7):
        table = f"static const OpregEntry all[] = {{{entries}}};\nOPREG_EXPORT_ENTRIES(all)"
        return compile_c(f"#define SEVEN {seven}\n{PRELUDE}{table}", name)

    return build


@pytest.fixture(autouse=True)
def _nothing_is_left():
    yield
    assert [op for op in registry.all_ops() if op.name.startswith("plug::")] == []
    assert [name for name in registry.WAITING if name.startswith("plug::")] == []


def test_the_frozen_files_are_as_released():
    text = (FROZEN / "opreg" / "opreg.h").read_text() + (FROZEN / "plugin.c").read_text()
    digest = hashlib.sha256("".join(text.split()).encode()).hexdigest()
    assert digest[:16] == "a6e5a645bcbc2253"


@pytest.mark.parametrize("include", [FROZEN, None], ids=["frozen header", "current header"])
def test_a_version_1_plugin_works(compile_c, include):
    strict = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fvisibility=hidden"]
    with opreg.load_plugin(compile_c((FROZEN / "plugin.c").read_text(), "v1", include, *strict)):
        ops, x = opreg.ops.abi_v1, np.arange(6.0)
        assert ops.scale(x[::-2], 2).tolist() == [10.5, 6.5, 2.5]
        with pytest.raises(TypeError, match="x must be a float64 vector"):
            ops.scale(x[None], 2)
        head, rest = ops.first(x, np.int64(2))
        assert (head.tolist(), rest, ops.first.effectful) == ([0, 1], 4, True)
        drawn = np.random.default_rng(0).random()
        text = f"9 values on 1:0: 3 1 [5 of 3] hi/2 1.16 1 1-2j 1 {drawn:.3f}"
        with pytest.raises(ValueError, match=re.escape(text)):
            ops.show(3, True, [4, 5, 6], "hi", "u2", "cpu", 1 - 2j, None, np.random.default_rng(0))


def test_loading_twice_changes_nothing_and_closing_takes_all_back(plugin, monkeypatch):
    path = plugin(GOOD)
    monkeypatch.chdir(path.parent)
    for _ in range(2):
        with opreg.load_plugin(path) as library:
            assert opreg.load_plugin(path.name) is library
            assert opreg.ops.plug.good() == 7
        assert registry.find("plug::good") is None


def test_a_copy_is_a_duplicate_with_both_places(plugin, tmp_path):
    path = plugin(GOOD)
    copy = shutil.copy(path, tmp_path / "copy.so")
    with opreg.load_plugin(path):
        with pytest.raises(opreg.DuplicateRegistrationError, match=r"plugin\.so\n.*copy\.so"):
            opreg.load_plugin(copy)
        assert opreg.ops.plug.good() == 7


def test_a_rebuilt_file_gives_the_new_code(plugin):
    for value in (1, 2):
        with opreg.load_plugin(plugin(GOOD, seven=value)):
            assert opreg.ops.plug.good() == value


def test_a_file_that_changed_under_the_process_is_refused(plugin):
    path = plugin(GOOD)
    opreg.load_plugin(path).close()
    with path.open("ab") as file:
        file.write(b"more")
    with pytest.raises(opreg.PluginError, match="was overwritten"):
        opreg.load_plugin(path)


@pytest.mark.parametrize(
    ("results", "shape", "dtype"),
    [
        ("empty((x.shape[0], from_.shape[-1]), result_type(x, from_))", (2, 3), "f8"),
        ("empty(broadcast_shapes(x.shape, from_.shape), bool)", (2, 3), "?"),
        ("empty_like(x, int8, (min(x.shape), max(k, 1), prod(x.shape)))", (1, 4, 2), "i1"),
        ("empty([a + b for a, b in zip(x.shape, range(k))], x.dtype)", (2, 2), "f4"),
    ],
)
def test_shape_expressions(plugin, results, shape, dtype):
    schema = "plug::f(Tensor x, Tensor from, *, int k=4) -> Tensor"
    with opreg.load_plugin(plugin(f'DEF("{schema}"), SHAPES("plug::f", "{results}")')):
        result = opreg.ops.plug.f(opreg.abstract((2, 1), "f4"), opreg.abstract(3, "i8"))
    assert (result.shape, result.dtype) == (shape, dtype)


def test_a_failed_load_restores_what_it_overrode(plugin):
    over = 'IMPL("plug::old", "CPU", .flags = OPREG_OVERRIDE)'
    with opreg.Library("plug") as library:
        op = library.define("old() -> int")
        library.impl(op, "CPU")(lambda: 1)
        library.impl(op, "npu")(lambda: 2)
        with pytest.raises(opreg.DuplicateRegistrationError, match="impl for npu"):
            opreg.load_plugin(plugin(f'{GOOD}, {over}, IMPL("plug::old", "npu")', "bad"))
        assert op() == 1
        with opreg.load_plugin(plugin(over)):
            assert op() == 7
        assert op() == 1


def test_a_kernel_may_come_before_its_op_and_is_checked_then(plugin):
    path = plugin('IMPL("plug::late", "cpu", .signature = "int; int&")')
    with opreg.load_plugin(path), opreg.Library("plug") as library:
        with pytest.raises(
            opreg.RegistrationError, match="takes int for argument 'x', which is float"
        ):
            library.define("late(float x) -> int")
        assert library.define("late(SymInt x) -> int")(0) == 7


def test_a_failure_with_no_message(plugin):
    entry = '{.kind = OPREG_ENTRY_KERNEL, .op = "plug::f", .text = "CPU", .kernel = mute}'
    with (
        opreg.load_plugin(plugin(f'DEF("plug::f() -> ()"), {entry}')),
        pytest.raises(opreg.KernelError, match="returned -3, with no message"),
    ):
        opreg.ops.plug.f()


def native(schema, options=""):
    return f'DEF("plug::f{schema}"), IMPL("plug::f", "CPU", {options})'


@pytest.mark.parametrize(
    ("entries", "error", "message"),
    [
        ('DEF("plug::f(double x) -> ()")', opreg.SchemaError, r"(?s)float.*at entry 2 of"),
        ('DEF("plug::good() -> int")', opreg.DuplicateRegistrationError, "entry 0.*\n.*entry 2"),
        ('IMPL("plug::good", "CPU")', opreg.DuplicateRegistrationError, "impl for CPU"),
        ('IMPL("plug::good", "cdua")', opreg.RegistrationError, "Did you mean 'CUDA'"),
        ('IMPL("plug::good", "Autograd")', opreg.RegistrationError, "only a device's kernel"),
        ('IMPL("good", "CPU")', opreg.RegistrationError, "mylib::foo"),
        ("IMPL(NULL, NULL)", opreg.RegistrationError, "expected an op"),
        ("{.kind = 9}", opreg.PluginError, "entry 2 is of the unknown kind 9"),
        ("{.kind = OPREG_ENTRY_KERNEL}", opreg.PluginError, "null kernel"),
        ('IMPL("plug::f", "CPU", .flags = OPREG_EFFECTFUL)', opreg.PluginError, "flag 2"),
        (native("(Dict(str, int) d) -> ()"), opreg.RegistrationError, "has no C meaning"),
        (native("(int x, ...) -> ()"), opreg.RegistrationError, "has no C meaning"),
        (native("(Tensor(a) x) -> Tensor(a)"), opreg.RegistrationError, "cannot return a view"),
        (native("() -> str"), opreg.RegistrationError, "cannot return str"),
        (native("(Tensor(a!)[] x) -> Tensor(a!)"), opreg.RegistrationError, "which argument"),
        (
            native("(Tensor x) -> Tensor", '.signature = "Tensor"'),
            opreg.RegistrationError,
            r"takes 1 value, but gets 2.*\(Tensor; Tensor\)",
        ),
        ('SHAPES("plug::good", "empty(")', opreg.RegistrationError, "not a Python expression"),
        ('SHAPES("plug::good", "empty_lik(x)")', opreg.RegistrationError, "mean 'empty_like'"),
    ],
)
def test_one_bad_entry_registers_nothing(plugin, entries, error, message):
    with pytest.raises(error, match=message):
        opreg.load_plugin(plugin(f"{GOOD}, {entries}"))


def header(fields):
    body = f"static const OpregPlugin plugin = {{{fields}}}; return &plugin;"
    return f"#include <opreg/opreg.h>\nconst OpregPlugin* opreg_plugin_v1(void) {{ {body} }}"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("int other;", "does not export the symbol opreg_plugin_v1"),
        ("void opreg_plugin_v2(void) {}", "is for version 2 of the ABI, and this opreg has 1"),
        ("void* opreg_plugin_v1(void) { return 0; }", "returned null"),
        ("void absent(void); void opreg_plugin_v1(void) { absent(); }", "undefined symbol: absent"),
        (header("sizeof plugin, 99"), r"needs version 1\.99 of the ABI, and this opreg has 1\.0"),
        (header("8"), "too small"),
        (header("sizeof plugin, 0, sizeof(OpregEntry), 1"), "entries are null"),
        (header('sizeof plugin, .error = "no such card"'), "no such card"),
    ],
)
def test_a_wrong_library_is_a_catchable_error(compile_c, source, message):
    with pytest.raises(opreg.PluginError, match=rf"plug-in \S*plugin.so: .*{message}"):
        opreg.load_plugin(compile_c(source))


def test_structs_may_grow(compile_c):
    source = f"""#define SEVEN 7\n{PRELUDE}
static const struct {{ OpregEntry entry; char more[24]; }} all[] = {{
  {{DEF("plug::good() -> int"), "new"}}, {{IMPL("plug::good", "CPU"), "new"}}}};
const OpregPlugin* opreg_plugin_v1(void) {{
  static const struct {{ OpregPlugin old; void* more; }} plugin = {{
    {{sizeof plugin, 0, sizeof all[0], 2, &all[0].entry}}}};
  return &plugin.old;
}}"""
    with opreg.load_plugin(compile_c(source)):
        assert opreg.ops.plug.good() == 7


def test_files_that_are_no_library(plugin, tmp_path):
    whole = plugin(GOOD).read_bytes()
    files = {"empty": b"", "text": b"hello" * 100, "cut": whole[: len(whole) // 4]}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    for name in (*files, "absent", ".", "nul\0"):
        with pytest.raises(opreg.PluginError, match="cannot load the plug-in"):
            opreg.load_plugin(tmp_path / name)
    with pytest.raises(opreg.CallError, match="takes the path"):
        opreg.load_plugin(3)


def test_the_module_that_loads_a_plugin_can_be_reloaded(plugin, tmp_path, monkeypatch):
    path = plugin('DEF("plug_again::f() -> int"), IMPL("plug_again::f", "CPU")')
    text = f"import opreg\nlibrary = opreg.load_plugin({str(path)!r})\n"
    text += "abstract = opreg.impl_abstract('plug_again::f')(lambda: 7)"
    (tmp_path / "plug_again.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.reload(importlib.import_module("plug_again"))
    del sys.modules["plug_again"]
    with module.library:
        op = opreg.ops.plug_again.f
        assert op() == 7
        assert op.kernel("Abstract") is module.abstract
        assert op.__reduce__()[1][1] == "plug_again"
