"""Bad schemas are refused with the place underlined, and with the cure."""

import pytest

from opreg._errors import OpregError, SchemaError
from opreg._schema import parse_in_namespace, parse_schema

UNBALANCED = "The brackets are unbalanced"
NO_ARROW = "Write `-> Tensor`, or `-> ()` for an op that returns nothing."
NUMBER = "Write it like 1, -1, 0x2F, 1. or 1e-5, with no suffix."
OPTIONAL = "An optional type is written `T?`, as in `Tensor?`."

# The place is between « and ». An empty one gets a single caret.
REFUSALS = [
    ("a::f(«double» x) -> ()", "unknown type `double`", "Write `float`."),
    ("a::f(«int64_t» x) -> ()", "unknown type `int64_t`", "Write `int`."),
    ("a::f(«tensor» x) -> ()", "unknown type `tensor`", "Write `Tensor`."),
    ("a::f() -> «Tensr»", "unknown type `Tensr`", "Did you mean `Tensor`?"),
    ("a::f(«at::Tensor» x) -> ()", "unknown type `at::Tensor`", "Write `Tensor`."),
    ("a::f(«torch.Tensor» x) -> ()", "unknown type `torch.Tensor`", "Write `Tensor`."),
    ("a::f(«np.dtype» x) -> ()", "unknown type `np.dtype`", "Write `ScalarType`."),
    ("a::f(«Optional»[Tensor] x) -> ()", "unknown type `Optional`", OPTIONAL),
    ("a::f(int x, int «x») -> ()", "the argument name `x` is repeated", "Rename one of the two."),
    ("a::f(int x=«1.5») -> ()", "the default of `x` does not fit `int`", "Give an integer."),
    ("a::f(int x=«True») -> ()", "the default of `x` does not fit `int`", "Give an integer."),
    ("a::f(bool x=«true») -> ()", "the default of `x` does not fit `bool`", "Give True or False."),
    (
        "a::f(str x=«mean») -> ()",
        "the default of `x` does not fit `str`",
        "Give a string in quotes.",
    ),
    (
        "a::f(Tensor x=«None») -> ()",
        "the default of `x` does not fit `Tensor`",
        "To allow None, make the type optional: `Tensor?`.",
    ),
    (
        "a::f(Tensor? x=«0») -> ()",
        "the default of `x` does not fit `Tensor?`",
        "The only default for this type is None, on `Tensor?`.",
    ),
    (
        "a::f(int[] x=«-1») -> ()",
        "the default of `x` does not fit `int[]`",
        "Give a list of int, in square brackets.",
    ),
    (
        "a::f(int[2] x=«[1, 'a']») -> ()",
        "the default of `x` does not fit `int[2]`",
        "Give a list of int, in square brackets.",
    ),
    (
        "a::f(ScalarType x=«Mean») -> ()",
        "the default of `x` does not fit `ScalarType`",
        "Give a name such as float32 or long.",
    ),
    ("a::f(float x=«1.0f») -> ()", "`1.0f` is not a number", NUMBER),
    ("a::f(int x=«9223372036854775808») -> ()", "an integer default must fit in 64 bits", ""),
    ('a::f(str x=«"a\\") -> ()»', "this string never ends", 'Close it with ".'),
    (
        'a::f(str x=«"\\d"») -> ()',
        "unknown escape `\\d` in a string",
        "Write `\\\\` for a backslash.",
    ),
    (
        "a::f(str x=«\u201c»a\u201d) -> ()",
        "expected a default, found '\u201c'",
        "Write a string in straight quotes.",
    ),
    ("a::f(Tensor x)«»", "expected '->', found the end", NO_ARROW),
    ("a::f(Tensor x) «Tensor»", "expected '->', found 'Tensor'", NO_ARROW),
    ("a::f(int x «->» ()", "expected ',' or ')', found '->'", f"{UNBALANCED}: close with ')'."),
    ("a::f() -> (int«»", "expected ',' or ')', found the end", f"{UNBALANCED}: close with ')'."),
    ("a::f(int x)«)» -> ()", "expected '->', found ')'", f"{UNBALANCED}."),
    ("a::f() -> ()«)»", "text after the end", f"{UNBALANCED}."),
    ("a::f(int[ «x») -> ()", "expected ']', found 'x'", ""),
    ("a::f(Tensor(a! «x») -> ()", "expected ')', found 'x'", ""),
    ("a::f(Tensor x «Tensor» y) -> ()", "expected ',' or ')', found 'Tensor'", ""),
    ("a::f(Tensor«)» -> ()", "expected the name of the argument, found ')'", ""),
    ("a::f(Tensor x,«)» -> ()", "expected a type, found ')'", ""),
    ("a::f(...«,» int x) -> ()", "expected ')' after '...', which comes last, found ','", ""),
    ("a::f(Tensor?«!» x) -> ()", "`!` cannot follow `?`", "Mark first, as in `Tensor(a!)?`."),
    (
        "a::f(int x«[»]) -> ()",
        "`[` cannot follow the name",
        "It belongs to the type, as in `Tensor? x`, `Tensor! x` or `int[] x`.",
    ),
    (
        "a::f(«Dict(int)» x) -> ()",
        "a Dict takes a plain key type and a value type",
        "Write `Dict(str, T)`.",
    ),
    ("a::f(int[«1025»] x=0) -> ()", "a list's fixed size may be at most 1024", "Write `[]`."),
    (
        "a::f(*, int x, «*», int y) -> ()",
        "a second `*`",
        "Remove it: all arguments after the first `*` are keyword-only.",
    ),
    (
        "«f»(Tensor x) -> ()",
        "the op has no namespace",
        "Write `mylib::f`, with the name of your library.",
    ),
    ("a«:»f() -> ()", "expected '::', found ':'", ""),
    ("a::f() -> Tensor out «junk; more»", "text after the end", "Remove it."),
    (
        "a::f() -> Tensor«, Tensor»",
        "text after the end",
        "Put several returns in brackets: `-> (Tensor, Tensor)`.",
    ),
    (
        "a::f(int «\u00e9») -> ()",
        "expected the name of the argument, found '\u00e9'",
        "Outside a string, a schema is plain ASCII.",
    ),
    ("«»", "expected a name such as `mylib::foo`, found the end", ""),
]


def message(text):
    with pytest.raises(SchemaError) as caught:
        parse_schema(text)
    assert isinstance(caught.value, OpregError) and isinstance(caught.value, ValueError)
    return str(caught.value)


@pytest.mark.parametrize(("marked", "problem", "cure"), REFUSALS, ids=[r[0] for r in REFUSALS])
def test_whole_messages(marked, problem, cure):
    start, stop = marked.index("«"), marked.index("»") - 1
    text = marked.replace("«", "").replace("»", "")
    assert message(text).split("\n") == [
        f"{problem} (column {start + 1} of the schema)",
        f"  {text}",
        "  " + " " * start + "^" * max(stop - start, 1),
        *([cure] if cure else []),
    ]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"], ids=ascii)
def test_only_the_faulty_line_is_shown(end):
    assert message(f"\ufeffa::f({end}\tTensor x,{end}\tint\xa0n, double y{end}) -> ()") == (
        "unknown type `double` (line 3, column 9 of the schema)\n"
        "   int n, double y\n"
        "          ^^^^^^\n"
        "Write `float`."
    )


def test_a_long_line_is_cut_around_the_place():
    others = [f"Tensor x{i}" for i in range(200)]
    text = f"a::f({', '.join([*others[:100], 'double y', *others[100:]])}) -> ()"
    _, shown, carets, _ = message(text).split("\n")
    assert shown.startswith("  ...") and shown.endswith("...") and len(shown) < 140
    assert shown[carets.index("^") : len(carets)] == "double"


def test_a_library_refuses_another_namespace():
    with pytest.raises(SchemaError) as caught:
        parse_in_namespace("other::f() -> ()", "mine")
    assert str(caught.value) == (
        "the namespace is `other`, but the Library's is `mine` (column 1 of the schema)\n"
        "  other::f() -> ()\n"
        "  ^^^^^\n"
        "Leave it out, or write `mine::`."
    )


@pytest.mark.parametrize("value", [None, b"a::f() -> ()", len])
def test_only_a_string_is_a_schema(value):
    assert message(value) == (
        f'a schema is a str such as "mylib::foo(Tensor x) -> Tensor", not {type(value).__name__}'
    )


def test_the_size_limit_counts_bytes():
    text = "a::f() -> ()".ljust(64 * 1024)
    assert parse_schema(text).name == "a::f"
    for longer in (text + " ", text[:-1] + "\xa0"):
        assert message(longer) == f"a schema may take at most 64 KiB: {text[:40]!r}... is longer"


@pytest.mark.parametrize(
    "nest",
    [
        lambda n: f"int{'[]' * n} x",
        lambda n: f"int{'?[]' * n} x",
        lambda n: f"{'(' * n}int{')' * n} x",
        lambda n: f"{'Dict(str, ' * n}int{')' * n} x",
        lambda n: f"(int{'[]' * (n - 2)}, int)[] x",
        lambda n: f"Any x={'[' * n}{']' * n}",
    ],
)
def test_the_nesting_limit(nest):
    text = f"a::f({nest(32)}) -> ()"
    assert str(parse_schema(text)) == text
    for levels in (33, 5000):
        refusal = message(f"a::f({nest(levels)}) -> ()")
        assert refusal.startswith("a schema may nest at most 32 levels deep (column ")


@pytest.mark.parametrize("ending", [" x=[]", " x=None", "[] x=1"])
def test_a_long_type_is_cut_in_the_cure(ending):
    assert len(message(f"a::f(a.b.C{'9' * 2000}{ending}) -> ()")) < 500
