"""Ctrl-C at any point of a `with` ends it."""

import contextlib

import numpy as np
import pytest

import opreg
import opreg.numpy as xp
from opreg._backends.events import Event, report
from opreg._core import CPU, stack
from tests.core.interrupts import interrupted

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
X = xp.ones(2)


class Overriding(opreg.Mode):
    def __enter__(self):
        super().__enter__()
        return len("a call after the mode is in force")

    def __exit__(self, *exception):
        len("a call before it ends")
        super().__exit__(*exception)


def at_each_point(work):
    at = 1
    while (error := interrupted(work, at)) is not None:
        yield error
        at += 1
    assert at > 5


@pytest.mark.parametrize("make", [opreg.profile, opreg.checked, Overriding, opreg.no_grad])
def test_a_block_leaves_no_state(make):
    def work():
        with make(), make():
            np.exp(X)

    for error in at_each_point(work):
        assert (stack.context.get().stack, stack.grad_enabled.get()) == (None, True), error


def test_a_profile_stops_recording():
    profile = opreg.profile()

    def work():
        with profile:
            np.exp(X)

    for error in at_each_point(work):
        before = profile.rows
        np.exp(X)
        report(Event("upload", CPU))
        assert (profile.rows, profile.transfers) == (before, []), error


def test_a_library_is_closed():
    def work():
        with opreg.Library("interrupted") as library:
            entered.append(library)

    entered = []
    for _ in at_each_point(work):
        assert all("closed" in repr(library) for library in entered)


def test_a_mode_that_is_entered_by_hand_stays_until_it_exits():
    profile = opreg.profile()
    assert hasattr(profile, "__exit__")
    with contextlib.ExitStack() as stack:
        stack.enter_context(profile)
        np.exp(X)
    profile.__enter__()
    np.exp(X)
    profile.__exit__(None, None, None)
    np.exp(X)
    assert [row.calls for row in profile.rows] == [2]
