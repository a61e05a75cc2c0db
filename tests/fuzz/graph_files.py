"""Fuzzes the graph loader: every file gives a graph or an OpregError, in bounded memory.

Most files are damaged in their manifest and given a right checksum, so that they reach the
verifier. A graph that loads must print, save again, and run or raise.
"""

import argparse
import contextlib
import copy
import math
import random
import sys
import tempfile
import tracemalloc
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

import opreg
import opreg.numpy as xp
from opreg._core.registry import all_ops
from tests.gpt2_models import random_gpt2
from tests.saving import samples
from tests.serialize import format

NUMBERS = [-1, 0, 1, 2, 3, 7, 64, -100, 10**7, 2**31, 2**62, -(2**63), 2**64, 10**30]
ODDITIES = [
    *(None, True, 0.5, math.inf, math.nan, "", "C", "|O", "<f4", "|V9999", "npu", "view", [], {}),
    *({"ellipsis": []}, {"tuple": []}, {"slice": [None, None, -1]}, {"slice": [0.5, None, 0]}),
    *({"tuple": [0]}, {"tuple": [[5000]]}, {"range": [0, 10**9, 1]}, {"bytes": "00"}, [[]], [0]),
]


def _views(x, y):
    window = xp.as_strided(x, (2, 3), (8, 16))
    window[1] += y.reshape(2, 3).T[::-1, 0]
    samples.add_to(x[1:5].reshape(2, 2), x[:4].reshape(2, 2).T)
    x.view(np.int32)[::2] = 0
    return x[2:][::-1], np.broadcast_to(y, (2, 6)), samples.tail(y), np.diagonal(window)


def _library(x, i):
    parts = np.split(np.pad(x, 1, "reflect"), 2)
    np.add.at(x, i, 1)
    picked = np.einsum("ij,kj", np.sort(parts[0]), parts[1])[i]
    rolled = np.roll(np.repeat(x, 2, axis=1), 1)
    return np.maximum.accumulate(picked), np.unique(i), np.linalg.norm(rolled), np.fft.rfft(x)


def _overlapping():
    memory = np.arange(10.0)
    return memory[:8], memory[2:8]


def seeds():
    """Graphs, each with a function that makes its arguments."""
    arguments, tour = samples.tour()[2], samples.tour_graph()
    found = [(g, lambda: (arguments(3), {"mode": "fast"})) for g in (tour, opreg.decompose(tour))]
    for fn, make in [
        (_views, lambda: (np.arange(8.0), np.ones(6))),
        (_views, _overlapping),
        (samples.two_leaves, lambda: (np.ones(2),)),
        (_library, lambda: (np.arange(6.0).reshape(2, 3), np.array([1, 0, 1]))),
        (random_gpt2(layers=1, width=2).map(xp.asarray).forward, lambda: (np.ones((2, 3), int),)),
    ]:
        found.append((opreg.capture(fn)(*make()), lambda make=make: (make(), {})))
    found.append((opreg.decompose(found[2][0]), found[2][1]))
    return found


def places_in(nest):
    """Each list or dict with each of its keys."""
    keys = range(len(nest)) if type(nest) is list else nest if type(nest) is dict else ()
    for key in keys:
        yield nest, key
        yield from places_in(nest[key])


def damage_table(rng, table):
    places = list(places_in(table))
    holder, key = rng.choice(places)
    old, how = holder[key], rng.random()
    if how < 0.05:
        op = rng.choice([op for op in all_ops() if op._builtin])
        entries = [entry for entry in table if type(entry) is list and entry[:1] == ["op"]]
        rng.choice(entries or [[]])[1:4] = op.name, str(op.schema), op.effectful
    elif how < 0.5:
        holder, key = rng.choice([(h, k) for h, k in places if type(h[k]) in (int, bool)])
        old = holder[key]
        near = [old + 1, old - 1, -old, 2 * old, rng.choice(NUMBERS), rng.choice(NUMBERS)]
        holder[key] = (not old) if type(old) is bool else rng.choice(near)
    elif how < 0.7:
        other, at = rng.choice([(h, k) for h, k in places if type(h[k]) is type(old)])
        holder[key] = copy.deepcopy(other[at])
    elif how < 0.85:
        holder[key] = copy.deepcopy(rng.choice(ODDITIES))
    elif how < 0.95 or type(holder) is dict:
        del holder[key]
    else:
        holder.insert(rng.randint(0, len(holder)), copy.deepcopy(old))


def damage(rng, data):
    if rng.random() < 0.9:
        table, buffers = format.split(data)
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            damage_table(rng, table)
        return format.join(table, buffers)
    body = bytearray(data[:-32])
    at = rng.randrange(rng.choice([64, len(body)]))
    body[at : at + rng.choice([0, 1, 1, 1, 8, len(body)])] = rng.randbytes(rng.choice([0, 1, 1, 8]))
    return format.with_checksum(bytes(body))


def load_in_bounds(path):
    tracemalloc.start()
    try:
        return opreg.Graph.load(path)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 100 * path.stat().st_size + 2_000_000, f"loading took {peak} bytes"


def check_inside(array):
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if array.size and owner.flags.owndata:
        (low, high), (start, end) = byte_bounds(array), byte_bounds(owner)
        assert start <= low and high <= end, "an array reaches outside its buffer"


class SmallOnly(opreg.Mode):
    """Stops a run that asks for much memory or time, as a sound graph may."""

    def dispatch(self, op, args, kwargs):
        if any(abs(n) > 1000 for holder, k in places_in([*args]) if type(n := holder[k]) is int):
            raise MemoryError
        return op(*args, **kwargs)


def use(graph, make, path):
    """Whether the graph ran to its end."""
    for parameter in graph.parameters:
        with contextlib.suppress(opreg.OpregError):
            check_inside(parameter.detach().numpy())
    assert str(graph).startswith("graph ")
    graph.save(path)
    opreg.Graph.load(path)
    try:
        graph.copies()
        for mode in (SmallOnly(), opreg.no_grad()):
            args, kwargs = make()
            with mode:
                graph(*args, **kwargs)
    except (opreg.OpregError, MemoryError):
        return False
    except Exception as error:
        if not _is_from_a_custom_kernel(error):
            raise
        return False
    return True


def _is_from_a_custom_kernel(error):
    files = []
    trace = error.__traceback__
    while trace is not None:
        files.append(trace.tb_frame.f_code.co_filename)
        trace = trace.tb_next
    return any(file.endswith(("samples.py", "ops.py")) for file in files)


def run(count, seed, folder):
    """Tries `count` files, and counts what became of them."""
    path, originals, tally = Path(folder, "graph.opreg"), [], Counter()
    for graph, make in seeds():
        graph.save(path)
        originals.append((path.read_bytes(), make))
        assert use(opreg.Graph.load(path), make, path)
    for case in range(seed, seed + count):
        rng = random.Random(case)
        data, make = rng.choice(originals)
        path.write_bytes(damage(rng, data))
        try:
            with warnings.catch_warnings(action="ignore"):
                tally[try_file(path, make)] += 1
        except Exception as error:
            error.add_note(f"run again with --seed {case} --count 1")
            raise
    return tally


def try_file(path, make):
    try:
        graph = load_in_bounds(path)
    except opreg.GraphFileError as error:
        assert str(path) in str(error) and len(str(error)) < 5000
        return "refused"
    return "ran" if use(graph, make, path) else "loaded but raised"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=random.randrange(2**32))
    options = parser.parse_args()
    print(f"seed {options.seed}:", end=" ", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        tally = run(options.count, options.seed, folder)
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(tally.items())))


if __name__ == "__main__":
    sys.exit(main())
