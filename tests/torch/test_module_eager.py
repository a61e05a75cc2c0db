"""`to_module` in eager PyTorch: nests, guards, state, writes and custom ops."""

import collections
import copy
import dataclasses
import io
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import opreg
from opreg.torch import to_module

pytestmark = pytest.mark.peer

Pair = collections.namedtuple("Pair", "first second")
SCALE = np.array([1.0, 2.0, 3.0])
LOG = []


@dataclasses.dataclass
class Batch:
    x: object
    mode: str


@opreg.custom_op("module_eager::bump(Tensor(a!) x, Tensor y) -> ()")
def bump(x, y):
    x += y


bump.impl("Autograd", saves=[])(lambda ctx, grad: (grad, grad))


@opreg.custom_op("module_eager::through(Tensor x) -> Tensor", key="Composite")
def through(x):
    return np.rint(x)


@through.impl("Autograd")
def _(ctx, grad):
    return grad * ctx.inputs.x


@opreg.custom_op("module_eager::log(Tensor x, str tag) -> ()", effectful=True)
def log(x, tag):
    LOG.append((tag, x.sum().item()))


@opreg.custom_op("module_eager::positive(Tensor x) -> Tensor")
def positive(x):
    return x[x > 0]


@positive.impl_abstract
def _(x):
    return np.empty_like(x, shape=(opreg.dynamic_size(max=4),))


def rows(count=4, dtype=torch.float64):
    return torch.linspace(-2, 2, 3 * count, dtype=dtype).reshape(count, 3).clone()


def module_of(fn, *examples, dynamic=True, **keywords):
    def array(x):
        return x.detach().numpy() if isinstance(x, torch.Tensor) else x

    keywords = {name: array(x) for name, x in keywords.items()}
    return to_module(opreg.capture(fn, dynamic=dynamic)(*map(array, examples), **keywords))


def dense():
    weight, steps = opreg.tensor(np.eye(3) / 2, requires_grad=True), opreg.tensor(np.zeros((), int))

    def fn(x):
        steps[...] += 1
        return np.tanh(x @ weight * SCALE)

    return opreg.capture(fn, dynamic=True)(rows().numpy())


def test_it_takes_and_gives_the_graphs_own_nests():
    def fn(batch, pair, count, *, options):
        y = batch.x[:count] * pair.first + pair.second * options["gain"]
        return {"y": Pair(y, [None, batch.mode]), "size": batch.x.shape[0] * 2}

    x, gain = rows(), 0.5
    example = Batch(x.numpy(), "a"), Pair(SCALE, np.float64(2)), 2
    module = to_module(opreg.capture(fn, dynamic=True)(*example, options={"gain": gain}))
    x, pair = rows(7), Pair(torch.tensor(SCALE), torch.tensor(3.0, dtype=torch.float64))
    got = module(Batch(x, "a"), count=5, pair=pair, options={"gain": 0.25})
    assert type(got["y"]) is Pair and got["y"].second == [None, "a"] and got["size"] == 14
    assert_close(got["y"].first, x[:5] * pair.first + 0.75)


def _writes_first(cache, x, mode):
    cache[0] = 1
    opreg.require(x.shape[0] > 2)
    return x + cache


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: (c, rows(5), "a"), "assumed cache_0 == x_0, which fails"),
        (lambda c: (c, rows().float(), "a"), "but is .* float32"),
        (lambda c: (c, rows()[0], "a"), r"but is \(3,\)"),
        (lambda c: (c, rows().numpy(), "a"), "torch.as_tensor"),
        (lambda c: (c, rows().to_sparse(), "a"), "to_dense"),
        (lambda c: (c, rows().to("meta"), "a"), "is on cpu, but other tensors"),
        (lambda c: (c, rows(), "b"), "the constant 'a'"),
        (lambda c: (c, rows()), "arguments of the form"),
        (lambda c: (c, rows(), "a", 1), "arguments of the form"),
        (lambda c: (c[:2], rows(2), "a"), "assumed"),
        (lambda c: (c, c, "a"), "is written and overlaps x"),
        (lambda c: (c, torch.from_numpy(c.numpy()), "a"), "is written and overlaps x"),
        (lambda c: (c[:1].expand(4, 3), rows(), "a"), "elements that share memory"),
    ],
)
def test_a_failed_guard_writes_nothing(call, message):
    module, cache = module_of(_writes_first, rows(), rows(), "a"), rows()
    with pytest.raises(opreg.GuardError, match=message):
        module(*call(cache))
    assert torch.equal(cache, rows())


def test_declared_bounds_and_layouts_are_guarded():
    batch = opreg.abstract((opreg.Dim("batch", max=5), 3), "float64")
    with pytest.raises(opreg.GuardError, match="batch must be at most 5, but is 6"):
        to_module(opreg.capture(np.sin)(batch))(rows(6))

    def clear(x):
        x.reshape(-1)[1] = 0

    with pytest.raises(opreg.GuardError, match="C order"):
        module_of(clear, rows(3))(rows(3).T)


def test_it_trains_its_own_copies():
    graph = dense()
    module, x = to_module(graph), rows(6)
    assert [name for name, _ in module.named_parameters()] == ["p1"]
    assert [name for name, _ in module.named_buffers()] == ["p0"]
    weight = torch.nn.Parameter(torch.eye(3, dtype=torch.float64) / 2)
    optimizer = torch.optim.Adam([*module.parameters(), weight], lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (module(x).sum() + torch.tanh(x @ weight * torch.tensor(SCALE)).sum()).backward()
        optimizer.step()
    assert_close(module.p1, weight)
    assert module.p0 == 3 and graph.parameters[0].item() == 0
    assert (graph.parameters[1].detach().numpy() == np.eye(3) / 2).all()


def _saved(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _loaded(module):
    other = to_module(dense())
    other.load_state_dict(module.state_dict())
    return other


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), _saved, _loaded]
)
def test_a_copy_has_its_own_state(duplicate):
    module = to_module(dense())
    module.p1.data += 1
    other = duplicate(module)
    assert_close(other(rows(5)), torch.tanh(rows(5) @ module.p1 * torch.tensor(SCALE)))
    assert (module.p0, other.p0) == (0, 1)


def test_a_pickle_holds_each_weight_once():
    weight = opreg.tensor(np.ones(100_000))
    assert len(pickle.dumps(module_of(lambda x: weight * x.sum(), rows()))) < 900_000


def test_a_loaded_graph_file_works(tmp_path):
    dense().save(tmp_path / "graph")
    module = to_module(opreg.Graph.load(tmp_path / "graph"))
    assert_close(module(rows(2)), torch.tanh(rows(2) / 2 * torch.tensor(SCALE)))


def test_tied_parameters_stay_tied():
    weight = opreg.tensor(np.arange(9.0).reshape(3, 3), requires_grad=True)
    turned, frozen = weight.T, opreg.numpy.asarray(weight.detach().numpy())
    module = module_of(lambda x: x @ weight + x @ turned + x @ frozen, rows())
    (own,) = module.state_dict(keep_vars=True).values()
    own.data += 1
    want = rows() @ own + rows() @ own.T + rows() @ own.detach()
    assert_close(module(rows()), want)
    assert_close(*(torch.autograd.grad(y.square().sum(), own) for y in (module(rows()), want)))


def test_parameters_that_would_drift_apart_are_refused():
    data = np.arange(4.0)
    a, b = (opreg.numpy.asarray(part) for part in (data[:3], data[1:]))
    a.requires_grad = True
    with pytest.raises(opreg.UnsupportedError, match="p0 and p1 overlap in part"):
        module_of(lambda x: x * a * b, rows())


def test_it_moves_but_keeps_its_dtypes():
    module = to_module(dense())
    with pytest.raises(opreg.UnsupportedError, match="dtypes are fixed"):
        module.half()
    assert module.double().to("meta")(rows(5).to("meta")).shape == (5, 3)
    assert module_of(lambda: opreg.numpy.arange(3) * SCALE).to("meta")().is_meta


def test_constants_outlive_fakes_inference_and_transforms():
    for first in (
        lambda m: m(torch._subclasses.FakeTensorMode().from_tensor(rows())),
        lambda m: torch.func.grad(lambda x: m(x).sum())(rows()),
        torch.inference_mode()(lambda m: m(rows())),
    ):
        module = module_of(lambda x: x * SCALE, rows())
        assert first(module).shape == (4, 3)
        module(x := rows().requires_grad_()).sum().backward()
        assert_close(x.grad, torch.tensor(SCALE).expand(4, 3))


def test_it_works_under_torch_func():
    weight = opreg.tensor(np.ones(3), requires_grad=True)

    def fn(x):
        y = x * weight
        y[0] = y[1] * y[2]
        with opreg.no_grad():
            y[1] += 1
        return (y * y).sum()

    def native(w, x):
        y = x * w
        return (y[1] * y[2]).square().sum() + (y[1] + 1).square().sum() + y[2:].square().sum()

    module, w = module_of(fn, rows()), torch.tensor(SCALE)

    def ours(w, x):
        return torch.func.functional_call(module, {"p0": w}, (x,))

    batch = torch.stack([rows(), rows() + 1])
    for transform in (
        lambda f: torch.vmap(torch.func.grad(f), (None, 0))(w, batch),
        lambda f: torch.func.hessian(f)(w, rows()),
    ):
        assert_close(transform(ours), transform(native))


def test_autocast_changes_no_dtype():
    module, x = module_of(lambda x: x @ x.T, rows().float()), rows().float()
    with torch.autocast("cpu"):
        got = module(x)
    assert_close(got, x @ x.T)


@pytest.mark.parametrize("lower", [lambda graph: graph, opreg.decompose])
def test_fresh_results_may_be_written(lower):
    def fn(x):
        y, mask = x * 2, x > 0
        fresh = x.copy(), np.full_like(x, 2), opreg.numpy.asarray(SCALE).copy(), x.astype(float)
        return *fresh, np.exp(x), y, mask, np.where(mask, y * y, 0), x.sum(axis=())

    module = to_module(lower(opreg.capture(fn)(rows().numpy())))
    for _ in range(2):
        results = module(x := rows().requires_grad_())
        assert_close([y.detach().numpy() for y in results], [*map(np.asarray, fn(rows().numpy()))])
        for y in results:
            y.logical_not_() if y.dtype is torch.bool else y.mul_(2)
        sum(y.sum() for y in results).backward()
        assert_close(x.detach(), rows())
        assert_close(x.grad, 2 * (5 + x.exp() + 8 * x * (x > 0)))


class _Work(TorchDispatchMode):
    """The most elements that any op made or wrote."""

    most = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.index_put_.default:
            self.most = max(self.most, args[2].numel())
        elif not func.is_view and isinstance(result, torch.Tensor):
            self.most = max(self.most, result.numel())
        self.names = [*getattr(self, "names", []), func.__name__]
        return result


def test_a_result_that_nothing_saves_is_not_copied():
    module = module_of(lambda x: np.exp(x) * x, x := rows().requires_grad_())
    with _Work() as work:
        module(x)
    assert "clone.default" not in work.names


@pytest.mark.parametrize(
    "write",
    [
        "cache[1, 5] = row",
        "cache[1][2:3] += row",
        "cache[:, np.array([7, 7])] = np.stack([row, row * 2])",
        "cache[0][np.array([-1])] = row",
        "cache.reshape(-1, 3)[np.array([77])] = row",
        "bump(cache[1, 5], row)",
    ],
)
def test_a_write_to_a_row_costs_the_row(write):
    scope = {"np": np, "bump": bump}
    exec(f"def fn(cache, row):\n    {write}", scope)
    cache, row = torch.ones(2, 50, 3, dtype=torch.float64), torch.tensor(SCALE)
    module, want = module_of(scope["fn"], cache, row), cache.numpy().copy()
    scope["fn"](want, SCALE)
    with _Work() as work:
        module(cache, row)
    assert_close(cache.numpy(), want)
    assert work.most <= 12


def test_a_bad_index_writes_nothing():
    def fn(cache, places):
        cache[places] = 7

    module, cache = module_of(fn, rows(), torch.tensor([0, 1])), rows()
    with pytest.raises(opreg.IndexingError):
        module(cache, torch.tensor([0, 4]))
    assert torch.equal(cache, rows())


def test_a_write_under_no_grad_reaches_a_leaf_and_any_other_is_refused():
    def step(w, x):
        with opreg.no_grad():
            w -= x
        return w * w

    w = rows().requires_grad_()
    module_of(step, w, rows())(w, rows() / 2).sum().backward()
    assert_close([w.detach(), w.grad], [rows() / 2, rows()])
    with pytest.raises(opreg.GradientError, match="leaf"):
        module_of(bump, w, rows())(w, rows())
    assert_close(w.detach(), rows() / 2)


def test_views_are_views_and_a_reversed_one_is_a_copy():
    module = module_of(lambda x: (x[1:].T, np.diagonal(x), x[::-1]), x := rows())
    part, diagonal, reverse = module(x)
    x += 1
    assert_close([part, diagonal, reverse], [x[1:].T, x.diagonal(), rows().flip(0)])


def test_the_bytes_of_one_strided_element_are_a_view():
    module = module_of(lambda x: x[::2][1:].view(np.uint8), x := torch.zeros(4, dtype=torch.int16))
    module(x)[:] = 255
    assert x.tolist() == [0, 0, -1, 0]


def test_the_data_may_decide_sizes():
    def fn(x):
        count = (x > 0).sum().item()
        opreg.require(count > 1)
        return x[x > 0], np.ones_like(x, shape=(count,)), positive(x[0]) * 2, count

    module, x = module_of(fn, rows()), -rows(5)
    assert_close(module(x), (x[x > 0], torch.ones(7).double(), x[0] * 2, 7))
    with pytest.raises(opreg.RequirementError):
        module(-x.abs())
    with pytest.raises(opreg.RequirementError, match="at most 4"):
        module_of(positive, rows(1))(rows())


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_effects_run_once_and_in_order(needs_gradient):
    def fn(x):
        y = x * 0
        log(y, "before")
        y[0] = 1
        log(y, "after")
        return y

    module = module_of(fn, rows())
    LOG.clear()
    module(rows().requires_grad_(needs_gradient)).sum()
    assert LOG == [("before", 0), ("after", 3)]


@pytest.mark.parametrize("lower", [lambda graph: graph, opreg.decompose])
@pytest.mark.parametrize("batch", [lambda fn: fn, opreg.vmap])
def test_a_custom_gradient_stays(lower, batch):
    module = to_module(lower(opreg.capture(batch(through), dynamic=True)(rows().numpy())))
    y = module(x := rows(5).requires_grad_())
    assert_close([y, *torch.autograd.grad(y.sum(), x)], [x.round(), x])


def test_a_joint_graph_gives_its_gradient():
    weight = opreg.tensor(SCALE, requires_grad=True)
    module = module_of(lambda x: opreg.grad(np.sin(x * weight).sum(), [weight])[0], rows())
    assert_close(module(x := rows(5)), (torch.cos(x * module.p0) * x).sum(0))


def test_a_generator_goes_to_its_op():
    @opreg.custom_op("module_eager::noise(int size, Generator rng) -> Tensor")
    def noise(size, rng):
        return rng.random(size)

    noise.impl_abstract(lambda size, rng: opreg.numpy.empty(size))
    module = module_of(lambda x, rng: x + noise(3, rng), rows(), np.random.default_rng(0))
    ours, theirs = np.random.default_rng(1), np.random.default_rng(1)
    for _ in range(2):
        assert_close(module(rows(), ours).numpy(), rows().numpy() + theirs.random(3))


def test_a_kernel_gets_c_order_where_numpy_gives_it():
    @opreg.custom_op("module_eager::in_memory(Tensor x) -> Tensor")
    def in_memory(x):
        return x.flatten("K")

    in_memory.impl_abstract(lambda x: np.empty_like(x, shape=(x.size,)))

    def fn(x):
        return in_memory(np.linalg.inv(x @ x.T + np.triu(np.ones((4, 4)))))

    assert_close(module_of(fn, rows())(rows()).numpy(), fn(rows().numpy()))


def test_a_leaf_is_opened_until_it_gets_a_kernel():
    gain = opreg.tensor(SCALE, requires_grad=True)
    scaled = opreg.leaf("module_eager::scaled", lambda x: x * gain)
    module = module_of(lambda x: scaled(x) + 1, rows())
    module(rows()).sum().backward()
    assert_close(module.p0.grad, rows().sum(0))
    scaled.impl("CPU")(lambda x, gain: x - gain)
    assert_close(module(rows()), rows() - module.p0 + 1)


def test_a_new_kernel_takes_effect_and_a_new_abstract_is_refused():
    op = opreg.custom_op("module_eager::changing(Tensor x) -> Tensor")(lambda x: x + 1)
    op.impl_abstract(lambda x: np.empty_like(x))
    module = module_of(op, rows())
    op.impl("CPU", override=True)(lambda x: x + 2)
    assert_close(module(rows()), rows() + 2)
    op.impl("Abstract", override=True)(lambda x: np.empty_like(x[0]))
    with pytest.raises(opreg.GuardError, match=r"Abstract impl .* has changed"):
        module(rows())


def test_what_cannot_be_lowered_is_named_with_its_line():
    def fn(x):
        with np.errstate(divide="raise"):
            return 1 / x

    with pytest.raises(opreg.UnsupportedError, match=r"divide, called at .*test_module_eager.py:"):
        module_of(fn, rows())
    with pytest.raises(opreg.UnsupportedError, match="PyTorch lacks that dtype"):
        module_of(lambda x: x, np.zeros(3, np.longdouble))
    with pytest.raises(opreg.CallError, match="takes a Graph"):
        to_module(fn)
