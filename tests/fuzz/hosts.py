"""The random programs as PyTorch's and JAX's own ops.

    python -m tests.fuzz.hosts [count] [first seed] [xla, wrap, module or inductor ...]

Each kind imports only its own host. Where a program costs a compile or several, it gets fewer.
"""

import sys

from tests.fuzz import devices
from tests.fuzz.programs import campaign


def on_xla(seeds):
    runner = devices.compiled_for("xla")
    yield campaign(runner, seeds)
    yield campaign(runner, _part(seeds, 10), devices.gradients.check_gradient, smooth=True)


def through_wrap(seeds):
    from tests.jax import runners

    yield campaign(runners.through_wrap(), seeds[::2])
    yield campaign(runners.through_wrap(dynamic=True), seeds[1::2])
    yield campaign(runners.through_wrap(jit=False), _part(seeds, 10))


def as_modules(seeds):
    from tests.torch import module_programs as modules

    for runner in modules.RUNNERS:
        yield campaign(runner, seeds)
    yield campaign(modules.NO_PARAMETERS, seeds, modules.check_sharing)
    yield campaign(modules.NO_PARAMETERS, seeds, modules.gradient_check(), smooth=True)


def under_inductor(seeds):
    import torch

    from tests.torch import module_programs as modules

    def compiled(module):
        torch.compiler.reset()
        return torch.compile(module)

    yield campaign(modules.runner("to_module, compiled", compiled), _part(seeds, 20))


def _part(seeds, divisor):
    return seeds[: max(len(seeds) // divisor, 1)]


KINDS = {"xla": on_xla, "wrap": through_wrap, "module": as_modules, "inductor": under_inductor}


def main(count=400, first=0, *only):
    seeds, passed = range(int(first), int(first) + int(count)), True
    for kind in only or KINDS:
        for tally in KINDS[kind](seeds):
            print(tally, flush=True)
            passed &= tally.passed
    return passed


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
