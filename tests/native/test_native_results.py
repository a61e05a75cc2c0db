"""Results of native kernels: shapes from the Abstract impl, their cache, and data-decided sizes."""

import sys

import ml_dtypes
import numpy as np
import pytest

import opreg
from opreg._native.kernel import Options
from tests.native.producers import LAYOUTS

pytestmark = pytest.mark.peer


@pytest.fixture
def library():
    with opreg.Library("probe") as scope:
        yield scope


@pytest.fixture
def inferred(probe, library):
    """One item for each run of the Abstract impl of probe::keyed."""
    runs = []

    @library.impl("keyed", "Abstract")
    def _(x, a, b, c, d):
        runs.append(x.shape)
        return np.empty_like(x, shape=(len(runs),))

    return runs


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fresh_result_is_a_plain_array(probe, layout):
    x = LAYOUTS[layout](np.arange(6.0).reshape(2, 3))
    result = probe.clone(x)
    np.testing.assert_array_equal(result, x)
    assert result.dtype == np.float64
    assert result.flags.owndata and result.flags.c_contiguous


@pytest.mark.parametrize("shape", [(), (0, 3), (1,) * 64])
def test_edge_shapes(probe, shape):
    result = probe.clone(np.ones(shape, ml_dtypes.bfloat16))
    assert (result.shape, result.dtype) == (shape, ml_dtypes.bfloat16)
    assert result.tobytes() == np.ones(shape, ml_dtypes.bfloat16).tobytes()


@pytest.mark.parametrize("extra", [True, False])
def test_lists_optionals_numbers_and_written_results_together(probe, extra):
    counter, x = np.array(0), np.arange(6.0).reshape(3, 2)
    rows, same, negated, total = probe.mixed(counter, x, extra)
    assert [row.tolist() for row in rows] == x.tolist()
    assert same is counter and counter == 1
    assert (negated.tolist() if extra else negated) == ((-x).tolist() if extra else None)
    assert total == 15


def test_a_factory_and_a_lambda_with_state(probe):
    assert probe.iota(3).tolist() == [0, 2, 4]
    with pytest.raises(opreg.ShapeError):
        probe.iota(-1)


def test_a_repeated_call_runs_no_python(probe):
    x, counter, calls = np.ones((2, 2)), np.array(0), []
    clone, positives = probe.clone, probe.positives
    for watch in (None, None, lambda frame, event, _: event == "call" and calls.append(frame)):
        sys.setprofile(watch)
        try:
            clone(x), positives(counter, x)
        finally:
            sys.setprofile(None)
    assert calls == []


def test_the_cache_tells_apart_all_that_an_abstract_impl_sees(probe, inferred):
    x = np.ones((2, 3))
    base = {"x": x, "a": 1, "b": "abcdefghi", "c": [1, 2], "d": None}
    changes = [
        {},
        *({"x": other} for other in (x.T, x.ravel(), x.astype("f4"), x.astype("i8"))),
        *({"a": a} for a in (1.0, True, 0.0, -0.0, float("nan"), 1j, 2j)),
        *({"b": b} for b in ("abcdefghj", "abcdefghi\0", "")),
        *({"c": c} for c in ([1], [2, 1])),
        {"d": x},
    ]
    for _ in range(2):
        sizes = [probe.keyed(**base | change).size for change in changes]
        assert sizes == list(range(1, len(changes) + 1))


def test_the_cache_is_bounded(probe, inferred):
    for a in [*range(1100), 0]:
        probe.keyed(np.ones(1), a, "", [], None)
    assert len(inferred) == 1101


def test_a_new_abstract_impl_drops_the_cache(probe, library):
    x = np.ones(3)
    with pytest.raises(opreg.MissingKernelError, match="impl_abstract"):
        probe.unshaped(x)
    library.impl("unshaped", "Abstract")(lambda x: probe.clone(x))
    assert probe.unshaped(x).shape == (3,)
    with opreg.Library("probe") as inner:
        inner.impl("clone", "Abstract", override=True)(lambda x: np.empty_like(x, shape=(1, 3)))
        assert probe.unshaped(x).shape == probe.clone(x).shape == (1, 3)
    assert probe.unshaped(x).shape == (3,)


def test_a_composite_gives_the_shapes(probe, library):
    library.impl("unshaped", "Composite")(lambda x: x[None] + 0)
    assert probe.unshaped(np.ones(3)).tolist() == [[1, 1, 1]]


def test_a_mode_sees_the_call_and_not_the_inference(probe):
    seen = []

    class Log(opreg.Mode):
        def dispatch(self, op, args, kwargs):
            seen.append(op.name)
            return op(*args, **kwargs)

    with Log():
        probe.clone(np.ones((7, 11)))
    assert seen == ["probe::clone"]


@pytest.mark.parametrize("size", [0, 1, 3, 100_000])
def test_the_data_decides_a_size(probe, size):
    counter, x = np.array(0), np.random.default_rng(size).normal(size=size)
    np.testing.assert_array_equal(probe.positives(counter, x), x[x > 0])
    assert counter == 1


@pytest.mark.parametrize(
    ("how", "shape", "error", "message"),
    [
        ("never", [], opreg.ResultError, "without calling allocate"),
        ("twice", [1, 2], opreg.ResultError, "has its memory"),
        ("argument", [1], opreg.ResultError, "has its memory"),
        ("early", [], opreg.KernelError, "before the kernel called allocate"),
        (
            "once",
            [1, 3],
            opreg.ResultError,
            r"shape \(1, 3\), but the Abstract impl says \(-1, 2\)",
        ),
        ("once", [-1, 2], opreg.ResultError, "asked for a result of shape"),
        ("once", [2], opreg.ResultError, "asked for a result of shape"),
        ("once", [2**55, 2], MemoryError, "Unable to allocate"),
    ],
)
def test_a_wrong_request_for_memory_is_an_error(probe, how, shape, error, message):
    with pytest.raises(error, match=message):
        probe.misallocate(np.ones(1), how, shape)
    assert probe.misallocate(np.ones(1), "once", [5, 2]).shape == (5, 2)


def test_a_shape_expression_takes_symbolic_sizes(probe):
    x = opreg.abstract(("n", 3), np.float32, "cuda")
    result = probe.convert(x, np.float16)
    assert repr(result) == repr(opreg.abstract(("n", 3), np.float16, "cuda"))


def test_a_checker_can_allocate_the_results(probe):
    pools = []

    def guarded(shape, dtype):
        pools.append(np.full(int(np.prod(shape)) + 2, -7, dtype))
        return pools[-1][1:-1].reshape(shape)

    x, kernel = np.array([1.0, -1.0, 2.0]), probe.positives.kernel("CPU")
    kernel.run(probe.positives, "CPU", [np.array(0), x], Options(empty=guarded))
    assert [pool.tolist() for pool in pools] == [[-7, 1, 2, -7]]
    for wrong in (np.empty(1), np.empty(2, "f4"), np.empty(4)[::2]):
        with pytest.raises(opreg.ResultError, match="`empty` must give"):
            kernel.run(
                probe.positives, "CPU", [np.array(0), x], Options(empty=lambda *_, w=wrong: w)
            )


def test_tensors_and_graphs_run_native_kernels(probe):
    def step(y, x, counter):
        probe.axpy(y[::-1], probe.clone(x), 2)
        return probe.positives(counter, y.astype(np.float64) - 3)

    def arguments(n):
        return np.zeros(n, np.float32), np.arange(n, dtype=np.float32), np.array(0)

    graph = opreg.capture(step, dynamic=True)(*arguments(3))
    for run, wrap in ((step, opreg.tensor), (graph, np.asarray)):
        y, x, counter = map(wrap, arguments(4))
        assert run(y, x, counter).tolist() == [3, 1]
        assert (y.tolist(), counter.item()) == ([6, 4, 2, 0], 1)
