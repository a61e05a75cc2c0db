"""CUDA, on the stand-in for CuPy and under `make test-gpu` on a GPU."""

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from tests.backends.devices import count, events

BASE = np.arange(12.0).reshape(3, 4)


@pytest.fixture
def lib():
    with opreg.Library("gpu") as library:
        yield library


def test_conformance(cupy):
    report = opreg.testing.check_backend("cuda")
    assert report, report


def test_a_tensor_goes_there_and_back(cupy):
    x = opreg.tensor(BASE.T).to("cuda")
    assert isinstance(x._buffer, cupy.ndarray) and x.strides == BASE.T.strides
    with pytest.raises(opreg.ConversionError, match="numpy"):
        np.asarray(x)
    np.testing.assert_array_equal(x.to("cpu").numpy(), BASE.T)


def test_a_kernel_gets_real_views_that_may_overlap(cupy, lib):
    op = lib.define("add(Tensor(a!) out, Tensor x) -> ()")

    @lib.impl(op, "CUDA")
    def _(out, x):
        seen.append((out.strides, cupy.may_share_memory(out, x)))
        out[...] = out + x

    def fn(x):
        op(x.T[1:], x.T[:-1])

    for run in (fn, opreg.compile(fn), opreg.compile(fn, device="cuda")):
        seen, x = [], opreg.tensor(BASE, device="cuda")
        run(x)
        assert x[0].tolist() == [0, 1, 3, 5] and seen == [((8, 32), True)]


def test_bare_arrays_in_give_bare_arrays_out(cupy, lib):
    def fn(x, y):
        x += 1
        return np.tanh(x) @ y.T

    op = lib.define("fn(Tensor(a!) x, Tensor y) -> Tensor")
    lib.impl(op, "Composite")(fn)
    for run in (op, opreg.compile(fn)):
        x, array = cupy.asarray(BASE), BASE.copy()
        result = run(x[:1], x[1:])
        assert isinstance(result, cupy.ndarray)
        np.testing.assert_allclose(cupy.asnumpy(result), fn(array[:1], array[1:]))
        np.testing.assert_array_equal(cupy.asnumpy(x), array)


def test_a_graph_guards_bare_arrays_that_overlap(cupy):
    def fn(x, y):
        x += 1
        return y * 1

    x = cupy.asarray(BASE)
    with pytest.raises(opreg.GuardError, match="overlaps"):
        opreg.capture(fn)(x[:1], x[2:])(x[:1], x[:1][:, ::-1])


def test_where_cupy_departs_from_numpy(cupy):
    x, at = opreg.tensor(BASE[0], device="cuda"), opreg.tensor([1, 1, 1], device="cuda")
    x[at] = opreg.tensor([5.0, 6.0, 7.0], device="cuda")
    assert x.tolist() == [0, 7, 2, 3]
    assert "own kernel" in opreg.ops.opreg.index_put.explain(x, [at], 0, x[:3])  # So, in place.
    with pytest.raises(IndexError):
        x[at + 3]
    big = np.array([2**62 + 1, -(2**62) - 3])
    assert (opreg.tensor(big, device="cuda") % 10).tolist() == (big % 10).tolist()
    with pytest.raises(opreg.LinAlgError):
        np.linalg.inv(xp.zeros((2, 2), device="cuda"))


def test_a_model_runs_with_no_transfer_in_between(cupy, tiny_gpt2):
    tokens = np.array([[1, 2, 3]])
    fast = opreg.compile(tiny_gpt2.map(xp.asarray).forward, device="cuda")
    np.testing.assert_allclose(fast(tokens), tiny_gpt2.forward(tokens), atol=1e-4)
    with events() as seen:
        fast(tokens)
    assert (count(seen, "upload"), count(seen, "download")) == (1, 1)


def test_explain_and_an_override(cupy):
    x = opreg.tensor(BASE, device="cuda")
    assert "runs the CUDA backend's own kernel" in opreg.ops.opreg.add.explain(x, x)
    with opreg.Library("opreg") as library:
        library.impl("add", "CUDA")(lambda a, b: a * b)
        assert (x + x)[0].tolist() == [0, 1, 4, 9]


@pytest.mark.parametrize("stacks", [((), (2,)), ((2,), ()), ((2, 1), (3,))])
def test_solve_broadcasts_its_stacks(cupy, stacks):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(*stacks[0], 3, 3)), rng.normal(size=(*stacks[1], 3, 2))
    result = np.linalg.solve(opreg.tensor(a, device="cuda"), opreg.tensor(b, device="cuda"))
    np.testing.assert_allclose(result.to("cpu").numpy(), np.linalg.solve(a, b))


@pytest.mark.parametrize("shape", [(2, 0), (0, 2)])
def test_a_transform_of_no_points_stays_on_the_device(cupy, shape):
    result = np.fft.fft(xp.zeros(shape, device="cuda"), 3)
    assert result.device == opreg.Device("cuda")
    np.testing.assert_array_equal(result.to("cpu").numpy(), np.zeros((shape[0], 3), complex))


@pytest.mark.parametrize("n", [1, 2, 5, 6, 12])
@pytest.mark.parametrize("transform", [np.fft.irfft, np.fft.hfft])
def test_a_real_result_ignores_the_imaginary_parts_that_numpy_does(cupy, transform, n):
    spectrum = BASE.T + 1j * (BASE.T + 1)
    x = opreg.tensor(spectrum, device="cuda")
    result = transform(x, n, 0).to("cpu").numpy()
    np.testing.assert_allclose(result, transform(spectrum, n, 0), atol=1e-12)
    np.testing.assert_array_equal(x.to("cpu").numpy(), spectrum)
