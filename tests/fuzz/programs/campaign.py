"""Tries many programs, and keeps the counts."""

import collections
from dataclasses import dataclass, field

from tests.fuzz.programs.checking import check
from tests.fuzz.programs.generator import FEATURES, generate
from tests.fuzz.programs.shrinking import script, shrink

MAX_REFUSED = 0.02
MIN_SHARE = 0.02  # Of the programs, for each feature.
_MAX_SHRUNK = 10


@dataclass
class Tally:
    name: str
    kinds: collections.Counter = field(default_factory=collections.Counter)
    features: collections.Counter = field(default_factory=collections.Counter)
    causes: collections.Counter = field(default_factory=collections.Counter)
    failures: list[str] = field(default_factory=list)  # One small script for each cause.

    @property
    def count(self):
        return self.kinds.total()

    @property
    def refused(self):
        return self.kinds["refused"] / self.count

    def rare_features(self):
        return [name for name in FEATURES if self.features[name] < MIN_SHARE * self.count]

    @property
    def passed(self):
        return not self.failures and self.refused <= MAX_REFUSED

    def add(self, program, judge):
        verdict = judge(program)
        assert verdict.kind != "invalid", f"NumPy rejects the program of seed {program.seed}"
        self.kinds[verdict.kind] += 1
        self.features.update(program.features)
        if verdict.kind == "right":
            return
        self.causes[verdict[:2]] += 1
        if verdict.failed and self.causes[verdict[:2]] == 1 and len(self.failures) < _MAX_SHRUNK:
            small = shrink(program, judge)
            title = f"# {self.name}, seed {program.seed}: {verdict.cause}"
            self.failures.append(f"{title}\n{script(small)}\n\n{judge(small).detail}\n")

    def __str__(self):
        counts = ", ".join(f"{self.kinds[kind]} {kind}" for kind in ("wrong", "crashed", "refused"))
        lines = [f"{self.name}: {self.count} programs, {counts} ({self.refused:.2%})"]
        lines += [f"  {n:5} {kind}: {cause}" for (kind, cause), n in self.causes.most_common()]
        return "\n".join(lines + self.failures)


def campaign(runner, seeds, judge=check, **options):
    """The tally of `judge(program, runner)` over the seeds. `options` go to `generate`."""
    tally = Tally(runner.name)
    for seed in seeds:
        tally.add(generate(seed, without=runner.without, **options), lambda p: judge(p, runner))
    return tally
