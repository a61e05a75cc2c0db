"""A `Graph` is a snapshot, so `capture` and the passes take only code that one can stand for."""

import pickle
import random
import time

import numpy as np
import pytest

import opreg
from tests.backends.devices import Pure, installed
from tests.pystate.twins import picture

X = np.array([1.0, -2.0, 3.0])


class State:
    def __init__(self):
        self.pos, self.rng, self.table, self.log = 0, np.random.default_rng(0), np.zeros(2), []
        self.python, self.counts, self.started = random.Random(0), {}, False

    def count(self, x):
        self.pos += 1
        return x * self.pos

    def count_from_nothing(self, x):
        self.counts["calls"] = self.counts.get("calls", 0) + 1
        return x * self.counts["calls"]

    def draw(self, x):
        return x + self.rng.normal()

    def draw_in_python(self, x):
        return x + self.python.random()

    def write(self, x):
        self.table += 1
        return x * self.table[0]

    def read_its_log(self, x):
        self.log.append(0)
        return x * len(self.log)

    def store(self, x):
        self.pos = self.pos + x
        return self.pos * 1


MOVING = {
    "count": r"changes self\.pos at .*py:\d+ on each call.*Keep that state in a Tensor",
    "count_from_nothing": r"changes self\.counts",
    "draw": r"draws from self\.rng at .*pass the Generator to a custom op",
    "draw_in_python": r"draws from self\.python",
    "write": r"changes self\.table",
    "read_its_log": r"appends to self\.log at .*its next call does something else",
    "store": r"stores a traced Tensor in self\.pos",
}


@pytest.mark.parametrize("name", MOVING)
def test_capture_refuses_and_leaves_the_state_as_it_was(name):
    state = State()
    with pytest.raises(opreg.CaptureError, match=MOVING[name]):
        opreg.capture(getattr(state, name))(X)
    assert picture(state) == picture(State())


@pytest.mark.parametrize("name", MOVING)
def test_so_does_rewrite(name):
    state, graph = State(), opreg.capture(np.tanh)(X)
    with pytest.raises(opreg.CaptureError, match="the replacement"):
        opreg.rewrite(graph, np.tanh, getattr(state, name))
    assert picture(state) == picture(State())


@pytest.mark.parametrize("name", MOVING)
def test_such_a_composite_runs_once_for_each_call_and_stays_whole(name):
    state, plain = State(), getattr(State(), name)
    with opreg.Library("snapshots") as lib:
        op = lib.define("moving(Tensor x) -> Tensor")
        lib.impl("moving", "Composite")(getattr(state, name))
        graph = opreg.decompose(opreg.capture(op)(X))
        assert picture(state) == picture(State()) and graph.nodes[0].op is op
        assert [graph(X).tolist() for _ in range(3)] == [plain(X).tolist() for _ in range(3)]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x * time.time(), r"reads the clock \(time\.time\)"),
        (lambda x: x + np.random.rand(), r"draws from np\.random\.rand"),
        (lambda x: x + np.random.default_rng().normal(), "the system's random numbers"),
        (lambda x: x + random.Random().random(), "the system's random numbers"),
        (lambda x, numbers=iter(range(9)): x * next(numbers), "advances the iterator"),  # noqa: B008
    ],
)
def test_capture_refuses_clocks_draws_and_iterators(fn, message):
    with pytest.raises(opreg.CaptureError, match=message):
        opreg.capture(fn)(X)


def test_a_first_call_that_differs_from_the_rest_is_refused():
    def fn(x):
        y = x * 2 if state.started else x
        state.started = True
        return y

    state = State()
    with pytest.raises(opreg.CaptureError, match="Call it once before"):
        opreg.capture(fn)(X)
    assert fn(X) is X and opreg.capture(fn)(X)(X).tolist() == (X * 2).tolist()


def test_printing_logging_seeding_and_filling_a_cache_are_allowed():
    state, notes = State(), []

    def note(where, text):
        where.append(text)

    def fn(x):
        print("a call")
        state.log.append("a call")
        note(notes, "a call")
        if "table" not in state.counts:
            state.counts["table"] = np.arange(3.0)
        return x + state.counts["table"] + np.random.default_rng(0).normal()

    graph = opreg.capture(fn)(X)
    assert state.log == ["a call"] and type(state.counts["table"]) is np.ndarray
    assert graph(X).tolist() == fn(X).tolist()


@pytest.mark.parametrize("transform", [opreg.capture, opreg.compile])
def test_a_cache_gets_a_plain_array_of_a_symbolic_size(transform):
    def fn(x):
        if "table" not in cache:
            cache["table"] = np.arange(x.shape[0]) * 2.0
        return x * cache["table"]

    cache = {}
    transform(fn, dynamic=True)(X)
    assert type(cache["table"]) is np.ndarray and cache["table"].tolist() == [0, 2, 4]


def test_what_it_closes_over_is_a_constant():
    scale, w = [2.0], np.ones(3)
    graph = opreg.capture(lambda x: x * scale[0] * w)(X)
    scale[0] = w[:] = 5
    assert graph(X).tolist() == (X * 2).tolist()


def test_a_gradient_that_it_has_read_is_guarded():
    p = opreg.tensor(X, requires_grad=True)
    p.sum().backward()
    closed, given = opreg.capture(lambda: p.grad * 1)(), opreg.capture(lambda p: p.grad * 1)(p)
    assert closed().tolist() == given(p).tolist() == [1, 1, 1]
    p.grad = None
    for run in (closed, lambda: given(p)):
        with pytest.raises(opreg.GuardError, match=r"p\.grad has changed"):
            run()


def test_it_never_answers_is_wrongly():
    def fn(q, k):
        return q + k if q is k else q - k

    with pytest.raises(opreg.CaptureError, match="one array as both q and k"):
        opreg.capture(fn)(X, X)
    with pytest.raises(opreg.GuardError, match="k is q"):
        opreg.capture(fn)(X, X + 1)(X, X)
    assert opreg.capture(lambda q, k: q - k)(X, X)(X + 1, X).tolist() == [1, 1, 1]


def test_type_answers_as_it_does_untraced():
    graph = opreg.capture(lambda x: x * 2 if type(x) is np.ndarray else x)(X)
    assert graph(X).tolist() == (X * 2).tolist()


@pytest.mark.parametrize("key", [id, lambda x: id(x[0]), lambda x: next(map(id, [x]))])
def test_id_is_refused(key):
    with pytest.raises(opreg.CaptureError, match=r"calls id\(\) on a traced value.*Key by"):
        opreg.capture(lambda x: x * {id(X): 2}.get(key(x), 1))(X)


def test_a_joint_graph_guards_what_its_composites_read():
    scale = [2.0]
    with opreg.Library("snapshots") as lib:
        op = lib.define("scaled(Tensor x) -> Tensor")
        lib.impl("scaled", "Composite")(lambda x: x * scale[0])
        x = opreg.tensor(X, requires_grad=True)
        graph = opreg.capture(lambda x: (y := op(x), opreg.grad(y.sum(), x)[0]))(x)
        assert graph(x)[1].tolist() == [2, 2, 2]
        scale[0] = 3.0
        with pytest.raises(opreg.GuardError, match="scale has changed"):
            graph(x)


def test_a_device_follows_the_state_of_the_function_and_of_its_composites():
    state, scale = State(), [2.0]
    with installed(Pure()), opreg.Library("snapshots") as lib:
        op = lib.define("scaled(Tensor x) -> Tensor")
        lib.impl("scaled", "Composite")(lambda x: x * scale[0])
        scaled, count = (opreg.compile(fn, device="pure") for fn in (op, state.count))
        for scale[0] in (2.0, 3.0):
            assert scaled(X).tolist() == (X * scale[0]).tolist()
        with pytest.warns(UserWarning, match="captures State.count on each call: it changes"):
            assert [count(X)[0] for _ in range(6)] == [1, 2, 3, 4, 5, 6]


class Slotted:
    __slots__ = ("inner", "scale")
    shift = 0


@pytest.mark.parametrize(
    "change",
    [
        lambda box: setattr(box, "scale", 3),
        lambda box: box.inner.log.append(1),
        lambda box: box.inner.counts.update(a=2),
        lambda box: box.inner.table.fill(1),
        lambda box: setattr(box.inner, "extra", 1),
    ],
)
def test_a_pickled_graph_guards_the_objects_among_its_arguments(change):
    def fn(x, box):
        inner = box.inner
        rest = len(inner.log) + len(inner.counts) + inner.table[0] + getattr(inner, "extra", 0)
        return x * box.scale + box.shift + rest

    box = Slotted()
    box.scale, box.inner = 2, State()
    graph, box = pickle.loads(pickle.dumps((opreg.capture(fn)(X, box), box)))
    assert graph(X, box).tolist() == (X * 2).tolist()
    change(box)
    with pytest.raises(opreg.GuardError, match="has changed"):
        graph(X, box)
