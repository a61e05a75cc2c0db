"""The text of `axes`: what it means, and where it is underlined."""

import pytest

import opreg
from opreg._schema import parse_axes, parse_schema

ONE = "t::f(Tensor x) -> Tensor"
NORM = "t::f(Tensor x, Tensor w, float eps) -> Tensor"
WRITES = "t::f(Tensor(a!) x, Tensor y) -> Tensor(a!)"


def parsed(schema, text):
    return parse_axes(text, parse_schema(schema))


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (NORM, "... [d], [d] -> ... [d]"),
        (NORM, "...,  -> ..."),
        (NORM, "b s, _ -> s b"),
        (ONE, "[d] ->"),
        (ONE, "->"),
        (ONE, "b [n] [n] -> b"),
        (ONE, "[...] -> [...]"),
        (ONE, "... -> +"),
        (ONE, "b -> + _"),
        (ONE, "b [n] -> b [k]"),
        (WRITES, "... s [d], s [d] ->"),
        ("t::f(int n) -> Tensor", "-> [n]"),
        ("t::f(Tensor[] xs, Tensor? y) -> (Tensor[], int)", "[n], [n] -> [n]"),
    ],
)
def test_it_prints_as_it_is_written(schema, text):
    assert str(parsed(schema, text)) == text


@pytest.mark.parametrize(
    "text",
    [
        "...[a][b],[b]->...[a][b]",
        "\n\t... [a b],\r\n\t[b]\n\t-> ... [a b]\n",
        "\u2026 [a, b], [b] \u2192 \u2026 [a,b]",
        "\ufeff...\u00a0[a\u202fb], [ b ]\u200b -> ... [a] [b]",
    ],
)
def test_text_as_it_is_typed(text):
    assert parsed(NORM, text) == parsed(NORM, "... [a] [b], [b] -> ... [a] [b]")


@pytest.mark.parametrize(
    ("schema", "text", "carets", "words"),
    [
        (NORM, "... [d] -> ... [d]", "^^^^^^^", "found 1 term for 2 tensor arguments (x, w)"),
        (ONE, "b, d -> b", "   ^", "found 2 terms for 1 tensor argument"),
        (ONE, "b -> b,", "       ^", "found 2 terms for 1 fresh result"),
        (WRITES, "b, b -> b", "        ^", "has its term before the arrow only"),
        (ONE, "b d -> b", "       ^", "this result lacks the free axis d"),
        (ONE, "b -> _", "     ^", "start its term with +"),
        (WRITES, "b, b s ->", "^", "the written argument 'x' lacks the free axis s"),
        (ONE, "b -> b k", "       ^", "no argument has the free axis k"),
        (ONE, "[d] -> d", "       ^", "in brackets in one place and not in another"),
        (ONE, "n n -> n", "  ^", "twice in one term"),
        (ONE, "... ... -> ...", "    ^^^", "at most one ..."),
        (ONE, "+ b -> b", "^", "only a result can be a sum"),
        (ONE, "b _ -> b", "  ^", "_ is a whole term"),
        (ONE, "b [3] -> b", "   ^", "no fixed size"),
        (ONE, "b [] -> b", "   ^", "expected an axis"),
        (NORM, "b [d, [d] -> b", "    ^", "expected an axis or ']'"),
        (ONE, "(n) -> (n)", "^", "Axes are written as in"),
        (ONE, "b \u2013> b", "  ^", "expected an axis, ',' or '->'"),
        (ONE, "b d", "   ^", "found the end"),
        (ONE, "", "^", "found the end"),
        (ONE, "b -> b -> b", "       ^^", "or the end"),
        ("t::f(Tensor(a) x) -> Tensor(a)", "b -> b", "  ^^", "is a view"),
        ("t::f(Tensor x) -> int", "[a] b ->", "    ^", "int is no tensor"),
    ],
)
def test_a_mistake_is_underlined(schema, text, carets, words):
    with pytest.raises(opreg.SchemaError) as caught:
        opreg.define(schema, axes=text)
    heading, shown, marks, *_ = str(caught.value).splitlines()
    assert heading.startswith("t::f: ") and heading.endswith("of the axes)")
    assert (shown[2:], marks[2:]) == (text, carets)
    assert words in str(caught.value)
    assert not hasattr(opreg.ops, "t") or not hasattr(opreg.ops.t, "f")


def test_axes_that_are_no_text():
    with pytest.raises(opreg.SchemaError, match=r"`axes` is a str such as .*, not list"):
        opreg.define(ONE, axes=["b", "b"])
