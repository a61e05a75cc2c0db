"""Narrow floats accumulate in float32, in the places that the table's rows do not reach."""

import ml_dtypes
import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from opreg.testing import check_backend
from tests.backends.devices import Pure, installed

N = 4096
prim = opreg.ops.prim
pytestmark = pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])


def each_way(fn, *arguments):
    graph = opreg.capture(fn)(*arguments)
    return [run(*arguments) for run in (fn, graph, opreg.decompose(graph), opreg.compile(fn))]


def values(x):
    return np.asarray(x.numpy() if type(x) is opreg.Tensor else x).astype(np.float64)


def added_at(x, ufunc=np.add):
    total = np.zeros_like(x, shape=(3, 2))
    ufunc.at(total[::-1].T, (0, xp.zeros(N, dtype=np.int64, device=x.device)), x)
    return total[2, 0]


SUMS = {
    "sum": lambda x: x.sum(),
    "columns": lambda x: xp.stack([x, x], 1).sum(0)[1],
    "initial": lambda x: (x * 16).sum(initial=-15 * N),  # Without it, out of range in float16.
    "dtype": lambda x: x.astype(np.float32).sum(dtype=x.dtype),
    "mean": lambda x: (x * 64).mean() * 64,
    "var": lambda x: xp.concat([x * 64, x * -64]).var(),
    "cumsum": lambda x: x.cumsum()[-1],
    "trace": lambda x: xp.broadcast_to(x, (N, N)).trace(),
    "subtract.reduce": lambda x: -np.subtract.reduce(x[:320], initial=320 - N),
    "hypot.reduce": lambda x: np.hypot.reduce(x) ** 2,
    "add.at": added_at,
    "subtract.at": lambda x: -added_at(x, np.subtract),
    "polyval": lambda x: np.polyval(x[:320], x[0]) + (N - 320),
    "prim::reduce_sum": lambda x: prim.reduce_sum(xp.stack([x, x], 1), [0])[0],
    "pad": lambda x: np.pad(x, 1, "mean")[0] * N,
    "prim::cumsum": lambda x: prim.cumsum(x, 0)[-1],
    "prim::scatter_add": lambda x: prim.scatter_add(x[:1] * 0, (x * 0).astype(np.int64), x, 0)[0],
    "prim::matmul": lambda x: prim.matmul(x[None], x[:, None])[0, 0],
}


@pytest.mark.parametrize("name", SUMS)
def test_ones_add_up(name, dtype):
    for result in each_way(SUMS[name], opreg.tensor(np.ones(N, dtype))):
        assert (result.dtype, result.item()) == (dtype, N)


def test_partial_products_may_leave_the_narrow_range(dtype):
    x = opreg.tensor(np.array([256, 256, 256, 1 / 256, 1 / 256], dtype))
    for fn in (np.prod, lambda x: prim.reduce_prod(x, [0])):
        assert [y.item() for y in each_way(fn, x)] == [256] * 4


def test_updates_through_overlapping_windows_add_up(dtype):
    x = opreg.tensor(np.zeros(3, dtype))
    windows = np.lib.stride_tricks.sliding_window_view(x, 2, writeable=True)
    np.add.at(windows, np.arange(N) % 2, dtype(1))
    assert x.tolist() == [N / 2, N, N / 2]


def test_a_weight_gets_the_gradient_of_every_row(dtype):
    with opreg.Library("narrow") as library:
        scale = library.define("scale(Tensor x, Tensor w) -> Tensor")
        scale.impl("Composite")(lambda x, w: x * w)
        x, w = np.ones((N, 2), dtype), opreg.tensor(np.ones(2, dtype), requires_grad=True)
        for gradient in each_way(lambda w: opreg.grad(scale(x, w).sum(), w)[0], w):
            assert (gradient.dtype, gradient.tolist()) == (dtype, [N, N])


@pytest.mark.peer
def test_a_weight_gets_the_gradient_of_every_row_in_torch(dtype):
    import torch

    import opreg.torch

    with opreg.Library("narrow") as library:
        scale = library.define(f"scale_{dtype.__name__}(Tensor x, Tensor w) -> Tensor")
        scale.impl("Composite")(lambda x, w: x * w)
        x = torch.ones(N, 2, dtype=getattr(torch, dtype.__name__))
        for fn in (scale, torch.compile(lambda x, w: scale(x, w), backend="aot_eager")):
            w = x[0].clone().requires_grad_()
            fn(x, w).sum().backward()
            assert w.grad.tolist() == [N, N]


def test_the_tape_adds_many_contributions_in_float32(dtype):
    w = opreg.tensor(np.ones((), dtype), requires_grad=True)
    step = 2.0 ** -(ml_dtypes.finfo(dtype).nmant + 1)  # Half a unit in the last place of 1.

    def gradient(w):
        return opreg.grad(xp.stack([*[w * step for _ in range(64)], w * 1]).sum(), w)[0]

    assert [g.item() for g in each_way(gradient, w)] == [1 + 64 * step] * 4


def test_a_composite_rms_norm_has_a_root_mean_square_of_one(dtype):
    with opreg.Library("narrow") as library:
        rms = library.define("rms(Tensor x) -> Tensor")
        rms.impl("Composite")(lambda x: x / np.sqrt(np.mean(x * x, -1, keepdims=True)))
        x = np.random.default_rng(0).normal(size=N).astype(dtype)
        for y in each_way(rms, x):
            assert np.sqrt(np.mean(values(y) ** 2)) == pytest.approx(1, abs=0.01)


def scatter_add_in_place(x, indices, updates, axis):
    prim.take(x, indices, axis)  # Refuses an index that is out of bounds.
    np.add.at(total := x.copy(), (*[slice(None)] * axis, indices), updates)
    return total


def matmul_by_steps(x, y):
    return (x[..., None] * y[..., None, :, :]).sum(-2, x.dtype)


# Kernels that accumulate in the dtype of their arguments, as NumPy does.
AS_NUMPY = {
    "prim::reduce_sum": lambda x, axes: x.sum(tuple(axes), x.dtype),
    "prim::reduce_prod": lambda x, axes: x.prod(tuple(axes), x.dtype),
    "prim::cumsum": lambda x, axis: x.cumsum(axis, x.dtype),
    "prim::scatter_add": scatter_add_in_place,
    "opreg::sum": lambda x, axes, keepdims, dtype: x.sum(tuple(axes), dtype, None, keepdims),
    "opreg::cumsum": lambda x, axis, dtype: x.cumsum(axis, dtype),
}


def register(library, backend, kernels):
    for name, kernel in kernels.items():
        library.impl(opreg.ops[name], backend.name, override=True)(backend.kernel(kernel))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SUMS if name != "trace"])
def test_a_device_that_adds_as_numpy_does_gets_float32(name, dtype):
    with installed(Pure()) as backend, opreg.Library("prim") as library:
        register(library, backend, AS_NUMPY)
        x = opreg.tensor(np.ones(N, dtype))
        assert SUMS[name](x.to("pure")).item() == N
        assert opreg.compile(SUMS[name], device="pure")(x).item() == N


def test_the_conformance_kit_finds_a_kernel_that_adds_as_numpy_does(dtype):
    kernels = {name: fn for name, fn in AS_NUMPY.items() if name.startswith("prim::")}
    kernels["prim::matmul"] = matmul_by_steps
    with installed(Pure()) as backend, opreg.Library("prim") as library:
        assert check_backend("pure", dtypes=[dtype])
        register(library, backend, kernels)
        report = check_backend("pure", dtypes=[dtype, "float32"])
    wrong = {key for key, verdict in report.results.items() if verdict != "right"}
    assert wrong == {(name, dtype.__name__) for name in kernels}


@pytest.mark.peer
@pytest.mark.parametrize("name", [name for name in SUMS if name != "trace"])
def test_an_onnx_model_adds_in_float32(name, dtype):
    from tests.onnx.models import Model

    x = np.ones(N, dtype)
    model = Model(opreg.capture(SUMS[name])(x))
    assert values(model.by_reference(x)[0]) == N
