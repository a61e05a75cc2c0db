"""The built-in `xla` backend, against NumPy."""

import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import opreg
import opreg.numpy as xp
from opreg._backends import unregister_backend
from opreg.jax import _backend_buffers
from opreg.jax._backend import Xla
from opreg.jax._backend_functions import Function
from tests.backends.devices import Pure, count, events, installed
from tests.fuzz import hosts

pytestmark = pytest.mark.peer

RNG = np.random.default_rng(0)
X = np.linspace(-1, 1, 12).reshape(3, 4)
LARGE = _backend_buffers.LARGE


def on_xla(fn, **options):
    return opreg.compile(fn, device="xla", **options)


@pytest.fixture
def parts(monkeypatch):
    """The names of the ops in each part that XLA gets."""
    seen, compile = [], Xla.compile

    def noting(self, graph):
        seen.append([node.op.name for node in graph.nodes])
        return compile(self, graph)

    monkeypatch.setattr(Xla, "compile", noting)
    return seen


@pytest.fixture
def host():
    """An op that only the CPU has."""
    with opreg.Library("beside_xla") as lib:
        op = lib.define("host(Tensor x) -> Tensor")
        lib.impl(op, "CPU")(lambda x: x * 3)
        lib.impl(op, "Abstract")(lambda x: np.empty_like(x))
        lib.impl(op, "Autograd")(lambda ctx, grad: grad * 3)
        yield op


def test_without_jax_the_error_names_the_extra():
    script = """
import sys, numpy, opreg
assert "jax" not in sys.modules
sys.modules["jax"] = None
opreg.compile(numpy.exp, device="xla")(numpy.ones(2))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert "BackendError" in last and "pip install 'opreg[jax]'" in last


@pytest.mark.parametrize("loaded", [False, True])
def test_a_backend_of_the_users_may_have_the_name(loaded):
    opreg.get_backend("xla") if loaded else unregister_backend("xla")
    with installed(Pure(), name="xla") as mine:
        np.testing.assert_array_equal(on_xla(np.exp)(X), np.exp(X))
        assert opreg.get_backend("xla") is mine
    assert type(opreg.get_backend("xla")) is Xla


def test_a_function_is_one_part_with_numpy_arrays_in_and_out(parts):
    def fn(x, n):
        return np.tanh(x @ x.T).sum(0) + 1e-12, n * 3 + 1, x.max(), x > 0

    n = np.array([2**60 + 1, -7])
    got, want = on_xla(fn)(X, n), fn(X, n)
    assert len(parts) == 1 and not jax.config.jax_enable_x64
    assert [(type(a), a.dtype) for a in got] == [(type(a), a.dtype) for a in want]
    np.testing.assert_allclose(got[0], want[0], rtol=1e-14)
    assert [a.tolist() for a in got[1:]] == [a.tolist() for a in want[1:]]


def test_division_is_exact():
    v = 41 * np.arange(1, 2000, dtype=np.float32)
    by_constant, by_broadcast = on_xla(lambda v, d: (v / 41, v / d))(v, np.float32([41]))
    assert by_constant.tolist() == by_broadcast.tolist() == list(range(1, 2000))


def test_any_byte_but_zero_is_true():
    mask = np.uint8([0, 1, 2, 255]).view(bool)
    assert on_xla(lambda m: m * 2.0)(mask).tolist() == [0, 2, 2, 2]
    assert opreg.tensor(mask, device="xla").sum().item() == 3


def test_layers_linalg_and_fft_go_over_whole(parts):
    def fn(x):
        return np.fft.rfft(np.linalg.solve(x @ x.T + np.eye(3), x))

    np.testing.assert_allclose(on_xla(fn)(X), fn(X), atol=1e-13)
    got = on_xla(lambda x: opreg.ops.opreg.softmax(x, 1))(X)
    np.testing.assert_allclose(got, np.exp(X) / np.exp(X).sum(1, keepdims=True))
    assert len(parts) == 2 and "opreg::solve" in parts[0] and parts[1] == ["opreg::softmax"]


def test_the_rest_runs_on_the_cpu_between_parts(host, parts):
    def fn(x, rng):
        np.seterr(divide="warn")
        y = host(np.exp(x)) + rng.random(x.shape)
        return np.sin(y[y > 3]).astype(np.longdouble).cumsum().astype(float) * 2

    fast = on_xla(fn)
    for seed in (0, 1):
        got, want = (run(X, np.random.default_rng(seed)) for run in (fast, fn))
        np.testing.assert_allclose(got, want)
    assert {"exp", "sin"} <= {name.partition("::")[2] for part in parts for name in part}


@pytest.mark.parametrize(
    ("fn", "good", "bad", "error"),
    [
        (lambda i: xp.asarray(X)[i], [-3, 2], [0, 3], IndexError),
        (np.linalg.inv, np.eye(2), np.ones((2, 2)), np.linalg.LinAlgError),
        (lambda n: 2**n, [1, 2], [1, -2], ValueError),
        (lambda x: opreg.require((x > 0).all()) or x + 1, [1], [-1], opreg.RequirementError),
    ],
    ids=["index", "singular", "power", "require"],
)
def test_a_failure_is_numpys_and_nothing_is_written(fn, good, bad, error):
    def writing(out, x):
        out += fn(x).sum()

    fast, out = on_xla(writing), np.zeros(())
    with pytest.raises(error):
        fast(out, np.array(bad))
    assert out == 0
    fast(out, np.array(good))
    assert out == pytest.approx(float(fn(np.array(good)).sum()))


def test_a_failure_names_its_line():
    def fn(x, i, j):
        first = x[i]
        return first + x[j]

    with pytest.raises(IndexError, match=f":{fn.__code__.co_firstlineno + 2}: "):
        on_xla(fn)(X, np.array([0]), np.array([7]))


def at_offset(values, offset):
    """A copy whose address is `offset` past the start of a page."""
    raw = np.empty(values.nbytes + 8192, np.uint8)
    start = -raw.ctypes.data % 4096 + offset
    array = raw[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


@pytest.mark.parametrize("dtype", [np.float32, np.complex128, ml_dtypes.bfloat16, bool])
def test_large_arguments_may_lie_anywhere(dtype, parts):
    def fn(x, state):
        state[...] = np.where(x == 0, state, x)
        return x[::-1].copy()

    fast = on_xla(fn)
    values = RNG.integers(0, 3, (2, 256, LARGE // 256)).astype(dtype)
    layouts = [at_offset(values, offset) for offset in (0, 8, 16, 48, 80, 4080)]
    for x, state in [*layouts, np.asfortranarray(values)]:
        np.testing.assert_array_equal(fast(x, state), values[0, ::-1])
        np.testing.assert_array_equal(state, np.where(values[0] == 0, values[1], values[0]))
        np.testing.assert_array_equal(x, values[0])


def test_a_large_argument_is_read_in_place_and_inside_its_pages():
    for offset in range(0, 4096, 16):
        x = at_offset(np.ones(LARGE, np.float32), offset)
        memory, start = _backend_buffers.borrowed(x, 0, jax.devices()[0]).array
        assert memory.ctypes.data % 64 == 0 and (memory[start : start + x.size] == 1).all()
        last_pages = [(a.ctypes.data + a.nbytes - 1) // 4096 for a in (memory, x)]
        assert last_pages[0] == last_pages[1] or not np.shares_memory(memory, x)
        assert np.shares_memory(memory, x) or not 0 < offset < 4096 - 64


@pytest.mark.parametrize("size", [4, LARGE])
def test_results_have_memory_of_their_own(size):
    fast = on_xla(lambda x: (x * 1, x * 1, +x, np.zeros_like(x) + 1))
    x = at_offset(np.arange(size, dtype=np.float32), 0)
    first = fast(x)
    x += 1
    second = fast(x)
    arrays = [x, *first, *second]
    assert all(a.flags.writeable and a.flags.c_contiguous for a in arrays[1:])
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
    assert (first[0] == x - 1).all() and (second[2] == x).all()


def test_a_large_result_is_not_copied_and_lives_as_long_as_any_view_of_it():
    fast, x = on_xla(lambda x: x + 1), np.zeros(LARGE)
    fast(x)
    tracemalloc.start()
    tail = fast(x)[-3:]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    tail += 4
    later = [fast(x + i)[-1] for i in range(3)]
    assert tail.tolist() == [5] * 3 and later == [1, 2, 3] and peak < x.nbytes / 4


def test_a_call_like_an_earlier_one_is_still_guarded():
    scale = [2.0]

    def fn(x, out):
        out += np.sqrt(x) * scale[0]

    fast, x, out = on_xla(fn), np.ones(4), np.zeros(4)
    for scale[0] in (2.0, 2.0, 2.0, 3.0, 3.0):
        fast(x, out)
    assert out.tolist() == [12] * 4
    both = np.arange(5.0) ** 2
    fast(both[:4], both[1:])
    assert both.tolist() == [0, 1, 7, 15, 25]
    with np.errstate(invalid="raise"), pytest.raises(FloatingPointError):
        fast(-x, out)


def test_a_result_on_the_device_outlives_its_argument_and_later_runs():
    fast = on_xla(lambda x: ((x * 1).to("xla"), (x + 1).to("xla")))
    x = at_offset(np.zeros(LARGE, np.float32), 0)
    kept, shown = [], []
    for _ in range(3):
        same, more = fast(opreg.numpy.asarray(x))
        kept.append(same)
        shown.append(opreg.get_backend("xla").download(more._buffer))
        del more
        x += 1
    assert [set(t.numpy()) for t in kept] == [{0}, {1}, {2}]
    assert [set(a) for a in shown] == [{1}, {2}, {3}]


def test_dead_results_are_used_again_up_to_a_limit(monkeypatch):
    fast, x = on_xla(lambda x: (x + 1).to("xla")), xp.ones(LARGE)
    addresses, others = set(), []
    for _ in range(5):
        addresses.add(fast(x)._buffer.array.unsafe_buffer_pointer())
        others.append(np.empty(LARGE))  # It would take the memory, if that were free.
    assert len(addresses) <= 2
    monkeypatch.setattr(_backend_buffers, "MAX_SPARE", 3 * x.nbytes)
    assert len([fast(x) for _ in range(8)]) == 8
    spares = opreg.get_backend("xla")._spares._arrays.values()
    assert sum(array.nbytes for arrays in spares for array in arrays) <= 3 * x.nbytes


def wide_product(x, n):
    return np.log(x @ x.T - 1) + x[:, 0] * n[0], n + 1


def check_wide_product(fast):
    n = np.array([1, 2**40 + 1])
    with np.errstate(invalid="ignore"):
        got, want = fast(X, n), wide_product(X, n)
    np.testing.assert_allclose(got[0], want[0], rtol=1e-13)
    assert np.isnan(want[0]).any() and got[1].tolist() == want[1].tolist()


def test_the_settings_of_jax_change_nothing_and_stay():
    settings = [
        jax.default_matmul_precision("BF16_BF16_F32"),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.disable_jit(),
        jax.debug_nans(),
        jax.debug_infs(),
        jax.transfer_guard("disallow_explicit"),
        jax.no_tracing(),
        jax.set_mesh(jax.make_mesh((1,), ("i",))),
    ]
    with ExitStack() as stack:
        for setting in settings:
            stack.enter_context(setting)
        before = dict(jax.config.values)
        check_wide_product(on_xla(wide_product))
        assert (opreg.tensor([2**40], device="xla") + 1).tolist() == [2**40 + 1]
        assert jax.config.values == before


def test_inside_a_trace_of_jax_and_in_threads():
    def traced(x):
        check_wide_product(on_xla(wide_product))
        assert (opreg.tensor(X, device="xla") * 2).tolist() == (X * 2).tolist()
        return x

    mesh, whole = jax.make_mesh((1,), ("i",)), PartitionSpec()
    jax.jit(jax.shard_map(jax.vmap(traced), mesh=mesh, in_specs=whole, out_specs=whole))(X)
    fast = on_xla(lambda x: x + 1)
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda i: set(fast(np.full(LARGE, 2**40 + i))[::999]), range(40))
        assert list(sums) == [{2**40 + i + 1} for i in range(40)]


def test_parameters_stay_and_follow_changes():
    array, constant = X.copy(), RNG.random((4, 100))
    w = xp.asarray(array)
    fast = on_xla(lambda x: x @ w @ constant)

    def uploads():
        with events() as seen:
            np.testing.assert_allclose(fast(x := np.ones((2, 3))), x @ array @ constant)
        return count(seen, "upload") - 1

    assert [uploads(), uploads()] == [1, 0]
    array[1, 1] = 9
    assert [uploads(), uploads()] == [1, 0]


def test_dynamic_compiles_for_new_sizes_and_not_for_new_numbers(parts):
    def fn(x, rate, row):
        x[row] *= rate
        return (x * rate).mean(0)

    fast = on_xla(fn, dynamic=True)
    counts = []
    for rows, rate, row in [(3, 0.5, 2), (3, 0.25, 1), (3, 3.0, 2), (5, 0.1, 4)]:
        ours, theirs = np.stack([RNG.random((rows, 4))] * 2)
        np.testing.assert_allclose(fast(ours, rate, row), fn(theirs, rate, row))
        np.testing.assert_allclose(ours, theirs)
        counts.append(len(parts))
    assert len(fast._graphs) == 1 and 0 < counts[0] == counts[2] < counts[3]


def test_gradients_afterwards_and_inside(host):
    def loss(w):
        return (host(np.sin(w)) * w[[0, 0, 2]]).sum()

    ours, theirs = (opreg.tensor(X, requires_grad=True) for _ in range(2))
    on_xla(loss)(ours).backward()
    loss(theirs).backward()
    inside = on_xla(lambda w: opreg.grad(loss(w), [w])[0])(ours)
    for grad in (ours.grad, inside):
        np.testing.assert_allclose(grad.detach().numpy(), theirs.grad.numpy())


def test_a_later_gradient_with_dynamic_sizes():
    def loss(w, scale):
        return np.linalg.inv(w.T @ w * scale + np.eye(4))[1:].mean() + w[w > 0].sum()

    ours, theirs = (opreg.tensor(X, requires_grad=True) for _ in range(2))
    on_xla(loss, dynamic=True)(ours, 2.5).backward()
    loss(theirs, 2.5).backward()
    np.testing.assert_allclose(ours.grad.numpy(), theirs.grad.numpy())


def test_eager_calls_compile_each_op_once(monkeypatch):
    def fn(x):
        column = x[:, 1]
        x *= 10
        return np.sort(column[column > -5]) + np.linalg.det(x[:, :3] ** 3)

    with events() as seen:
        got = fn(opreg.tensor(X, device="xla"))
    assert str(got.device) == "xla:0" and not count(seen, "fallback")
    np.testing.assert_allclose(got.numpy(), fn(X.copy()))
    monkeypatch.delattr(Function, "_compile")
    np.testing.assert_allclose(fn(opreg.tensor(X * 1.1, device="xla")).numpy(), fn(X * 1.1))
    with pytest.raises(opreg.DeviceError, match="there is no xla:99"):
        opreg.tensor(X, device="xla:99")


@pytest.mark.slow
def test_it_conforms():
    report = opreg.testing.check_backend("xla", dtypes=["int64", "float32"])
    assert report.passed, report


@pytest.mark.slow
def test_no_random_program_is_wrong():
    for tally in hosts.on_xla(range(60)):
        assert not tally.failures and tally.kinds["right"] > 0.9 * tally.count, str(tally)
