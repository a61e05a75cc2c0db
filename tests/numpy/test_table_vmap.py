"""`vmap` of every row against a loop over NumPy."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from opreg._transforms.vmap.batch import Batch
from tests.numpy.compare import (
    accepted_dtypes,
    assert_same,
    bare,
    case,
    each_row,
    is_array,
    leaves,
    run_numpy,
)
from tests.numpy.table import FEW, SIZES

pytestmark = pytest.mark.slow

COUNT = 3
PAGE = (Path(__file__).parents[2] / "docs" / "transforms.md").read_text(encoding="utf-8")
LOOPED = set(re.findall(r"`(\w+::\w+)`", PAGE.partition("<!-- looped -->")[2].split("\n\n")[0]))


@pytest.fixture(autouse=True)
def _only_listed_ops_loop(monkeypatch):
    looped, fall_back = set(), Batch.fall_back

    def noted(batch, op, values, device):
        if not batch._is_ragged(values):
            looped.add(op.original.name)
        return fall_back(batch, op, values, device)

    monkeypatch.setattr(Batch, "fall_back", noted)
    yield
    assert looped <= LOOPED


def elements(row, mapped, **options):
    """The arguments of each element. Those that are not `mapped` are the first element's."""
    each = [
        dataclasses.replace(row, name=row.name + "'" * i).inputs(**options) for i in range(COUNT)
    ]
    return [[own[k] if k in mapped else each[0][k].copy() for k in range(len(own))] for own in each]


def can_stack(columns):
    shapes = [{x.shape for x in column if is_array(x)} for column in columns]
    return all(len(each) <= 1 for each in shapes)


def padded(results):
    """The first elements and the sizes of each array, which stack whatever its shape is."""
    arrays = [x for x in results if is_array(x) or isinstance(x, opreg.Tensor)]
    firsts = [np.concatenate([x.ravel(), np.zeros(200, x.dtype)])[:200] for x in arrays]
    return firsts + [size for x in arrays for size in x.shape]


def check(row, mapped, axis=0, transform=lambda fn: fn, **options):
    """Each argument is copied inside, since a row may write one that all elements share."""
    runs = [run_numpy(row, arrays) for arrays in elements(row, mapped, **options)]
    columns = zip(*elements(row, mapped, **options), strict=True)
    given = [np.stack(xs, axis) if k in mapped else xs[0] for k, xs in enumerate(columns)]

    def fn(*xs):
        own = [xp.asarray(x, copy=True) for x in xs]
        return [*leaves(row.fn(xp, *own)), *own]

    def run(fn):
        in_axes = [axis if k in mapped else None for k in range(len(given))]
        return transform(opreg.vmap(fn, in_axes))(*given)

    if errors := [each.caught_by for each in runs if each.error is not None]:
        with pytest.raises((opreg.OpregError, *errors[0])):
            run(fn)
        return
    wanted = [[*leaves(each.result), *each.inputs] for each in runs]
    if not row.traced:  # Its Python reads the data, so the elements may go different ways.
        try:
            got = run(fn)
        except (opreg.ConversionError, opreg.UnsupportedError):
            return
    elif can_stack(zip(*wanted, strict=True)):
        got = run(fn)
    else:
        with pytest.raises((opreg.UnsupportedError, opreg.RequirementError)):
            run(fn)
        got, wanted = run(lambda *xs: padded(fn(*xs))), map(padded, wanted)
    for mine, column in zip(got, zip(*wanted, strict=True), strict=True):
        if column[0] is None or isinstance(column[0], (str, np.dtype, type)):
            assert mine == column[0]
        elif is_array(column[0]):
            assert_same(row, bare(mine), np.stack(column), loosen=4)
        else:
            np.testing.assert_array_equal(bare(mine), column)


@each_row(lambda row: row.args)
def test_vmap_equals_a_loop(row):
    everything = range(len(row.args))
    for dtype in {row.main_dtype, *accepted_dtypes(row, FEW[:2])}:
        with case(f"all mapped, in {dtype}"):
            check(row, everything, dtype=dtype)
    with case("mapped along the last axis"):
        check(row, everything, -1)
    for k in everything if len(row.args) > 1 else ():
        with case(f"only argument {k} is mapped"):
            check(row, [k])
    for sizes in SIZES[2:4]:
        with case(sizes):
            check(row, everything, sizes=sizes)
    if row.any_rank:
        with case("0-d"):
            check(row, everything, zero_d=True)
    if row.special:
        with case("special values"):
            check(row, everything, special=True)


@each_row(lambda row: row.args and row.traced)
def test_a_captured_vmap_equals_a_loop(row):
    def captured(fn):
        return lambda *xs: opreg.capture(fn)(*xs)(*xs)

    with case("captured"):
        check(row, range(len(row.args)), transform=captured)
