"""What a saved graph keeps."""

import collections
import dataclasses
import struct
import sys
import tracemalloc
import types

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opreg
import opreg.numpy as xp
from tests.backends.devices import Pure, installed
from tests.fuzz.programs import campaign
from tests.fuzz.programs.runners import PICKLED, SAVED
from tests.saving import samples
from tests.saving.samples import Color, Pair, Record, note


@pytest.mark.slow
@pytest.mark.parametrize("runner", [SAVED, PICKLED], ids=lambda runner: runner.name)
def test_random_programs(runner):
    tally = campaign(runner, range(60))
    assert tally.passed and "GraphFileError" not in str(tally), str(tally)


def test_a_loaded_graph_prints_and_saves_as_the_original(reloaded, path):
    graph = samples.tour_graph()
    loaded = reloaded(graph)
    first = path.read_bytes()
    assert str(loaded) == str(graph)
    assert [(n.op, n.source, n.no_grad) for n in loaded.nodes] == [
        (n.op, n.source, n.no_grad) for n in graph.nodes
    ]
    loaded.save(path)
    assert path.read_bytes() == first


def test_an_assertion_stays(reloaded):
    def fn(x):
        n = x.item()
        opreg.require(n >= 4)
        opreg.require(n <= 7)
        return xp.empty((n, 4))

    loaded = reloaded(opreg.capture(fn)(np.array(5)))
    assert loaded(np.array(5)).shape == (5, 4)
    with pytest.raises(opreg.RequirementError, match=r"test_saved_graphs\.py"):
        loaded(np.array(10))


def test_guards_stay(reloaded):
    def fn(x, y, k):
        x.reshape(-1)[0] = k
        return x + y if x.shape[0] > 2 else x - y

    x, y = np.zeros((3, 2)), np.ones((3, 2))
    loaded = reloaded(opreg.capture(fn, dynamic=True)(x, y, 1))
    assert loaded(np.zeros((5, 1)), k=7, y=np.ones((5, 1)))[0] == 8
    for arguments, message in [
        ((x[:2], y[:2], 1), "assumed"),
        ((x, x, 1), "overlaps"),
        ((np.asfortranarray(x), y, 1), "C order"),
        ((x, y.astype("f"), 1), "float64"),
        ((x, y, 1.0), "Python int"),
    ]:
        with pytest.raises(opreg.GuardError, match=message):
            loaded(*arguments)
    assert not x.any()


def test_bounds_stay(reloaded):
    loaded = reloaded(opreg.capture(np.sum)(opreg.abstract([opreg.Dim("n", 2, 4)], float)))
    assert loaded(np.ones(4)) == 4
    for size in (1, 5):
        with pytest.raises(opreg.GuardError, match="n must be at"):
            loaded(np.ones(size))


@pytest.mark.parametrize("lower", [lambda graph: graph, opreg.decompose])
def test_custom_gradients_detach_and_no_grad_stay(reloaded, lower):
    weight = opreg.tensor([1.4, 2.6], requires_grad=True)

    def fn(x):
        with opreg.no_grad():
            frozen = weight * 100
        return (samples.round_through(weight) * x + frozen + weight.detach()).sum()

    loaded = reloaded(lower(opreg.capture(fn)(np.ones(2))))
    loaded(np.array([2.0, 3.0])).backward()
    assert loaded.parameters[0].grad.tolist() == [2, 3]
    assert weight.grad is None


DTYPES = [
    *"?bBhHiIlLefdgFDG",
    *(">f4", ">i2", "M8[ms]", "m8[D]"),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4),
    [("a", "f4", (2,)), ("b", [("c", ">i8")])],
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_stays(reloaded, dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    reloaded(opreg.capture(lambda x: note(x, array))(array))(array)
    given, kept = samples.seen.pop()
    assert (kept.dtype, kept.tobytes()) == (given.dtype, given.tobytes())


LAYOUTS = {
    "transposed": lambda a: a.transpose(2, 0, 1),
    "reversed": lambda a: a[::-1, :, ::-1],
    "with gaps": lambda a: a[:, 1:, ::2],
    "broadcast": lambda a: np.broadcast_to(a[0, 0], (5, 4)),
    "windows": lambda a: np.lib.stride_tricks.sliding_window_view(a.ravel(), 3),
    "empty": lambda a: a[:0],
    "0-d": lambda a: a[1, 1, 1, ...],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("hold", [np.asarray, xp.asarray], ids=["constant", "parameter"])
def test_kernels_see_the_same_layouts(reloaded, layout, hold):
    held = hold(LAYOUTS[layout](np.arange(24.0).reshape(2, 3, 4)))
    graph = opreg.capture(lambda: note(held, None))()
    graph()
    reloaded(graph)()
    (after, _), (before, _) = samples.seen.pop(), samples.seen.pop()
    assert_array_equal(after, before, strict=True)
    assert after.strides == before.strides or not after.size
    assert after.flags.writeable == before.flags.writeable


@pytest.mark.parametrize("step", [2, 1000])
def test_what_lies_between_the_elements_is_not_saved(reloaded, path, step):
    secret = np.frombuffer(b"a secret" * 100_000, np.int64).copy()
    secret[::step] = 1
    held = xp.asarray(secret[::step])
    assert reloaded(opreg.capture(lambda: held.sum())())() == held.size
    assert b"secret" not in path.read_bytes()
    assert path.stat().st_size < 4 * held.size * 8 + 4096


def test_parameters_that_share_memory_still_do(reloaded):
    memory = np.arange(8, dtype=np.float32)
    left, right = xp.asarray(memory[:5]), xp.asarray(memory[3:])
    raw = xp.asarray(memory.view(np.uint8)[1:])

    def fn():
        before = right.sum(), raw.sum()
        left[...] += 1
        return before, right.sum()

    graph = opreg.capture(fn)()
    loaded = reloaded(graph)
    assert [loaded(), loaded()] == [graph(), graph()]
    assert all(p.numpy().flags.aligned for p in loaded.parameters)


def test_tied_weights_are_saved_once_and_share_their_gradient(reloaded, path):
    weight = opreg.tensor(np.ones((100, 100)), requires_grad=True)
    tied, cut = weight.T, weight.detach()
    loaded = reloaded(opreg.capture(lambda: (tied * 2 + weight + cut).sum())())
    assert path.stat().st_size < 90_000
    loaded().backward()
    assert [p.requires_grad for p in loaded.parameters] == [True, True, False]
    assert (loaded.parameters[1].grad.numpy() == 3).all()


def test_an_abstract_parameter_stays_one(reloaded):
    weight = opreg.abstract((2,), "float32", "npu:1", requires_grad=True)
    loaded = reloaded(opreg.capture(lambda: weight * 2)())
    assert repr(loaded()) == "Tensor(abstract float32[2] npu:1)"
    assert loaded.parameters[0].requires_grad


def test_weights_are_not_copied_on_the_way(path):
    weights = [xp.asarray(np.ones((1000, 1000), order=order)[::-1]) for order in "CF"]
    graph = opreg.capture(lambda x: x @ weights[0] @ weights[1])(np.ones(1000))
    graph.save(path)
    tracemalloc.start()
    try:
        graph.save(path)
        assert tracemalloc.get_traced_memory()[1] < 1e6
        loaded = opreg.Graph.load(path)
        assert tracemalloc.get_traced_memory()[1] < 17e6
    finally:
        tracemalloc.stop()
    assert loaded(np.ones(1000))[0] == 1e6


NAN = struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0]
CONSTANTS = [
    *(None, True, 1, 1.0, -0.0, NAN, -np.inf, 5e-324, -(10**400), 1 - 0j, b"\0\xff", ...),
    *("", 'a\r\n\0"\\\u00a0\u2028é😀', "\ud83d\ude00", "\ufeff1,5", "NaN", "e\u0301"),
    *(range(1, 9, 2), slice(None, -1), frozenset({1, "a"}), Color.RED, Color, float, np.float32),
    *(np.dtype(">f4"), opreg.Device("npu:2"), np.str_("abc"), np.str_("")),
]


@pytest.mark.parametrize("index", range(len(CONSTANTS)))
def test_a_constant_keeps_its_type_and_bits(reloaded, index):
    constant = CONSTANTS[index]
    loaded = reloaded(opreg.capture(lambda c: c)(constant))
    result = loaded(constant)  # The guard compares type and bits.
    assert type(result) is type(constant)
    assert result == constant or struct.pack("d", result) == struct.pack("d", constant)
    with pytest.raises(opreg.GuardError):
        loaded(object())


def test_an_op_gets_the_plain_data_that_it_got(reloaded):
    what = {(1, 2): [Pair(1.5, {3}), (np.float16(2), Color.RED)], "value": {"ref": 0}}
    reloaded(opreg.capture(lambda x: note(x, what))(np.ones(1)))(np.ones(1))
    assert repr(samples.seen.pop()[1]) == repr(what)


@pytest.mark.parametrize(
    "pack",
    [
        lambda x: Pair(x, [x, (2, "a")]),
        lambda x: Record({3: x, (1, None): 2}, "é"),
        lambda x: collections.OrderedDict(b=x, a=collections.deque([x])),
        lambda x: collections.defaultdict(list, a=x),
        lambda x: types.SimpleNamespace(**{"a b": x}),
    ],
)
def test_containers_stay(reloaded, pack):
    loaded = reloaded(opreg.capture(lambda nest: nest)(pack(np.ones(1))))
    assert repr(loaded(pack(np.zeros(1)))) == repr(pack(np.zeros(1)))


def test_a_class_that_cannot_be_found_has_a_stand_in(reloaded):
    Point = collections.namedtuple("Point", "x y")
    Box = dataclasses.make_dataclass("Box", ["corner", "größe"])
    box = Box(Point(np.ones(1), np.ones(1)), np.ones(1))
    loaded = reloaded(opreg.capture(lambda b: Box(Point(*b.corner[::-1]), b.größe * 2))(box))
    result = reloaded(loaded)(loaded(box))
    assert (type(result).__name__, result.corner._fields, result.größe) == ("Box", ("x", "y"), 4)
    box.corner = collections.namedtuple("Point", "y x")(*box.corner)
    with pytest.raises(opreg.GuardError, match="of the form"):
        loaded(box)


def test_loading_does_not_wake_a_lazy_module(path, monkeypatch):
    Point = collections.namedtuple("Point", "x", module="a_lazy_module")
    opreg.capture(lambda x: Point(x))(np.ones(1)).save(path)
    asked = []
    lazy = types.ModuleType("a_lazy_module")
    lazy.__getattr__ = asked.append
    monkeypatch.setitem(sys.modules, "a_lazy_module", lazy)
    assert opreg.Graph.load(path)(np.ones(1)).x == 1
    assert "Point" not in asked


def test_modes_and_captures_do_not_see_a_load(path):
    samples.tour_graph().save(path)
    calls = []

    class Log(opreg.Mode):
        def dispatch(self, op, args, kwargs):
            calls.append(op)
            return op(*args, **kwargs)

    with Log(), opreg.no_grad():
        assert not opreg.capture(lambda: len(opreg.Graph.load(path).nodes))().nodes
        loaded = opreg.Graph.load(path)
    assert not calls
    assert loaded.parameters[1].requires_grad


def test_a_chain_longer_than_the_recursion_limit(reloaded):
    def fn(x):
        for _ in range(sys.getrecursionlimit()):
            x = (x + 1)[::-1]
        return x

    assert reloaded(opreg.capture(fn)(np.zeros(2)))(np.zeros(2))[0] == sys.getrecursionlimit()


@pytest.mark.slow
def test_a_sum_of_many_sizes(reloaded):
    parts = [np.ones(2)] * 400
    loaded = reloaded(opreg.capture(np.concatenate, dynamic=True)(parts))
    assert loaded([np.ones(3)] * 400).shape == (1200,)


def test_parameters_and_constants_stay_on_their_device(path):
    with installed(Pure()):
        weight = opreg.tensor(np.arange(6.0).reshape(2, 3), device="pure", requires_grad=True)
        tied = weight.T
        graph = opreg.capture(lambda: ((weight * 2) @ tied).sum())()
        graph.save(path)
        loaded = opreg.Graph.load(path)
        assert [str(p.device) for p in loaded.parameters] == ["pure:0"] * 2
        got, want = opreg.grad(loaded(), loaded.parameters[:1]), opreg.grad(graph(), [weight])
        assert_array_equal(got[0].numpy(), want[0].numpy())
    with pytest.raises(opreg.GraphFileError, match="a parameter on pure:0"):
        opreg.Graph.load(path)


def test_leaves_stay_whole_and_get_the_saved_parameters(reloaded):
    loaded = reloaded(opreg.decompose(opreg.capture(samples.two_leaves)(np.ones(2))))
    assert [node.op.name for node in loaded.nodes].count("saved::dense") == 2
    with opreg.no_grad():
        loaded.parameters[0][...] *= 2
    total = loaded(np.ones(2)).sum()
    assert total.item() == 68
    assert [grad.tolist()[0] for grad in opreg.grad(total, loaded.parameters)] == [[2, 2], [30, 30]]


def test_ops_of_unusual_schemas(reloaded):
    with opreg.Library("unusual") as lib:
        many = lib.define(
            "many(Dict(str, Tensor) d, Tensor(a!)?[] outs, (int, float) t, ScalarType? dtype=None, "
            "*, Device where='cpu') -> (Dict(str, Tensor), Tensor?, int, float, str)"
        )

        @many.impl("CPU")
        def _(d, outs, t, dtype, *, where):
            outs[0] += t[1]
            return {"y": d["x"].astype(dtype)}, None, int(d["x"].sum()), 0.5, "done"

        @many.impl_abstract
        def _(d, outs, t, dtype, *, where):
            return {"y": np.empty_like(d["x"], dtype)}, None, opreg.dynamic_size(), 0.0, "done"

        rest = lib.define("rest(Tensor x, ...) -> Tensor")
        rest.impl("Composite")(lambda x, *more: x * len(more))

        def fn(x, out):
            return many({"x": x}, [out, None], (1, 2.0), np.float32), rest(x, 1, "a"), out

        loaded = reloaded(opreg.capture(fn)(np.ones(2), np.ones(1)))
        assert repr(loaded(np.arange(2.0), np.ones(1))) == repr(fn(np.arange(2.0), np.ones(1)))
