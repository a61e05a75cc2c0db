"""Random programs under vmap, jvp and vjp: `python -m tests.fuzz.transforms` is the long run."""

import dataclasses
import sys

from tests.fuzz.aliasing import seeds_asked_for
from tests.fuzz.programs import GRAPH, Runner, campaign, transforms

MAX_REFUSED = 0.03
DIRECT = Runner("eagerly", lambda fn, examples: fn)
# All elements share a closed-over Tensor, so a program that writes one is refused by design.
NO_CLOSURE = dataclasses.replace(DIRECT, without=frozenset({"closed-over Tensor"}))

# Each is a runner, a judge, and whether its programs are smooth.
WAYS = {
    "vmap": (DIRECT, transforms.check_vmap, False),
    "vmap of the arguments": (NO_CLOSURE, transforms.check_vmap_of_arguments, False),
    "vmap in a graph": (GRAPH, transforms.check_vmap, False),
    "jvp": (DIRECT, transforms.check_jvp, True),
    "jvp in a graph": (GRAPH, transforms.check_jvp, True),
    "vjp": (DIRECT, transforms.check_vjp, True),
    "vjp in a graph": (GRAPH, transforms.check_vjp, True),
    "jvp of vmap": (DIRECT, transforms.check_jvp_of_vmap, True),
    "vjp of vmap": (DIRECT, transforms.check_vjp_of_vmap, True),
    "vmap of jvp": (DIRECT, transforms.check_vmap_of_jvp, True),
    "vmap of vjp": (DIRECT, transforms.check_vmap_of_vjp, True),
}


def tally_of(way, seeds):
    runner, judge, smooth = WAYS[way]
    return campaign(runner, seeds, judge, smooth=smooth)


def main():
    seeds, passed = seeds_asked_for(__doc__, 11_000), True
    for at, way in enumerate(WAYS):
        tally = tally_of(way, seeds[at :: len(WAYS)] or seeds)
        print(f"{way}, {tally}", flush=True)
        passed &= not tally.failures and tally.refused <= MAX_REFUSED
    return passed


if __name__ == "__main__":
    sys.exit(not main())
