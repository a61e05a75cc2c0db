"""Modules that are reloaded, notebook cells that run again, and ops in other processes."""

import ast
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import opreg

DEFINES = """
@opreg.custom_op("NS::f(int n) -> int")
def f(n):
    return {}
"""
KERNEL = """
@opreg.impl("NS::f", {})
def _(n):
    return {}
"""


def test_two_files_register_one_key(load):
    first = load("first", DEFINES.format(1))
    with pytest.raises(opreg.DuplicateRegistrationError) as caught:
        load("second", "\n# A comment\n" + KERNEL.format('"CPU"', 2))
    second = first.__file__.replace("_first.py", "_second.py")
    assert f"first:  {first.__file__}:2\n  second: {second}:4\n" in str(caught.value)
    assert first.f(0) == 1


def test_a_reload_runs_new_kernels_through_old_references(load):
    old = load("a", DEFINES.format(1) + KERNEL.format('"Abstract"', 0)).f
    load("vendor", KERNEL.format('"npu"', 7))
    assert load("a", DEFINES.format(2)).f is old
    assert (old(0), old.kernel("npu")(0)) == (2, 7)
    assert sorted(old._impls) == ["CPU", "npu"]
    load("vendor", KERNEL.format('"npu"', 8))
    assert old.kernel("npu")(0) == 8


def test_a_reload_with_another_schema_makes_another_op(load):
    early = 'opreg.impl("NS::f", "npu")(lambda {0}: 0)\n'
    source = early + 'f = opreg.custom_op("NS::f({1}) -> int")(lambda {0}: 1)'
    old = load("a", source.format("", "")).f
    new = load("a", source.format("n", "int n")).f
    assert (new(0), sorted(new._impls)) == (1, ["CPU", "npu"])
    with pytest.raises(opreg.MissingKernelError, match="was defined anew"):
        old()


def test_a_reload_keeps_each_kernels_rank(load):
    special = '"CPU", when=lambda n: n > {}'
    source = DEFINES + KERNEL.format(special.format(0), 10)
    op = load("a", source.format(1)).f
    load("vendor", KERNEL.format(special.format(5), 20) + KERNEL.format('"CPU", override=True', 30))
    for _ in range(3):
        load("a", source.format(2))
    assert [op(0), op(1), op(6)] == [30, 10, 20]
    assert len(op._records) == 4
    load("vendor", KERNEL.format('"npu"', 0))
    assert [op(0), op(6)] == [2, 10]


@pytest.mark.parametrize(
    "source",
    [
        'lib = opreg.Library("NS")\nlib.define("f() -> int")\nlib.impl("f", "CPU")(lambda: {})',
        'def setup():\n    opreg.custom_op("NS::f() -> int")(lambda: {})\nsetup()',
        'for name in "fg":\n    opreg.custom_op(f"NS::{{name}}() -> int")(lambda: {})',
        '[opreg.custom_op(f"NS::{{name}}() -> int")(lambda: {}) for name in "fg"]',
    ],
    ids=["library", "function", "loop", "comprehension"],
)
def test_other_ways_to_register_reload_too(load, ns, source):
    for value in range(3):
        load("a", source.format(value))
        assert opreg.ops[f"{ns}::f"]() == value


@pytest.mark.parametrize(
    "source",
    [
        DEFINES.format(1) * 2,
        'for _ in range(2):\n    opreg.define("NS::f() -> int")',
        'def setup():\n    opreg.define("NS::f() -> int")\nsetup()\nsetup()',
    ],
    ids=["twice", "loop", "function"],
)
def test_one_run_that_registers_twice_is_a_duplicate(load, source):
    for _ in range(2):
        with pytest.raises(opreg.DuplicateRegistrationError):
            load("a", source)


def test_a_function_that_is_called_twice_is_a_duplicate(load):
    module = load("a", 'def setup():\n    opreg.define("NS::f() -> int")')
    module.setup()
    with pytest.raises(opreg.DuplicateRegistrationError, match="This line ran twice"):
        module.setup()


def test_a_module_that_failed_halfway_can_be_imported_again(load):
    with pytest.raises(ZeroDivisionError):
        load("a", DEFINES.format(1) + "1 / 0")
    assert load("a", DEFINES.format(2)).f(0) == 2


@pytest.fixture(params=["exec", "ipython"])
def run_cell(request, ns):
    """Runs cells in one namespace: whole, or statement by statement as IPython does."""
    namespace = {"opreg": opreg, "__name__": "__main__"}

    def run_cell(source):
        source = source.replace("NS", ns)
        if request.param == "exec":
            exec(source, namespace)
        else:
            namespace.setdefault("_ih", [""]).append(source)
            for statement in ast.parse(source).body:
                exec(compile(ast.Module([statement], []), f"<{hash(source)}>", "exec"), namespace)
        return namespace.get("f")

    return run_cell


def test_a_cell_replaces_only_what_it_registered(run_cell):
    op = run_cell(DEFINES.format(1))
    run_cell(KERNEL.format('"npu"', 7))
    for value in (1, 2):
        assert run_cell(DEFINES.format(value)) is op
        assert (op(0), op.kernel("npu")(0)) == (value, 7)
    run_cell(KERNEL.format('"npu"', 8))
    assert (op(0), op.kernel("npu")(0)) == (2, 8)


def test_cells_with_when_stack_and_replace_themselves(run_cell):
    op = run_cell(DEFINES.format(1))
    for value in (10, 11):
        run_cell(KERNEL.format('"CPU", when=lambda n: n > 0', value))
        run_cell(KERNEL.format('"CPU", when=lambda n: n > 5', value + 10))
    assert [op(0), op(1), op(6)] == [1, 11, 21]
    assert len(op._impls["CPU"]) == 3


def test_duplicates_in_a_notebook(run_cell):
    with pytest.raises(opreg.DuplicateRegistrationError):
        run_cell(DEFINES.format(1) + DEFINES.format(2))
    with pytest.raises(opreg.DuplicateRegistrationError):
        run_cell(KERNEL.format('"CPU"', 3))
    assert run_cell(KERNEL.format('"CPU", override=True', 4))(0) == 4
    assert run_cell(DEFINES.format(5))(0) == 5


def test_a_library_in_a_cell_restores_an_earlier_cells_kernel(run_cell):
    run_cell('f = opreg.define("NS::f(int n) -> int")' + KERNEL.format('"CPU"', 1))
    op = run_cell(
        'with opreg.Library("NS") as lib:\n'
        '    lib.impl("f", "CPU", override=True)(lambda n: 2)\n'
        "    assert f(0) == 2"
    )
    assert op(0) == 1


def test_one_code_object_that_runs_again(ns):
    code = compile(DEFINES.format("value").replace("NS", ns), "<cell>", "exec")
    namespace = {"opreg": opreg, "value": 1}
    for _ in range(3):
        exec(code, namespace)
    assert namespace["f"](0) == 1
    with pytest.raises(opreg.DuplicateRegistrationError):
        exec(code, {"opreg": opreg})


def test_a_fresh_process_finds_a_pickled_op_or_says_what_is_missing(load, ns, tmp_path):
    modules = [load(name, DEFINES.format(5).replace("::f", f"::{name}")) for name in "abc"]
    local = opreg.define(f"{ns}::local() -> ()")
    assert pickle.loads(pickle.dumps(local)) is local
    pickles = [pickle.dumps(module.f) for module in modules]
    Path(modules[1].__file__).unlink()
    changed = Path(modules[2].__file__)
    changed.write_text(changed.read_text().replace("int n", "float n"))
    program = f"""
import pickle
for data in {pickles!r}:
    try:
        print(pickle.loads(data)(0))
    except LookupError as error:
        print(error)
"""
    path = os.pathsep.join([str(tmp_path), str(Path(opreg.__file__).parents[1])])
    environment = os.environ | {"PYTHONPATH": path}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert done.stdout.decode().splitlines() == [
        "5",
        f"cannot unpickle the op {ns}::b: its module, {ns}_b, cannot be imported (No module named "
        f"'{ns}_b'). Install it here.",
        f"cannot unpickle the op {ns}::c: its schema was",
        f"  {ns}::c(int n) -> int",
        "and here is",
        f"  {ns}::c(float n) -> int",
    ], done.stderr.decode()


def test_a_removed_op_does_not_pickle(ns):
    with opreg.Library(ns) as lib:
        op = lib.define("f() -> ()")
    with pytest.raises(opreg.OpregError, match=r"ops pickle by name, but .* was removed"):
        pickle.dumps(op)
