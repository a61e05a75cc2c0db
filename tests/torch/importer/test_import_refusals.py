"""An imported graph raises where it could not give what the model gives."""

import numpy as np
import pytest
import torch

import opreg
from opreg.torch import from_exported
from tests.torch.importer.harness import export

pytestmark = pytest.mark.peer

DIVISIONS = [
    lambda x, y: x // y,
    lambda x, y: x % y,
    lambda x, y: 7 % y,
    lambda x, y: torch.fmod(x, y),
    lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    lambda x, y: x.clone().floor_divide_(y),
]


@pytest.mark.parametrize("fn", DIVISIONS)
def test_an_integer_division_by_zero_raises_as_in_pytorch(fn):
    x, y, zero = torch.tensor([7, -7]), torch.tensor([2, -3]), torch.tensor([2, 0])
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fn(x, zero)
    graph = from_exported(export(fn, x, y))
    for each in (graph, opreg.decompose(graph)):
        assert each(x.numpy(), y.numpy()).tolist() == fn(x, y).tolist()
        with pytest.raises(opreg.RequirementError):
            each(x.numpy(), zero.numpy())


def through_reshape(x):
    x.reshape(-1).add_(1)
    return x * 1


def through_contiguous(x):
    x.contiguous().add_(1)
    return x * 1


def through_a_temporary(x):
    y = x * 2
    flat = y.flatten()
    y.add_(1)
    return flat * 1


def unseen(x):
    return (x * 2).reshape(-1).add_(1)


def only_splits(x):
    x.reshape(2, 2, 2).add_(1)
    return x.to(torch.float32).add_(1)


LAYOUTS = {
    "C": lambda: torch.arange(8.0).reshape(2, 4),
    "F": lambda: torch.arange(8.0).reshape(4, 2).T,
    "gaps": lambda: torch.arange(10.0).reshape(2, 5)[:, :4],
}


@pytest.mark.parametrize("example", LAYOUTS)
@pytest.mark.parametrize(
    "fn", [through_reshape, through_contiguous, through_a_temporary, unseen, only_splits]
)
def test_a_layout_that_decides_where_a_write_shows_is_guarded(fn, example):
    program = export(fn, LAYOUTS[example]())
    graph = from_exported(program)
    # Export keeps no trace of a `contiguous` that had nothing to do.
    is_free = fn in (unseen, only_splits) or (fn, example) == (through_contiguous, "C")
    for layout, make in LAYOUTS.items():
        ours, theirs = make().numpy(), make()
        if layout != example and not is_free:
            with pytest.raises(opreg.GuardError):
                graph(ours)
        else:
            assert np.array_equal(graph(ours), program.module()(theirs))
            assert np.array_equal(ours, theirs)
