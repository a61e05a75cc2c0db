"""The random programs, after each pass. `python -m tests.fuzz.passes [count]` is the long run."""

import sys

import numpy as np

import opreg
from tests.fuzz.programs import Runner, campaign, check
from tests.fuzz.programs.gradients import check_gradient, check_joint_gradient


def after(name, *passes, dynamic=False, without=frozenset()):
    def prepare(fn, examples):
        graph = opreg.capture(fn, dynamic=dynamic)(*examples)
        for apply in passes:
            graph = apply(graph)
            graph.verify()
        return graph

    return Runner(name, prepare, without=without, layouts=False)


def decomposed(graph):
    graph = opreg.decompose(graph)
    left = {node.op.original for node in graph.nodes} - set(opreg.primitives())
    assert not any("Composite" in op._impls for op in left), left
    return graph


def without_slices(graph):
    return opreg.decompose(
        graph, to=lambda node: node.op in PRIMITIVES and "slice" not in node.op.name
    )


def each_node_again(graph):
    return opreg.replace_nodes(
        graph, lambda node, read: node.op(*read(node.args), **read(node.kwargs))
    )


def sums_as_differences(graph):
    def difference(x, y):
        return x - -y if x.dtype == y.dtype == np.float64 else y + x

    return opreg.rewrite(graph, lambda x, y: x + y, difference)[0]


def captured_again(runner):
    def prepare(fn, examples):
        return opreg.capture(runner.prepare(fn, examples))(*examples)

    return Runner(f"{runner.name}, captured again", prepare, without=runner.without, layouts=False)


PRIMITIVES = set(opreg.primitives())
# No primitive gives a general strided view, and these kernels read their arguments' strides.
OTHER_STRIDES = frozenset({"layout-sensitive kernel"})
CLEANUP = (opreg.merge_repeats, opreg.remove_dead_code)
DECOMPOSED = after("decomposed", decomposed, without=OTHER_STRIDES)
RUNNERS = (
    DECOMPOSED,
    after("decomposed with symbolic sizes", decomposed, dynamic=True, without=OTHER_STRIDES),
    after("decomposed and cleaned up", decomposed, *CLEANUP, without=OTHER_STRIDES),
    after("decomposed for a target", without_slices, without=OTHER_STRIDES),
    captured_again(DECOMPOSED),
    after("without dead code", opreg.remove_dead_code),
    after("with symbolic sizes and repeats merged", opreg.merge_repeats, dynamic=True),
    after("with each node recorded again", each_node_again),
    after("rewritten", sums_as_differences),
)
TRIALS = {
    "values": {"judge": check},
    "gradients": {"judge": check_gradient, "smooth": True},
    "joint gradients": {"judge": check_joint_gradient, "smooth": True},
}

if __name__ == "__main__":
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 2000)
    passed = True
    for runner in RUNNERS:
        for name, options in TRIALS.items():
            tally = campaign(runner, seeds if name == "values" else seeds[::4], **options)
            print(f"{name}, {tally}", flush=True)
            passed = passed and tally.passed
    sys.exit(not passed)
