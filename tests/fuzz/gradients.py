"""Random programs against finite differences: `python -m tests.fuzz.gradients` is the long run."""

import sys

from tests.fuzz.aliasing import report, seeds_asked_for
from tests.fuzz.programs import GRAPH, campaign
from tests.fuzz.programs.gradients import check_gradient, check_joint_gradient
from tests.fuzz.programs.runners import DYNAMIC, EAGER, FUNCTIONALIZE, RECAPTURED

WAYS = {
    "eagerly": (EAGER, check_gradient),
    "through a graph": (GRAPH, check_gradient),
    "as a joint graph": (GRAPH, check_joint_gradient),
    "through functionalize": (FUNCTIONALIZE, check_gradient),
    "through a graph captured again": (RECAPTURED, check_gradient),
    "as a dynamic joint graph": (DYNAMIC, check_joint_gradient),
}
# The first three are the ways that most programs take.
SHARES = (3, 3, 3, 1, 1, 1)


def main():
    seeds, passed, done = seeds_asked_for(__doc__, 20_000), [], 0
    for (title, (runner, judge)), share in zip(WAYS.items(), SHARES, strict=True):
        start, stop = (len(seeds) * n // sum(SHARES) for n in (done, done + share))
        tally = campaign(runner, seeds[start:stop] or seeds, judge, smooth=True)
        passed.append(report(f"{title}, ", tally))
        done += share
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
