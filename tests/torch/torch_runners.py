"""The ways to run a function of torch tensors."""

import torch

import opreg.torch  # noqa: F401
from tests.bridges.ops import map_arrays


class Wrapper(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


def export(fn, args, **options):
    if "dynamic_shapes" in options:
        options["dynamic_shapes"] = (options["dynamic_shapes"],)
    return torch.export.export(Wrapper(fn), tuple(args), **options)


def compiled(fn, backend="aot_eager", **options):
    return torch.compile(fn, backend=backend, fullgraph=True, **options)


def _exported(strict, decompose=False):
    def prepare(fn):
        def run(*args):
            examples = map_arrays(lambda x: x.detach().clone(), args)
            program = export(fn, examples, strict=strict)
            return (program.run_decompositions() if decompose else program).module()(*args)

        return run

    return prepare


RUNNERS = {
    "eager": lambda fn: fn,
    "aot_eager": compiled,
    "inductor": lambda fn: compiled(fn, "inductor"),
    "export": _exported(strict=False),
    "strict export": _exported(strict=True),
    "decomposed export": _exported(strict=False, decompose=True),
}


def calls_in(program):
    """The targets of a program's nodes, but for bookkeeping of sizes."""
    nodes = [node for node in program.graph.nodes if node.op == "call_function"]
    names = [str(node.target) for node in nodes]
    return [n for n in names if not any(w in n for w in ("built-in", "sym_", "_assert"))]
