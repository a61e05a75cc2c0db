"""Deciding: turning a term into a Python value, under a guard in the current ShapeEnv."""

from __future__ import annotations

import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

from opreg._context import context

from .._errors import CaptureError
from .facts import Facts
from .nodes import Node, Symbol, Term, kind_of
from .operators import build, negate, substitute
from .printing import show
from .programs import example_of

if TYPE_CHECKING:
    from .env import ShapeEnv

_NO_FACTS = Facts(cache_limit=20_000)  # it lives as long as the process


def current_facts() -> Facts:
    env = context.get().shape_env
    return _NO_FACTS if env is None else env.facts


def user_location() -> str:
    """The file and line of the nearest frame outside opreg and NumPy."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("opreg", "numpy"):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown place"


def oldest_first(node: Node) -> list[Symbol]:
    return sorted(node.symbols, key=lambda symbol: symbol.serial)


def _outlived(symbol: Symbol, env: ShapeEnv | None) -> bool:
    if symbol.owner is None or (env is not None and env.has_input(symbol)):
        return False
    owner = symbol.owner()
    return owner is None or bool(owner.closed)


def refuse_leaks(node: Node, env: ShapeEnv | None) -> None:
    for symbol in oldest_first(node):
        if _outlived(symbol, env):
            raise _leaked(symbol)


def without_old_keys(term: Term, env: ShapeEnv | None) -> Term:
    """A key that a cache kept from an ended capture is the number that it hashed as.

    Otherwise one capture of a function under `lru_cache` would break its later calls.
    """
    symbols = term.symbols if isinstance(term, Node) else ()
    old = [s for s in symbols if s.hashed and s.example is not None and _outlived(s, env)]
    return substitute(term, {symbol: symbol.example for symbol in old}) if old else term


def _leaked(symbol: Symbol) -> CaptureError:
    return CaptureError(
        f"The symbolic value {symbol.name}, from {symbol.origin}, was used after its capture "
        "ended. Return it from the captured function instead of storing it."
    )


def _undecidable(node: Node) -> CaptureError:
    symbol = next(symbol for symbol in oldest_first(node) if symbol.example is None)
    reason = "depends on data" if symbol.from_data else "has no example value"
    if node.kind == "bool":
        need = f"Cannot tell whether {show(node)}"
        cure = "If it always holds, or never, say so first with opreg.require; else use np.where."
    else:
        need = f"Cannot turn {show(node)} into a Python number"
        cure = (
            "Keep it symbolic (x.shape[0] for len(x), and no text made from it), or fix its value "
            "with opreg.require."
        )
    return CaptureError(f"{need}: {symbol.name}, from {symbol.origin}, {reason}. {cure}")


def batch_of(node: Node, env: ShapeEnv | None) -> Any:
    """The innermost batch among whose elements `node` varies, or None.

    That has `expect` and `decide`, which apply to each element. A capture inside a `vmap` takes
    such a symbol as an input like any other.
    """
    batches = [s.batch for s in node.symbols if s.batch and not (env and env.has_input(s))]
    return max(batches, key=lambda batch: batch.serial) if batches else None


def decide(term: Term) -> Any:
    """The Python value of a term, under a guard unless the facts imply it."""
    env = context.get().shape_env
    term = without_old_keys(term, env)
    if env is None and isinstance(term, Node):
        # A thread that the captured function started has no context, yet needs its guard.
        owners = [symbol.owner() for symbol in oldest_first(term) if symbol.owner is not None]
        env = next((owner for owner in reversed(owners) if owner and not owner.closed), None)
    node = (_NO_FACTS if env is None else env.facts).simplify(term)
    if not isinstance(node, Node):
        return node
    refuse_leaks(node, env)
    if (batch := batch_of(node, env)) is not None:
        return batch.decide(node)
    value = example_of(node)
    if value is None:
        raise _undecidable(node)
    if env is None or env.closed:
        raise _leaked(oldest_first(node)[0])
    if kind_of(node) == "bool":
        env.record_guard(node if value else negate(node))
    else:
        env.record_guard(build("identical", node, value))
    return value
