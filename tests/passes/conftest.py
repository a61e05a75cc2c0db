import pytest

import opreg
from opreg._core import registry
from opreg._leaves import body


@pytest.fixture
def lib():
    with opreg.Library("low") as library:
        yield library


@pytest.fixture
def make(lib):
    """Defines low::<schema> with a function for each key that is given."""

    def make(schema, *, effectful=False, saves=None, **impls):
        op = lib.define(schema, effectful=effectful)
        for key, fn in impls.items():
            lib.impl(op, key, **({"saves": saves} if key == "Autograd" else {}))(fn)
        return op

    return make


@pytest.fixture(autouse=True)
def _forget_leaves():
    yield
    for name in [name for name in body.NEWEST if name.startswith("low::")]:
        registry.remove_definitions(name, None)
        del body.NEWEST[name], body.BODIES[name]
