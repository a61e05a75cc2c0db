"""Holds `vmap` of a program against a loop on plain NumPy, and derivatives against its slope."""

from functools import partial
from unittest import mock

import numpy as np

import opreg
from tests.fuzz.programs import oracle
from tests.fuzz.programs.checking import Wrong, as_numpy, compare_arrays, judged
from tests.fuzz.programs.gradients import check_slopes, loss_of
from tests.fuzz.programs.kernels import JOURNAL
from tests.fuzz.programs.runners import opreg_names

RUNS = (1, 2, 3)


def of_buffers(program):
    """The program as a function of its flat buffers, of which all else is a view."""
    names = opreg_names(program)
    return lambda *buffers: program.function(buffers, names)(*program.given(buffers))


def stacked_data(program):
    return [np.stack(column) for column in zip(*map(program.data, RUNS), strict=True)]


def check_vmap(program, runner):
    """Maps the buffers, so that the function takes all its views itself."""
    return judged(lambda: _against_a_loop(program, runner, of_buffers(program), list))


def check_vmap_of_arguments(program, runner):
    """Maps the arguments, which may overlap."""

    def arguments(buffers):
        first, second = (program.given([buffer[i] for buffer in buffers]) for i in (0, 1))
        made = {
            id(a): _batch_of(a, b, buffers, at)
            for at, (a, b) in enumerate(zip(first, second, strict=True))
        }
        return [made[id(a)] for a in first]

    def _batch_of(a, b, buffers, at):
        if not isinstance(a, np.ndarray) or not any(np.may_share_memory(a, x) for x in buffers):
            return np.stack([program.given([x[i] for x in buffers])[at] for i in range(len(RUNS))])
        step = oracle.addresses(b)[0] - oracle.addresses(a)[0]
        shape, strides = (len(RUNS), *a.shape), (step, *a.strides)
        return np.lib.stride_tricks.as_strided(a, shape, strides, writeable=a.flags.writeable)

    examples = program.given(program.data(0))

    def as_in_a_loop(x, example):
        """An element of a vector is a 0-d array, which neither a scalar nor a Python number is."""
        if isinstance(example, np.generic):
            return x[()]
        return x.item() if isinstance(example, (int, float)) else x

    def on_elements(fn, *xs):
        return fn(*map(as_in_a_loop, xs, examples))

    def trial():
        fn = program.function(program.data(0), opreg_names(program))
        return _against_a_loop(program, runner, partial(on_elements, fn), arguments)

    return judged(trial)


def _as_element(position, batch):
    return mock.patch.multiple(JOURNAL, position=position, batch=batch, sees_gaps=False)


def _expected_at(program, position):
    with _as_element(position, len(RUNS)):
        return oracle.expected(program, program.data(RUNS[position]))


def _against_a_loop(program, runner, fn, arguments):
    wanted = [_expected_at(program, position) for position in range(len(RUNS))]
    if None in wanted:
        return False
    run = runner.prepare(opreg.vmap(fn), arguments(stacked_data(program)))
    buffers = stacked_data(program)
    with _as_element(0, 1):
        found = oracle.observe(run, arguments(buffers), buffers)
    for i, each in enumerate(wanted):
        compare_arrays("outputs", each.outputs, [as_numpy(x)[i] for x in found.outputs])
        compare_arrays("input buffers", each.buffers, [x[i] for x in buffers])
        # An effect happens for each element in turn, before the next does for any.
        effects = found.effects[i :: len(RUNS)]
        compare_arrays("effects", *([data for _, data in e] for e in (each.effects, effects)))


def _loss(program):
    fn = of_buffers(program)

    def loss(*buffers):
        work = [buffer * 1 for buffer in buffers]
        return loss_of([*fn(*work), *work])

    return loss


def _check(program, runner, slope, calls=1):
    """`slope(loss, data, direction)` gives the loss and its slope, with `calls` runs of it."""

    def derivative(data, direction):
        loss, count = _loss(program), len(data)

        def joint(*arrays):
            return slope(loss, arrays[:count], arrays[count:])

        run = runner.prepare(joint, [*program.data(0), *direction])
        JOURNAL.clear()
        with _as_element(0, 1):
            value, found = map(as_numpy, run(*data, *direction))
        if len(JOURNAL.effects) % calls:
            raise Wrong("the effects differ in number")
        return value, np.asarray(found), len(JOURNAL.effects) // calls

    with _as_element(calls - 1, calls):
        return judged(lambda: check_slopes(program, derivative))


def _by_vjp(loss, data, direction):
    value, pullback = opreg.vjp(loss, *data)
    return value, sum((g * d).sum() for g, d in zip(pullback(1.0), direction, strict=True))


def _around_vmap(slope):
    def mapped(loss, data, direction):
        def second(*buffers):
            return opreg.vmap(loss)(*(np.stack([x * 0.5, x]) for x in buffers))[1]

        return slope(second, data, direction)

    return mapped


def _inside_vmap(slope):
    def mapped(loss, data, direction):
        batches = [[np.stack([x * 0.5, x]) for x in each] for each in (data, direction)]
        return [x[1] for x in opreg.vmap(lambda xs, ds: slope(loss, xs, ds))(*batches)]

    return mapped


def judge_of(slope, calls=1):
    return lambda program, runner: _check(program, runner, slope, calls)


check_jvp, check_vjp = judge_of(opreg.jvp), judge_of(_by_vjp)
check_jvp_of_vmap = judge_of(_around_vmap(opreg.jvp), 2)
check_vjp_of_vmap = judge_of(_around_vmap(_by_vjp), 2)
check_vmap_of_jvp = judge_of(_inside_vmap(opreg.jvp), 2)
check_vmap_of_vjp = judge_of(_inside_vmap(_by_vjp), 2)
