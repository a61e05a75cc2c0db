import pytest

from opreg._symbolic import ShapeEnv, current_env, set_ufunc_handler


@pytest.fixture
def env():
    env = ShapeEnv()
    token = current_env.set(env)
    yield env
    current_env.reset(token)


@pytest.fixture
def no_ufunc_handler():
    previous = set_ufunc_handler(None)
    yield
    set_ufunc_handler(previous)
