"""Schemas from type hints."""

import collections.abc  # noqa: F401 (quoted hints use it)
import enum
import functools
import typing  # noqa: F401 (quoted hints use it)

import numpy as np
import numpy.typing as npt
import pytest
from typing_extensions import TypeAliasType

import opreg
from opreg._errors import SchemaError
from opreg._schema import call_default, infer_schema

Image = TypeAliasType("Image", npt.NDArray[np.uint8])


class Level(enum.IntEnum):
    HIGH = 2


def taking(hint, *default):
    def fn(x) -> None: ...

    fn.__annotations__["x"] = hint
    fn.__defaults__ = default
    return fn


def refusal(fn, mutates_args=()):
    with pytest.raises(SchemaError) as caught:
        infer_schema("ns::op", fn, mutates_args)
    prefix = "cannot infer the schema of ns::op: "
    assert str(caught.value).startswith(prefix)
    return str(caught.value).removeprefix(prefix)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("np.ndarray", "Tensor"),
        ("npt.NDArray", "Tensor"),
        ("npt.NDArray[np.float32]", "Tensor"),
        ("np.ndarray[typing.Any, np.dtype[np.int8]]", "Tensor"),
        ("opreg.Tensor", "Tensor"),
        ("opreg.Tensor | np.ndarray", "Tensor"),
        ("opreg.Device", "Device"),
        ("opreg.Device | str | None", "Device?"),
        ("Image", "Tensor"),
        ("typing.Annotated[np.ndarray, 'n d']", "Tensor"),
        ("np.ndarray | None", "Tensor?"),
        ("None | npt.NDArray[np.float32] | npt.NDArray[np.float64]", "Tensor?"),
        ("typing.Optional['np.ndarray']", "Tensor?"),
        ("list[np.ndarray | None]", "Tensor?[]"),
        ("list['np.ndarray'] | None", "Tensor[]?"),
        ("typing.List[int]", "SymInt[]"),
        ("typing.Sequence[float]", "float[]"),
        ("collections.abc.Sequence[list[bool]]", "bool[][]"),
        ("tuple[int, ...]", "SymInt[]"),
        ("tuple[int, str]", "(SymInt, str)"),
        ("dict[str, np.ndarray]", "Dict(str, Tensor)"),
        ("complex", "complex"),
        ("int | float", "Scalar"),
        ("typing.Literal['sum', 'mean', None]", "str?"),
        ("np.dtype", "ScalarType"),
        ("np.dtype[np.float32]", "ScalarType"),
        ("np.random.Generator | None", "Generator?"),
        ("typing.Any", "Any"),
    ],
)
def test_hints_plain_and_quoted(source, expected):
    hint = eval(source)
    for fn in (taking(hint), taking(source)):
        assert str(infer_schema("ns::op", fn)) == f"ns::op({expected} x) -> ()"


@pytest.mark.parametrize(
    ("hint", "default", "text", "value"),
    [
        (int, -1, "SymInt x=-1", -1),
        (int, np.int8(3), "SymInt x=3", 3),
        (int, Level.HIGH, "SymInt x=2", 2),
        (float, 1, "float x=1", 1.0),
        (float, np.float64(0.1), "float x=0.1", 0.1),
        (float, -np.inf, "float x=-inf", -np.inf),
        (complex, 1 - 2j, "complex x=1.0-2.0j", 1 - 2j),
        (str, 'a"\n\\', r'str x="a\"\n\\"', 'a"\n\\'),
        (tuple[int, ...], (1, 2), "SymInt[] x=[1, 2]", [1, 2]),
        (tuple[int, bool], (1, True), "(SymInt, bool) x=(1, True)", (1, True)),
        (np.dtype, np.float32, "ScalarType x=float32", np.dtype("float32")),
        (np.dtype, float, "ScalarType x=float64", np.dtype("float64")),
        (opreg.Device, opreg.Device("npu"), 'Device x="npu:0"', "npu:0"),
        (np.dtype | None, None, "ScalarType? x=None", None),
    ],
)
def test_defaults(hint, default, text, value):
    (x,) = infer_schema("ns::op", taking(hint, default)).arguments
    assert str(x) == text
    assert repr(call_default(x)) == repr(value)


@pytest.mark.parametrize(
    ("hint", "expected"),
    [
        (None, "()"),
        ("None", "()"),
        (tuple[()], "()"),
        (np.ndarray, "Tensor"),
        (tuple[np.ndarray, np.ndarray | None, int], "(Tensor, Tensor?, SymInt)"),
        (tuple[np.ndarray, ...], "Tensor[]"),
        (list[np.ndarray], "Tensor[]"),
    ],
)
def test_returns(hint, expected):
    def fn(): ...

    fn.__annotations__["return"] = hint
    assert str(infer_schema("ns::op", fn)) == f"ns::op() -> {expected}"


def test_written_and_keyword_only_arguments():
    def fn(x: np.ndarray, /, ys: list[np.ndarray], *, out: np.ndarray | None = None) -> None: ...

    assert (
        str(infer_schema("ns::op.v", fn, {"out", "ys"}))
        == "ns::op.v(Tensor x, Tensor(a!)[] ys, *, Tensor(b!)? out=None) -> ()"
    )


def test_each_of_many_written_arguments_has_its_own_letter():
    names = [f"x{i}" for i in range(40)]
    scope = {"np": np}
    exec(f"def fn({', '.join(f'{name}: np.ndarray' for name in names)}) -> None: ...", scope)
    schema = infer_schema("ns::op", scope["fn"], iter(names))
    assert len({argument.aliases for argument in schema.arguments}) == 40


def test_quoted_hints_of_wrapped_and_callable_objects():
    def fn(n: int, x: "np.ndarray") -> "np.ndarray": ...

    class Kernel:
        def __call__(self, x: "np.ndarray") -> "np.ndarray": ...

    partial = functools.partial(functools.cache(fn), 1)
    for kernel in (partial, Kernel(), Kernel().__call__):
        assert str(infer_schema("ns::op", kernel)) == "ns::op(Tensor x) -> Tensor"


def test_missing_hints_are_refused():
    def no_return(x: int): ...
    def starred(*xs: int) -> None: ...

    assert refusal(lambda x: x) == "`x` has no type hint. Add one, as in `x: np.ndarray`."
    assert refusal(no_return) == (
        "the return has no type hint. Add one: `-> np.ndarray`, or `-> None`."
    )
    assert refusal(starred) == "`*xs` takes any number of arguments. Name each one, or take a list."
    assert refusal(3) == "3 has no signature. Write the schema out."


@pytest.mark.parametrize(
    ("hint", "shown"),
    [(list, "list"), (set[int], "set[int]"), (int | str, "int | str"), (list[bytes], "bytes")],
)
def test_unsupported_hints_are_refused(hint, shown):
    assert refusal(taking(hint)) == (
        f"`{shown}`, in the hint of `x`, has no schema type. Use np.ndarray, opreg.Tensor, int, "
        "float, bool, complex, str, np.dtype, opreg.Device or np.random.Generator, or torch's "
        "like types; a list, tuple, dict or `| None` of those; or write the schema out."
    )


def test_an_undefined_name_is_refused():
    assert refusal(taking("cupy.ndarray")) == (
        "the hint of `x`, 'cupy.ndarray', cannot be evaluated (name 'cupy' is not defined). "
        "Import its names at the top of the module, outside `if TYPE_CHECKING`."
    )


@pytest.mark.parametrize(
    ("hint", "default", "message"),
    [
        (np.ndarray, None, "None, does not fit `Tensor`. Add `| None` to its hint."),
        (int, 1.5, "1.5, does not fit `SymInt`. Give an integer."),
        (int, True, "True, does not fit `SymInt`. Give an integer."),
        (int, (1,), "(1,), does not fit `SymInt`. Give an integer."),
        (np.dtype, ">f4", "'>f4', does not fit `ScalarType`. Give a name such as float32 or long."),
        (np.dtype, 3, "3, does not fit `ScalarType`. Give a name such as float32 or long."),
    ],
)
def test_unfit_defaults_are_refused(hint, default, message):
    assert refusal(taking(hint, default)) == f"the default of `x`, {message}"


def test_bad_mutates_args_are_refused():
    tensor = taking(np.ndarray)
    assert refusal(tensor, "x") == "mutates_args is a list of names, as in ['out'], not 'x'"
    assert refusal(tensor, ["y"]) == "mutates_args names 'y', but the parameters are (x)"
    assert refusal(taking(int), ["x"]) == (
        "mutates_args names 'x', but its type `SymInt` holds no tensor"
    )
