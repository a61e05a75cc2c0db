"""The random programs on the xla backend: `python -m tests.fuzz.xla [count] [first seed]`."""

import sys

from tests.fuzz import devices


def campaigns(seeds):
    """The tallies for values and for gradients. A backward compiles each op, so it gets fewer."""
    runner = devices.compiled_for("xla")
    return [
        devices.campaign(runner, seeds),
        devices.campaign(
            runner, seeds[: len(seeds) // 10], devices.gradients.check_gradient, smooth=True
        ),
    ]


def main(count=2000, first=0):
    tallies = campaigns(range(int(first), int(first) + int(count)))
    print(*tallies, sep="\n")
    return all(tally.passed for tally in tallies)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
