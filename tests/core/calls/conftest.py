import pytest

import opreg


@pytest.fixture
def lib():
    with opreg.Library("t") as library:
        yield library


@pytest.fixture
def make(lib):
    """Defines the op t::f from the rest of a schema, with one kernel."""

    def make(signature, kernel, key="CPU", **options):
        op = lib.define(f"f{signature}", override=True)
        lib.impl(op, key, override=True, **options)(kernel)
        return op

    return make


@pytest.fixture
def received(make):
    """What a kernel gets for one value of one schema type."""

    def received(type, value):
        seen = []
        make(f"({type} v) -> ()", seen.append)(value)
        return seen[0]

    return received
