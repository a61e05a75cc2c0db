"""`compile(fn)` against `fn`, on everyday programs that read and change Python state."""

import collections
import contextlib
import contextvars
import copy
import dataclasses
import decimal
import functools
import io
import itertools
import logging
import multiprocessing
import operator
import os
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import opreg
from tests.pystate.twins import hold_together

X = np.array([1.0, -2.0, 3.0])
LR = 1.0
PROGRAMS = []


def program(fn):
    PROGRAMS.append(pytest.param(fn, id=fn.__name__))
    return fn


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)


def rates(fn, put):
    """Calls `fn` twice at each of three values."""
    for value in (1.0, 0.5, 0.25, 0.5):
        put(value)
        yield fn(X), fn(X)


def set_lr(value):
    global LR
    LR = value


@program
def a_global(wrap):
    yield from rates(wrap(lambda x: x * LR), set_lr)


@program
def a_global_of_a_helper(wrap):
    def helper(x):
        return sum(x * LR for _ in range(2))

    yield from rates(wrap(lambda x: helper(x)), set_lr)


@program
def an_attribute_of_a_local_that_an_inner_function_reads(wrap):
    config = Box(lr=1.0)
    for inner in (
        lambda c, x: (lambda: x * c.lr)(),
        lambda c, x: [x * c.lr for _ in range(2)],
        lambda c, x: sum(x * c.lr for _ in range(2)),
    ):
        fn = wrap(lambda x, inner=inner: inner(config, x))
        yield from rates(fn, functools.partial(setattr, config, "lr"))


@program
def an_argument_that_it_writes_as_a_bare_array_too(wrap):
    state = np.ones(3)

    def fn(x):
        y = x * 2
        state[1:] += 1
        return y + x

    fn = wrap(fn)
    for x in (state, X, state[::-1], opreg.numpy.asarray(state), state):
        yield np.asarray(fn(x)), state


@program
def an_attribute_that_compiled_code_looks_up(wrap):
    config = Box(inner=Box(lr=1.0))
    lookup = functools.partial(getattr, config.inner)
    for read in (
        lambda: functools.reduce(getattr, ["inner", "lr"], config),
        lambda: next(map(vars, [config.inner]))["lr"],
        lambda: object.__getattribute__(config.inner, "lr"),
        lambda: lookup("lr"),
    ):
        fn = wrap(lambda x, read=read: x * read())
        yield from rates(fn, functools.partial(setattr, config.inner, "lr"))


@program
def the_settings_of_printing_and_of_decimals(wrap):
    thirds = np.ones(1) / 3
    printed = wrap(lambda x: x * len(str(thirds)))
    divided = wrap(lambda x: x * float(decimal.Decimal(1) / 3))
    for digits in (2, 2, 5):
        with np.printoptions(precision=digits), decimal.localcontext(prec=digits):
            yield printed(X), divided(X)


@program
def a_test_for_numpys_true(wrap):
    fn = wrap(lambda x: x + 1 if x.any() is np.True_ else x - 1)
    yield fn(X), fn(X * 0)


@program
def a_global_by_name(wrap):
    name = "LR"
    yield from rates(wrap(lambda x: x * globals()[name]), set_lr)
    yield from rates(wrap(lambda x: x * sys.modules[__name__].LR), set_lr)
    yield from rates(wrap(lambda x: x * eval(name)), set_lr)


@program
def a_cell(wrap):
    def put(value):
        nonlocal lr
        lr = value

    lr = 1.0
    yield from rates(wrap(lambda x: x * lr), put)
    yield from rates(wrap(lambda x: (lambda: x * lr)()), put)


@program
def an_item(wrap):
    cfg, key = {}, "lr"
    yield from rates(wrap(lambda x: x * cfg["lr"]), lambda v: cfg.update(lr=v))
    yield from rates(wrap(lambda x: x * cfg.get(key, 7)), lambda v: cfg.update(lr=v))
    yield from rates(wrap(lambda x: x * dict(**cfg)[key]), lambda v: cfg.update(lr=v))


@program
def an_attribute_by_each_way(wrap):
    cfg, name, getter = Box(), "lr", operator.attrgetter("lr")
    readers = [
        lambda: cfg.lr,
        lambda: getattr(cfg, name),
        lambda: getattr(cfg, name[0] + "r"),
        lambda: getattr(cfg, "lr", 9),
        lambda: vars(cfg)[name],
        lambda: cfg.__dict__[name],
        lambda: getter(cfg),
        lambda: copy.copy(cfg).lr,
        lambda: sum(vars(copy.deepcopy(cfg)).values()),
        lambda: float("{0.lr}".format(cfg)),  # noqa: UP030, UP032
        lambda: Box(inner=cfg).inner.lr,
    ]
    for read in readers:
        yield from rates(wrap(lambda x, read=read: x * read()), lambda v: setattr(cfg, name, v))


@program
def a_pattern_that_reads_attributes(wrap):
    @dataclasses.dataclass
    class Config:
        lr: float

    def fn(x):
        match cfg:
            case Config(rate):
                return x * rate

    cfg = Config(1.0)
    yield from rates(wrap(fn), lambda v: setattr(cfg, "lr", v))


@program
def an_attribute_of_a_class(wrap):
    class Base:
        lr = 1.0

        @property
        def rate(self):
            return type(self).lr

    class Config(Base):
        __slots__ = ()

    for read in (lambda: Config.lr, lambda: Config().rate):
        yield from rates(wrap(lambda x, read=read: x * read()), lambda v: setattr(Base, "lr", v))
    yield from rates(wrap(lambda x: x * Config.lr), lambda v: setattr(Config, "lr", v))


@program
def an_attribute_that_comes_and_goes(wrap):
    cfg = Box()
    fn = wrap(lambda x: x * (cfg.lr if hasattr(cfg, "lr") else 7))
    yield from rates(fn, lambda v: vars(cfg).clear() if v == 0.5 else setattr(cfg, "lr", v))


@program
def a_module_that_it_imports(wrap):
    def fn(x):
        from twins_settings import lr

        return x * lr

    module = sys.modules["twins_settings"] = types.ModuleType("twins_settings")
    yield from rates(wrap(fn), lambda v: setattr(module, "lr", v))
    del sys.modules["twins_settings"]


@program
def defaults(wrap):
    def fn(x, a=1.0, *, b=1.0):
        return x * a + b

    yield from rates(wrap(fn), lambda v: setattr(fn, "__defaults__", (v,)))
    yield from rates(wrap(fn), lambda v: fn.__kwdefaults__.update(b=v))


@program
def holders_of_the_standard_library(wrap):
    variable, local, cfg = contextvars.ContextVar("lr"), threading.local(), Box(lr=1.0)
    chain, weak, proxy = collections.ChainMap({}, {}), weakref.ref(cfg), weakref.proxy(cfg)
    yield from rates(wrap(lambda x: x * variable.get()), variable.set)
    yield from rates(wrap(lambda x: x * local.lr), lambda v: setattr(local, "lr", v))
    yield from rates(wrap(lambda x: x * chain["lr"]), lambda v: chain.maps[1].update(lr=v))
    yield from rates(wrap(lambda x: x * weak().lr), lambda v: setattr(cfg, "lr", v))
    yield from rates(wrap(lambda x: x * proxy.lr), lambda v: setattr(cfg, "lr", v))
    scale = functools.partial(lambda x, cfg: x * cfg.lr, cfg=cfg)
    yield from rates(wrap(scale), lambda v: setattr(cfg, "lr", v))
    fn = wrap(lambda x: x * float(os.getenv("TWINS_LR")))
    yield from rates(fn, lambda v: os.environ.update(TWINS_LR=str(v)))
    del os.environ["TWINS_LR"]


@program
def objects_of_numpy(wrap):
    line, records = np.poly1d([1.0, 0]), np.ones(1, [("lr", float)])
    record, masked, seeds = records[0], np.ma.ones(2), np.random.SeedSequence(0)
    yield from rates(wrap(lambda x: x * line(1.0)), lambda v: line.__setitem__(1, v))
    yield from rates(wrap(lambda x: x * record["lr"]), records["lr"].fill)
    hide = lambda v: masked.__setitem__(0, np.ma.masked if v == 0.5 else v)  # noqa: E731
    yield from rates(wrap(lambda x: x * float(masked.sum())), hide)
    fn = wrap(lambda x: x * np.random.default_rng(seeds.spawn(1)[0]).normal())
    yield [fn(X) for _ in range(3)]


@program
def a_store_past_setattr(wrap):
    owner = Box()
    fn = wrap(lambda x: object.__setattr__(owner, "last", x * 2))
    for i in range(3):
        yield fn(X + i), owner


@program
def a_parameter_that_it_makes_on_first_use(wrap):
    layer, bias = Box(w=None), opreg.tensor(1.0, requires_grad=True)

    def fn(x):
        if layer.w is None:
            layer.w = opreg.tensor(np.ones(3), requires_grad=True)
        return (layer.w * x + bias).sum()

    fn = wrap(fn)
    for _ in range(3):
        fn(X).backward()
        yield layer.w.grad, bias.grad


@program
def attributes_of_the_compiled_function(wrap):
    @wrap
    def fn(x):
        fn.calls += 1
        fn.last = x * fn.scale
        return fn.last

    fn.calls = 0
    yield from rates(lambda x: (fn(x), fn.calls, fn.last), lambda v: setattr(fn, "scale", v))


@program
def a_set_that_is_cleared(wrap):
    seen = set()
    fn = wrap(lambda x: seen.add(len(x)))
    for step in range(5):
        yield fn(X), seen
        if step == 2:
            seen.clear()


@program
def an_exception_of_its_own(wrap):
    owner, numbers = Box(calls=0, log=[]), iter(range(2))

    def fn(x):
        x += 1
        owner.calls += 1
        owner.log.append(x.sum())
        return x * next(numbers)

    fn, x = wrap(fn), X.copy()
    for _ in range(4):
        with contextlib.suppress(StopIteration):
            yield fn(x)
        yield x, owner


@program
def text_of_a_value(wrap):
    log = []
    fns = wrap(lambda x: log.append(f"sum {x.sum()}")), wrap(lambda x: str(x))
    for step in range(3):
        yield [fn(X + step) for fn in fns], log


@program
def an_argument_that_it_returns(wrap):
    @dataclasses.dataclass
    class Scaler:
        mean: object = None

        @wrap
        def fit(self, x):
            self.mean = x.mean()
            return self

    def step(params):
        params["w"] -= 1
        return {"all": params, "sum": params["w"].sum()}

    step = wrap(step)
    for scaler, params in [(Scaler(), {"w": X.copy()}) for _ in range(3)]:
        yield scaler.fit(X) is scaler, scaler, (result := step(params)), result["all"] is params


@program
def questions_that_compiled_code_answers(wrap):
    class Plugin:
        pass

    logger, plugins, shared = logging.getLogger("twins"), [], multiprocessing.Value("d", 1.0)
    fn = wrap(lambda x: x * logger.isEnabledFor(logging.INFO))
    yield from rates(fn, lambda v: logger.setLevel(int(v * 40)))
    fn = wrap(lambda x: x * sum(each.lr for each in Plugin.__subclasses__()))
    yield from rates(fn, lambda v: plugins.append(type("One", (Plugin,), {"lr": v})))
    yield from rates(wrap(lambda x: x * shared.value), lambda v: setattr(shared, "value", v))


@program
def decorators(wrap):
    cfg = Box()

    @contextlib.contextmanager
    def doubled():
        cfg.lr *= 2
        yield
        cfg.lr /= 2

    @functools.singledispatch
    @opreg.no_grad()
    @doubled()
    @opreg.compile
    def fn(x):
        return x * cfg.lr

    yield from rates(wrap(fn), lambda v: setattr(cfg, "lr", v))


@program
def a_memoized_object_that_changes(wrap):
    settings = functools.lru_cache(lambda: Box(lr=1.0, calls=0))
    yield from rates(wrap(lambda x: x * settings().lr), lambda v: setattr(settings(), "lr", v))

    def count(x):
        settings().calls += 1
        return x * settings().calls

    settings.cache_clear()
    fn = wrap(count)
    yield [fn(X) for _ in range(3)]


@program
def a_memo_that_is_cleared(wrap):
    rate = functools.cache(lambda: LR)
    yield from rates(
        wrap(lambda x: x * rate()), lambda v: (set_lr(v), v < 0.5 and rate.cache_clear())
    )


@program
def a_bare_array_that_is_written_outside(wrap):
    class Model:
        def __init__(self):
            self.w = np.ones(3)

        def __call__(self, x):
            return x * self.w

    w, model = np.ones((3, 2))[:, 0], Model()
    fns = wrap(lambda x: x * w), wrap(model), wrap(lambda x: x * float(w.sum()))
    for _ in range(3):
        yield [fn(X) for fn in fns]
        w += 1
        model.w += 1


@program
def a_flag_in_the_last_of_400_layers(wrap):
    class Layer:
        def __init__(self):
            self.training, self.notes = True, dict.fromkeys(range(30))

        def __call__(self, x):
            return x + 1 if self.training else x - 1

    layers = [Layer() for _ in range(400)]

    def model(x):
        return functools.reduce(lambda x, layer: layer(x), layers, x)

    fn = wrap(lambda x: model(x))
    for flag in (True, False, True):
        layers[-1].training = flag
        yield fn(X)


def activation(x):
    return x


@program
def a_function_that_is_bound_anew(wrap):
    global activation
    fn = wrap(lambda x: activation(x))
    for activation in (np.tanh, lambda x: x * 2, lambda x: x * 3):  # noqa: B007
        yield fn(X)
    activation.__code__ = (lambda x: x * 4).__code__
    yield fn(X)


@program
def a_cache_with_a_position(wrap):
    class Cache:
        pos = 0

        def push(self, cache, row):
            cache[self.pos] = row
            self.pos += 1

    owner, cache = Cache(), np.zeros(8)
    push = wrap(owner.push)
    for row in range(1, 9):
        yield push(cache, np.float64(row)), cache, owner


@program
def a_step_count(wrap):
    @dataclasses.dataclass
    class Adam:
        t: int = 0

        @wrap
        def step(self, g):
            self.t += 1
            return g / (1 - 0.5**self.t)

    adam = Adam()
    for _ in range(6):
        yield adam.step(X), adam


@program
def draws(wrap):
    rng, python = np.random.default_rng(0), random.Random(0)
    np.random.seed(0)
    random.seed(0)
    fns = [
        lambda x: x + rng.normal(),
        lambda x: x * (rng.random(x.shape) > 0.5),
        lambda x: x + np.random.rand() + random.random(),
        lambda x: x + python.gauss(),
        lambda x: x + rng.spawn(1)[0].normal(),
    ]
    for fn in map(wrap, fns):
        yield [fn(X) for _ in range(6)], rng, python
    given = wrap(lambda x, rng: x + rng.normal())
    yield [given(X, each) for each in (rng, np.random.default_rng(1), rng)], rng


@program
def a_generator_that_it_seeds(wrap):
    def fn(x):
        np.random.seed(3)
        return x + np.random.rand()

    fn = wrap(fn)
    for draws in (0, 0, 0, 1, 2):
        yield fn(X), np.random.rand(draws)


@program
def iterators(wrap):
    sources = [
        itertools.count(),
        itertools.cycle([1, 2, 3]),
        iter(range(9)),
        np.arange(9).flat,
        (n * n for n in range(9)),
        map(int, io.StringIO("1\n2\n3\n4\n5\n6\n")),
    ]
    for source in sources:
        fn = wrap(lambda x, source=source: x * next(source))
        yield [fn(X) for _ in range(5)], next(source)
    queue = collections.deque(range(9))
    fn = wrap(lambda x: x * queue.popleft())
    yield [fn(X) for _ in range(5)], queue


@program
def stored_values(wrap):
    class Cell:
        def __init__(self):
            self.h, self.keys, self.state, self.pair = 0.0, [], {"m": 0}, None

        def __call__(self, x):
            self.h = self.h + x
            self.keys.append(x * 1)
            self.state["m"] = self.state["m"] + x
            self.pair = Box(both=(x + 1, [x.sum(), x.shape]))
            return self.h + sum(self.keys)

    fn = wrap(cell := Cell())
    for _ in range(6):
        yield fn(X), cell


@program
def stores_that_it_never_reads(wrap):
    owner, log, lines, stream = Box(), [], collections.deque(maxlen=2), io.StringIO()

    def fn(x):
        owner.last = x * 2
        log.append((x.sum(), "sum", x.shape[0]))
        return x

    def notes(x):
        lines.append(len(x))
        print("a call", file=stream)

    fn, notes = wrap(fn), wrap(notes)
    for i in range(5):
        yield fn(X + i), notes(X[: 1 + i % 2]), owner, log, lines, stream.getvalue()


@program
def a_stored_array_that_it_fills(wrap):
    owner = Box()

    def fn(x):
        owner.made = np.zeros(4)
        owner.made[1:] = x
        owner.plain = np.arange(2.0)

    fn = wrap(fn)
    for i in range(3):
        yield fn(X + i), owner


@program
def containers_among_the_arguments(wrap):
    def fn(x, state, seen):
        state["m"] = state["m"] + x
        state["inner"]["t"] += 1
        seen.append(state["inner"]["t"])
        return state["m"]

    fn, inner, seen = wrap(fn), {"t": 0}, []
    state = {"m": np.zeros(3), "inner": inner, "still": X}
    for _ in range(5):
        yield fn(X, state, seen), state, seen, state["inner"] is inner, state["still"] is X


@program
def a_container_that_it_has_twice(wrap):
    shared = {"t": 0}

    def fn(x, state):
        state["t"] += 1
        return x * shared["t"]

    fn = wrap(fn)
    yield [fn(X, shared) for _ in range(3)], shared


@program
def a_dict_with_attributes(wrap):
    class Config(dict):
        lr = 7.0

    cfg, fn = Config(shift=1), wrap(lambda x, cfg: x * cfg.lr + cfg["shift"])
    yield fn(X, cfg)
    yield from rates(lambda x: fn(x, cfg), lambda v: setattr(cfg, "lr", v))
    yield from rates(lambda x: fn(x, Config(shift=1)), lambda v: setattr(Config, "lr", v))


@program
def an_optimizer_step(wrap):
    def step(params):
        with opreg.no_grad():
            for p in params:
                if p.grad is not None:
                    p -= 0.25 * p.grad
                    p.grad = None

    params = [opreg.tensor(X, requires_grad=True) for _ in range(2)]
    closed, given = wrap(lambda: step(params)), wrap(step)
    for run in (closed, lambda: given(params)):
        for i in range(4):
            run()
            (params[i % 2] ** 2).sum().backward()
            run()
            yield params, [p.grad for p in params]


@program
def a_gradient_that_it_only_reads(wrap):
    p = opreg.tensor(X, requires_grad=True)
    fns = wrap(lambda: p.grad * 1), wrap(lambda p: p.grad * 1)
    for _ in range(3):
        (p * p).sum().backward()
        yield np.asarray(fns[0]()), fns[1](p)


@program
def requires_grad(wrap):
    w, x = opreg.tensor(X), opreg.tensor(X)
    fn = wrap(lambda x: x * (1 + x.requires_grad + 2 * w.requires_grad))
    for x.requires_grad, w.requires_grad in itertools.product((False, True), repeat=2):
        yield fn(x)


@program
def which_arguments_are_one(wrap):
    w, other = X + 1, X + 2
    fn = wrap(lambda q, k: q + k if q is k else q - k)
    yield [fn(*pair) for pair in ((X, X), (X, other), (other, other), (X, X.view()))]
    fn = wrap(lambda q, k: q + k if q is k else q - k)
    yield [fn(*pair) for pair in ((X, other), (X, other), (X, X))]
    fn = wrap(lambda x: x * 2 if x is w else x)
    yield [fn(x) for x in (X, X, w, X)]


@program
def state_by_the_id_of_an_argument(wrap):
    params = [opreg.tensor(X), opreg.tensor(X)]
    scales = {id(p): i + 2 for i, p in enumerate(params)}
    fn = wrap(lambda p: p * scales.get(id(p), 0))
    yield [fn(p) for p in params]


@program
def questions_about_types(wrap):
    fns = [
        lambda v: v * 0.5 if isinstance(v, np.ndarray) else v,
        lambda v: v * 0.5 if isinstance(v, opreg.Tensor) else v,
        lambda v: v * 0.5 if type(v) is np.ndarray else v,
        lambda v: v * 0.5 if type(v) in (list, np.ndarray) else v,
        lambda v: v * {np.ndarray: 0.5}.get(type(v), 1),
        lambda v: v * len(type(v).__name__),
        lambda v: v * len(type(v.sum()).__module__),
        lambda v: v * 0.5 if np.isscalar(v.sum()) else v,
    ]
    for order in ((X, opreg.tensor(X)), (opreg.tensor(X), X)):
        for fn in map(wrap, fns):
            yield [fn(v) for v in order]


@program
def a_result_that_is_state(wrap):
    owner = Box(w=np.zeros((2, 2)), names=[])
    fn = wrap(lambda x: (x + 1, owner.w, owner.w[0], owner.names))
    for _ in range(2):
        _, w, row, names = fn(X)
        w[1] += 1
        row += 2
        names.append("a")
        yield owner


@program
def a_written_argument_that_comes_to_be_state(wrap):
    w = np.ones(3)

    def fn(x):
        x += 1
        return x * (w * 2) + w

    for arguments in ((X.copy(), w, w), (w, X.copy())):
        compiled = wrap(fn)
        yield [compiled(x) for x in arguments], w


@program
def impls_that_share_its_state(wrap):
    cfg, log, rng = Box(scale=1), [], np.random.default_rng(0)
    with opreg.Library("twins") as lib:
        scaled = lib.define("scaled(Tensor x) -> Tensor")
        lib.impl("scaled", "CPU")(lambda x: x * cfg.scale)
        lib.impl("scaled", "Abstract")(lambda x: np.empty_like(x))
        note = lib.define("note(Tensor x) -> ()", effectful=True)
        lib.impl("note", "CPU")(lambda x: log.append("kernel"))
        noisy = lib.define("noisy(Tensor x) -> Tensor", effectful=True)
        lib.impl("noisy", "Composite")(lambda x: x + rng.normal())

        def for_a_while(x):
            cfg.scale = 3
            x = scaled(x)
            cfg.scale = 1
            return scaled(x)

        def by_environment(x):
            os.environ["TWINS_SCALE"] = "5"
            x = from_environment(x)
            del os.environ["TWINS_SCALE"]
            return x

        def bump():
            cfg.calls += 1
            totals["n"] += 1

        cfg.calls, totals = 0, {"n": 0}
        counted = lib.define("counted(Tensor(a!) x) -> ()")
        lib.impl("counted", "CPU")(lambda x: bump())
        from_environment = lib.define("from_environment(Tensor x) -> Tensor")
        lib.impl("from_environment", "CPU")(lambda x: x * int(os.environ.get("TWINS_SCALE", 1)))
        lib.impl("from_environment", "Abstract")(lambda x: np.empty_like(x))
        fns = [
            by_environment,
            lambda x: (counted(x * 1), x * cfg.calls),
            lambda x: (counted(x * 1), x * totals["n"]),
            for_a_while,
            lambda x: (log.append("before"), note(x), log.append("after")),
            lambda x: (note(x), x * len(log)),
            lambda x: noisy(x) * 2,
            lambda x: noisy(x) * rng.normal(),
        ]
        for fn in map(wrap, fns):
            yield [fn(X) for _ in range(3)], log, rng


@program
def a_leaf_that_counts(wrap):
    class Counter:
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return x * self.calls

    counted = opreg.leaf("twins::counted", counter := Counter(), override=True)
    fn = wrap(lambda x: counted(x) + 1)
    yield [fn(X) for _ in range(4)], counter


@program
def a_mode_that_it_enters(wrap):
    class Scaled(opreg.Mode):
        calls = 0

        def dispatch(self, op, args, kwargs):
            self.calls += 1
            return op(*args, **kwargs) * LR

    def fn(x):
        with mode:
            return np.exp(x)

    mode, fn = Scaled(), wrap(fn)
    yield from rates(lambda x: (fn(opreg.tensor(x)), mode.calls), set_lr)


@program
def a_thread_that_it_starts(wrap):
    def fn(x):
        found = []
        thread = threading.Thread(target=lambda: found.append(LR))
        thread.start()
        thread.join()
        return x * found[0]

    yield from rates(wrap(fn), set_lr)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("each", PROGRAMS)
def test_compile_gives_what_the_function_gives(each, dynamic):
    hold_together(each, dynamic=dynamic)


def test_a_file_is_read_again(tmp_path):
    def reading(wrap):
        path = tmp_path / "lr"
        yield from rates(
            wrap(lambda x: x * float(path.read_text())), lambda v: path.write_text(str(v))
        )
        path = tmp_path / "lr.npy"
        yield from rates(wrap(lambda x: x * np.load(path)), lambda v: np.save(path, v))
        yield from rates(wrap(lambda x: x * np.fromfile(path)), lambda v: np.array(v).tofile(path))

    hold_together(reading)
