"""Cuts what CPython and pytest spend beside the tests."""

import gc

import pytest

_LOG_CAPTURE = pytest.StashKey()


def pytest_configure():
    gc.set_threshold(20_000, 10, 10)


@pytest.fixture(scope="module", autouse=True)
def _small_heap():
    """A full collection would spend up to a second on the peers and on earlier files' leftovers."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton reports its objects as leaks at exit.


@pytest.fixture(scope="session", autouse=True)
def _one_chunk_of_frames():
    """Runs each test below a frame so large that its chunk has 512 KiB to spare.

    CPython keeps frames in chunks of 16 KiB. It maps one at each call that crosses the end of the
    last, and unmaps it at the return, which a deep tracer does many thousand times a second.
    """

    def runtest(item):
        plain(item)

    plain = pytest.Function.runtest
    runtest.__code__ = runtest.__code__.replace(co_stacksize=2**16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pytest.Function, "runtest", runtest)
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    """Captures logs only for `caplog`. In other tests, warnings are shown as part of stderr.

    pytest adds its handlers to each of PyTorch's 80 loggers for each phase of a test. One of those
    loggers takes a handler for a request to dump every graph.
    """
    manager = item.config.pluginmanager
    plugin = item.config.stash.setdefault(_LOG_CAPTURE, manager.get_plugin("logging-plugin"))
    if plugin is not None and ("caplog" in item.fixturenames) != manager.is_registered(plugin):
        (manager.register if "caplog" in item.fixturenames else manager.unregister)(plugin)
