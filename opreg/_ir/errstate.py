"""`np.errstate` in a graph.

A node holds the error modes that the function itself had set at the call, and takes the others from
whoever runs the graph. To tell the two apart, tracing starts with every mode at "log" and a logger
of ours: whatever is no longer "log" was set by the function, even to what the caller had.
"""

from __future__ import annotations

import contextvars
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._context import context
from opreg._core.describe import user_line
from opreg._core.stack import setting
from opreg._errors import CaptureError, FloatError
from opreg._ir.nodes import Errstate, Node
from opreg._ops.basics import SETERR

KINDS = ("divide", "over", "under", "invalid")
MODES = ("ignore", "warn", "raise", "print")
_WARNED = (("divide", "warn"), ("over", "warn"), ("invalid", "warn"))  # By default.

# NumPy keeps its modes in a context variable, which is twenty times as quick to read as `geterr`.
_probe = contextvars.Context()
_probe.run(np.seterr, all="ignore")
(_numpy_state,) = _probe


class _CallersModes:
    """Treats an error of bare arrays during the tracing as the caller's modes would have."""

    def __init__(self) -> None:
        self.modes: Any = np.geterr()
        self.callback: Any = np.geterrcall()
        self.filters = warnings.filters

    def has_error_filter(self) -> bool:
        """Whether a `catch_warnings` inside the traced code makes NumPy's warnings exceptions."""
        first = next((f for f in warnings.filters if issubclass(RuntimeWarning, f[2])), None)
        if first is None or any(first is each for each in self.filters):
            return False
        return first[0] == "error"

    def write(self, text: str) -> None:
        message = text.removeprefix("Warning: ").rstrip()
        at = next(i for i, kind in enumerate(KINDS) if message.startswith(kind))
        match self.modes[KINDS[at]]:
            case "raise":
                raise FloatingPointError(message)
            case "warn":
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            case "print":
                sys.stderr.write(text)
            case "log":
                self.callback.write(text)
            case "call":
                self.callback(message.partition(" encountered")[0], 1 << at)


def tracing_errstate(start: Errstate = ()) -> setting:
    """Around traced code, which begins with the modes `start`.

    A Ctrl-C can come between `np.errstate` and its clean-up, so this sets NumPy's variable itself.
    """
    modes: Any = dict.fromkeys(KINDS, "log") | dict(start)
    caller, scratch = _CallersModes(), contextvars.copy_context()
    scratch.run(np.errstate(call=caller, **modes).__enter__)
    traced = context.get()._replace(caller_errstate=caller)
    return setting(_numpy_state, scratch[_numpy_state], context, traced)


def record_seterr(nodes: list[Node], start: Errstate = ()) -> None:
    """At the end of traced code: the modes that it leaves set go into `nodes`."""
    if (left := current_errstate()) != start:
        nodes.append(Node(SETERR, list(map(dict(left).get, KINDS)), (), user_line()))


def current_errstate() -> Errstate:
    """The modes that the traced code has set."""
    caller = context.get().caller_errstate
    if caller is None:
        return ()
    own = _modes_in(_numpy_state.get())
    if warnings.filters is not caller.filters and caller.has_error_filter():
        modes = nested(_WARNED, own)
        return tuple((kind, "raise" if mode == "warn" else mode) for kind, mode in modes)
    return own


@functools.lru_cache(maxsize=8)
def _modes_in(state: object) -> Errstate:
    modes: Any = np.geterr()
    inherited = "log" if isinstance(np.geterrcall(), _CallersModes) else None
    own = tuple((kind, modes[kind]) for kind in KINDS if modes[kind] != inherited)
    if any(mode not in MODES for _, mode in own):
        raise CaptureError(
            f"the call at {user_line()} is under an np.errstate with a callback, which a graph "
            "cannot hold. Put that np.errstate around the call of the graph."
        )
    return own


def nested(outer: Errstate, inner: Errstate) -> Errstate:
    modes = dict(outer + inner)
    return tuple((kind, modes[kind]) for kind in KINDS if kind in modes)


def under_errstate(node: Node, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, to be called with the modes of `node`."""
    if not node.errstate:
        return fn
    run: Any = np.errstate(**dict[str, Any](node.errstate))(lambda *args, **out: fn(*args, **out))

    def step(*args: Any, **out: Any) -> Any:
        try:
            return run(*args, **out)
        except FloatingPointError as error:
            if isinstance(error, FloatError) or not node.op.original._builtin:
                raise
            raise FloatError(
                f"{error} at {node.source}, under np.errstate. A graph keeps no `except` of its "
                "function: catch this around the call, or use np.where and np.isfinite inside."
            ) from None

    return step
