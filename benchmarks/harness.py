"""What the benchmarks share: side-by-side timing, and a table of ratios against targets.

times = best_times({"numpy": "f(x)", "opreg": "op(x)"}, globals())
report = Report("One call")
report.times(times)
report.at_most("opreg / numpy", times["opreg"] / times["numpy"], 2)
report.finish()
"""

import os
import platform
import sys
import timeit
from collections.abc import Callable, Mapping
from pathlib import Path


def best_times(
    cases: Mapping[str, str | Callable[[], object]],
    namespace: dict[str, object] | None = None,
    *,
    rounds: int = 100,
    slice_seconds: float = 0.002,
) -> dict[str, float]:
    """The seconds that one run of each case takes: the least over many short, interleaved rounds.

    Noise only adds time, and taking turns gives each case the same machine. A case is a function,
    or a statement that runs in `namespace`, which saves the cost of a call.
    """
    timers = {name: timeit.Timer(case, globals=namespace) for name, case in cases.items()}
    numbers = {name: _runs_in(timer, slice_seconds) for name, timer in timers.items()}
    best = dict.fromkeys(timers, float("inf"))
    for _ in range(rounds):
        for name, timer in timers.items():
            best[name] = min(best[name], timer.timeit(numbers[name]) / numbers[name])
    return best


def _runs_in(timer: timeit.Timer, seconds: float) -> int:
    timer.timeit(1)  # The first run may import or compile.
    number = 1
    while min(timer.repeat(2, number)) < seconds:
        number *= 2
    return number


def show_time(seconds: float) -> str:
    for unit, scale in (("ns", 1e9), ("us", 1e6), ("ms", 1e3)):
        if (value := seconds * scale) < 10_000:
            return f"{value:,.{0 if value >= 100 or unit == 'ns' else 1}f} {unit}"
    return f"{seconds:,.1f} s"


def _machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    processor = names[0] if names else platform.machine()
    return f"{processor}, {os.cpu_count()} cores, Python {platform.python_version()}"


class Report:
    """Prints rows as they come. `finish` exits with status 1 if a target was missed."""

    def __init__(self, title: str) -> None:
        self.missed: list[str] = []
        print(f"\n{title} ({_machine()})")

    def section(self, title: str) -> None:
        print(f"\n{title}")

    def row(self, label: str, value: str, remark: str = "") -> None:
        print(f"  {label:<48}{value:>12}   {remark}".rstrip(), flush=True)

    def times(self, times: Mapping[str, float]) -> None:
        for label, seconds in times.items():
            self.row(label, show_time(seconds))

    def at_least(self, label: str, ratio: float, target: float) -> None:
        self._judge(label, ratio, f"at least {target:g}", ratio >= target)

    def at_most(self, label: str, ratio: float, target: float) -> None:
        self._judge(label, ratio, f"at most {target:g}", ratio <= target)

    def _judge(self, label: str, ratio: float, target: str, met: bool) -> None:
        self.row(label, f"{ratio:,.2f} x", f"{'ok' if met else 'MISSED'} ({target})")
        if not met:
            self.missed.append(label)

    def finish(self) -> None:
        if self.missed:
            sys.exit(f"\nMissed: {'; '.join(self.missed)}")
