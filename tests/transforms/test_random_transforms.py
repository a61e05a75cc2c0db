"""A short run of `tests.fuzz.transforms`, and proof that it can fail."""

import collections

import pytest

from opreg._transforms import jvp, vmap
from opreg._transforms.jvp import interpreter, rules
from opreg._transforms.vmap import batch, numbers
from tests.compile.test_random_programs import first_catch, unbound
from tests.fuzz.transforms import MAX_REFUSED, WAYS, tally_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("transform", ["vmap", "jvp", "vjp"])
def test_none_is_wrong_and_few_are_refused(transform):
    ways = [way for way in WAYS if way.startswith(transform)]
    tallies = [tally_of(way, range(100 * i, 100 * i + 100)) for i, way in enumerate(ways)]
    kinds = sum((tally.kinds for tally in tallies), collections.Counter())
    report = "\n".join(map(str, tallies))
    assert not any(tally.failures for tally in tallies), report
    assert kinds["refused"] <= MAX_REFUSED * kinds.total(), report


def with_first_number(for_element):
    return lambda self, nest, at: for_element(self, nest, 0)


FAULTS = {
    "a write does not reach the batch": ("vmap", (vmap, "store_writes", unbound(None))),
    "a reshape of an element always aliases": ("vmap", (batch.Batch, "is_view", unbound(True))),
    "a loop runs backward": (
        "vmap",
        (batch, "unstack", lambda f: lambda *args: f(*args)[::-1]),
    ),
    "all elements get the first one's number": (
        "vmap",
        (numbers.ElementNumbers, "for_element", with_first_number),
    ),
    "an argument has no tangent": ("jvp", (jvp, "derivative_for", unbound(None))),
    "a transposed backward gives zeros": (
        "jvp",
        (rules, "transposed_backward", lambda f: lambda *args: [None for _ in f(*args)]),
    ),
    "a custom op passes no tangent": (
        "jvp",
        (
            interpreter.JVP,
            "_tangent_of",
            lambda f: staticmethod(lambda op, x: f(op, x) if op.original._builtin else None),
        ),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, monkeypatch):
    way, fault = FAULTS[name]
    runner, judge, smooth = WAYS[way]
    assert first_catch(monkeypatch, fault, judge, runner, smooth=smooth) is not None
