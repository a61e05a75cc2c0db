"""What each schema type takes, and what the kernel gets for it."""

import collections
import enum
import fractions
import re

import numpy as np
import pytest

import opreg


class Level(enum.IntEnum):
    HIGH = 3


class Word(enum.StrEnum):
    SUM = "sum"


class Index:
    def __index__(self):
        return 7


Pair = collections.namedtuple("Pair", "a b")

TAKEN = [
    *[("int", v, 3) for v in (3, np.int8(3), np.uint64(3), Level.HIGH, np.array(3))],
    ("int", Index(), 7),
    ("SymInt", 2**70, 2**70),
    *[("float", v, 2.0) for v in (2.0, 2, np.float16(2), np.longdouble(2), np.int32(2))],
    ("float", np.array(2.0, np.longdouble), 2.0),
    *[("bool", v, True) for v in (True, np.True_, np.array(True))],
    *[("complex", v, 2 + 0j) for v in (2, 2.0, 2 + 0j, np.complex64(2), np.clongdouble(2))],
    *[("Scalar", v, v) for v in (True, 1, 1.5, 1j)],
    *[("Scalar", np.array(v)[()], v) for v in (True, 1, 1.5, 1j)],
    *[("str", v, "sum") for v in ("sum", Word.SUM, np.str_("sum"))],
    *[("ScalarType", v, np.dtype("f8")) for v in (np.dtype("f8"), np.float64, "float64", float)],
    *[("Device", v, opreg.Device("cpu")) for v in ("cpu", "CPU:0", opreg.Device("cpu"))],
    *[("int[]", v, [1, 2]) for v in ([1, 2], (1, np.int8(2)), Pair(1, 2))],
    ("int[2]", 5, [5, 5]),
    ("int[1]", [1, 2], [1, 2]),
    ("int?", None, None),
    ("int[]?", None, None),
    ("float?[]", (1, None), [1.0, None]),
    ("int[][]", ((1,), ()), [[1], []]),
    ("(int, float)", [1, 2], (1, 2.0)),
    ("Dict(str, float)", collections.OrderedDict(a=1), {"a": 1.0}),
    ("Any", {1}, {1}),
    ("my.Thing", {1}, {1}),
]

REFUSED = [
    *[("int", v) for v in (True, np.True_, 1.0, "1", None, np.timedelta64(1), np.ones(1, int))],
    ("int", np.ma.masked_array(1, mask=True)),
    ("int", np.datetime64(1, "ns")),
    *[("float", v) for v in (True, 1j, "1", fractions.Fraction(1), 10**400, np.complex64(1))],
    *[("bool", v) for v in (1, None, "True")],
    *[("Scalar", v) for v in ("1", None, np.ones(2), np.str_("1"), np.array(1, object))],
    ("str", b"sum"),
    *[("ScalarType", v) for v in (None, "floot", "f8,(", dict, 3, np.floating, np.ones(1))],
    *[("Device", v) for v in (0, "cdua", "cuda:x", "meta", None)],
    *[("Generator", v) for v in (0, None, np.random.RandomState(0))],
    *[("int[]", v) for v in (1, "12", {1}, range(2), [1.0], np.ones(2, int), None)],
    ("int[2]", 1.5),
    ("(int, int)", (1, 2, 3)),
    *[("Dict(str, int)", v) for v in ({1: 1}, {"a": "b"}, [("a", 1)])],
    *[("Tensor", v) for v in (None, 1.0, [1.0], np.ndarray, memoryview(b"a"))],
    ("Tensor[]", np.ones((2, 2))),
    ("my.Thing", None),
]


@pytest.mark.parametrize(("type", "value", "expected"), TAKEN, ids=lambda v: repr(v)[:20])
def test_taken(received, type, value, expected):
    got = received(type, value)
    assert got == expected
    assert repr(got) == repr(expected)
    assert got.__class__ is expected.__class__


@pytest.mark.parametrize(("type", "value"), REFUSED, ids=lambda v: v.__class__.__name__)
def test_refused(received, type, value):
    with pytest.raises(opreg.CallError, match=r"^t::f: argument .v"):
        received(type, value)


def test_a_generator_and_an_array_arrive_as_they_are(received):
    rng, x = np.random.default_rng(0), np.ones(2)
    assert received("Generator?", rng) is rng
    assert received("Tensor", x) is x


def test_a_bfloat16_scalar_is_a_float(received):
    import ml_dtypes

    assert repr(received("float", ml_dtypes.bfloat16(1.5))) == "1.5"


def test_a_numpy_scalar_for_a_tensor_becomes_0d(received):
    got = received("Tensor", np.float32(2))
    assert (type(got), got.shape, got.dtype, got) == (np.ndarray, (), np.float32, 2)


def test_a_subclass_arrives_as_a_plain_view_and_is_returned_as_itself(make, tmp_path):
    def square(x):
        assert type(x) is np.ndarray
        x[...] = x * x
        return x

    op = make("(Tensor(a!) x) -> Tensor(a!)", square)
    mapped = np.memmap(tmp_path / "data", float, "w+", shape=(2, 2))
    mapped[...] = [[1, 2], [3, 4]]
    for x in (np.array(mapped).view(np.matrix), mapped):
        assert op(x) is x
        assert x.tolist() == [[1, 4], [9, 16]]


def test_byte_swapped_and_unaligned_arrays(make):
    swapped = np.arange(3).astype(">f8")
    unaligned = np.zeros(25, np.uint8)[1:].view("f8")
    unaligned[:] = range(3)
    assert not unaligned.flags.aligned
    op = make("(Tensor x) -> (Tensor, bool)", lambda x: (x + 1, x.flags.aligned), contiguous=True)
    for x in (swapped, unaligned):
        result, aligned = op(x)
        assert (result.tolist(), aligned) == ([1, 2, 3], True)


@pytest.mark.parametrize(
    ("type", "value", "problem"),
    [
        (
            "Tensor",
            [1.0, 2.0],
            "'v' must be a Tensor, but got a list of 2 items. Convert it with np.asarray(x): only "
            "you know the dtype that you mean.",
        ),
        (
            "Tensor",
            np.ma.masked_array([1.0]),
            "'v' must be a Tensor, but got MaskedArray float64[1]. A kernel would ignore its "
            "mask: pass .filled(value), or .data and .mask apart.",
        ),
        (
            "Tensor(a!)[]",
            [np.ones(1), np.broadcast_to(1.0, (2, 3))],
            "'v[1]' is written, but got a read-only ndarray float64[2, 3]. Pass a writeable copy.",
        ),
        (
            "Tensor(a!)",
            np.float64(1),
            "'v' is written, but got a NumPy float64 scalar, which cannot be. Pass a 0-d array, "
            "such as x[i, ...] for one element of x.",
        ),
        ("int[][]", [[1], [2, 0.5]], "'v[1][1]' must be an int, but got float 0.5."),
        ("int", np.zeros((1000, 9), "f4"), "'v' must be an int, but got ndarray float32[1000, 9]."),
        ("float", 10**5000, "'v' is too large for a float: got an int of about 5000 digits."),
        ("int", "x" * 10**6, f"'v' must be an int, but got str '{'x' * 39}...."),
        (
            "Device",
            "cdua",
            "'v' must be a Device or its name, but got str 'cdua'. 'cdua' is not a device. Did "
            "you mean 'CUDA'?",
        ),
    ],
    ids=lambda v: v.__class__.__name__,
)
def test_messages(received, type, value, problem):
    with pytest.raises(opreg.CallError) as caught:
        received(type, value)
    assert str(caught.value) == f"t::f: argument {problem}\n  schema: t::f({type} v) -> ()"


def test_a_read_only_written_argument_stops_the_call_before_the_kernel(make):
    op = make("(Tensor(a!) x, Tensor(b!) out) -> ()", lambda x, out: x.fill(1))
    x, out = np.zeros(2), np.zeros(2)
    out.flags.writeable = False
    for call in (lambda: op(x, out), lambda: op._run("CPU", (x, out), {})):
        with pytest.raises(ValueError, match=re.escape("argument 'out' is written")):
            call()
    assert not x.any()
