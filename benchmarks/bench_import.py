"""`import opreg` beside `import numpy`, as whole processes with compiled bytecode."""

import compileall
import os
import subprocess
import sys

import numpy as np
from harness import Report, best_times

import opreg


def main():
    for package in (np, opreg):
        compileall.compile_dir(os.path.dirname(package.__file__), quiet=2)

    def importing(name):
        return lambda: subprocess.run([sys.executable, "-c", f"import {name}"], check=True)

    times = best_times({name: importing(name) for name in ("numpy", "opreg")}, rounds=20)
    report = Report("python -c 'import ...'")
    report.times(times)
    report.at_most("opreg / numpy", times["opreg"] / times["numpy"], 1.6)
    report.finish()


if __name__ == "__main__":
    main()
