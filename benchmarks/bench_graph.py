"""Capture and replay of 1,000 elementwise ops, beside JAX, PyTorch and plain NumPy."""

import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import torch
from harness import Report, best_times, show_time
from torch.fx.experimental.proxy_tensor import make_fx

import opreg

OPS = 1000


def program(lib, ops=OPS):
    """A new function each time, so that no tracer can answer from a cache."""

    def fn(x, y):
        for _ in range(ops // 5):
            x = lib.tanh(x * y + 0.5) - lib.abs(x)
        return x

    return fn


def least(cases, rounds):
    """As `best_times`, for work too long to repeat, and with the garbage collector on."""
    best = dict.fromkeys(cases, float("inf"))
    for _ in range(rounds):
        for name, run in cases.items():
            start = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def capture_and_run(x, dynamic):
    # The first run is timed too, since it is what plans and assembles the graph.
    opreg.capture(program(np), dynamic=dynamic)(x, x)(x, x)


def trace_with_torch(x, mode):
    make_fx(torch.func.functionalize(program(torch)), tracing_mode=mode)(x, x.clone())


def time_capture(report, x):
    jx, tx = jnp.asarray(x), torch.from_numpy(x)
    quick = {
        "opreg": lambda: capture_and_run(x, False),
        "opreg, symbolic": lambda: capture_and_run(x, True),
        "jax.make_jaxpr": lambda: jax.make_jaxpr(program(jnp))(jx, jx),
    }
    slow = {
        "make_fx, fake": lambda: trace_with_torch(tx, "fake"),
        "make_fx, symbolic": lambda: trace_with_torch(tx, "symbolic"),
    }
    times = least(quick, 15) | least(slow, 3)
    report.section("Capture, for each op")
    report.times({name: seconds / OPS for name, seconds in times.items()})
    report.at_least("jax.make_jaxpr / opreg", times["jax.make_jaxpr"] / times["opreg"], 3)
    report.at_least("make_fx / opreg", times["make_fx, fake"] / times["opreg"], 30)
    ratio = times["make_fx, symbolic"] / times["opreg, symbolic"]
    report.at_least("make_fx / opreg, symbolic", ratio, 30)


def peak_of(run):
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def time_replay(report, small, large):
    fn = program(np)
    graph = opreg.capture(fn, dynamic=True)(small, small)
    times = best_times({"numpy": lambda: fn(small, small), "opreg": lambda: graph(small, small)})
    report.section("Replay on float32[8, 16]")
    report.times(times)
    report.at_most("small arrays: opreg / numpy", times["opreg"] / times["numpy"], 1)
    cases = {"numpy": lambda: fn(large, large), "opreg": lambda: graph(large, large)}
    times = least(cases, 5)
    report.section("Replay on arrays of 4 MB")
    for name, run in cases.items():
        report.row(name, show_time(times[name]), f"peak {peak_of(run) / 2**20:.1f} MB")
    report.at_most("large arrays: opreg / numpy", times["opreg"] / times["numpy"], 1)
    # In whole arrays: the run's table of slots is no array memory.
    peaks = {name: peak_of(run) // large.nbytes for name, run in cases.items()}
    report.at_most("peak memory: opreg / numpy", peaks["opreg"] / peaks["numpy"], 1)


def time_entry(report, x):
    def fn(x, y):
        return x * y + x

    calls = {"numpy": fn, "graph": opreg.capture(fn)(x, x), "compile": opreg.compile(fn)}
    cases = {name: f"{name}(x, x)" for name in calls} | {"graph, on Tensors": "graph(t, t)"}
    report.section("One call of a function of two ops")
    report.times(best_times(cases, calls | {"x": x, "t": opreg.tensor(x)}))


def reader_of(count):
    """A function of two ops that reads this many globals and attributes, half of each."""
    scope = {f"g{i}": float(i) for i in range(count // 2)}
    scope["cfg"] = type("Config", (), {})()
    vars(scope["cfg"]).update({f"a{i}": float(i) for i in range(count // 2)})
    names = [name for i in range(count // 2) for name in (f"g{i}", f"cfg.a{i}")]
    return eval(f"lambda x, y: x * y + x if [{', '.join(names)}] != 0 else x", scope)


def time_guards(report, x):
    calls = {f"reads_{count}": opreg.compile(reader_of(count)) for count in (0, 20)}
    times = best_times({name: f"{name}(x, x)" for name in calls}, calls | {"x": x})
    report.section("Guards on Python state, in a compiled function of two ops")
    report.times({"reads none": times["reads_0"], "reads 20": times["reads_20"]})
    more = times["reads_20"] - times["reads_0"]
    report.at_most("20 globals and attributes / 1 us", more / 1e-6, 1)


def main():
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    small, large = (rng.random(shape, np.float32) for shape in ((8, 16), (1024, 1024)))
    report = Report("Graphs of 1,000 elementwise ops")
    time_capture(report, small)
    time_replay(report, small, large)
    time_entry(report, small)
    time_guards(report, small)
    report.finish()


if __name__ == "__main__":
    main()
