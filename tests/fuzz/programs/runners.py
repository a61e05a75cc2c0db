"""The ways to run a program on opreg. Another test adds its own by making a `Runner`."""

import pickle
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import opreg
import opreg.numpy as xp
from tests.fuzz.programs.custom_ops import OPS


@dataclass(frozen=True)
class Runner:
    """`prepare(fn, examples)` gives a function that does what `fn` does to NumPy arrays.

    That function may return Tensors. What it writes must reach the arrays that it was given.
    """

    name: str
    prepare: Callable
    hold: Callable = xp.asarray  # Makes a closed-over Tensor of an array.
    without: frozenset[str] = frozenset()  # Features that its programs must not have.
    layouts: bool = True  # The same kernels run as eagerly, and see the same strides and overlaps.
    aliasing: bool = True  # Outputs share memory, and are read-only, as NumPy's are.
    guards: bool = True  # On other layouts and sizes it is right, or refuses and writes nothing.


def as_tensors(arguments):
    """A Tensor on each array. An array that is given twice gives one Tensor twice."""
    made = {id(x): xp.asarray(x) if isinstance(x, np.ndarray) else x for x in arguments}
    return [made[id(x)] for x in arguments]


def on_tensors(fn):
    return lambda *arguments: fn(*as_tensors(arguments))


def opreg_names(program):
    """What a program's free names mean on opreg. Its inner graphs are captured here."""
    graphs = {}

    def captured(fn):
        return lambda *args: opreg.capture(fn)(*args)(*args)

    def prepare(fn):
        def run(*args):
            graphs[fn.__name__] = opreg.capture(fn)(*args)
            return fn(*args)

        return run

    names = {"xp": xp, "ops": OPS}
    if any("prepared(" in line for line in program.body):
        buffers = program.data(0)
        rehearsal = names | {"captured": lambda fn: fn, "prepared": prepare}
        # A scalar is wrapped too, or what is computed from it alone would be a bare array.
        given = [_held_scalar(x) for x in as_tensors(program.given(buffers))]
        program.function(buffers, rehearsal, xp.asarray)(*given)
    return names | {"captured": captured, "prepared": lambda fn: graphs[fn.__name__]}


def _held_scalar(x):
    return xp.asarray(x)[()] if isinstance(x, np.generic) else x


class _Watcher(opreg.Mode):
    def dispatch(self, op, args, kwargs):
        return op(*args, **kwargs)


def _graph(fn, examples, **options):
    return opreg.capture(fn, **options)(*examples)


def _under_a_mode(fn, examples):
    graph = _graph(fn, examples)

    def run(*arguments):
        with _Watcher():
            return graph(*arguments)

    return run


def _eager(fn, examples):
    return lambda *arguments: fn(*map(_held_scalar, as_tensors(arguments)))


def _saved_and_loaded(fn, examples):
    with tempfile.TemporaryDirectory() as folder:
        _graph(fn, examples, dynamic=True).save(f"{folder}/graph")
        return opreg.Graph.load(f"{folder}/graph")


def _pickled(fn, examples):
    return pickle.loads(pickle.dumps(_graph(fn, examples)))


GRAPH = Runner("graph", _graph)
DYNAMIC = Runner("dynamic graph", lambda fn, xs: _graph(fn, xs, dynamic=True))
RECAPTURED = Runner("graph captured again", lambda fn, xs: _graph(_graph(fn, xs), xs))
FUNCTIONALIZE = Runner("functionalize", lambda fn, xs: opreg.functionalize(fn))
EAGER = Runner("eager Tensors", _eager, guards=False)
# A copy of a graph has parameters of its own, so it does not write the program's.
SAVED = Runner("saved graph", _saved_and_loaded, without=frozenset({"closed-over Tensor"}))
PICKLED = Runner("pickled graph", _pickled, without=SAVED.without)
RUNNERS = (
    GRAPH,
    SAVED,
    PICKLED,
    Runner("graph on Tensors", lambda fn, xs: on_tensors(_graph(fn, as_tensors(xs)))),
    Runner("graph under a mode", _under_a_mode),
    DYNAMIC,
    RECAPTURED,
    Runner("compile", lambda fn, xs: opreg.compile(fn)),
    FUNCTIONALIZE,
    EAGER,
)
