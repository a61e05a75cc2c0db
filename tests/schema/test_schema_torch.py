"""The parser against PyTorch's, on every schema that the installed PyTorch declares."""

import random
import re
from importlib.resources import files

import numpy as np
import pytest

from opreg._schema import NamedDefault, call_default, judge, parse_schema

pytestmark = pytest.mark.peer

# Forms that kernel libraries use and ATen does not. Two are tested only in test_schema_forms.py:
# PyTorch reads `0x2F` as 0, and shows no letter for `Tensor(a!)?[]`.
EXTENSION_SCHEMAS = [
    "ns::a(Tensor! x, Tensor!? y, Tensor(a!)? z, Tensor(b!)[] w, Tensor[](c!)? v) -> ()",
    "ns::b(Tensor(a|b) x, Tensor(*) y, Tensor[](c) z, Tensor(d)? w) -> (Tensor q, Tensor? k)",
    "ns::c((Tensor, int) x, Dict(str, Tensor) y, int[][] z, Any w, Stream s) -> ((int, int))",
    r"""ns::d(int a=-47, float b=1., complex c=1j, str d='x', str e="\n\101", float f=1) -> int""",
    "ns::e(Tensor !ids,Tensor ?w,Tensor []xs,float[2] from = 1.5,*,Tensor k)->Tensor out",
]


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(scope="module")
def texts():
    path = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    source = path.read_text(encoding="utf-8")
    found = re.findall(r"^- func: (.+)$", source, re.MULTILINE)
    assert len(found) == source.count("\n- func:") > 2000
    return [f"aten::{text}" for text in found]


def torch_spelling(type):
    """A type as `str(argument.real_type)` gives it."""
    inner = ", ".join(map(torch_spelling, type.elements))
    if inner:
        return f"{type.kind}[{inner}]"
    renamed = {"SymInt": "int", "DeviceIndex": "int", "SymBool": "bool", "Scalar": "number"}
    return renamed.get(type.kind, type.kind)


def torch_aliases(argument):
    """The alias letters and the write mark of an argument of PyTorch's."""
    info = argument.alias_info
    if info is None:
        return set(), False
    # A bare `!` gets a made-up letter that starts with `$`.
    return {s for s in info.before_set | info.after_set if s[0] != "$"}, info.is_write


def printed_marks(text):
    """Every alias mark of a printed schema, with what stands next to it."""
    text = re.sub(r"\(\$\d+! -> \)", "!", text)
    marks = re.findall(r"(Tensor|\])\(([a-z*|]+)(!?)((?: -> [a-z*|]+)?)\)", text)
    return [(on, set(before.split("|")), bang, after) for on, before, bang, after in marks]


def assert_same_default(ours, theirs):
    assert ours.has_default == theirs.has_default_value()
    if isinstance(ours.default, NamedDefault):
        # PyTorch keeps only the integer code, which must mean what the name does.
        coded = parse_schema(f"ns::op({ours.type} x={theirs.default_value}) -> ()")
        assert call_default(ours) == call_default(coded.arguments[0])
    elif ours.type.kind == "Optional" and ours.type.elements[0].size and ours.default:
        # PyTorch leaves one number for an optional fixed list unexpanded.
        size = ours.type.elements[0].size
        assert ours.default in (theirs.default_value, [theirs.default_value] * size)
    else:
        assert repr(ours.default) == repr(theirs.default_value)


def assert_agrees(torch, text):
    ours, theirs = parse_schema(text), torch._C.parse_schema(text)
    assert (ours.name, ours.overload) == (theirs.name, theirs.overload_name)
    assert ours.is_mutable == theirs.is_mutable
    pairs = [
        *zip(ours.arguments, theirs.arguments, strict=True),
        *zip(ours.returns, theirs.returns, strict=True),
    ]
    for mine, other in pairs:
        assert (mine.name, mine.kwarg_only) == (other.name, other.kwarg_only)
        assert torch_spelling(mine.type) == str(other.real_type)
        sized = mine.type.elements[0] if mine.type.kind == "Optional" else mine.type
        assert sized.size == other.N
        letters, writes = torch_aliases(other)
        assert mine.is_mutable == writes
        # Python cannot see the letters on a list's elements; the printed schema shows them.
        assert mine.aliases == letters or (not letters and ")[]" in str(mine).replace("?", ""))
        assert_same_default(mine, other)
    assert printed_marks(str(ours)) == printed_marks(str(theirs))
    # Only the printed schema tells the symbolic types from the plain ones.
    symbolic = re.compile(r"\b(?:SymInt|SymBool|bool)\b")
    assert symbolic.findall(str(ours)) == symbolic.findall(str(theirs))
    assert torch._C.parse_schema(str(ours)) == theirs


def test_every_native_schema_agrees(torch, texts):
    for text in texts:
        try:
            assert_agrees(torch, text)
        except Exception as error:
            error.add_note(text)
            raise


@pytest.mark.parametrize("text", EXTENSION_SCHEMAS)
def test_extension_forms_agree(torch, text):
    assert_agrees(torch, text)


def test_every_native_schema_prints_back(texts):
    for text in texts:
        schema = parse_schema(text)
        assert parse_schema(str(schema)) == schema, text


def test_every_native_schema_survives_respacing(texts):
    rng = random.Random(0)
    pieces = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|->|::|[\d.]+e-\d+|[\w.]+|\S)""")
    blanks = ["", " ", "   ", "\t", "\n", "\r\n", "\r", "\xa0"]
    for text in texts:
        tight = loose = ""
        for piece in pieces.findall(text):
            gap = " " if re.match(r"\w\w", tight[-1:] + piece[0]) else ""
            tight += gap + piece
            loose += (rng.choice(blanks) or gap) + piece
        assert parse_schema(tight) == parse_schema(loose) == parse_schema(text), text


def test_what_pytorch_prints_means_the_same(torch, texts):
    for text in texts:
        ours, printed = parse_schema(text), parse_schema(str(torch._C.parse_schema(text)))
        for mine, other in zip(ours.arguments, printed.arguments, strict=True):
            assert (mine.name, mine.aliases) == (other.name, other.aliases), text
            assert call_default(mine) == call_default(other), text


@pytest.mark.filterwarnings("error")
def test_define_finds_no_slip_in_a_native_schema(texts):
    for text in texts:
        schema = parse_schema(text)
        assert judge(schema) is schema


def test_dtype_names_and_codes_are_pytorchs(torch):
    names = (
        "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 short int long half float double "
        "float16 float32 float64 bfloat16 cfloat cdouble complex64 complex128 float8_e5m2 "
        "float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz float8_e8m0fnu"
    )
    for name in names.split():
        text = f"ns::op(ScalarType x={name}) -> ()"
        code = torch._C.parse_schema(text).arguments[0].default_value
        for spelling in (text, text.replace(f"={name}", f"={code}")):
            dtype = call_default(parse_schema(spelling).arguments[0])
            assert isinstance(dtype, np.dtype)
            assert f"torch.{dtype.name}" == str(getattr(torch, name))
