"""The recapture limit: when `compile` falls back to eager Python, and when it tries again."""

from __future__ import annotations

from typing import NamedTuple

from opreg._pystate.guards import Guard, Guards

_BUDGET = 16
# What one capture in vain costs, by its reason.
FILL, STALE, CHANGE, OBSTACLE = 1, 2, 4, _BUDGET


class Obstacle(NamedTuple):
    """Why a graph would not do what the function does, though the function itself may run."""

    problem: str  # Follows "the function".
    cure: str
    cost: int = OBSTACLE


class Budget:
    """What `compile` may spend on captures in vain. A graph that is used again renews it."""

    def __init__(self) -> None:
        self._spent = 0
        self.is_retrying = False  # The next capture is free, whatever has changed.
        self._guards = Guards()  # On what the last capture read and left alone.
        self._changed: Guard | None = None  # A guard of those that has failed, with the new value.
        self._calls, self._patience = 0, 2

    @property
    def is_spent(self) -> bool:
        return self._spent >= _BUDGET

    def spend(self, cost: int, guards: Guards) -> None:
        self._spent += cost
        self._guards, self._changed, self.is_retrying = guards, None, False

    def renew(self) -> None:
        self._spent, self.is_retrying = 0, False

    def allows_capture(self) -> bool:
        """Once spent, only after a setting has changed and stayed so, as `training` does.

        The wait doubles each time, so that no pattern of changes costs many captures.
        """
        if not self.is_spent:
            self.is_retrying = False
            return True
        if self._changed is None or not self._changed.holds():
            failed = self._guards.failure()
            self._changed, self._calls = failed and failed.renewed(), 0
        self._calls += self._changed is not None
        if self._calls <= self._patience:
            return False
        self._spent, self._patience, self.is_retrying = _BUDGET - 1, 2 * self._patience, True
        return True
