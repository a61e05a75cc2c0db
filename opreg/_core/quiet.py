"""Ignores warnings while opreg tries a kernel on inputs of its own."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

_lock = threading.RLock()
_inside: set[object] = set()
_filters = ExitStack()


@contextmanager
def quiet() -> Iterator[None]:
    """Threads share one `catch_warnings`: two that interleave would ignore warnings for good."""
    token = object()
    try:
        with _lock:
            if not _inside:
                _filters.enter_context(warnings.catch_warnings(action="ignore"))
            _inside.add(token)
        with np.errstate(all="ignore"):
            yield
    finally:
        with _lock:
            _inside.discard(token)
            if not _inside:
                _filters.close()
