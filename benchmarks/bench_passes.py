"""Each pass on a graph of 10,000 nodes and on one of 100,000: time and memory for one node."""

import gc
import time
import tracemalloc

import numpy as np
from harness import Report, show_time

import opreg


def chain(nodes):
    def fn(x):
        for _ in range(nodes // 5):
            y = np.sin(x)
            x = (y * np.sin(x))[::-1] + y
        return x

    return opreg.capture(fn)(opreg.abstract(("n", 16), float))


class Counted:
    def __init__(self):
        self.calls = opreg.tensor(0)

    def __call__(self, x, y):
        self.calls[...] += 1
        return x * y


def cosines(node, read):
    return np.cos(*read(node.args)) if node.op.name == "opreg::sin" else None


def no_slices(node):
    return node.op.name.startswith("prim::") and node.op.name != "prim::slice"


PASSES = {
    "decompose": opreg.decompose,
    "decompose for a target": lambda graph: opreg.decompose(graph, to=no_slices),
    "rewrite, with state": lambda graph: opreg.rewrite(graph, np.multiply, Counted),
    "replace_nodes": lambda graph: opreg.replace_nodes(graph, cosines),
    "remove_dead_code": opreg.remove_dead_code,
    "merge_repeats": opreg.merge_repeats,
    "verify": opreg.Graph.verify,
}


def seconds(apply, graph, rounds):
    best = float("inf")
    for _ in range(rounds):
        fresh = opreg.remove_dead_code(graph)  # It has no index of users yet.
        gc.collect()
        start = time.process_time()
        apply(fresh)
        best = min(best, time.process_time() - start)
    return best / len(graph.nodes)


def peak(apply, graph):
    fresh = opreg.remove_dead_code(graph)
    tracemalloc.start()
    apply(fresh)
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most / len(graph.nodes)


def main():
    report, small, large = Report("Passes"), chain(10_000), chain(100_000)
    for name, apply in PASSES.items():
        report.section(name)
        times = seconds(apply, small, 3), seconds(apply, large, 1)
        report.row("for one node of 10,000", show_time(times[0]))
        report.at_most("time for one node, 100,000 / 10,000", times[1] / times[0], 4 / 3)
        report.at_most("memory for one node", peak(apply, large) / peak(apply, small), 4 / 3)
    report.finish()


if __name__ == "__main__":
    main()
