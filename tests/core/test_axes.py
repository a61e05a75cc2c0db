"""The options `axes` and `autocast`, and the Abstract impl that follows from the first."""

import importlib
import json
import sys

import numpy as np
import pytest

import opreg
from opreg import abstract
from opreg._cli import main
from opreg._core.axes import bind_axes, merge_for

NORM = "norm(Tensor x, Tensor w) -> Tensor"
ROWS = "... [d], [d] -> ... [d]"


@pytest.fixture
def library():
    with opreg.Library("axed") as library:
        yield library


def test_shapes_and_dtype_follow(library):
    op = library.define(
        "f(int n, Tensor? bias, Tensor[] xs, *, Tensor(a!) out) -> (Tensor, Tensor(a!), Tensor)",
        axes="[d], ... [d], ... -> [d] ... [d], +",
    )
    out, x = abstract(("b", 2), "float32"), abstract(("b", 2, 5), "float16", "cpu")
    first, same, total = op(1, None, [x, x], out=out)
    assert (str(first.shape), first.dtype, total.shape) == ("(5, b, 2, 5)", np.float16, ())
    assert same is out


@pytest.mark.parametrize(
    ("x", "w", "words"),
    [
        ((2, 3), (2, 4), "the axis d has size 3 in 'x', of shape (2, 3), but 4 in 'w'"),
        ((2, 3), (1, 3), "axis 0 of ... has size 2 in 'x', of shape (2, 3), but 1 in 'w'"),
        ((2, 3), (3,), "... has rank 1 in 'x', of shape (2, 3), but 0 in 'w'"),
        ((), (3,), "'x' has shape (), but its term \"... [d]\" takes a rank of at least 1"),
    ],
)
def test_a_misfit_is_refused_by_name(library, x, w, words):
    op = library.define(NORM, axes="... [d], ... [d] -> ... [d]")
    with pytest.raises(opreg.ShapeError) as shapes:
        op(abstract(x, "float32"), abstract(w, "float32"))
    with pytest.raises(opreg.ShapeError) as mapped:
        opreg.vmap(op)(np.ones((7, *x)), np.ones((7, *w)))
    assert words in str(shapes.value) and words in str(mapped.value)


def test_a_graph_holds_equal_axes_equal(library):
    op = library.define(NORM, axes=ROWS)
    library.impl(op, "CPU")(lambda x, w: x * w)
    graph = opreg.capture(op, dynamic=True)(np.ones((2, 3)), np.ones(3))
    assert graph(np.ones((5, 4)), np.ones(4)).shape == (5, 4)
    with pytest.raises(opreg.GuardError):
        graph(np.ones((5, 4)), np.ones(2))


@pytest.mark.parametrize(
    ("schema", "axes", "why"),
    [
        ("f(Tensor x) -> Tensor", "[n] -> [k]", r"no argument has the axis \[k\]"),
        ("f(Tensor x) -> Tensor", "[n] -> _", "the term _ gives no shape"),
        ("f(Tensor x) -> Tensor[]", "n -> n", "they do not say how many tensors"),
        ("f(Tensor x) -> (Tensor, int)", "[n] -> [n]", "the result int is no tensor"),
    ],
)
def test_why_there_is_no_abstract_impl(library, schema, axes, why):
    with pytest.raises(opreg.MissingKernelError, match=f"`axes` cannot give one, as {why}"):
        library.define(schema, axes=axes)(abstract(3, "float32"))


def test_a_size_that_only_an_absent_argument_has(library):
    op = library.define("f(Tensor x, Tensor? w) -> Tensor", axes="[d], [d e] -> [e]")
    with pytest.raises(opreg.MissingKernelError, match="an argument that this call leaves out"):
        op(abstract(3, "float32"), None)


@pytest.mark.parametrize("key", ["Abstract", "Composite"])
def test_a_written_impl_comes_first_while_it_lasts(library, key):
    op, x = library.define("f(Tensor x) -> Tensor", axes="... -> ..."), abstract(3, "float32")
    with opreg.Library("axed") as other:
        other.impl(op, key)(lambda x: x > 0)
        assert op(x).dtype == bool
    assert op(x).dtype == np.float32


def test_a_kernel_of_another_dtype(library):
    op = library.define("f(Tensor x) -> Tensor", axes="... -> ...")
    library.impl(op, "CPU")(lambda x: x > 0)
    cure = r'derived from axes="\.\.\. -> \.\.\.".*for another, register an Abstract impl'
    with pytest.raises(opreg.ResultError, match=cure):
        opreg.compile(op)(np.ones(3))
    with pytest.raises(opreg.OpCheckError, match=cure):
        opreg.opcheck(op, (np.ones(3),))


def test_autocast_is_one_of_three(library):
    assert library.define(NORM, autocast=" Float32\n")._autocast == "float32"
    for wrong in ("float16", True):
        with pytest.raises(opreg.RegistrationError, match=r'`autocast` is "low".* or "widest"'):
            library.define("other(Tensor x) -> Tensor", autocast=wrong)
    with pytest.raises(opreg.RegistrationError, match="Define the op with autocast="):
        library.impl("norm", "AutocastCPU")


def test_an_override_takes_effect_and_a_failed_one_does_not(library):
    def define(scope, axes, **options):
        op = scope.define("f(Tensor x) -> Tensor", axes=axes, override=True, **options)
        scope.impl(op, "CPU", override=True)(lambda x: x - x.mean())
        return op

    x = np.arange(6.0).reshape(2, 3)
    mapped = opreg.compile(lambda x: opreg.vmap(opreg.ops.axed.f)(x))
    first = define(library, "n -> n")
    assert mapped(x)[0, 0] == -2.5  # The claim is false, so this shows the one call.
    with pytest.raises(opreg.SchemaError):
        define(library, "[n] -> n")
    assert opreg.ops.axed.f is first and mapped(x)[0, 0] == -2.5
    with opreg.Library("axed") as other:
        assert define(other, "[n] -> [n]", autocast="low")._autocast == "low"
        assert mapped(x)[0, 0] == -1
    assert opreg.ops.axed.f._autocast is None and mapped(x)[0, 0] == -2.5


def test_other_axes_keep_the_impls(library):
    old = library.define("f(Tensor x) -> Tensor")
    library.impl(old, "CPU")(lambda x: x + 1)
    with opreg.Library("axed") as patch, opreg.Library("axed") as other:
        patch.impl(old, "CPU", override=True)(lambda x: x + 2)
        new = other.define("f(Tensor x) -> Tensor", axes="n -> n", override=True)
        graph = opreg.capture(new)(np.zeros(1))
        assert graph(np.zeros(1)) == 2
        patch.close()
        assert new(np.zeros(1)) == 1
    assert old(np.zeros(1)) == 1
    with pytest.raises(opreg.GuardError, match="defined anew"):
        graph(np.zeros(1))


MODULE = """
import opreg

@opreg.custom_op("axed_file::f(Tensor x) -> Tensor", axes={!r}, autocast="widest")
def f(x):
    return x - x.mean()
"""


def test_a_reload_takes_effect_and_the_command_line_shows_it(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "axed_file.py").write_text(MODULE.format("n -> n"))
    main(["ops", "axed_file", "--json"])
    entry = next(e for e in json.loads(capsys.readouterr().out) if e["name"] == "axed_file::f")
    assert (entry["axes"], entry["autocast"]) == ("n -> n", "widest")
    assert entry["keys"]["Abstract"] == ["axes"]

    module, x = sys.modules["axed_file"], np.arange(6.0).reshape(2, 3)
    mapped = opreg.compile(lambda x: opreg.vmap(module.f)(x))
    assert mapped(x)[0, 0] == -2.5
    (tmp_path / "axed_file.py").write_text(MODULE.format("[n] -> [n]"))
    assert mapped(x)[0, 0] == -2.5 and importlib.reload(module) and mapped(x)[0, 0] == -1
    assert module.f.explain(abstract(3, "float32")).endswith(
        "shapes: from its axes\n  axes: [n] -> [n]\n  autocast: widest"
    )


def test_labels_for_sharding(library):
    op = library.define(
        "f(Tensor(a!) x, Tensor[] w, Tensor? b) -> Tensor", axes="... s [d], s [d], _ -> + [d] s"
    )
    bound = bind_axes(op, [[(2, 3, 4)], [(3, 4), (3, 4)], [(9,)]])
    assert (bound.sizes, bound.free) == ({"...0": 2, "s": 3, "d": 4}, ("...0", "s"))
    assert bound.operands == [("...0", "s", None), ("s", None), ("s", None), (None,)]
    assert (bound.output(0, 2), bound.output(1, 3)) == ((None, "s"), ("...0", "s", None))


@pytest.mark.parametrize(
    ("axes", "shapes", "batched", "name"),
    [
        ("... s, s -> ... s", [(2, 3), (3,)], [True, False], "..."),
        ("... s, s -> ... s", [(2, 3), (3,)], [True, True], "s"),
        ("s ..., s ... -> s ...", [(2, 3), (2, 3)], [True, True], "..."),
        ("... s, ... -> ... s", [(2, 3), (2,)], [True, False], "s"),
        ("b s, b s -> + s", [(2, 3), (2, 3)], [True, True], "s"),
        ("i, j -> i j", [(2,), (3,)], [True, True], None),
        (ROWS, [(2, 3), (3,)], [False, True], None),
    ],
)
def test_the_axis_that_takes_a_batch(library, axes, shapes, batched, name):
    merge = merge_for(library.define(NORM, axes=axes), [[s] for s in shapes], batched, 5)
    assert (merge and merge.name) == name
