"""Results are held against the schema."""

import numpy as np
import pytest

import opreg


def test_a_numpy_scalar_becomes_0d_and_numbers_become_plain(make):
    op = make("(Tensor x) -> (Tensor, int, float, bool)", lambda x: [x.sum(), x[1], x[1], x.any()])
    total, *numbers = result = op(np.arange(3))
    assert type(result) is tuple
    assert (type(total), total.shape, total) == (np.ndarray, (), 3)
    assert repr(numbers) == "[1, 1.0, True]"


def test_pad_to_even_length_never_returns_a_view(make):
    def first_half(x):
        padded = np.append(x, 0) if len(x) % 2 else x
        return padded[: len(padded) // 2]

    op = make("(Tensor x) -> Tensor", first_half)
    for length in (3, 4):
        x = np.arange(length)
        assert op(x).tolist() == [0, 1]
        assert not np.shares_memory(op(x), x)


@pytest.mark.parametrize("seed", range(20))
def test_no_fresh_result_shares_memory_with_anything(make, seed):
    rng = np.random.default_rng(seed)
    base = np.arange(36.0).reshape(6, 6).copy()

    def view():
        key = tuple(slice(*rng.integers(0, 6, 2), rng.choice([-2, -1, 1, 2])) for _ in range(2))
        return [base, base[key], base[key].T, base[2], base[3, 3, ...]][rng.integers(5)]

    for _ in range(20):
        returned = [view(), view(), view()]
        arguments = [view(), view()]
        op = make(
            "(Tensor x, Tensor?[] more) -> (Tensor, Tensor[])",
            lambda x, more, r=returned: (r[0], r[1:]),
        )
        first, rest = op(arguments[0], [None, arguments[1]])
        results = [first, *rest]
        for i, result in enumerate(results):
            np.testing.assert_array_equal(result, returned[i], strict=True)
            assert not any(np.shares_memory(result, other) for other in arguments + results[:i])


def test_the_base_of_an_argument_is_not_fresh(make):
    base = np.arange(4)
    assert not np.shares_memory(make("(Tensor x) -> Tensor", lambda x: x.base)(base[1:]), base)


def test_an_array_passed_as_any_or_taken_out_of_its_list_is_still_an_argument(make):
    x = np.ones(2)
    assert not np.shares_memory(make("(Any x) -> Tensor", lambda x: x)(x), x)
    assert not np.shares_memory(make("(Tensor[] xs) -> Tensor", lambda xs: xs.pop())([x]), x)


def test_an_empty_argument_is_not_returned_as_fresh(make):
    x = np.ones(0)
    assert make("(Tensor x) -> Tensor", lambda x: x)(x) is not x


def test_what_shares_nothing_is_not_copied(make):
    base = np.arange(8)
    ready, tail = np.ones(2), base[4:]
    assert make("(Tensor x) -> Tensor", lambda x: ready)(base) is ready
    assert make("(Tensor x) -> Tensor", lambda x: tail)(base[:4]) is tail


def test_a_declared_view_stays_a_view(make):
    def fill(buf, n):
        buf[:n] = 1
        return buf[:n]

    buf = np.zeros(4)
    assert make("(Tensor(a!) buf, int n) -> Tensor(a)", fill)(buf, 2).base is buf


def test_a_returned_written_argument_is_that_argument(make):
    x, y = np.zeros(2), np.zeros(2)
    assert make("(Tensor(a!) x) -> Tensor(a!)", lambda x: x[...])(x) is x
    returned = make("(Tensor(a!)[] xs) -> Tensor(a!)[]", lambda xs: xs)((x, y))
    assert [id(item) for item in returned] == [id(x), id(y)]
    assert make("(Tensor(a!)? x) -> Tensor(a!)?", lambda x: x)(None) is None


def test_an_empty_tuple_is_no_result(make):
    assert make("() -> ()", lambda: ())() is None


NOT_WRITTEN = (
    "the result of the CPU kernel must be the written argument 'x' itself, but got ndarray "
    "float64[2]. Return the argument; for a view of it, leave the `!` out of the return."
)
NOT_ARRAY = "the result of the CPU kernel must be a NumPy array, but got"


@pytest.mark.parametrize(
    ("returns", "kernel", "problem"),
    [
        ("()", lambda x, y: x, "the CPU kernel must return None, but returned ndarray float64[2]."),
        (
            "(Tensor, Tensor)",
            lambda x, y: x,
            "the CPU kernel must return a tuple of 2 results, but returned ndarray float64[2].",
        ),
        (
            "(Tensor, Tensor)",
            lambda x, y: (x, x, x),
            "the CPU kernel must return a tuple of 2 results, but returned a tuple of 3 items.",
        ),
        ("Tensor", lambda x, y: None, f"{NOT_ARRAY} None. Is a `return` missing?"),
        ("Tensor", lambda x, y: 1.5, f"{NOT_ARRAY} float 1.5. Wrap it in np.asarray."),
        ("Tensor", lambda x, y: (x,), f"{NOT_ARRAY} a tuple of 1 item."),
        ("Tensor", lambda x, y: np.ma.ones(2), f"{NOT_ARRAY} MaskedArray float64[2]."),
        (
            "(Tensor, int[])",
            lambda x, y: (x, [1, 0.5]),
            "result 1[1] of the CPU kernel must be an int, but got float 0.5.",
        ),
        ("Tensor(a!)", lambda x, y: x + 1, NOT_WRITTEN),
        ("Tensor(a!)", lambda x, y: x[::-1], NOT_WRITTEN),
        ("Tensor(a!)", lambda x, y: y, NOT_WRITTEN),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_messages(make, returns, kernel, problem):
    op = make(f"(Tensor(a!) x, Tensor(b!) y) -> {returns}", kernel)
    with pytest.raises(opreg.ResultError) as caught:
        op(np.ones(2), np.ones(2))
    location = op._impl("CPU").location
    assert str(caught.value) == f"t::f: {problem}\n  schema: {op.schema}\n  kernel: {location}"


def test_a_kernels_exception_passes_through(make):
    error = KeyError("mine")

    def kernel():
        raise error

    with pytest.raises(KeyError) as caught:
        make("() -> ()", kernel)()
    assert caught.value is error
