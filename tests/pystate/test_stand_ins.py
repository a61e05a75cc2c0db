"""`compile(fn)` against `fn`, on programs that could tell a stand-in from the plain value."""

import collections
import dataclasses
import io
import weakref

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from tests.pystate.twins import hold_together

X = np.array([1.0, -2.0, 3.0])
Options = collections.namedtuple("Options", "scale")


@dataclasses.dataclass(eq=False)
class Weight:
    data: np.ndarray


@dataclasses.dataclass
class Settings:
    scale: float = 2.0


class Parameter(np.ndarray):
    pass


class Scaled(np.ndarray):
    scale = 5.0


def a_record_as_a_key(wrap):
    first, second = Weight(X), Weight(X)
    for frozen in ({first}, [first], weakref.WeakSet([first])):
        for order in ((first, second, first), (second, second, first)):
            fn = wrap(lambda p, frozen=frozen: p.data if p in frozen else p.data - 1)
            yield [fn(p) for p in order]


def state_for_each_record(wrap):
    weights, steps = [Weight(X), Weight(X)], {}

    def fn(p):
        steps[p] = steps.get(p, 0) + 1
        return p.data * steps[p]

    fn = wrap(fn)
    yield [fn(weights[i]) for i in (0, 0, 1, 0, 1)], [key in weights for key in steps]


def the_id_of_a_container(wrap):
    for first, second in ((Settings(), Settings()), ([X], [X]), ({"w": X}, {"w": X})):
        rates = {id(first): 0.5}
        fn = wrap(lambda x, p, rates=rates: x * rates.get(id(p), 1))
        yield [fn(X, p) for p in (second, first, second)]


def a_container_that_is_the_default(wrap):
    for make in (Settings, lambda: Options(2.0), lambda: [2.0], lambda: {"scale": 2.0}):
        names = {"DEFAULT": make()}
        for test in ("given is DEFAULT", "DEFAULT is given"):
            fn = wrap(eval(f"lambda x, given: x if {test} else -x", names))
            yield [fn(X, given) for given in (make(), make(), names["DEFAULT"], make())]


def one_container_twice(wrap):
    fn, items = wrap(lambda a, b: a[0] * (a is b)), [X]
    yield fn(items, [X]), fn(items, [X]), fn(items, items)


def equal_keys_of_other_types(wrap):
    fn = wrap(
        lambda table: [
            x * np.sum(key) * key.__class__.__name__.count("o") for key, x in table.items()
        ]
    )
    yield [fn({key: X}) for key in (1, 1.0, True, np.float32(1), 1)]
    fn = wrap(lambda table: [x * key[0] for key, x in table.items()])
    yield [fn({key: np.int8([100])}) for key in ((2,), (2.0,))]


def attributes_of_an_array(wrap):
    def step(p):
        if getattr(p, "trainable", True):
            p -= 1

    for order in ((None, True, False), (False, None)):
        fn = wrap(step)
        for trainable in order:
            p = X.copy().view(Parameter)
            vars(p).update({} if trainable is None else {"trainable": trainable})
            fn(p)
            yield p.tolist()


def the_class_of_an_array(wrap):
    for question in (
        lambda x: isinstance(x, Scaled),
        lambda x: isinstance(x + 1, Scaled),
        lambda x: type(x) is np.ndarray,
        lambda x: getattr(x, "scale", 1.0),
    ):
        fn = wrap(question)
        yield [fn(x) for x in (X, X, X.view(Scaled), X)]


def a_way_that_only_arrays_take(wrap):
    def windows(x):
        module = xp if isinstance(x, opreg.Tensor) else np.lib.stride_tricks
        return module.as_strided(x, (2, 2), (8, 8)) + type(x).sum(x)

    yield wrap(windows)(X)


def text_that_comes_back(wrap):
    def through_an_error(x):
        try:
            raise ValueError(f"bad {x.argmax()}")
        except ValueError as error:
            return str(error)

    def through_a_stream(x):
        print(x.argmax(), file=(stream := io.StringIO()))
        return stream.getvalue()

    yield wrap(through_an_error)(X), wrap(through_a_stream)(X)


def which_factory_it_is(wrap):
    init, names = np.zeros, {np.sum: 2}
    yield wrap(lambda x: (init is np.zeros, np.ones == init, init in (np.zeros,), names[np.sum]))(X)


PROGRAMS = [
    a_record_as_a_key,
    state_for_each_record,
    the_id_of_a_container,
    a_container_that_is_the_default,
    one_container_twice,
    equal_keys_of_other_types,
    attributes_of_an_array,
    the_class_of_an_array,
    a_way_that_only_arrays_take,
    text_that_comes_back,
    which_factory_it_is,
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_compile_gives_what_the_function_gives(program, dynamic):
    hold_together(program, dynamic=dynamic)


@pytest.mark.filterwarnings("error")
def test_records_and_subclasses_that_nothing_tells_apart_share_one_graph(capsys):
    @opreg.compile
    def fn(p, x):
        print("captured")
        return p.data * x.sum()

    for x in (X, X.view(Parameter), X.view(Scaled)):
        assert fn(Weight(X.copy()), x).tolist() == (X * 2).tolist()
    assert capsys.readouterr().out == "captured\n"


def test_a_snapshot_refuses_what_would_tell_a_stand_in():
    first = Weight(X)
    frozen = {first}

    def fn(p):
        return p.data if p in frozen else p.data - 1

    with pytest.raises(opreg.CaptureError, match="gets a copy of the Weight"):
        opreg.capture(fn)(first)
    with pytest.raises(opreg.GuardError, match="a container among the arguments"):
        opreg.capture(fn)(Weight(X))(first)

    def scaled(x):
        return x * getattr(x, "scale", 1)

    with pytest.raises(opreg.CaptureError, match=r"may read x\.scale.*np\.asarray"):
        opreg.capture(scaled)(X.view(Scaled))
    with pytest.raises(opreg.GuardError, match=r"may read x\.scale.*np\.asarray"):
        opreg.capture(scaled)(X)(X.view(Scaled))


def test_a_traced_key_is_refused_with_a_cure():
    with pytest.raises(opreg.ConversionError, match="cannot be a key of a dict"):
        opreg.compile(lambda x: {0: "cat", 1: "dog", 2: "eel"}[x.argmax()])(X)


MAY_NOT_FIT = [
    lambda x, y: x + y,
    lambda x, y: x @ y,
    lambda x, y: np.stack([x, y]).sum(0),
    lambda x, y: x.reshape(2, -1).ravel() * 2,
    lambda x, y: np.split(x, 2)[0],
    lambda x, y: np.broadcast_to(x, y.shape) * 2,
    lambda x, y: x[y.shape[0] - 1] * 2,
    lambda x, y: x.__setitem__(slice(None), y * 2),
    lambda x, y: np.pad(x, x.shape[0] - y.shape[0]),
    lambda x, y: np.zeros(x.shape[0] - y.shape[0]),
    lambda x, y: x[: x.shape[0] - 3].max() * 2,
    lambda x, y: np.squeeze(x[2:], 0) * 2,
    lambda x, y: np.linalg.inv(np.eye(x.shape[0], y.shape[0])),
]


@pytest.mark.parametrize("sizes", [(3, 4, 1, 3, 5), (4, 3, 5, 1, 4)])
@pytest.mark.parametrize("attempt", MAY_NOT_FIT)
def test_a_caught_error_of_sizes_is_a_branch_on_them(attempt, sizes):
    def fn(x, y):
        try:
            return attempt(x, y)
        except (ValueError, IndexError):
            return -x

    def program(wrap):
        wrapped = wrap(fn)
        for size in sizes:
            x = np.arange(float(size))
            yield wrapped(x, np.ones(4)), x

    hold_together(program, dynamic=True)
