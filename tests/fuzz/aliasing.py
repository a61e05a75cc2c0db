"""Random programs against NumPy: `python -m tests.fuzz.aliasing` is the long run."""

import argparse
import sys

from tests.fuzz.programs import FEATURES, GRAPH, RUNNERS, campaign
from tests.fuzz.programs.memory import check_memory


def seeds_asked_for(description, count):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--count", type=int, default=count, help="how many programs")
    parser.add_argument("--seed", type=int, default=0, help="that of the first program")
    options = parser.parse_args()
    return range(options.seed, options.seed + options.count)


def report(title, tally):
    print(f"{title}{tally}", flush=True)
    return tally.passed


def main():
    seeds = seeds_asked_for(__doc__, 20_000)
    tally = campaign(GRAPH, seeds)
    for feature in FEATURES:
        print(f"{tally.features[feature] / tally.count:6.1%} {feature}")
    if rare := tally.rare_features():
        print(f"Too rare: {', '.join(rare)}")
    passed = [report("", tally), not rare]
    # The other ways share most of their code with that one, so each takes a tenth of the programs.
    for i, runner in enumerate(RUNNERS):
        if runner is not GRAPH:
            passed.append(report("", campaign(runner, seeds[i % 10 :: 10] or seeds)))
    passed.append(report("peak memory, ", campaign(GRAPH, seeds[::5], check_memory, large=True)))
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
