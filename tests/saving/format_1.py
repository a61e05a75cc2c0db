"""Writes the records of format 1: `python -m tests.saving.format_1`.

Once a release has written such files they are never written again. A later opreg must read them.
"""

from pathlib import Path

import opreg
import opreg._nn  # Its ops load on first use.
from opreg._core.registry import all_ops
from tests.saving import samples
from tests.serialize import format

GRAPH = Path(__file__).with_name("format_1.opreg")
DECOMPOSED = Path(__file__).with_name("format_1_decomposed.opreg")
SCHEMAS = Path(__file__).with_name("format_1_schemas.txt")


def built_in_schemas():
    ops = [op for op in all_ops() if op._builtin and op.name.startswith(("opreg::", "prim::"))]
    return sorted(f"{op.schema}{' effectful' * op.effectful}" for op in ops)


def main():
    here = str(Path(__file__).parent) + "/"
    graph = samples.tour_graph()
    for path, each in ((GRAPH, graph), (DECOMPOSED, opreg.decompose(graph))):
        each.save(path)
        # Source lines hold the place of the checkout.
        manifest, buffers = format.split(path.read_bytes(), parse=False)
        path.write_bytes(format.join(manifest.replace(here.encode(), b""), buffers))
    SCHEMAS.write_text("".join(f"{line}\n" for line in built_in_schemas()))


if __name__ == "__main__":
    main()
