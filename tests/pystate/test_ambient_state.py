"""`compile(fn)` against `fn`, on state that code reaches only through a library."""

import abc
import collections
import logging
import sys
import types
import weakref

import numpy as np
import pytest

import opreg
from tests.pystate.twins import hold_together

X = np.ones(2)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.sample(),
        lambda: np.random.ranf(2),
        lambda: np.random.Generator(np.random.get_bit_generator()).random(),
        lambda: np.random.seed(0) or 1,
    ],
)
def test_the_global_generator_moves(draw):
    def program(wrap):
        np.random.seed(5)
        fn = wrap(lambda x: x * draw())
        for _ in range(3):
            yield fn(X), fn(X), np.random.rand()

    hold_together(program)


@pytest.mark.parametrize(
    "is_loaded", [lambda: "a.plugin" in sys.modules, lambda: bool(sys.modules.get("a.plugin"))]
)
def test_a_module_that_comes_and_goes(is_loaded, monkeypatch):
    fn = opreg.compile(lambda x: x * is_loaded())
    assert fn(X)[0] == 0
    monkeypatch.setitem(sys.modules, "a.plugin", types.ModuleType("a.plugin"))
    assert fn(X)[0] == 1
    monkeypatch.undo()
    assert fn(X)[0] == 0


def test_numpy_reads_the_clock():
    def fn(x):
        return x * np.datetime64("now").astype(int)

    with pytest.raises(opreg.CaptureError, match="reads the clock"):
        opreg.capture(fn)(X)
    compiled = opreg.compile(fn)
    with pytest.warns(UserWarning, match="as plain Python: it reads the clock"):
        assert all(compiled(X)[0] > 0 for _ in range(5))


def floating_point_modes(wrap):
    fn = wrap(lambda x: x * (np.geterr()["under"] == "ignore"))
    for mode in ("ignore", "warn"):
        with np.errstate(under=mode):
            yield fn(X)


def a_registered_subclass(wrap):
    class Base(metaclass=abc.ABCMeta):  # noqa: B024
        pass

    value = type("Value", (), {})()
    fn = wrap(lambda x: x * isinstance(value, Base))
    yield fn(X), fn(X)
    Base.register(type(value))
    yield fn(X)


def a_logger(wrap):
    logger = logging.Logger("ambient")
    fn = wrap(lambda x: x * logger.isEnabledFor(logging.ERROR))
    yield fn(X), fn(X)
    logger.disabled = True
    yield fn(X)
    fn = wrap(lambda x: logger.setLevel(40) or x)
    for _ in range(3):
        logger.setLevel(10)
        yield fn(X), logger.level


def an_object_behind_a_proxy(wrap):
    owner = type("Owner", (), {})()
    proxy = weakref.proxy(owner)
    fn = wrap(lambda x: x * proxy.scale)
    for owner.scale in (1, 1, 2):
        yield fn(X)


def a_read_only_view_of_bytes_that_change(wrap):
    memory = bytearray([1, 2])
    weights = np.frombuffer(memoryview(memory).toreadonly(), np.uint8)
    fn = wrap(lambda x: x * weights.sum())
    for memory[0] in (1, 1, 9):
        yield fn(X)


@pytest.mark.parametrize(
    "program",
    [
        floating_point_modes,
        a_registered_subclass,
        a_logger,
        an_object_behind_a_proxy,
        a_read_only_view_of_bytes_that_change,
    ],
)
def test_compile_gives_what_the_function_gives(program):
    hold_together(program)


@pytest.mark.filterwarnings("error")
def test_a_log_in_a_defaultdict_keeps_the_graph():
    logs = collections.defaultdict(list)
    fn = opreg.compile(lambda x: logs["loss"].append(x.sum()))
    for scale in range(8):
        fn(X * scale)
    assert logs == {"loss": [2 * scale for scale in range(8)]}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_weights_in_a_mapped_file_keep_the_graph(mode, tmp_path):
    np.save(tmp_path / "weights.npy", X * 2)
    weights = np.load(tmp_path / "weights.npy", mmap_mode=mode)
    fn = opreg.compile(lambda x: x * weights)
    assert [fn(X)[0] for _ in range(6)] == [2] * 6
    if mode == "r+":
        weights += 1
        assert fn(X)[0] == 3
