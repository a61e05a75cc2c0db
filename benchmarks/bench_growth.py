"""How time and memory for each unit of work grow when there is ten times as much of it."""

import gc
import itertools
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from harness import Report, show_time

import opreg

X = np.ones(4)
FOLDER = tempfile.TemporaryDirectory()
FILE = Path(FOLDER.name) / "graph"
namespaces = (f"growth{i}" for i in itertools.count())


@opreg.custom_op("growth::bump(Tensor(a!) x) -> ()")
def bump(x):
    x += 1


def chain(nodes):
    def fn(x, y):
        for _ in range(nodes // 4):
            x = np.tanh(x * y + x) - y
        return x

    return fn


def graph_of(nodes):
    return opreg.capture(chain(nodes))(X, X)


def on_graph(work):
    def prepare(nodes):
        graph = graph_of(nodes)
        return lambda: work(graph)

    return prepare


def prepare_load(nodes):
    graph_of(nodes).save(FILE)
    return lambda: opreg.Graph.load(FILE)


def prepare_views(count):
    def fn(buffer):
        views = [buffer[i] for i in range(count)]
        for view in views:
            bump(view)
        return views[0] + views[-1]

    buffer = np.zeros((count, 2))
    return lambda: opreg.capture(fn)(buffer)(buffer)


def prepare_backward(nodes):
    x = opreg.tensor(X, requires_grad=True)
    return lambda: chain(nodes)(x, x).sum().backward()


def prepare_registration(count):
    def register():
        with opreg.Library(next(namespaces)) as library:
            for i in range(count):
                library.define(f"op{i}(Tensor x) -> Tensor").impl("CPU")(np.negative)

    return register


def rewrite(graph):
    return opreg.rewrite(graph, lambda x, y: np.tanh(x) - y, lambda x, y: np.sin(x) + y)


def sines(node, read):
    return np.sin(*read(node.args)) if node.op.name == "opreg::tanh" else None


# For each kind of work: what gives the function to measure, and the smaller size.
WORK = {
    "capture": (lambda nodes: lambda: graph_of(nodes), 10_000),
    "plan and first run": (on_graph(lambda graph: graph(X, X)), 10_000),
    "decompose": (on_graph(opreg.decompose), 10_000),
    "rewrite": (on_graph(rewrite), 10_000),
    "replace_nodes": (on_graph(lambda graph: opreg.replace_nodes(graph, sines)), 10_000),
    "remove_dead_code": (on_graph(opreg.remove_dead_code), 10_000),
    "merge_repeats": (on_graph(opreg.merge_repeats), 10_000),
    "verify": (on_graph(lambda graph: graph.verify()), 10_000),
    "save": (on_graph(lambda graph: graph.save(FILE)), 10_000),
    "load": (prepare_load, 10_000),
    "writes through views": (prepare_views, 2_000),
    "backward": (prepare_backward, 10_000),
    "registration": (prepare_registration, 1_000),
}


def seconds(prepare, size):
    work = prepare(size)
    gc.collect()
    start = time.process_time()
    work()
    return (time.process_time() - start) / size


def peak(prepare, size):
    work = prepare(size)
    tracemalloc.start()
    work()
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most / size


def main():
    report = Report("Growth for each unit, at ten times the size")
    for name in sys.argv[1:] or WORK:
        prepare, size = WORK[name]
        rounds = [[seconds(prepare, n) for n in (size, 10 * size)] for _ in range(2)]
        small, large = map(min, zip(*rounds, strict=True))
        report.section(
            f"{name}: {show_time(small)} at {size:,}, {show_time(large)} at {10 * size:,}"
        )
        report.at_most(f"{name}: time", large / small, 1.33)
        report.at_most(f"{name}: memory", peak(prepare, 10 * size) / peak(prepare, size), 1.33)
    report.finish()


if __name__ == "__main__":
    main()
