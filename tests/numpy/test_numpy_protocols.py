"""What the table cannot say of Tensors under NumPy: refusals, other types, and the namespace."""

import functools
import math
import operator
import subprocess
import sys

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from opreg._ops import pointwise

# The main namespace of the array API standard, version 2024.12.
STANDARD = """e inf nan newaxis pi bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32
    float64 complex64 complex128 arange asarray empty empty_like eye from_dlpack full full_like
    linspace meshgrid ones ones_like tril triu zeros zeros_like astype can_cast finfo iinfo isdtype
    result_type abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_left_shift
    bitwise_invert bitwise_or bitwise_right_shift bitwise_xor ceil clip conj copysign cos cosh
    divide equal exp expm1 floor floor_divide greater greater_equal hypot imag isfinite isinf isnan
    less less_equal log log1p log2 log10 logaddexp logical_and logical_not logical_or logical_xor
    maximum minimum multiply negative nextafter not_equal positive pow real reciprocal remainder
    round sign signbit sin sinh square sqrt subtract tan tanh trunc take take_along_axis matmul
    matrix_transpose tensordot vecdot broadcast_arrays broadcast_to concat expand_dims flip moveaxis
    permute_dims repeat reshape roll squeeze stack tile unstack argmax argmin count_nonzero nonzero
    searchsorted where unique_all unique_counts unique_inverse unique_values argsort sort
    cumulative_prod cumulative_sum max mean min prod std sum var all any diff"""


class Log(opreg.Mode):
    def __init__(self):
        self.names = []

    def dispatch(self, op, args, kwargs):
        self.names.append(op.name)
        return op(*args, **kwargs)


@pytest.fixture
def x():
    return opreg.tensor([1.0, 2.0, 3.0])


def test_the_namespace_is_the_standards(x):
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2023.12") is xp
    assert [name for name in STANDARD.split() if not hasattr(xp, name)] == []
    with pytest.raises(ValueError, match="2019"):
        x.__array_namespace__(api_version="2019.01")


def test_every_ufunc_of_numpy_is_there():
    names = [name for name, value in vars(np).items() if isinstance(value, np.ufunc)]
    assert [name for name in names if not hasattr(xp, name)] == ["isnat"]


def test_inspection():
    info = xp.__array_namespace_info__()
    assert info.default_device() == opreg.Device("cpu") and info.devices() == [opreg.Device("cpu")]
    # NumPy 2.3 has the same limit, but does not report it.
    theirs = {"max dimensions": 64, **np.__array_namespace_info__().capabilities()}
    assert info.capabilities() == theirs
    assert info.default_dtypes() == np.__array_namespace_info__().default_dtypes()
    for kind in (None, "integral", "numeric", ("bool", "real floating")):
        assert info.dtypes(kind=kind) == np.__array_namespace_info__().dtypes(kind=kind)


def test_dtype_questions(x):
    narrow = x.astype(xp.bfloat16)
    assert xp.isdtype(narrow.dtype, "real floating") and not xp.isdtype(narrow.dtype, "integral")
    assert xp.isdtype(xp.int8, (xp.int16, "signed integer"))
    assert float(xp.finfo(narrow).eps) == 2**-7 and xp.finfo(xp.complex64).bits == 32
    assert xp.iinfo(x.astype("uint8")).max == 255
    assert np.result_type(x.astype("float32"), 1.0) == np.float32
    assert xp.result_type(opreg.abstract("n", "int8").shape[0], xp.int8) == np.int8
    assert np.can_cast(x, "complex128") and not xp.can_cast(x, xp.float32)
    for refused in (
        lambda: xp.finfo(xp.int8),
        lambda: xp.iinfo(x),
        lambda: xp.isdtype(x.dtype, "x"),
    ):
        with pytest.raises(opreg.ShapeError):
            refused()


def test_ml_dtypes_loads_only_when_asked_for():
    code = (
        "import sys, opreg.numpy as xp; xp.exp(xp.ones(2) + 1); xp.finfo(xp.float16)\n"
        "assert 'ml_dtypes' not in sys.modules\n"
        "assert xp.ones(2, 'bfloat16').dtype == xp.bfloat16 != xp.float8_e5m2"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: np.i0(x), "numpy.i0"),
        (lambda x: np.meshgrid(x, x, indexing="ij", copy=False)[0].flags.owndata, "owndata"),
        (lambda x: np.add(x, x, order="A"), "order='A'"),
        (lambda x: xp.add(x, x, axis=0), "`axis` of add"),
        (lambda x: np.zeros_like(x, order="A"), "order='A'"),
        (lambda x: np.frompyfunc(abs, 1, 1)(x), "no loop for numbers"),
        (lambda x: x + np.ma.masked_array([1, 2, 3]), "MaskedArray"),
        (lambda x: xp.asarray(["a"]), "dtype <U1"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(x, call, named):
    with pytest.raises(opreg.UnsupportedError, match=named), Log():
        call(x)


def test_a_refusal_says_how_to_wrap_the_function(x):
    with pytest.raises(opreg.UnsupportedError, match=r"@opreg\.custom_op"):
        np.i0(x)
    assert not hasattr(x, "base")


def test_an_operand_of_another_type_gets_its_turn(x):
    class Other:
        def __radd__(self, tensor):
            return "operator"

        def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
            return "ufunc"

        def __array_function__(self, function, types, args, kwargs):
            return "function"

    assert (x + Other(), operator.iadd(x, Other())) == ("operator", "operator")
    assert (np.add(x, Other()), np.add(x, Other(), dtype="f4")) == ("ufunc", "ufunc")
    assert np.where(x > 1, x, Other()) == "function"
    with pytest.raises(TypeError):
        x * object()


def test_a_bare_array_takes_only_real_data(x):
    bare = np.zeros(3)
    bare += x
    assert type(bare) is np.ndarray and bare.tolist() == [1, 2, 3]
    for other in (opreg.abstract(3, "float64"), opreg.tensor(bare, requires_grad=True)):
        with pytest.raises(opreg.ConversionError, match=r"opreg\.numpy\.asarray"):
            bare += other
    assert bare.tolist() == [1, 2, 3]


@pytest.mark.parametrize("watched", [False, True])
def test_a_failed_write_changes_nothing(watched):
    whole, frozen = opreg.tensor([1, 2]), xp.broadcast_to(opreg.tensor([1, 2]), (2,))
    failures = [
        (opreg.CallError, lambda: operator.iadd(whole, 0.5)),
        (opreg.RangeError, lambda: operator.iadd(whole, 2**70)),
        (opreg.ShapeError, lambda: operator.iadd(whole, np.ones((1, 2), int))),
        (opreg.ShapeError, lambda: operator.ipow(whole, -1)),
        (opreg.ReadOnlyError, lambda: operator.iadd(frozen, 1)),
        (opreg.CallError, lambda: np.add(whole, 1, out=whole.sum())),
        (opreg.CallError, lambda: np.divmod(whole, 0.5, out=(xp.zeros(2), whole))),
        (opreg.CallError, lambda: np.add(whole, 1, out=whole, where=whole)),
    ]
    for error, call in failures:
        with pytest.raises(error), Log() if watched else np.errstate():
            call()
    assert whole.tolist() == frozen.tolist() == [1, 2]


def test_a_mode_sees_each_operator(x):
    with Log() as log:
        x *= -x + 1
        np.where(x, x, x)
    names = ["negative", "add", "multiply", "assign"]
    assert log.names[:4] == [f"opreg::{name}" for name in names] and log.names[-1] == "opreg::where"


def test_operators_run_a_kernel_that_overrides_numpys(x):
    assert (x - x).tolist() == [0, 0, 0]
    with opreg.Library("opreg") as library:
        library.impl("opreg::subtract", "CPU", override=True)(lambda x, y: x + y)
        assert (x - x).tolist() == np.subtract(x, x).tolist() == [2, 4, 6]
        x -= 1
    assert (x - x).tolist() == [0, 0, 0] and x.tolist() == [2, 3, 4]


@pytest.mark.parametrize("write", [operator.imul, lambda x, y: np.multiply(x, y, out=x)])
def test_a_write_on_the_short_way_is_seen_by_the_tape(x, write):
    weight = opreg.tensor([1.0, 1.0, 1.0], requires_grad=True)
    loss = (weight * x).sum()
    write(x[1:], 2)
    with pytest.raises(opreg.GradientError, match="multiply"):
        loss.backward()


def test_a_view_follows_the_gradient_of_its_base(x):
    view, weight = x[1:], opreg.tensor(5.0, requires_grad=True)
    x[1] = weight
    (view * view).sum().backward()
    assert weight.grad.item() == 10


@pytest.mark.parametrize(
    ("function", "at", "slope"),
    [
        (abs, 0, 0),
        (lambda x: np.maximum(x, 0), 0, 0.5),
        (lambda x: np.fmax(x, math.nan), 0, 1),
        (lambda x: np.clip(x, 0, 6), 0, 1),
        (lambda x: x**0, 0, 0),
        (lambda x: x**3, 0, 0),
        (lambda x: 0**x, 2, 0),
        (lambda x: np.hypot(x, 0), 0, 0),
        (lambda x: np.logaddexp(x, 1e300), 1e300, 0.5),
        (lambda x: np.logaddexp(x, -math.inf), 0, 1),
        (np.arcsinh, 1e200, 1e-200),
        (np.sinc, 0, 0),
        (np.floor, 1, 0),
    ],
)
def test_slopes_at_kinks_and_extremes(function, at, slope):
    point = opreg.tensor(float(at), requires_grad=True)
    (grad,) = opreg.grad([function(point)], [point])
    assert grad.item() == pytest.approx(slope, rel=1e-9, abs=0)


def test_numbers_and_lists_follow_an_absent_device():
    x = opreg.abstract(("n", 2), "float32", "npu")
    results = [
        x * 2,
        x + [1, 2],  # noqa: RUF005
        x / x.shape[0],
        np.where(x > 0, x, 0),
        np.clip(x, 0, 1),
        xp.asarray([x[0], [1, x.shape[0]]]),
        np.add(x, 1, dtype="float64"),
        np.zeros_like(x),
        np.nan_to_num(x),
        np.isclose(x, 1),
    ]
    assert {result.device for result in results} == {opreg.Device("npu")}
    with pytest.raises(opreg.CallError, match="one device"):
        np.add(x, x, out=opreg.abstract(("n", 2), "float32"))


def test_asarray_copies_only_when_it_must(x):
    bare = np.ones((2, 3))
    assert np.shares_memory(xp.asarray(bare, copy=False), bare) and xp.asarray(x) is x
    assert not np.may_share_memory(xp.asarray(bare, copy=True), bare)
    for value, options in [
        (bare, {"dtype": "f4"}),
        (xp.asarray(bare), {"order": "F"}),
        (x, {"dtype": "f4"}),
        ([x], {}),
        ([1], {}),
    ]:
        with pytest.raises(opreg.ShapeError, match="copy"):
            xp.asarray(value, copy=False, **options)


def test_bad_lists_are_refused(x):
    endless = []
    endless.append(endless)
    for value in (endless, [[1], [1, 2]], [x, 1]):
        with pytest.raises(opreg.ShapeError):
            xp.asarray(value)


def test_dlpack_shares_memory_but_no_gradient(x):
    np.from_dlpack(x)[0] = 7
    assert x.tobytes() == np.array([7.0, 2, 3]).tobytes() and x.to_device("cpu") is x
    with pytest.raises(opreg.ConversionError, match="gradient"):
        np.from_dlpack(opreg.tensor([1.0], requires_grad=True))


def test_python_protocols(x):
    assert (2 in x, 5 in x, round(x[0] / 3, 2).item(), round(x[2] / 2)) == (True, False, 0.33, 2)
    assert (x.itemsize, x.nbytes) == (8, 24)
    for refused in (hash, iter):
        with pytest.raises(TypeError):
            refused(x[0])


def test_asking_whether_it_is_iterable_pins_no_size():
    graph = opreg.capture(lambda x: x + np.iterable(x), dynamic=True)(np.zeros(3))
    assert graph(np.zeros(2)).tolist() == [1, 1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[: int(np.ceil(x.shape[0] / 2))],
        lambda x: x if np.sqrt(x.shape[0]) * np.float32(2) > 4 else -x,
        lambda x: x * float(np.divmod(x.shape[0], 2)[1].astype("float32")),
    ],
)
def test_a_branch_on_a_ufunc_of_sizes_is_a_guard(function):
    x, other = np.arange(3.0), np.arange(6.0)
    graph = opreg.capture(function, dynamic=True)(x)
    assert graph(x).tolist() == function(x).tolist()
    with pytest.raises(opreg.GuardError):
        graph(other)
    assert opreg.compile(function, dynamic=True)(other).tolist() == function(other).tolist()


@pytest.mark.parametrize("scalar", [lambda x: x[0], lambda x: x[x > 0].shape[0]])
def test_a_branch_on_a_ufunc_of_data_is_refused(scalar):
    with pytest.raises(opreg.ConversionError, match="branch on data"):
        opreg.capture(lambda x: bool(np.hypot(x.size, scalar(x))), dynamic=True)(np.ones(3))


def test_a_cache_keyed_by_shapes_outlives_a_capture():
    half = functools.lru_cache(lambda shape: (shape[0] // 2, shape))

    def head(x):
        middle, shape = half(x.shape)
        return x.reshape(shape)[:middle]

    for _ in range(2):
        graph = opreg.capture(head, dynamic=True)(np.zeros(4))
        assert graph(np.arange(4.0)).tolist() == head(np.arange(4.0)).tolist() == [0, 1]
        assert head(xp.arange(4.0)).tolist() == [0, 1]
        with pytest.raises(opreg.GuardError):
            graph(np.zeros(6))
    assert half.cache_info().misses == 1


PRIMITIVES = [each.op for each in vars(pointwise).values() if isinstance(each, pointwise.Pointwise)]


@pytest.mark.parametrize("op", PRIMITIVES, ids=lambda op: op.name)
@pytest.mark.parametrize("make", [np.ones, opreg.abstract], ids=["real", "abstract"])
def test_a_primitive_neither_broadcasts_nor_promotes(op, make):
    count = len(op.schema.arguments)
    dtype = "int32" if "bitwise" in op.name or "shift" in op.name else "float32"
    good = [make((2,), "bool")] * (count == 3) + [make((2,), dtype)] * min(count, 2)
    assert op(*good).shape == (2,) and op.__doc__
    with pytest.raises(opreg.CallError):
        op(*good[:-1], make((2,), "int64"))
    for shape in [(), (1,), (1, 2)] * (count > 1):
        with pytest.raises(opreg.ShapeError, match="does not broadcast"):
            op(*good[:-1], make(shape, dtype))
