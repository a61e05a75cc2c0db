"""Makes a failing program small, and prints it as a script."""

import re
from dataclasses import replace


def shrink(program, judge):
    """A program for which `judge` gives the same verdict, and from which nothing more can go."""
    verdict = judge(program)[:2]
    while True:
        smaller = next((p for p in _smaller(program) if _fails_alike(p, judge, verdict)), None)
        if smaller is None:
            return program
        program = smaller


def _fails_alike(program, judge, verdict):
    try:
        compile(program.source(), "<program>", "exec")
    except SyntaxError:
        return False
    return judge(program)[:2] == verdict


def _without(items, start, stop=None):
    return items[:start] + items[start + 1 if stop is None else stop :]


def _smaller(program):
    body = program.body
    defined = [name for line in body for name in re.findall(r"^(v\d+) = ", line)]
    for i in reversed(range(len(program.outputs))):
        yield replace(program, outputs=_without(program.outputs, i))
    for i in reversed(range(len(body))):
        yield replace(program, body=_without(body, i, _end_of_block(body, i)))
    for i, line in enumerate(body):
        # A line goes, and one of its operands stands in for its result.
        if match := re.fullmatch(r"\s*(v\d+) = (.*)", line):
            for operand in dict.fromkeys(re.findall(r"\b[vxp]\d+\b", match[2])):
                yield _renamed(replace(program, body=_without(body, i)), match[1], operand)
        # An earlier value shows the fault, so that the lines after it can go.
        if line.split(" = ")[0] in defined and i + 1 < len(body):
            yield replace(program, body=body[: i + 1], outputs=(line.split(" = ")[0],))
    for i in range(len(program.arguments)):
        arguments, rearranged = _without(program.arguments, i), _without(program.rearranged, i)
        yield replace(program, arguments=arguments, rearranged=rearranged)
    for name in ("held", "constants"):
        for i in range(len(getattr(program, name))):
            yield replace(program, **{name: _without(getattr(program, name), i)})
    if program.rearranged:
        yield replace(program, rearranged=())


def _end_of_block(body, start):
    depth = len(body[start]) - len(body[start].lstrip())
    later = (i for i in range(start + 1, len(body)) if body[i][depth : depth + 1] != " ")
    return next(later, len(body))


def _renamed(program, old, new):
    def rename(texts):
        return tuple(re.sub(rf"\b{old}\b", new, text) for text in texts)

    return replace(program, body=rename(program.body), outputs=rename(program.outputs))


def script(program):
    """Runs from the repository's root. It prints the graph and its results."""
    dtypes = [f"np.arange({size}, dtype=np.{dtype})" for dtype, size in program.buffers]
    lines = [
        "import numpy as np",
        "import opreg",
        "import opreg.numpy as xp",
        "from tests.fuzz.programs.custom_ops import OPS as ops",
        "captured = prepared = lambda fn: lambda *args: opreg.capture(fn)(*args)(*args)",
        *(f"b{i} = {text}" for i, text in enumerate(dtypes)),
        *(f"{name} = xp.asarray({text})" for name, text in program.held),
        program.source(),
        f"args = [{', '.join(text for _, text in program.arguments)}]",
        "graph = opreg.capture(program)(*args)",
    ]
    if program.rearranged:
        lines.append(f"args = [{', '.join(program.rearranged)}]")
    return "\n".join([*lines, "print(graph, graph(*args))"])
