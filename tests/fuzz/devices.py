"""The random programs on devices: `python -m tests.fuzz.devices [count]`.

A program's buffers are uploaded whole, and its arguments are views that are taken on the device.
Its custom ops fall back to the CPU, and no other op may.
"""

import dataclasses
import functools
import itertools
import re
import sys
import types
import warnings
from contextlib import contextmanager

import numpy as np

import opreg
import opreg.numpy as xp
from opreg._core.memory.views import is_writeable
from opreg._core.schema_info import info_of
from tests.backends.cupy_stand_in import as_cupy
from tests.backends.devices import Pure, Thrifty, installed
from tests.fuzz.programs import Runner, Tally, campaign, check, gradients, oracle
from tests.fuzz.programs.checking import Verdict, Wrong, _compare_lists, compare_arrays, judged
from tests.fuzz.programs.custom_ops import OPS
from tests.fuzz.programs.program import evaluate

WAYS = {
    "eager": lambda fn, examples: fn,
    "graph": lambda fn, examples: opreg.capture(fn)(*examples),
    "functionalize": lambda fn, examples: opreg.functionalize(fn),
}
# The one refusal that a device without views is allowed beyond those of the CPU.
_OVERLAP = "is written and overlaps"


@dataclasses.dataclass(frozen=True)
class OnDevice:
    device: str
    way: str
    without = frozenset({"graph inside a graph"})  # Those are captured beforehand, on the CPU.

    @property
    def name(self):
        return f"{self.way} on {self.device}"

    def names(self):
        factories = ("arange", "asarray", "empty", "full", "zeros")
        placed = {n: functools.partial(getattr(xp, n), device=self.device) for n in factories}
        return {
            "xp": types.SimpleNamespace(**placed, as_strided=xp.as_strided),
            "ops": OPS,
            "captured": lambda fn: lambda *args: opreg.capture(fn)(*args)(*args),
        }

    def prepare(self, program, buffers):
        """The program's function with all its arrays on the device, and its arguments."""
        constants = tuple(
            (name, "xp" + text.removeprefix("np")) for name, text in program.constants
        )
        body = tuple(re.sub(r"\b(c\d+) = np\.", r"\1 = xp.", line) for line in program.body)
        moved = dataclasses.replace(program, constants=constants, body=body)
        fn = moved.function(buffers, self.names())
        given = evaluate([text for _, text in program.arguments], buffers)
        return WAYS[self.way](fn, given), given


def check_on_device(program, runner):
    def trial():
        if (wanted := oracle.expected(program, program.data(1))) is None:
            return False
        buffers = [opreg.tensor(data, device=runner.device) for data in program.data(1)]
        found = oracle.observe(*runner.prepare(program, buffers), buffers)
        compare_arrays("outputs", wanted.outputs, [x.numpy() for x in found.outputs])
        compare_arrays("input buffers", wanted.buffers, [x.numpy() for x in buffers])
        compare_arrays("effects", *([data for _, data in o.effects] for o in (wanted, found)))
        _compare_lists("layouts seen by kernels", _layouts(wanted), _layouts(found))
        _compare_lists("aliasing", _sharing(wanted), _sharing(found))
        flags = [x.flags.writeable for x in wanted.outputs]
        _compare_lists("writeable flags", flags, list(map(is_writeable, found.outputs)))
        _only_custom_ops_fell_back(runner)

    return _excusing_overlap(program, judged(trial))


def check_gradient_on_device(program, runner):
    def gradient(data):
        leaves = [opreg.tensor(x, device=runner.device, requires_grad=True) for x in data]
        work = [leaf * 1 for leaf in leaves]
        run, given = runner.prepare(program, work)
        loss = gradients.loss_of(oracle.observe(run, given, work).outputs + work)
        found = opreg.grad(loss + sum(0 * leaf.sum() for leaf in leaves), leaves)
        _only_custom_ops_fell_back(runner)
        return [loss, *found]

    return _excusing_overlap(program, judged(lambda: gradients._trial(program, gradient)))


def _layouts(outcome):
    """The kernels of view ops do not run on a device."""
    views = {name for name, op in vars(OPS).items() if info_of(op).has_views}
    return [(name, strides) for name, strides, _ in outcome.calls if name not in views]


def _is_scalar(x):
    return isinstance(x, np.generic) or getattr(x, "_scalar", False)


def _sharing(outcome):
    arrays = [x for x in outcome.buffers + outcome.outputs if not _is_scalar(x)]
    pairs = itertools.combinations(arrays, 2)
    return [bool(a.size and b.size) and np.shares_memory(a, b) for a, b in pairs]


def _only_custom_ops_fell_back(runner):
    fallbacks = opreg.get_backend(runner.device).fallbacks
    if built_in := [name for name in fallbacks if not name.startswith("fuzz::")]:
        raise Wrong("a built-in op fell back", str(built_in))


def _excusing_overlap(program, verdict):
    if verdict.kind != "refused" or _OVERLAP not in verdict.detail:
        return verdict
    overlaps = any(pairs for _, _, pairs in oracle.expected(program, program.data(1)).calls)
    if overlaps or "overlaps itself" in verdict.detail:
        return Verdict("allowed", "written arguments overlap")
    return verdict


def compiled_for(device):
    """NumPy arrays in and out. What reaches a kernel has crossed, and may lie otherwise."""
    return Runner(
        f"compile for {device}",
        lambda fn, examples: opreg.compile(fn, device=device),
        without=frozenset({"layout-sensitive kernel"}),
        layouts=False,
    )


@contextmanager
def devices():
    """The devices "pure" and "thrifty", and "cuda" on the stand-in."""
    with (
        installed(Pure(), cpu_fallback=True),
        installed(Thrifty(), cpu_fallback=True),
        as_cupy(),
        warnings.catch_warnings(),
    ):
        opreg.get_backend("cuda").cpu_fallback = True
        warnings.filterwarnings("ignore", "fuzz::.* runs on the CPU")
        yield


def campaigns(device, way, seeds):
    """The tallies for values and for gradients."""
    if way == "compile":
        runner, judges = compiled_for(device), (check, gradients.check_gradient)
    else:
        runner, judges = OnDevice(device, way), (check_on_device, check_gradient_on_device)
    return [
        campaign(runner, seeds, judges[0]),
        campaign(runner, seeds[: len(seeds) // 2], judges[1], smooth=True),
    ]


def main(count=1000, *only):
    """`only` are names such as "pure-graph". The limit on refusals is for all programs together."""
    total = Tally("all")
    runs = itertools.product(("pure", "thrifty", "cuda"), (*WAYS, "compile"))
    with devices():
        for i, (device, way) in enumerate(runs):
            if not only or f"{device}-{way}" in only:
                for tally in campaigns(device, way, range(i * int(count), (i + 1) * int(count))):
                    print(tally, flush=True)
                    total.kinds += tally.kinds
    print(total)
    return total.passed and not total.kinds["wrong"] + total.kinds["crashed"]


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
