"""Where NumPy's factories are the tracing ones: in one call of the user's code, and in no kernel.

While any scope is open, the `numpy` module has a class whose properties ask for the current one.
Its `__dict__` never changes.
"""

from __future__ import annotations

import os
import threading
from types import FrameType
from typing import Any

import numpy as np

from opreg._C import kernels_running
from opreg._context import context
from opreg._core.abstract_eval import AbstractEval
from opreg._core.interpreter import Tracer
from opreg._core.stack import current_tracer

MODULE_CLASS = type(np)

_open: set[Scope] = set()
_lock = threading.RLock()


class Scope:
    made_symbolic = False

    def __init__(self, tracer: Tracer | None, pins_sizes: bool = False) -> None:
        self.tracer = tracer
        self.is_abstract = isinstance(tracer, AbstractEval)
        self.pins_sizes = pins_sizes or tracer is None or tracer.pins_sizes
        self.kernels = kernels_running()
        self.thread = threading.get_ident()
        self.arrays: dict[int, Any] = {}  # A weak reference to each that it has opened, by id.

    def open(self, module_class: type) -> None:
        with _lock:
            _open.add(self)
            np.__class__ = module_class

    def close(self) -> None:
        with _lock:
            _open.discard(self)
            if not _open:
                np.__class__ = MODULE_CLASS


def current_scope() -> Scope | None:
    """None in a kernel, and under a tracer that began inside the scope."""
    scope: Scope | None = context.get().user_scope
    if scope not in _open or scope is None or scope.tracer is not current_tracer():
        return None
    is_in_kernel = scope.thread == threading.get_ident() and kernels_running() > scope.kernels
    return None if is_in_kernel else scope


def scope_of(frame: FrameType | None) -> Scope | None:
    """The current scope, unless `frame` runs for an import that began inside it."""
    scope = current_scope()
    while scope is not None and frame is not None and frame.f_code.co_name != "_run_in":
        if frame.f_code.co_name == "_find_and_load":
            return None
        frame = frame.f_back
    return scope


def _forget_other_threads() -> None:
    global _lock
    _lock = threading.RLock()
    for scope in [scope for scope in _open if scope.thread != threading.get_ident()]:
        _open.remove(scope)
    if not _open:
        np.__class__ = MODULE_CLASS


os.register_at_fork(after_in_child=_forget_other_threads)
