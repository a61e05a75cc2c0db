"""The list of functions in docs/numpy.md, made from the table's rows.

`python -m tests.numpy.listing` writes it into the page.
"""

import sys
from collections import defaultdict
from pathlib import Path
from types import ModuleType

import opreg.numpy as xp
from opreg.numpy._protocols import FUNCTIONS
from tests.numpy.compare import case
from tests.numpy.table import all_rows

PAGE = Path(__file__).parents[2] / "docs" / "numpy.md"
START, END = "<!-- python -m tests.numpy.listing -->\n", "<!-- end of the listing -->\n"
TITLES = {
    "_diagonals": "diagonals and triangles",
    "_elementwise": "other elementwise",
    "_floats": "ufuncs on floats",
    "_arithmetic": "ufuncs of arithmetic",
    "_logic": "ufuncs of logic and bits",
    "_nans": "ignoring NaN",
    "_numerics": "sampled functions",
    "_samples": "covariances and histograms",
    "_transcendental": "ufuncs of analysis",
    "_ufuncs": "ufuncs' other names",
}


class Recorder:
    """Stands for a namespace, and notes the names that a row takes from it."""

    def __init__(self, module, seen, prefix=""):
        self._module, self._seen, self._prefix = module, seen, prefix

    def __getattr__(self, name):
        value = getattr(self._module, name)
        if isinstance(value, ModuleType):
            return Recorder(value, self._seen, f"{name}.")
        self._seen.add(self._prefix + name)
        return value


def rows_by_function():
    rows = defaultdict(list)
    for row in all_rows():
        seen = set()
        with case(row.id):
            row.fn(Recorder(xp, seen), *map(xp.asarray, row.inputs()))
        for name in seen:
            rows[name].append(row)
    return rows


def groups():
    """The public functions, by the module that defines them."""
    found = {}
    for path, module in sorted(sys.modules.items()):
        package, _, name = path.rpartition(".")
        if package == "opreg.numpy" and name.startswith("_"):
            names = [each for each in getattr(module, "__all__", ()) if hasattr(xp, each)]
            found[TITLES.get(name, name[1:].replace("_", " "))] = names
    for name in ("fft", "linalg"):
        found[name] = [f"{name}.{each}" for each in getattr(xp, name).__all__]
    return {title: names for title, names in sorted(found.items()) if names}


def marked(name, rows):
    """The name, with what holds in each row that calls it."""
    marks = {"¹": all(row.opaque for row in rows), "²": all(row.pins for row in rows)}
    return f"`{name}`" + "".join(mark for mark, holds in marks.items() if rows and holds)


def listing():
    rows = rows_by_function()
    lines, listed = ["| group | functions |", "| --- | --- |"], set()
    for title, names in groups().items():
        fresh = sorted(set(names) - listed)
        lines.append(f"| {title} | {', '.join(marked(name, rows[name]) for name in fresh)} |")
        listed.update(names)
    dotted = (f if isinstance(f, str) else f"{f.__module__}.{f.__name__}" for f in FUNCTIONS)
    others = sorted({name.removeprefix("numpy.") for name in dotted} - listed)
    lines.append(f"| only as `np.<name>` | {', '.join(f'`{name}`' for name in others)} |")
    return "\n".join(lines) + "\n"


def current_page():
    before, _, rest = PAGE.read_text().partition(START)
    return before + START + listing() + END + rest.partition(END)[2]


if __name__ == "__main__":
    PAGE.write_text(current_page())
