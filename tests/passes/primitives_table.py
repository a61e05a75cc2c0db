"""The table in docs/lowering.md. `python -m tests.passes.primitives_table` writes it."""

from pathlib import Path

import opreg

PAGE = Path(__file__).parents[2] / "docs" / "lowering.md"
START = "<!-- python -m tests.passes.primitives_table -->\n"


def row(op):
    arguments = ", ".join(argument.name for argument in op.schema.arguments)
    meaning = " ".join(op.__doc__.split()).replace("|", "\\|")
    return f"| `{op.__name__}({arguments})` | {meaning} |\n"


def page():
    rows = "".join(map(row, opreg.primitives()))
    before = PAGE.read_text().partition(START)[0]
    return f"{before}{START}\n| `prim::` | meaning |\n| --- | --- |\n{rows}"


if __name__ == "__main__":
    PAGE.write_text(page())
