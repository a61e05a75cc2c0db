"""Every form of the language parses to the right record and prints back."""

import copy
import pickle

import numpy as np
import pytest

from opreg._schema import NamedDefault, call_default, parse_in_namespace, parse_schema

BASES = (
    "Tensor int SymInt float bool SymBool complex str Scalar ScalarType Device DeviceIndex Layout "
    "MemoryFormat Generator Stream Storage QScheme Any"
)


def argument(text):
    (only,) = parse_schema(f"ns::op({text}) -> ()").arguments
    return only


def shape(type):
    return (type.kind, *map(shape, type.elements)) if type.elements else type.kind


@pytest.mark.parametrize(
    ("text", "name", "overload"),
    [("ns::op", "ns::op", ""), ("ns::op.out", "ns::op", "out"), ("_C::_op._v2", "_C::_op", "_v2")],
)
def test_names(text, name, overload):
    schema = parse_schema(f"{text}() -> ()")
    assert (schema.name, schema.overload, schema.full_name) == (name, overload, text)


@pytest.mark.parametrize("text", ["op.out() -> ()", "ns::op.out() -> ()"])
def test_a_library_fills_in_its_namespace(text):
    assert parse_in_namespace(text, "ns") == parse_schema("ns::op.out() -> ()")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((base, base) for base in BASES.split()),
        ("Tensor?", ("Optional", "Tensor")),
        ("int[]", ("List", "int")),
        ("int[2]", ("List", "int")),
        ("int[]?", ("Optional", ("List", "int"))),
        ("Tensor?[]", ("List", ("Optional", "Tensor"))),
        ("int[][]", ("List", ("List", "int"))),
        ("(Tensor, int)", ("Tuple", "Tensor", "int")),
        ("Dict(str, Tensor[])", ("Dict", "str", ("List", "Tensor"))),
        ("__torch__.torch.classes.ns.Queue", "Class"),
    ],
)
def test_types(text, expected):
    type = argument(f"{text} x").type
    assert shape(type) == expected
    assert str(type) == text
    assert type.holds_tensor == ("Tensor" in text)
    assert type.size == (2 if text == "int[2]" else None)


@pytest.mark.parametrize(
    ("text", "plain", "is_mutable", "aliases"),
    [
        ("Tensor", "Tensor", False, ""),
        ("Tensor(a!)", "Tensor", True, "a"),
        ("Tensor!", "Tensor", True, ""),
        ("Tensor(a!)?", "Tensor?", True, "a"),
        ("Tensor!?", "Tensor?", True, ""),
        ("Tensor(a!)[]", "Tensor[]", True, "a"),
        ("Tensor(a!)?[]", "Tensor?[]", True, "a"),
        ("Tensor[](a!)", "Tensor[]", True, "a"),
        ("Tensor[](a!)?", "Tensor[]?", True, "a"),
        ("Tensor(a)", "Tensor", False, "a"),
        ("Tensor(a)?", "Tensor?", False, "a"),
        ("Tensor(a)[]", "Tensor[]", False, "a"),
        ("Tensor[](a)", "Tensor[]", False, "a"),
        ("Tensor(a -> *)", "Tensor", False, "a*"),
        ("Tensor(a|b)", "Tensor", False, "ab"),
        ("Tensor(*)", "Tensor", False, "*"),
        ("Tensor(a! -> a|b)", "Tensor", True, "ab"),
        ("(Tensor(a), Tensor(b!)[])", "(Tensor, Tensor[])", True, "ab"),
        ("Dict(str, Tensor(a!))", "Dict(str, Tensor)", True, "a"),
    ],
)
def test_writes_and_aliases(text, plain, is_mutable, aliases):
    schema = parse_schema(f"ns::op({text} x) -> ()")
    (x,) = schema.arguments
    assert (str(x.type), x.is_mutable, x.aliases) == (plain, is_mutable, frozenset(aliases))
    assert schema.is_mutable is is_mutable
    assert str(x) == f"{text} x"


@pytest.mark.parametrize(
    ("text", "default", "in_a_call"),
    [
        ("Tensor? x=None", None, None),
        ("int[2]? x=None", None, None),
        ("bool x=True", True, True),
        ("bool x=False", False, False),
        ("int x=-1", -1, -1),
        ("int x=0x2F", 47, 47),
        ("int x=-0x1e", -30, -30),
        ("int x=-9223372036854775808", -(2**63), -(2**63)),
        ("float x=1.", 1.0, 1.0),
        ("float x=1e-5", 1e-5, 1e-5),
        ("float x=-.5E+3", -500.0, -500.0),
        ("float x=-inf", -np.inf, -np.inf),
        ("float x=1", 1.0, 1.0),
        ("float[] x=[1, 2.5]", [1.0, 2.5], [1.0, 2.5]),
        ("complex x=2", 2 + 0j, 2 + 0j),
        ("complex x=1-2j", 1 - 2j, 1 - 2j),
        ("Scalar x=1", 1, 1),
        ('str x="x"', "x", "x"),
        ("str x='x'", "x", "x"),
        (r'str x="\n"', "\n", "\n"),
        (r'''str x="\"'\\\101"''', "\"'\\A", "\"'\\A"),
        ('str x="a,\xa0 b) -> *"', "a,\xa0 b) -> *", "a,\xa0 b) -> *"),
        ("int[] x=[]", [], []),
        ("int[2] x=[]", [], []),
        ("int[] x=[0,1]", [0, 1], [0, 1]),
        ("int[][] x=[[0],[]]", [[0], []], [[0], []]),
        ("int[2] x=0", [0, 0], [0, 0]),
        ("float[2]? x=1", [1.0, 1.0], [1.0, 1.0]),
        ("(int, float) x=(1, 2)", (1, 2.0), (1, 2.0)),
        ("int x=Mean", "Mean", 1),
        ("ScalarType? x=long", "long", np.dtype("int64")),
        ("ScalarType x=float", "float", np.dtype("float32")),
        ("ScalarType x=4", 4, np.dtype("int64")),
        ("MemoryFormat x=contiguous_format", "contiguous_format", "contiguous_format"),
        ("MemoryFormat x=0", 0, "contiguous_format"),
        ("Layout x=strided", "strided", "strided"),
        ("Device x='cuda:1'", "cuda:1", "cuda:1"),
    ],
)
def test_defaults(text, default, in_a_call):
    x = argument(text)
    assert x.has_default
    # repr tells 1 from 1.0 and True, inside lists too.
    assert repr(x.default) == repr(default)
    assert repr(call_default(x)) == repr(in_a_call)
    assert repr(argument(str(x)).default) == repr(default)


def test_a_name_is_told_from_a_string():
    assert isinstance(argument("int x=Mean").default, NamedDefault)
    assert not isinstance(argument("str x='Mean'").default, NamedDefault)


def test_arguments():
    schema = parse_schema("ns::op(Tensor self, int from=0, *, Tensor(a!) out, ...) -> ()")
    assert [(a.name, a.has_default, a.kwarg_only) for a in schema.arguments] == [
        ("self", False, False),
        ("from", True, False),
        ("out", False, True),
    ]
    assert (schema.is_vararg, schema.is_varret) == (True, False)


@pytest.mark.parametrize(
    ("text", "returns", "printed"),
    [
        ("()", [], "()"),
        ("None", [], "()"),
        ("Tensor", [("Tensor", "")], "Tensor"),
        ("(Tensor)", [("Tensor", "")], "Tensor"),
        ("Tensor out", [("Tensor", "out")], "Tensor out"),
        ("(Tensor q, Tensor? k)", [("Tensor", "q"), ("Tensor?", "k")], "(Tensor q, Tensor? k)"),
        ("Tensor[]", [("Tensor[]", "")], "Tensor[]"),
        ("(int, float)", [("int", ""), ("float", "")], "(int, float)"),
        ("((int, float))", [("(int, float)", "")], "((int, float))"),
        ("...", [], "..."),
        ("(Tensor, ...)", [("Tensor", "")], "(Tensor, ...)"),
    ],
)
def test_returns(text, returns, printed):
    schema = parse_schema(f"ns::op() -> {text}")
    assert [(str(r.type), r.name) for r in schema.returns] == returns
    assert schema.is_varret == ("..." in text)
    assert str(schema) == f"ns::op() -> {printed}"


TIDY = "ns::op(Tensor! ids, Tensor? w, Tensor[] xs, int x=1) -> Tensor"


def test_tight_and_loose_spacing():
    text = "ns::op(Tensor !ids,Tensor ?w,Tensor []xs,int x = 1)->Tensor"
    assert str(parse_schema(text)) == TIDY


@pytest.mark.parametrize(
    "blank",
    ["   ", "\r\n", *"\t\n\r\f\x85\xa0\u2007\u2009\u202f\u2028\u3000\ufeff\u200b\u2060"],
    ids=ascii,
)
def test_pasted_blanks(blank):
    assert str(parse_schema(blank + TIDY.replace(" ", blank) + blank)) == TIDY


def test_schemas_that_differ_are_unequal():
    arguments = [
        *("Scalar x", "Scalar y", "*, Scalar x", "Scalar x=1", "Scalar x=1.0", "Scalar x=True"),
        *("int x", "SymInt x", "int[] x", "int[2] x", "int x, ...", "a.B x", "a.C x"),
        *("Tensor[] x", "Tensor(a)[] x", "Tensor(a!)[] x", "Tensor(b!)[] x", "Tensor[](a!) x"),
    ]
    schemas = [parse_schema(f"ns::op({text}) -> ()") for text in arguments * 2]
    assert len(set(schemas)) == len(arguments)
    assert len({schema.arguments for schema in schemas}) == len(arguments) - 1
    assert schemas[0] != str(schemas[0])


def test_records_are_frozen():
    schema = parse_schema("ns::op(int[][] x=[[0]]) -> ()")
    (x,) = schema.arguments
    for record, field in [(schema, "name"), (x, "default"), (x.type, "kind")]:
        with pytest.raises(AttributeError, match="frozen"):
            setattr(record, field, "other")
        with pytest.raises(AttributeError, match="frozen"):
            delattr(record, field)
    x.default[0].append(1)
    call_default(x)[0].append(1)
    assert x.default == call_default(x) == [[0]]


def test_records_pickle_and_copy():
    schema = parse_schema("ns::op.v(Tensor(a!)?[] x, int r=Mean, *, float f=nan) -> Tensor(a!)")
    for twin in (pickle.loads(pickle.dumps(schema)), copy.copy(schema), copy.deepcopy(schema)):
        assert twin == schema
        assert hash(twin) == hash(schema)
        assert not twin.arguments[0].has_default
        assert call_default(twin.arguments[1]) == 1
