"""One token of the distilgpt2 example: its graph beside the same code on plain NumPy."""

import sys
from pathlib import Path

import numpy as np
from harness import Report, best_times

sys.path.insert(0, str(Path(__file__).parents[1]))
from examples.gpt2.graphs import capture_step
from examples.gpt2.hub import load_model


def main():
    model = load_model()
    cache = model.new_cache(128, 1)
    graph = capture_step(model, cache)
    arguments = cache, np.array([42]), np.int64(64)
    cases = {"numpy": lambda: model.step(*arguments), "opreg": lambda: graph(*arguments)}
    times = best_times(cases, rounds=200)
    report = Report("One token of distilgpt2, at position 64")
    report.times(times)
    report.at_most("opreg / numpy", times["opreg"] / times["numpy"], 1)
    report.finish()


if __name__ == "__main__":
    main()
