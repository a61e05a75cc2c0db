"""`compile(fn)` against `fn`, on programs that could tell a stand-in from the plain value."""

import collections
import dataclasses
import enum
import io
import pickle
import types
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
        lambda x: getattr(x, "SCALE".lower(), 1.0),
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


def a_factory_that_is_passed_on(wrap):
    gains, owner = {np.ones: 3.0}, types.SimpleNamespace()

    def gain(init):
        owner.init = init
        return gains.get(init, 5.0)

    yield wrap(lambda x: x * gain(np.ones))(X), owner.init is np.ones
    yield wrap(lambda x: x * (lambda init: 1 + (init is np.ones))(np.ones))(X)
    yield pickle.loads(wrap(lambda x: pickle.dumps(np.zeros))(X)) is np.zeros


def a_conversion_that_may_give_its_operand(wrap):
    def doubled(convert, x):
        y = convert(x)
        y = y.copy() if y is x else y
        y *= 2
        return y

    def by_memory(x):
        y, z = np.asarray(x), np.asarray(x, np.float32)
        return np.may_share_memory(x, y), np.shares_memory(x, z), np.shares_memory(x[1:], x + 1)

    for convert in (
        lambda x: np.ascontiguousarray(x),
        lambda x: np.asfortranarray(x),
        lambda x: np.asarray(x, order="C"),
        lambda x: x.astype(float, order="C", copy=False),
        lambda x: np.array(x, copy=np._CopyMode.IF_NEEDED),
        lambda x: x.squeeze(),
    ):
        for x in (X.copy(), np.arange(6.0)[::2]):
            yield wrap(doubled)(convert, x), x
    yield wrap(by_memory)(X)


def a_bool_that_is_passed_on(wrap):
    def centered(x, center):
        return x - x.mean() if center is True else x

    def reported(x):
        report = {"ok": x.shape[0] > 1}
        return x + (report["ok"] is True)

    yield wrap(lambda x: centered(x, x.shape[0] > 1))(X), wrap(reported)(X)
    yield wrap(lambda x: centered(x, np.allclose(x, x)))(X)

    def stored(x, owner=Settings()):  # noqa: B008
        owner.ok = np.allclose(x, x)
        return x + (lambda owner: owner.ok is True)(owner)

    yield wrap(stored)(X)


def the_device_and_the_elements_of_an_array(wrap):
    def fn(x):
        elements = x.flat[0], next(iter(x.flat))
        return x.device == "cpu", [type(each).__name__ for each in elements]

    fn = wrap(fn)
    yield [fn(x) for x in (X, opreg.tensor(X), X)]


PROGRAMS = [
    a_factory_that_is_passed_on,
    a_conversion_that_may_give_its_operand,
    a_bool_that_is_passed_on,
    the_device_and_the_elements_of_an_array,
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


def test_a_test_of_an_enum_or_of_a_plain_flag_tells_nothing():
    Act, shared = enum.Enum("Act", "TANH RELU"), Settings()

    def fn(x, first, second, act, flag):
        opreg.require(x.shape[0] > 1)
        return x * first.scale if act is Act.TANH and flag is True else x

    arguments = X, shared, shared, Act.TANH, True
    assert opreg.capture(fn, dynamic=True)(*arguments)(*arguments).tolist() == (X * 2).tolist()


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
