"""Holds the gradient of a smooth program against finite differences on plain NumPy.

The loss weighs each output and the final contents of each buffer, so every write counts.
"""

import numpy as np

import opreg
from tests.fuzz.programs import oracle
from tests.fuzz.programs.checking import Wrong, judged
from tests.fuzz.programs.kernels import JOURNAL
from tests.fuzz.programs.runners import GRAPH, opreg_names

_STEPS = (1e-6, 2e-8)  # The second is for when the first takes an element across a mask's edge.


def check_gradient(program, runner=GRAPH):
    """Differentiates through what the runner makes of the program."""

    def gradient(data):
        leaves = [runner.hold(buffer) for buffer in data]

        def prepare(fn, work):
            return runner.prepare(fn, program.given([buffer.detach() for buffer in work]))

        return _loss_and_gradients(program, opreg_names(program), leaves, prepare)

    return judged(lambda: _trial(program, gradient))


def check_joint_gradient(program, runner=GRAPH):
    """Gives the runner one function that computes both the loss and its gradient."""

    def gradient(data):
        names = opreg_names(program)

        def joint(*buffers):
            leaves = [opreg.numpy.asarray(buffer).detach() for buffer in buffers]
            return _loss_and_gradients(program, names, leaves, lambda fn, work: fn)

        run = runner.prepare(joint, program.data(0))
        JOURNAL.clear()
        return run(*data)

    return judged(lambda: _trial(program, gradient))


def _loss_and_gradients(program, names, leaves, prepare):
    for leaf in leaves:
        leaf.requires_grad = True
    work = [leaf * 1 for leaf in leaves]  # A leaf may not be written.
    run = prepare(program.function(work, names), work)
    JOURNAL.clear()
    loss = loss_of([*run(*program.given(work)), *work])
    return [loss, *opreg.grad(loss + sum(0 * leaf.sum() for leaf in leaves), leaves)]


def loss_of(arrays):
    total = 0
    for i, x in enumerate(arrays):
        weights = np.cos(np.arange(int(x.size)) + i).reshape([int(size) for size in x.shape])
        if isinstance(x, opreg.Tensor):
            weights = opreg.numpy.asarray(weights, device=x.device)
        total = total + (x * weights).sum()
    return total


def _trial(program, gradient):
    found = []

    def derivative(data, direction):
        found[:] = found or [*map(_as_numpy, gradient(data)), len(JOURNAL.effects)]
        loss, *gradients, effects = found
        return (
            loss,
            np.concatenate([g * d for g, d in zip(gradients, direction, strict=True)]),
            effects,
        )

    return check_slopes(program, derivative)


def check_slopes(program, derivative):
    """`derivative(data, direction)` gives the loss, the terms of its slope, and its effects."""

    def loss_at(buffers):
        outcome = oracle.expected(program, buffers)
        return outcome and (loss_of(outcome.outputs + outcome.buffers), len(outcome.effects))

    if (wanted := loss_at(program.data(1))) is None:
        return False

    def slope(direction, step):
        ends = [
            loss_at([x + shift * d for x, d in zip(program.data(1), direction, strict=True)])[0]
            for shift in (step, -step)
        ]
        return (ends[0] - ends[1]) / (2 * step)

    for direction in (program.data(2), program.data(3)):
        loss, terms, effects = derivative(program.data(1), direction)
        if effects != wanted[1]:
            raise Wrong("the effects differ in number")
        if not np.isclose(loss, wanted[0], rtol=1e-9, atol=1e-9):
            raise Wrong("the losses differ", f"NumPy: {wanted[0]}\nopreg: {loss}")
        tolerance = 1e-6 * (np.abs(terms).sum() + abs(loss) + 1)
        if not any(abs(terms.sum() - slope(direction, step)) <= tolerance for step in _STEPS):
            detail = f"differences: {slope(direction, _STEPS[0])}\nopreg: {terms.sum()}"
            raise Wrong("the gradients differ", detail)


def _as_numpy(x):
    return x.detach().numpy() if isinstance(x, opreg.Tensor) else x
