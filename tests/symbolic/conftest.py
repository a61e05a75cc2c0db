import pytest

from opreg._context import using
from opreg._symbolic import ShapeEnv, set_ufunc_handler


@pytest.fixture
def env():
    env = ShapeEnv()
    with using(shape_env=env):
        yield env


@pytest.fixture
def no_ufunc_handler():
    previous = set_ufunc_handler(None)
    yield
    set_ufunc_handler(previous)
