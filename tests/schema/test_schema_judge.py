"""What `define` does with slips."""

import pytest

import opreg
from opreg._schema import judge, parse_schema

pytestmark = pytest.mark.filterwarnings("error")


def judged(text):
    """The judged schema and the warnings, which must point at this file."""
    with pytest.warns(UserWarning) as caught:
        schema = judge(parse_schema(text))
    assert {warning.filename for warning in caught} == {__file__}
    return schema, [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    "text",
    [
        "ns::op(Tensor(a!) x, Tensor(a!) y) -> ()",
        "ns::op(Tensor! x, Tensor[](a!)? y) -> None",
        "ns::op(Tensor(a!) x) -> Tensor(a!)",
        "ns::op(Tensor(a!) x) -> Tensor(a)",
        "ns::op(Tensor(a -> *) x) -> Tensor(a)[]",
        "ns::op(Tensor(*) x) -> Tensor(*)",
        "ns::op(Tensor(a) x, Tensor(b) y) -> Tensor(a|b)",
    ],
)
def test_a_sound_schema_is_left_alone(text):
    schema = parse_schema(text)
    assert judge(schema) is schema


def test_a_write_to_a_number_is_ignored():
    schema, messages = judged("ns::op(Tensor x, *, int!? n=None) -> Tensor")
    assert str(schema) == "ns::op(Tensor x, *, int? n=None) -> Tensor"
    assert not schema.is_mutable
    assert messages == [
        "ns::op: the mark in `int!? n=None` is ignored, as only a tensor can be written or "
        "aliased. Write `int? n=None`."
    ]


def test_only_the_idle_mark_of_a_type_goes():
    schema, _ = judged("ns::op((int(a!), Tensor(b)) pair) -> ()")
    assert str(schema) == "ns::op((int, Tensor(b)) pair) -> ()"
    assert not schema.is_mutable


@pytest.mark.parametrize("result", ["Tensor(b)", "Tensor(b!)", "Tensor!", "Tensor(*)"])
def test_an_unmatched_return_is_fresh(result):
    schema, messages = judged(f"ns::op.v(Tensor(a!) x) -> (Tensor(a!), {result})")
    assert str(schema) == "ns::op.v(Tensor(a!) x) -> (Tensor(a!), Tensor)"
    assert messages == [
        f"ns::op.v: the alias of the return `{result}` matches no argument, so the result is "
        "treated as fresh. Remove the mark, or give the return and the argument that it aliases "
        "the same letter."
    ]


def test_an_ignored_mark_matches_no_return():
    schema, messages = judged("ns::op(int[](a!) n) -> Tensor(a!)")
    assert str(schema) == "ns::op(int[] n) -> Tensor"
    assert len(messages) == 2


def test_a_written_return_of_an_unwritten_argument_is_a_view():
    schema, messages = judged("ns::op(Tensor(a) x) -> Tensor(a!)")
    assert str(schema) == "ns::op(Tensor(a) x) -> Tensor(a)"
    assert messages == [
        "ns::op: the return `Tensor(a!)` is marked as written but `Tensor(a) x` is not, so the "
        "result is treated as a view. If the op writes `x`, add `!` to its mark."
    ]


def test_the_warning_of_define_points_at_its_caller():
    with opreg.Library("schema_slips") as library, pytest.warns(UserWarning) as caught:
        op = library.define("op(Tensor x, int! n) -> Tensor")
    assert [warning.filename for warning in caught] == [__file__]
    assert str(op.schema) == "schema_slips::op(Tensor x, int n) -> Tensor"
