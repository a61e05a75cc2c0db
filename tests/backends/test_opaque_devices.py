"""Views, writes, custom kernels and CPU fallback on devices whose buffers have no views."""

import warnings

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from tests.backends.devices import Pure, Sealed, Thrifty, count, events, installed

BASE = np.arange(12.0).reshape(3, 4)


class Plain(Thrifty):
    """Its buffers are NumPy's own arrays."""

    name = "plain"

    def upload(self, array, index):
        return array

    def download(self, buffer):
        return buffer

    write_slice = opreg.Backend.write_slice

    def primitive(self, op):
        return op.kernel("CPU")


@pytest.fixture(params=[Pure, Thrifty, Plain])
def device(request):
    with installed(request.param()) as backend:
        yield backend.name


@pytest.fixture
def lib():
    with opreg.Library("dev") as library:
        yield library


def define(lib, schema, **impls):
    op = lib.define(schema)
    for key, fn in impls.items():
        lib.impl(op, key)(fn)
    return op


def through_views(x):
    column, flat = x[:, 1], x.reshape(-1)
    x[1:] = x[:-1]
    column *= 10
    x[:, ::2].reshape(-1)[0] = -1  # A view, as in NumPy. The next two are copies.
    x[:, :2].reshape(-1)[0] = -2
    turned = x.T + 1
    turned.reshape(-1)[0] = -3
    x[None][0, ::-1][0, -1] = 7
    return column, flat, turned


@pytest.mark.parametrize("wrap", [lambda fn: fn, opreg.functionalize, opreg.compile])
def test_views_and_writes_follow_numpy(device, wrap):
    array, x = BASE.copy(), opreg.tensor(BASE, device=device)
    results, wanted = wrap(through_views)(x), through_views(array)
    x += 1
    array += 1
    assert [t.tolist() for t in (x, *results)] == [a.tolist() for a in (array, *wanted)]


def test_transfers_share_nothing_with_the_host(device):
    array = BASE.copy()
    x = xp.asarray(array).to(device)
    array[...] = 0
    x.numpy()[...] = 0
    assert np.array_equal(x.numpy(), BASE)


def test_a_graph_sees_that_a_view_overlaps_its_base(device):
    def fn(x, y):
        x += 1
        return x.sum() + y.sum()

    graph = opreg.capture(fn)(opreg.tensor(BASE, device=device), xp.zeros(4, device=device))
    x = opreg.tensor(BASE, device=device)
    with pytest.raises(opreg.GuardError, match="overlaps"):
        graph(x, x[0])
    array = BASE.copy()
    assert opreg.compile(fn)(x, x[0]).item() == fn(array, array[0])


def test_a_view_runs_no_kernel_until_it_is_read():
    with installed(Pure(), without=["transpose"]):
        view = opreg.tensor(BASE, device="pure").T
        assert view.shape == (4, 3) and view.strides == BASE.T.strides
        with pytest.raises(opreg.MissingKernelError, match="prim::transpose"):
            view.numpy()


def test_write_slice_updates_a_row_in_place():
    class Counting(Thrifty):
        def write_slice(self, buffer, update, starts, steps):
            sizes.append(update.shape)
            super().write_slice(buffer, update, starts, steps)

    def fn(cache, row):
        cache[1][:, 2] = row

    sizes = []
    with installed(Counting()):
        for run in (fn, opreg.compile(fn), opreg.compile(fn, device="thrifty")):
            cache = xp.zeros((2, 3, 4), device="thrifty")
            buffer = cache._buffer
            run(cache, xp.ones(3, device="thrifty"))
            assert (
                cache._buffer is buffer and cache.sum().item() == cache[1, :, 2].sum().item() == 3
            )
    assert sizes == [(1, 3, 1)] * 3


def bump(x):
    x._array += 1
    return x


def test_a_kernel_that_writes_changes_only_its_argument(lib):
    op = define(lib, "bump(Tensor(a!) x) -> Tensor(a!)", thrifty=bump)
    same = define(lib, "same(Tensor x) -> Tensor", thrifty=lambda x: x)
    with installed(Thrifty()), events() as seen:
        x = opreg.tensor(BASE, device="thrifty")
        others = [x.copy(), x.astype(float), same(x), x.T.reshape(-1), x[::-1].ravel()]
        before, row = [t.tolist() for t in others], x[1]
        assert op(x) is x and op(row) is row
        assert [t.tolist() for t in others] == before
        assert np.array_equal(x.numpy(), BASE + np.array([[1], [2], [1]]))
        for other in others:
            op(other)
        assert np.array_equal(x.numpy(), BASE + np.array([[1], [2], [1]]))
    assert count(seen, "upload") == 1


def test_a_saved_tensor_that_a_kernel_overwrites_is_an_error(lib):
    op = define(lib, "bump(Tensor(a!) x) -> Tensor(a!)", thrifty=bump)
    with installed(Thrifty()):
        y = np.exp(opreg.tensor(BASE, device="thrifty", requires_grad=True))
        with opreg.no_grad():
            op(y[0])
        with pytest.raises(opreg.GradientError, match="dev::bump"):
            y.sum().backward()


def test_the_two_refusals(lib):
    add = define(lib, "add(Tensor(a!) out, Tensor x) -> ()", pure=lambda out, x: None)
    head = define(lib, "head(Tensor(a) x) -> Tensor(a)", pure=lambda x: x, CPU=lambda x: x[:1])
    with installed(Pure(), cpu_fallback=True):
        x = opreg.tensor(BASE, device="pure")
        with pytest.raises(opreg.UnsupportedError, match="'out' is written and overlaps 'x'"):
            add(x[:2], x[1:])
        with pytest.raises(opreg.UnsupportedError, match="Give the op a Composite"):
            head(x)
        lib.impl(head, "Composite")(lambda x: x[:1])
        head(x)[...] = 5
        assert x[:2, 0].tolist() == [5, 4]


def test_bare_buffers_dispatch_and_are_written_in_place_or_refused(lib):
    def fill(x):
        x[0] = 9

    op = define(lib, "fill(Tensor(a!) x) -> Tensor", Composite=lambda x: fill(x) or x * 2)
    with installed(Thrifty(), buffer_type=Sealed) as backend:
        for run in (op, opreg.compile(op)):
            buffer = backend.upload(np.ones(2), 0)
            assert run(buffer)._array.tolist() == [18, 2] and buffer._array.tolist() == [9, 1]
    with installed(Pure(), buffer_type=Sealed) as backend:
        for given in (buffer := backend.upload(np.ones(2), 0), xp.asarray(buffer)):
            with pytest.raises(opreg.UnsupportedError, match="no write_slice"):
                op(given)


def test_a_missing_kernel_is_an_error_that_names_both_ops():
    with installed(Pure(), without=["exp"]):
        x = opreg.tensor(BASE, device="pure")
        with pytest.raises(opreg.MissingKernelError, match=r"opreg::cosh .* prim::exp has nothing"):
            np.cosh(x)


def test_fallback_writes_back_warns_once_and_counts(lib):
    def kernel(out, x):
        out += x
        return out, x.sum()

    op = define(lib, "add(Tensor(a!) out, Tensor x) -> (Tensor(a!), Tensor)", CPU=kernel)
    with installed(Pure(), cpu_fallback=True) as backend, warnings.catch_warnings(record=True) as w:
        warnings.simplefilter("always")
        x = opreg.tensor(BASE, device="pure")
        assert "falls back to the CPU kernel kernel" in op.explain(x[0], x[1])
        for _ in range(2):
            same, total = op(row := x[0], x[1])
        assert same is row and total.device == x.device and total.item() == 22
        assert x[0].tolist() == [8, 11, 14, 17]
    assert backend.fallbacks == {"dev::add": 2}
    assert [(each.filename, "dev::add" in str(each.message)) for each in w] == [(__file__, True)]


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_a_built_in_op_falls_back_whole():
    with installed(Pure(), without=["exp"], cpu_fallback=True) as backend:
        x = opreg.tensor(BASE, device="pure")
        with events() as seen:
            y = np.cosh(x)
        assert backend.fallbacks == {"opreg::cosh": 1} and count(seen, "download") == 1
        np.testing.assert_array_equal(y.numpy(), np.cosh(BASE))
        assert np.linalg.det(x[:2, :2]).item() == pytest.approx(-4)


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_a_device_with_two_methods_and_fallback_runs_programs():
    class Minimal(opreg.Backend):
        name, cpu_fallback = "minimal", True
        upload, download = Pure.upload, Pure.download
        seal, buffer = Pure.seal, Sealed

    with installed(Minimal(), without="all"):
        array, x = BASE.copy(), opreg.tensor(BASE, device="minimal")
        assert [t.tolist() for t in through_views(x)] == [a.tolist() for a in through_views(array)]


@pytest.mark.parametrize("falls_back", [False, True])
@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_a_dtype_is_never_narrowed(falls_back):
    with installed(Pure(), dtypes=["bool", "int64", "float32"], cpu_fallback=falls_back):
        x = opreg.tensor(BASE, dtype="float32", device="pure")
        x[0] = 1.5
        assert (x * 2.5).dtype == np.float32
        for make in (
            lambda: opreg.tensor(BASE, device="pure"),
            lambda: xp.zeros(2, device="pure"),
            lambda: x.astype(np.int64) / 3,
        ):
            with pytest.raises(opreg.MissingKernelError, match="no float64"):
                make()
        assert "no float64" in opreg.ops.prim.convert.explain(x, np.float64)


def test_a_wrong_kernel_of_a_primitive_is_named():
    with installed(Pure()), opreg.Library("prim") as prim:
        prim.impl("add", "pure", override=True)(lambda x, y: Sealed(np.zeros(x.shape, "f4")))
        x = opreg.tensor(BASE, device="pure")
        with pytest.raises(
            opreg.ResultError, match=r"prim::add: .*test_opaque_devices.py.*float32"
        ):
            x + x


def test_the_empty_hook_serves_empty():
    with installed(Pure(), empty=lambda shape, dtype, index: Sealed(np.full(shape, 7, dtype))):
        assert np.empty_like(xp.zeros(2, device="pure")).tolist() == [7, 7]


def test_gradients_cross_devices(device):
    x = opreg.tensor(BASE, requires_grad=True)
    y = x.to(device) * 2
    y[0] *= 3
    (y * y).sum().backward()
    np.testing.assert_array_equal(x.grad.numpy(), 8 * BASE * np.array([[9], [1], [1]]))
