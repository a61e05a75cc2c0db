"""Eager arithmetic on small Tensors, beside PyTorch's eager ops and plain NumPy."""

import re

import numpy as np
import torch
from harness import Report, best_times

import opreg

NAMES = re.compile(r"\b([xy])\b")
STATEMENTS = (
    "x + y",
    "x * y",
    "x / y",
    "x * 2.0",
    "-x",
    "x ** 2",
    "x < y",
    "x.__iadd__(y)",
    "lib.exp(x)",
    "lib.maximum(x, y)",
    "lib.tanh(x * y + 1.0) - x",
)


def main():
    torch.set_num_threads(1)
    data = np.random.default_rng(0).uniform(1, 2, (8, 16)).astype(np.float32)
    makers = {"numpy": np.array, "opreg": opreg.tensor, "torch": torch.tensor}
    namespace = {"numpy": np, "opreg": opreg.numpy, "torch": torch}
    report = Report("Eager arithmetic on float32[8, 16]")
    for statement in STATEMENTS:
        cases = {}
        for name, make in makers.items():
            namespace |= {f"{name}_x": make(data), f"{name}_y": make(data)}
            cases[name] = NAMES.sub(rf"{name}_\1", statement).replace("lib.", f"{name}.")
        times = best_times(cases, namespace, rounds=40)
        report.section(statement)
        report.times(times)
        report.at_most(f"{statement}: opreg / torch", times["opreg"] / times["torch"], 1)
    report.finish()


if __name__ == "__main__":
    main()
