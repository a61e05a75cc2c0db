import itertools

import pytest

import opreg

_numbers = itertools.count()


@pytest.fixture
def make():
    """Defines an op for one test: `make(signature, kernel, abstract, backward=..., ...)`."""
    with opreg.Library(f"checking{next(_numbers)}") as library:
        names = (f"op{n}" for n in itertools.count())

        def make(signature, kernel=None, abstract=None, **more):
            op = library.define(next(names) + signature, effectful=more.pop("effectful", False))
            if kernel is not None:
                library.impl(op, "CPU", contiguous=more.pop("contiguous", False))(kernel)
            if abstract is not None:
                library.impl(op, "Abstract")(abstract)
            if "backward" in more:
                library.impl(op, "Autograd", saves=more.pop("saves", None))(more.pop("backward"))
            for when, variant in more.pop("variants", ()):
                library.impl(op, "CPU", when=when)(variant)
            for key, fn in more.items():
                library.impl(op, key)(fn)
            return op

        yield make
