"""Holds a graph's peak memory against NumPy's, on programs with large arrays."""

import re
import tracemalloc
from dataclasses import replace

from tests.fuzz.programs import oracle
from tests.fuzz.programs.checking import Verdict, Wrong, judged
from tests.fuzz.programs.kernels import JOURNAL
from tests.fuzz.programs.runners import GRAPH, opreg_names

# For Python objects. An input of a large program has a quarter of a megabyte or more.
SLACK = 24_000


def check_memory(program, runner=GRAPH):
    """A program whose graphs list a copy gets the verdict "copies", and is not measured."""
    copies = []
    verdict = judged(lambda: _trial(_with_early_releases(program), runner, copies))
    return Verdict("copies", copies[0]) if copies else verdict


def _trial(program, runner, copies):
    buffers = program.data(1)
    try:
        eager = _peak(program.function(buffers, oracle.NAMES), program.given(buffers))
    except oracle.INVALID:
        return False
    buffers = program.data(1)
    fn = program.function(buffers, opreg_names(program), runner.hold)
    graph = runner.prepare(fn, program.given(buffers))
    copies += [re.sub(r"\w+\d|a closed-over \S+( \d\S*)*", "_", c.reason) for c in graph.copies()]
    if not copies:
        graph(*program.given(buffers))  # The first run makes the plan.
        for buffer, fresh in zip(buffers, program.data(1), strict=True):
            buffer[...] = fresh
        peak = _peak(graph, program.given(buffers))
        if peak > eager + SLACK:
            raise Wrong("the graph needs more memory", f"NumPy: {eager} bytes\nopreg: {peak}")


def _peak(fn, arguments):
    JOURNAL.clear()
    JOURNAL.watching = False
    tracemalloc.start()
    try:
        fn(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        JOURNAL.watching = True


def _with_early_releases(program):
    """Deletes each variable after its last use, as the thriftiest of users would."""
    body, later = [], set(program.outputs)
    top = [line for line in program.body if not line.startswith((" ", "def "))]
    own = {name for line in top for name in _variables(line)}
    inner = {name for line in program.body if line not in top for name in _variables(line)}
    for line in reversed(program.body):
        if dead := sorted(_variables(line) & own - inner - later):
            body.append(f"del {', '.join(dead)}")
        body.append(line)
        later |= _variables(line)
    return replace(program, body=tuple(reversed(body)))


def _variables(line):
    return set(re.findall(r"\b[vm]\d+\b", line))
