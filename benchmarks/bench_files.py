"""Saving and loading graphs: growth from 10,000 to 100,000 nodes, and large weights."""

import gc
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from harness import Report, show_time

import opreg


def chain(nodes):
    def fn(x):
        for i in range(nodes // 4):
            x = np.sin(x + i)[::-1] * x
        return x

    return opreg.capture(fn)(opreg.abstract(("n", 16), float))


def seconds(work, rounds):
    best = float("inf")
    for _ in range(rounds):
        gc.collect()
        start = time.process_time()
        work()
        best = min(best, time.process_time() - start)
    return best


def peak(work):
    tracemalloc.start()
    work()
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most


def cost_per_node(nodes, path):
    graph = chain(nodes)
    works = {"save": partial(graph.save, path), "load": partial(opreg.Graph.load, path)}
    return {name: (seconds(work, 3) / nodes, peak(work) / nodes) for name, work in works.items()}


def main(folder):
    report, path = Report("Graph files"), Path(folder, "graph.opreg")
    small, large = cost_per_node(10_000, path), cost_per_node(100_000, path)
    for name, (time_each, memory_each) in large.items():
        report.row(f"{name}, a node of 100,000", show_time(time_each), f"{memory_each:.0f} bytes")
        report.at_most(f"{name} time a node, 100,000 / 10,000", time_each / small[name][0], 1.33)
        report.at_most(f"{name} memory a node, likewise", memory_each / small[name][1], 1.33)

    weight = opreg.tensor(np.ones(2**25, np.float32))
    graph = opreg.capture(lambda x: x * weight)(np.float32(1))
    report.at_most(
        "peak memory of save / 128 MB of weights", peak(lambda: graph.save(path)) / 2**27, 0.01
    )
    report.at_most(
        "peak memory of load / the same", peak(lambda: opreg.Graph.load(path)) / 2**27, 1.01
    )
    report.finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
