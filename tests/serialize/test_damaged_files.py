"""Files that must not load."""

import gzip
import pickle
import struct
import sys

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from tests.fuzz import graph_files
from tests.saving import samples
from tests.serialize import format


@pytest.fixture
def saved(path):
    """The bytes of a small graph with a parameter, a view and a write through one."""
    weight = opreg.tensor(np.arange(4.0))

    def fn(x):
        x[1] = 5
        return xp.as_strided(x * weight, (2,), (16,))

    opreg.capture(fn)(np.ones(4)).save(path)
    return path.read_bytes()


@pytest.fixture
def refused(path):
    def refused(data, message):
        path.write_bytes(data)
        with pytest.raises(opreg.GraphFileError, match=message) as caught:
            graph_files.load_in_bounds(path)
        assert str(caught.value).startswith(f"cannot load {path}: ")

    return refused


def test_fuzzed_files(tmp_path):
    tally = graph_files.run(150, 0, tmp_path)
    assert tally["refused"] > 100 and tally["ran"] > 5


def test_every_truncation_and_every_changed_byte_is_refused(saved, path):
    for at in range(len(saved)):
        path.write_bytes(saved[:at])
        with pytest.raises(opreg.GraphFileError, match="truncated" if at else "empty"):
            opreg.Graph.load(path)
        path.write_bytes(saved[:at] + bytes([saved[at] ^ 1]) + saved[at + 1 :])
        with pytest.raises(opreg.GraphFileError, match="checksum" if at >= 40 else None):
            opreg.Graph.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data + b"\n", "header calls for only"),
        (lambda data: data.replace(b"\r\n", b"\n"), "line ends"),
        (lambda data: data.replace(b"\n", b"\r\n"), "line ends"),
        (gzip.compress, "gzip"),
        (pickle.dumps, "pickle"),
        (lambda data: b"{}", "not a graph file"),
        (lambda data: format.join(*format.split(data), version=2), "format 2.*Upgrade opreg"),
        (lambda data: data[:12] + struct.pack("<I", 2**20) + data[16:], "truncated"),
        (lambda data: data[:16] + struct.pack("<Q", 2**40) + data[24:], "limits are"),
        (lambda data: data[:24] + struct.pack("<Q", 2**40) + data[32:], "truncated"),
        (lambda data: format.join(b"[" * 100_000, []), "nests too deep"),
        (lambda data: format.join([], []), "holds no graph"),
    ],
)
def test_a_foreign_or_newer_file_is_refused(saved, refused, change, message):
    refused(change(saved), message)


def entry(table, kind, *start):
    return next(e for e in table if e[: 1 + len(start)] == [kind, *start])


def node(table, name):
    def name_of(op):
        return table[op][1] if table[op][0] == "op" else name_of(table[op][1])

    return next(node for node in table if type(node[0]) is int and name_of(node[0]) == name)


def key_of_the_write(table):
    return node(table, "opreg::assign")[1][2]["tuple"][0]["step"]


@pytest.mark.parametrize(
    ("place", "index", "value", "message"),
    [
        (lambda t: entry(t, "array"), 2, [5], "outside its buffer"),
        (lambda t: entry(t, "array"), 5, -8, "outside its buffer"),
        (lambda t: entry(t, "array"), 6, [2**62], "outside its buffer"),
        (lambda t: entry(t, "array"), 2, [3], r"parameter is a float64\[3\]"),
        (lambda t: entry(t, "dtype"), 1, "|O", "dtype is unknown"),
        (lambda t: entry(t, "dtype"), 1, "<f16/1", "this machine lacks"),
        (lambda t: entry(t, "class", "builtins", "dict"), 1, "this", "Import this before"),
        (lambda t: node(t, "opreg::multiply")[1], 0, {"value": 9}, "before anything gives it"),
        (lambda t: node(t, "opreg::multiply")[1], 0, 2.0, "no Tensor for the argument"),
        (
            lambda t: node(t, "opreg::multiply")[2],
            slice(1, 1),
            [0],
            "outputs that its schema rules out",
        ),
        (lambda t: node(t, "opreg::restride")[1], 2, [[4]], "reaches outside"),
        (lambda t: node(t, "opreg::restride")[1], 1, [1], r"its op gives \(float64\[1\]\)"),
        (key_of_the_write, 1, {"tuple": [1]}, "gives no view"),
        (key_of_the_write, 1, {"tuple": [[1], {"ellipsis": []}]}, "gives no view"),
        (key_of_the_write, 1, {"tuple": [4, {"ellipsis": []}]}, "out of bounds"),
        (
            lambda t: entry(t, "graph")[1]["handles"][-1][2]["tuple"][-1]["step"],
            2,
            [[4]],
            "reaches outside",
        ),
        (lambda t: entry(t, "graph")[1]["sources"][0], 3, False, "lacks a write, or adds one"),
    ],
)
def test_a_right_checksum_does_not_get_damage_past(saved, refused, place, index, value, message):
    table, buffers = format.split(saved)
    place(table)[index] = value
    refused(format.join(table, buffers), message)
    assert "this" not in sys.modules


def test_a_file_cannot_name_the_constructor_that_a_run_calls(path, refused):
    opreg.capture(lambda: ["a"])().save(path)
    table, buffers = format.split(path.read_bytes())
    entry(table, "class", "builtins", "list")[1:3] = "threading", "Thread"
    refused(format.join(table, buffers), "a Thread, which a saved graph cannot build")


def test_a_view_of_a_parameter_cannot_ask_for_a_copy(path, refused):
    weight = xp.asarray(np.ones((1, 2)))
    wide = np.broadcast_to(weight, (3, 2)).reshape(3, 1, 2)
    opreg.capture(lambda: weight + wide)().save(path)
    table, buffers = format.split(path.read_bytes())
    stretch, reshape = entry(table, "view")[2]
    stretch["step"][1], reshape["step"][1] = [10**7, 2], [2 * 10**7]
    refused(format.join(table, buffers), "no view of the one")


def test_a_class_whose_fields_have_changed_is_refused(path, refused):
    samples.tour_graph().save(path)
    table, buffers = format.split(path.read_bytes())
    entry(table, "class", samples.__name__, "Pair")[4].reverse()
    refused(format.join(table, buffers), r"Pair had the fields \['second', 'first'\]")


def define(lib, schema="twice(Tensor x) -> Tensor", abstract=lambda x: np.empty_like(x), **options):
    op = lib.define(schema, **options)
    op.impl("Composite")(lambda x: x * 2)
    op.impl("Autograd")(lambda ctx, grad: grad * 3)
    op.impl_abstract(abstract)
    return op


def test_an_op_must_be_registered_as_it_was(path, refused):
    with opreg.Library("changing") as lib:
        opreg.capture(define(lib))(np.ones(2)).save(path)
    data = path.read_bytes()
    refused(data, f"changing::twice, which is not registered.*That was {__name__}")
    for change, message in [
        ({"schema": "twice(Tensor(a) x) -> Tensor(a)"}, r"(?s)twice\(Tensor x\).*Tensor\(a\) x"),
        ({"effectful": True}, "effectful"),
        ({"abstract": lambda x: np.empty_like(x, shape=3)}, r"twice.*op gives \(float64\[3\]\)"),
    ]:
        with opreg.Library("changing") as lib:
            define(lib, **change)
            refused(data, message)
    with opreg.Library("changing") as lib:
        op = define(lib)
        loaded = opreg.Graph.load(path)
        assert loaded(np.ones(2)).tolist() == [2, 2]
        op.impl("Abstract", override=True)(lambda x: np.empty_like(x, shape=3))
        with pytest.raises(opreg.GuardError, match="Abstract impl of changing::twice"):
            loaded(np.ones(2))


def test_an_expanded_op_is_needed_only_for_its_gradient(path, refused):
    with opreg.Library("changing") as lib:
        opreg.decompose(opreg.capture(define(lib))(np.ones(()))).save(path)
    result = opreg.Graph.load(path)(opreg.tensor(1.0, requires_grad=True))
    assert result.item() == 2
    with pytest.raises(opreg.GradientError, match="changing::twice"):
        result.backward()
    with opreg.Library("changing") as lib:
        define(lib, "twice(Tensor? x) -> Tensor")
        refused(path.read_bytes(), r"Tensor\? x")


@pytest.mark.parametrize("op", ["add", "max", "mul"])
def test_a_long_expression_cannot_take_quadratic_memory(path, op):
    table = [["symbol", "n", "int", "input", 0, None, None, ""]] * 5000
    steps = [["symbol", 0]]
    for i in range(1, len(table)):
        steps += [["symbol", i], [op, len(steps) - 1, len(steps)]]
    path.write_bytes(format.join([*table, ["expression", steps]], []))
    with pytest.raises(opreg.GraphFileError, match="expands too far"):
        graph_files.load_in_bounds(path)


def test_a_leaf_must_be_defined(path, refused):
    opreg.capture(samples.two_leaves)(np.ones(2)).save(path)
    table, buffers = format.split(path.read_bytes())
    key = entry(table, "leaf")[1]
    key["schema"] = key["schema"].replace("dense", "absent")
    refused(format.join(table, buffers), "no leaf here is the saved::absent")
