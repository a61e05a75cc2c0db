"""Holds a runner against the oracle."""

import re
import traceback
from typing import Literal, NamedTuple

import numpy as np

import opreg
from tests.fuzz.programs import oracle
from tests.fuzz.programs.runners import GRAPH, opreg_names

# Any other error on a program that NumPy runs is a crash, though it be one of opreg's.
REFUSALS = (
    *(opreg.CaptureError, opreg.GuardError, opreg.GradientError),
    *(opreg.UnsupportedError, opreg.MissingKernelError, opreg.RequirementError),
)
_CURE = re.compile(
    r"(?:[.:;] |, or )(?:Take|Use|Pass|Make|Wrap|Write|Return|Give|Register|Capture|Add|Call) ",
    re.IGNORECASE,
)


class Verdict(NamedTuple):
    kind: Literal["right", "refused", "wrong", "crashed", "invalid", "copies"]
    cause: str = ""  # Free of names and sizes, so that like verdicts can be counted together.
    detail: str = ""

    @property
    def failed(self):
        return self.kind in ("wrong", "crashed")


class Wrong(Exception):
    """Its arguments are the cause and the detail."""


def judged(trial):
    """The verdict on a function that returns False for an invalid program, or raises."""
    try:
        with np.errstate(all="ignore"):
            return Verdict("invalid" if trial() is False else "right")
    except Wrong as error:
        return Verdict("wrong", *error.args)
    except REFUSALS as error:
        cure = _CURE.search(str(error))
        if cure is None or cure.start() < 20:
            return Verdict("wrong", "a refusal lacks a cause or a cure", traceback.format_exc())
        return Verdict("refused", _general(error), traceback.format_exc())
    except Exception as error:
        return Verdict("crashed", _general(error), traceback.format_exc())


def _general(error):
    text = re.sub(r"\S*(?:::|\d)\S*(?: \d\S*)*( cpu)?", "_", str(error).partition("\n")[0])
    return f"{type(error).__name__}: {text[:160]}"


def check(program, runner=GRAPH):
    """Runs it twice with different data, and once more on arguments that lie otherwise."""
    return judged(lambda: _trial(program, runner))


def _trial(program, runner):
    wanted = [oracle.expected(program, program.data(run)) for run in (1, 2)]
    if None in wanted:
        return False
    examples = program.data(0)
    fn = program.function(examples, opreg_names(program), runner.hold)
    run = runner.prepare(fn, program.given(examples))
    compare_arrays("examples", program.data(0), examples)
    first = _observe(program, run, examples, 1)
    _compare(wanted[0], first, runner)
    # A graph that kept one of these, to use or to return again, now shows it.
    own = [x for x in first.outputs if _is_own(x, first, fn)]
    for array in own:
        if array.flags.writeable:
            array[...] = 77
    second = _observe(program, run, examples, 2)
    _compare(wanted[1], second, runner)
    if any(np.shares_memory(x, y) for x in own for y in second.outputs):
        raise Wrong("two runs share memory")
    if runner.guards and program.rearranged:
        _try_guards(program, runner, run, examples)


def _is_own(array, outcome, fn):
    """Whether an output is neither a view of an input, nor a constant of the program."""
    constants = [x for x in fn.__globals__.values() if isinstance(x, np.ndarray)]
    others = outcome.buffers + constants
    return isinstance(array, np.ndarray) and not any(np.may_share_memory(array, x) for x in others)


def _try_guards(program, runner, run, examples):
    wanted = oracle.expected(program, program.data(3), rearranged=True)
    if wanted is None:
        return
    buffers = _buffers(program, examples, 3)
    try:
        found = oracle.observe(run, program.given(buffers, rearranged=True), buffers)
    except opreg.RequirementError:  # It is raised in mid-run.
        return
    except REFUSALS:
        compare_arrays("buffers after a failed guard", program.data(3), buffers)
        return
    found.outputs = [as_numpy(x) for x in found.outputs]
    try:
        _compare(wanted, found, runner)
    except Wrong as error:
        raise Wrong(f"on other arguments, {error.args[0]}", *error.args[1:]) from None


def _buffers(program, examples, run):
    buffers = program.data(run)
    for i in program.held_buffers():
        examples[i][...] = buffers[i]
        buffers[i] = examples[i]
    return buffers


def _observe(program, run, examples, number):
    buffers = _buffers(program, examples, number)
    outcome = oracle.observe(run, program.given(buffers), buffers)
    outcome.outputs = [as_numpy(x) for x in outcome.outputs]
    return outcome


def as_numpy(x):
    if not isinstance(x, opreg.Tensor):
        return x
    return x.numpy()[()] if x._scalar else x.numpy()


def _compare(wanted, found, runner):
    compare_arrays("outputs", wanted.outputs, found.outputs)
    compare_arrays("input buffers", wanted.buffers, found.buffers)
    _compare_lists("effects", *([name for name, _ in o.effects] for o in (wanted, found)))
    compare_arrays("effects", *([data for _, data in o.effects] for o in (wanted, found)))
    if runner.aliasing:
        _compare_lists("kinds of outputs", *(list(map(type, o.outputs)) for o in (wanted, found)))
        if not np.array_equal(oracle.sharing(wanted), oracle.sharing(found)):
            raise Wrong("outputs share other memory")
        flags = ([x.flags.writeable for x in o.outputs] for o in (wanted, found))
        _compare_lists("writeable flags", *flags)
    if runner.layouts:
        _compare_lists("layouts seen by kernels", wanted.calls, found.calls)


def _compare_lists(what, wanted, found):
    if wanted != found:
        raise Wrong(f"{what} differ", f"NumPy: {wanted}\nopreg: {found}")


def compare_arrays(what, wanted, found):
    _compare_lists(
        f"types of {what}", *([(x.dtype, x.shape) for x in xs] for xs in (wanted, found))
    )
    for i, (a, b) in enumerate(zip(wanted, found, strict=True)):
        if a.tobytes() == b.tobytes():
            continue
        if a.dtype.kind != "f" or not np.allclose(a, b, rtol=1e-5, atol=0, equal_nan=True):
            raise Wrong(f"{what} differ", f"number {i}\nNumPy: {a!r}\nopreg: {b!r}")
