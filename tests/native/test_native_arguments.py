"""What a native kernel sees of its arguments, and how its failures come back."""

import gc
import pickle
import sys
import threading

import ml_dtypes
import numpy as np
import pytest

import opreg
from tests.native.producers import LAYOUTS, said

pytestmark = pytest.mark.peer

FLOAT8 = [
    f"float8_{name}"
    for name in ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
]
NUMPY = [np.dtype(code).name for code in "?bhilqBHILQefdFD"]


def floats(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize("x_layout", LAYOUTS)
@pytest.mark.parametrize("y_layout", LAYOUTS)
def test_a_flat_loop_is_right_in_any_layout(probe, y_layout, x_layout):
    y, x = LAYOUTS[y_layout](floats(3, 4)), LAYOUTS[x_layout](floats(3, 4) ** 2)
    assert probe.axpy.returning(y, x, a=2) is y
    np.testing.assert_array_equal(y, floats(3, 4) + 2 * floats(3, 4) ** 2)


def test_broadcast_empty_and_scalar_arguments(probe):
    y = floats(2, 3)
    probe.axpy(y, np.broadcast_to(np.float32(1), (2, 3)), 1)
    np.testing.assert_array_equal(y, floats(2, 3) + 1)
    probe.axpy(y[:0], y[:0], 1)
    probe.axpy(y[1, 2, ...], np.float32(4), 1)
    assert y[1, 2] == 10


def test_a_fit_array_is_not_copied(probe):
    x = floats(4, 6)
    assert probe.address(x[1:]) == x[1:].ctypes.data
    for view in (x.T, x[::-1, ::2], np.broadcast_to(x[1], (3, 6))):
        assert probe.address_strided(view) == view.ctypes.data


def test_a_kernel_may_share_its_name_with_a_function_of_the_c_library(probe):
    assert probe.rank(floats(2, 3)) == 2


def test_strides_count_elements(probe):
    x = floats(4, 6)
    assert (
        said(probe.look_strided, x[::-1, ::2]) == "float32 [4 3] [-6 2] strided on [1 0] stream 0"
    )
    assert said(probe.look, x[::-1, ::2]).startswith("float32 [4 3] [3 1] C")
    assert said(probe.look_strided, x[:, None]).startswith("float32 [4 1 6] [6 6 1] C")
    # Aligned, yet a step of one and a half elements.
    odd = np.zeros(3, [("z", "c16"), ("pad", "f8")])["z"]
    assert said(probe.look_strided, odd).startswith("complex128 [3] [1] C")


def test_explain_shows_the_copies(probe):
    assert "copies 'x' to C order" in probe.look.explain(floats(2, 3).T)
    assert "copies" not in probe.look_strided.explain(floats(2, 3).T)


def test_contiguous_option_beats_the_strided_flag(probe):
    with opreg.Library("native_args") as library:
        op = library.define("look(Tensor x) -> ()")
        library.impl(op, "CPU", contiguous=True)(probe.look_strided.kernel("CPU"))
        assert said(op, floats(2, 3).T).startswith("float32 [3 2] [2 1] C")


def test_overlap_is_kept_or_refused(probe):
    x = floats(8)
    probe.axpy(x[::2], x[::2], 1)
    assert x.tolist() == [0, 1, 4, 3, 8, 5, 12, 7]
    with pytest.raises(opreg.CallError, match="overlaps 'x'"):
        probe.axpy(x[::2], x[:4], 1)


@pytest.mark.parametrize("name", [*NUMPY, "bfloat16", *FLOAT8])
def test_dtypes_arrive_by_name(probe, name):
    assert said(probe.look, np.zeros(2, name)).startswith(f"{name} [2] [1] C")


@pytest.mark.parametrize("dtype", [object, "U3", "M8[s]", "f4,f4", "T", "g", ml_dtypes.int4])
def test_dtypes_with_no_c_meaning_are_refused(probe, dtype):
    with pytest.raises(opreg.UnsupportedError, match=r"argument 'x' has the dtype .* no C meaning"):
        probe.look(np.zeros(2, dtype))


def test_typed_access_checks_the_dtype(probe):
    y = np.zeros(3)
    with pytest.raises(TypeError, match="reads a tensor as float32, but it is float64"):
        probe.axpy(y, floats(3), 1)
    assert not y.any()
    with pytest.raises(TypeError, match="takes float32, float16, bfloat16, but got int64"):
        probe.convert(np.arange(3), "f4")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_floats_convert_as_numpy_does(probe, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        np.testing.assert_array_equal(probe.convert(every, "f4"), wide)
        ties = (wide[:-1] / 2 + wide[1:] / 2).astype(np.float32)
        noise = np.random.default_rng(0).integers(1 << 32, size=100_000, dtype=np.uint32)
        near = [np.nextafter(ties, np.float32(to)) for to in (-np.inf, np.inf)]
        edges = np.array([65519.996, 65520, 3.4e38], np.float32)
        x = np.concatenate([wide, ties, *near, edges, noise.view(np.float32)])
        got, expected = probe.convert(x, dtype), x.astype(dtype)
        assert np.isnan(got[np.isnan(x)].astype(np.float32)).all()
    np.testing.assert_array_equal(*(a.view(np.uint16)[~np.isnan(x)] for a in (got, expected)))


def test_every_type_with_a_c_meaning(probe):
    nested = [[1, 2], [], (3,)]
    text = said(
        probe.values, -(2**63), 1.5, True, "é\0x", "i2", "cuda:3", 4 - 5j, None, nested, (7, "s")
    )
    assert text == f"[{-(2**63)} 15 1 4 2 3 4 -5 -1 7] int16 [1 2][][3] s contiguous_format"
    text = said(probe.values, np.int8(-1), 2, False, "", bool, "cpu", 1, 9, [], [0, "é"], k="any")
    assert text == "[-1 20 0 0 1 0 1 0 9 0] bool  é any"


@pytest.mark.parametrize(
    ("value", "expected"),
    [(True, (1, 1.0)), (-1, (2, -1.0)), (np.float32(-1), (3, -1.0)), (2 + 3j, (4, 3.0))],
)
def test_a_scalar_keeps_its_kind(probe, value, expected):
    assert probe.scalar(value) == expected


def test_values_that_do_not_fit_c_are_refused(probe):
    assert probe.narrow(255) == 255
    for number in (256, -1):
        with pytest.raises(ValueError, match=f"{number} does not fit the kernel's uint8"):
            probe.narrow(number)
    with pytest.raises(opreg.RangeError, match=r"argument 'x' .* 64 bits"):
        probe.narrow(2**63)
    with pytest.raises(opreg.CallError, match="argument 'how' cannot be written in UTF-8"):
        probe.fail(np.array(0), "\ud800")


def test_long_lists_of_optional_tensors(probe):
    pool = np.zeros((500, 4))
    probe.bump_all(
        [None if i % 3 == 0 else pool[i, :: 1 + i % 2] for i in range(500)], np.array(2.0)
    )
    expected = np.zeros_like(pool)
    for i in range(500):
        expected[i, :: 1 + i % 2] = 2 * (i % 3 != 0)
    np.testing.assert_array_equal(pool, expected)


def test_generators_give_numpy_s_numbers_and_are_unlocked(probe):
    ours, theirs = np.random.default_rng(3), np.random.default_rng(3)
    assert probe.draw(ours, ours) == (theirs.random(), theirs.random())
    drawn = []
    thread = threading.Thread(target=lambda: drawn.append(ours.random()), daemon=True)
    thread.start()
    thread.join(30)
    assert drawn == [theirs.random()]


@pytest.mark.parametrize(
    ("how", "builtin", "message"),
    [
        ("check", ValueError, "the check check"),
        ("type", TypeError, "a type"),
        ("range", IndexError, "a range"),
        ("memory", MemoryError, "bad_alloc"),
        ("bytes", RuntimeError, "café \ufffd"),
        ("axis", ValueError, "axis 5 of a tensor that has 0"),
        ("int", RuntimeError, "no std::exception"),
    ],
)
def test_an_exception_becomes_a_python_one(probe, how, builtin, message):
    calls = np.array(0)
    with pytest.raises(
        builtin, match=rf"probe::fail: .*{message}\n  CPU kernel: .*probe.cpp:\d"
    ) as caught:
        probe.fail(calls, how)
    assert isinstance(caught.value, opreg.KernelError)
    assert type(pickle.loads(pickle.dumps(caught.value))) is caught.type
    assert calls == 1


def test_the_kernel_object_is_callable_and_checks(probe):
    kernel, y = probe.axpy.kernel("CPU"), floats(3)
    kernel(y, floats(3), a=1)
    assert y.tolist() == [0, 2, 4]
    y.flags.writeable = False
    with pytest.raises(opreg.ReadOnlyError):
        kernel(y, floats(3), 1)
    with pytest.raises(opreg.CallError, match="not in the memory of the CUDA device"):
        probe.axpy.kernel("CUDA")(floats(3), floats(3), 1)


def test_calls_leave_reference_counts_flat(probe):
    x, counter, rng = np.ones((3, 2)), np.array(0), np.random.default_rng(0)
    watched = [x, counter, x.dtype, rng.bit_generator, probe.mixed, probe.mixed.kernel("CPU")]

    def work():
        probe.mixed(counter, x, True)
        probe.positives(counter, x.T)
        probe.bump_all([x, None], None)
        probe.draw(rng, rng)
        for how in ("twice", "never"):
            with pytest.raises(opreg.ResultError):
                probe.misallocate(x, how, [1, 2])

    def counts(rounds):
        for _ in range(rounds):
            work()
        gc.collect()
        return [sys.getrefcount(value) for value in watched], sys.getallocatedblocks()

    (before, blocks), (after, later_blocks) = counts(50), counts(1000)
    assert after == before
    assert later_blocks - blocks < 500
