"""How often `compile` captures, and what it says of a function that it cannot keep a graph of."""

import copy
import cProfile
import functools
import gc
import io
import logging
import os
import pickle
import pstats
import queue
import subprocess
import sys
import textwrap
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from tests.pystate.twins import hold_together

pytestmark = pytest.mark.filterwarnings("error")

X = np.array([1.0, -2.0, 3.0])
STEP = 0


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)


class Scaling:
    def __init__(self):
        self.scale = 2

    @opreg.compile
    def __call__(self, x):
        return x * self.scale


def test_state_that_it_does_not_read_may_change(captures, capsys):
    global STEP

    class Model:
        def __init__(self):
            self.cfg, self.rng = {"lr": 2, "step": 0}, np.random.default_rng(0)
            self.training, self.data, self.log = False, np.zeros(9), logging.getLogger("model")

        def __call__(self, x):
            print("Python ran")
            self.log.warning("a call")
            noise = self.rng.normal() if self.training else np.random.default_rng(0).normal()
            seeded = np.random.RandomState(0).rand()
            return x * self.cfg["lr"] * self.data.shape[0] + noise + seeded

    fn = opreg.compile(model := Model())
    for STEP in range(12):
        model.cfg["step"] = model.epoch = STEP
        model.data += model.rng.normal() + np.random.rand()
        got = fn(X)
    assert len(captures) == 1 and capsys.readouterr().out == "Python ran\n"
    assert got.tolist() == model(X).tolist()


def test_a_value_that_comes_back_finds_its_graph(captures):
    cfg = Box()
    fn = opreg.compile(lambda x: x * cfg.lr)
    for step in range(20):
        cfg.lr = (step % 3) / 7  # A new object each time.
        assert fn(X).tolist() == (X * cfg.lr).tolist()
    assert len(captures) == 3


def test_a_log_and_a_store_that_it_never_reads_cost_no_capture(captures):
    owner, log = Box(), []

    @opreg.compile
    def fn(x):
        owner.last = x * 2
        log.append(x.sum())

    for step in range(20):
        fn(X + step)
    assert len(captures) == 1 and log == [2 + 3 * step for step in range(20)]
    assert owner.last.tolist() == ((X + 19) * 2).tolist()


@pytest.mark.parametrize("factory", [np, xp])
def test_a_cache_that_fills_costs_one_more_capture(captures, factory):
    tables = {}

    @opreg.compile
    def fn(x):
        if len(x) not in tables:
            tables[len(x)] = factory.arange(float(len(x)))
        return x + tables[len(x)]

    for size in [*range(1, 8)] * 4:
        assert fn(np.ones(size)).tolist() == list(range(1, size + 1))
    assert len(captures) == 14 and {type(t) for t in tables.values()} == {type(factory.ones(1))}


def test_what_the_collector_runs_is_no_part_of_the_function(captures):
    collections = []

    class Cycle:
        def __del__(self):
            collections.append(time.time())

    def note(phase, info):
        collections.append(time.time())

    fn, cycle = opreg.compile(lambda x: x + gc.collect() * 0), Cycle()
    cycle.itself = cycle
    gc.collect()
    weakref.finalize(cycle, lambda: collections.append(time.time()))
    del cycle
    gc.callbacks.append(note)
    try:
        fn(X), fn(X)
    finally:
        gc.callbacks.remove(note)
    assert len(captures) == 1 and len(collections) >= 3


def test_another_threads_line_in_a_log_is_not_repeated():
    log, inside, done = [], threading.Lock(), threading.Lock()

    def fn(x):
        log.append("fn")
        inside.release(), done.acquire()

    def other():
        for line in ("other", None):
            inside.acquire()
            log.extend([line] if line else [])
            done.release()

    inside.acquire(), done.acquire()
    threading.Thread(target=other, daemon=True).start()
    compiled = opreg.compile(fn)
    compiled(X), compiled(X)
    assert log == ["fn", "other", "fn"]


def test_a_memoized_function_costs_none(captures):
    mask = functools.lru_cache(lambda n: np.tril(np.ones((n, n))))
    fn = opreg.compile(lambda x: mask(len(x)) @ x)
    assert [fn(X).tolist() for _ in range(3)] == [[1, -1, 2]] * 3
    assert len(captures) == 1 and type(mask(3)) is np.ndarray


def test_a_memo_never_keeps_a_traced_value():
    def program(wrap):
        w = opreg.tensor(X)
        twice = functools.lru_cache(lambda: w * 2)
        fn = wrap(lambda x: x + twice())
        yield [fn(opreg.tensor(X)) for _ in range(3)], twice()

    (warning,) = hold_together(program)
    assert "stores a traced Tensor in the cache of <lambda>" in warning


def test_a_function_that_keeps_changing_its_state_runs_plain(captures):
    class Cursor:
        pos = 0

        def __call__(self, x):
            self.pos += 1
            return x * self.pos

    fn, line = opreg.compile(Cursor()), Cursor.__call__.__code__.co_firstlineno + 1
    with pytest.warns(UserWarning) as caught:
        assert [fn(X)[0] for _ in range(30)] == list(range(1, 31))
    assert [str(warning.message) for warning in caught] == [
        f"opreg.compile runs Cursor as plain Python: it changes self.pos at {__file__}:{line}. "
        "Keep that state in a Tensor and write into it, or change it outside."
    ]
    assert len(captures) == 5 and caught[0].filename == __file__


def test_so_does_one_whose_state_others_keep_changing(captures):
    global STEP
    fn = opreg.compile(lambda x: x * STEP)
    with pytest.warns(UserWarning, match=r"STEP, read at .*py:\d+, keeps changing. Pass") as caught:
        for STEP in range(30):
            assert fn(X)[0] == STEP
    assert len(captures) == 8 and len(caught) == 1


def test_a_change_now_and_then_is_no_reason_to_run_plain(captures):
    global STEP
    fn = opreg.compile(lambda x: x * STEP)
    for STEP in range(30):
        assert fn(X)[0] == fn(X)[0] == STEP
    assert len(captures) == 30


def test_a_layer_that_reads_back_what_it_has_just_stored_is_captured_once(captures):
    class Tanh:
        def __call__(self, x):
            self.y = np.tanh(x)
            return self.y * 2

    fn = opreg.compile(layer := Tanh())
    for step in range(9):
        assert fn(X + step).tolist() == (layer.y * 2).tolist() == (np.tanh(X + step) * 2).tolist()
    assert len(captures) == 1


def test_it_is_captured_again_when_a_setting_has_come_to_rest(captures):
    model = Box(training=True, steps=0, lr=0.0)

    def forward(x):
        if model.training:
            model.steps += 1
        return x * model.lr

    for fn, name, values in (
        (opreg.compile(forward), "training", [True] * 9 + [False] * 20),
        (opreg.compile(forward), "lr", [min(step, 12.0) for step in range(30)]),
    ):
        with pytest.warns(UserWarning, match="as plain Python"):
            for value in values:
                setattr(model, name, value)
                assert fn(X)[0] == model.lr
        assert fn._graphs[0].guards.failure() is None
    assert model.steps == 9 and len(captures) == 5 + 9


def test_no_pattern_of_changes_costs_many_captures(captures):
    model = Box(steps=0)

    @opreg.compile
    def fn(x):
        model.steps += 1
        return x * model.lr

    with pytest.warns(UserWarning, match="as plain Python"):
        for step in range(1000):
            model.lr = step // 10
            fn(X)
    assert model.steps == 1000 and len(captures) < 10


def test_threads_lose_no_line_of_a_log():
    for _ in range(10):
        log = []
        fn = opreg.compile(lambda x, log=log: log.append(x.sum()))
        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(4) as pool:
            list(pool.map(fn, [np.full(1 + i % 3, float(i)) for i in range(24)]))
        assert sorted(log) == sorted(i * (1 + i % 3) for i in range(24))


def test_a_traced_value_in_compiled_codes_container_is_refused():
    results = queue.SimpleQueue()
    with pytest.raises(opreg.CaptureError, match="stores a traced value in results"):
        opreg.compile(lambda x: results.put(x.sum()))(X)


def test_a_clock_is_read_on_each_call():
    fn = opreg.compile(lambda x: x * 0 + time.perf_counter_ns())
    with pytest.warns(UserWarning, match=r"reads the clock \(time.perf_counter_ns\)"):
        times = [fn(X)[0] for _ in range(6)]
    assert times == sorted(set(times))


def test_the_systems_random_numbers_are_new_on_each_call():
    fn = opreg.compile(lambda x: x + np.random.default_rng().normal())
    assert len({fn(X)[0] for _ in range(3)}) == 3


def test_the_graph_of_an_array_that_has_changed_is_dropped():
    w = np.ones(1000)
    fn = opreg.compile(lambda x: x * w)
    for _ in range(5):
        w += 1
        fn(w.copy())
    assert len(fn._graphs) == 1


def test_a_compiled_method_adds_nothing_to_its_object():
    shared = {"scale": 2}

    class Borg:
        def __init__(self):
            self.__dict__ = shared

        __call__ = Scaling.__call__

    layer, borg = Scaling(), Borg()
    assert layer(X)[0] == borg(X)[0] == 2 and vars(layer) == shared and vars(borg) is shared
    for twin in (copy.copy(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        twin.scale = 3
        assert (twin(X)[0], layer(X)[0], vars(twin)) == (3, 2, {"scale": 3})


def test_a_traced_value_is_never_written_to_a_file_as_its_placeholder():
    stream = io.StringIO()
    with pytest.raises(opreg.CaptureError, match="makes text of a traced value"):
        opreg.compile(lambda x: print(x.sum(), file=stream))(X)


def test_an_object_goes_with_its_graphs():
    class Layer:
        scale = 2

        @opreg.compile
        def __call__(self, x):
            return x * self.scale

    (layer := Layer())(X)
    alive = weakref.ref(layer)
    del layer
    gc.collect()
    assert alive() is None


class Doubling(opreg.Mode):
    def __init__(self):
        self.seen = []

    def dispatch(self, op, args, kwargs):
        self.seen.append(op.name)
        return op(*args, **kwargs) * (2 if op.name == "opreg::exp" else 1)


def test_a_mode_sees_each_call_once_and_leaves_nothing_behind(captures):
    fn, zero = opreg.compile(lambda x: np.exp(x)), opreg.tensor(0.0)
    for _ in range(2):
        with Doubling() as mode:
            assert fn(zero).item() == 2
        assert mode.seen == ["opreg::exp"] and fn(zero).item() == 1
    assert len(captures) == 1


def test_a_profiler_goes_on_through_a_capture():
    def profiled_helper(x):
        return x * cfg.lr

    cfg, fn = Box(lr=2), opreg.compile(lambda x: profiled_helper(x))
    with cProfile.Profile() as profile:
        fn(X)
        cfg.lr = 3
        assert fn(X)[0] == 3
    calls = {name: row[0] for (_, _, name), row in pstats.Stats(profile).stats.items()}
    assert calls["profiled_helper"] == 2 and sys.getprofile() is None


def test_a_refusal_leaves_the_state_as_it_was():
    owner, rng = Box(pos=0, keys=[], table=np.zeros(2)), np.random.default_rng(0)

    def fn(x):
        owner.pos += 1
        owner.keys.append(x * rng.normal())
        owner.table += 1
        owner.new = x
        return x if x.sum() > 0 else -x

    with pytest.raises(opreg.ConversionError, match="branch on data"):
        opreg.compile(fn)(X)
    assert (owner.pos, owner.keys, owner.table.tolist()) == (0, [], [0, 0])
    assert not hasattr(owner, "new") and rng.normal() == np.random.default_rng(0).normal()


def test_an_error_of_its_own_keeps_what_it_had_changed():
    owner = Box(pos=0)

    def fn(x):
        owner.pos += 1
        raise KeyError("its own")

    with pytest.raises(KeyError):
        opreg.compile(fn)(X)
    assert owner.pos == 1


def test_what_can_neither_be_handed_over_nor_run_again_is_refused():
    owner, numbers = Box(), iter(range(9))

    def fn(x):
        owner.later = functools.partial(np.add, x * next(numbers))

    with pytest.raises(opreg.CaptureError, match=r"traced value inside a partial in owner\.later"):
        opreg.compile(fn)(X)
    assert vars(owner) == {}


def number(x):
    return float(x.max())


def unknown_function(x):
    return np.i0(x)


def branch_on_an_item(x):
    return 2 if x.max().item() > 0 else 3


@pytest.mark.parametrize("transform", [opreg.compile, opreg.capture])
@pytest.mark.parametrize("refused", [number, unknown_function, branch_on_an_item])
def test_a_refusal_that_it_catches_is_raised(transform, refused):
    def fn(x):
        try:
            scale = refused(x)
        except Exception:
            scale = 1
        return x * scale

    with pytest.raises(opreg.OpregError) as caught:
        transform(fn)(X)
    assert "The function caught this" in caught.value.__notes__[0]


def test_it_may_catch_what_numpy_raises_too():
    def fn(x):
        try:
            return len(x.sum())
        except TypeError:
            try:
                return x.reshape(2)
            except ValueError:
                return x * 2

    assert opreg.compile(fn)(X).tolist() == fn(X).tolist()


def test_the_child_of_a_fork_during_a_capture_can_call_it():
    script = """
        import os, signal, threading, numpy as np, opreg
        inside, go = threading.Event(), threading.Event()

        @opreg.compile
        def fn(x):
            if threading.current_thread().name == "capturing":
                inside.set(), go.wait()
            return x + np.zeros(1)

        thread = threading.Thread(target=fn, args=[np.ones(1)], name="capturing")
        thread.start(), inside.wait()
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(0 if fn(np.ones(1)) == 1 and type(np.zeros(1)) is np.ndarray else 1)
        go.set(), thread.join()
        assert os.waitpid(child, 0)[1] == 0
    """
    subprocess.run([sys.executable, "-W", "ignore", "-c", textwrap.dedent(script)], check=True)


@pytest.mark.peer
def test_scipy_and_einops_are_captured_once():
    script = """
        import numpy as np, opreg, scipy.special, scipy.stats
        from einops.array_api import rearrange, reduce
        fns = [
            scipy.special.softmax, scipy.special.log_softmax, scipy.special.logsumexp,
            scipy.stats.zscore, scipy.stats.skew, scipy.stats.gmean,
            lambda x: rearrange(x, "a b -> b a"), lambda x: reduce(x, "a b -> a", "sum"),
        ]
        x = np.arange(1.0, 7).reshape(2, 3) ** 2
        for dynamic in (False, True):
            for i, fn in enumerate(fns):
                compiled = opreg.compile(lambda x: print(i, end="") or fn(x), dynamic=dynamic)
                for step in range(5):
                    assert np.allclose(compiled(x + step), fn(x + step))
    """
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", textwrap.dedent(script)],
        env={**os.environ, "SCIPY_ARRAY_API": "1"},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "01234567" * 2, done.stderr
