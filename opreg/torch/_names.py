"""Defines an op in PyTorch under its own name and schema, and takes it back."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import Any, Final

import torch

from opreg._core import Op, registry
from opreg._errors import UnknownOpError, UnsupportedError
from opreg._schema import Argument
from opreg.torch import _private

_RESERVED: Final = ("aten", "prim", "prims", "opreg")
# PyTorch knows an overload by its types. Once it has removed one, it would lose track of another.
_forgotten: set[str] = set()


def schema_text(op: Op) -> str:
    """From the arguments on. An `int` becomes a `SymInt`, or a size passed for one is pinned."""

    def text(argument: Argument) -> str:
        widened = re.sub(r"^int\b", "SymInt", str(argument))
        return re.sub(r"^Generator ", "Generator? ", widened)

    positional = [text(a) for a in op.schema.arguments if not a.kwarg_only]
    keywords = [text(a) for a in op.schema.arguments if a.kwarg_only]
    arguments = ", ".join([*positional, *["*"] * bool(keywords), *keywords])
    return f"({arguments}) -> ({', '.join(map(text, op.schema.returns))})"


def free_name(op: Op, has_name: bool) -> tuple[str, str, str]:
    """The namespace, name and overload. A name that another library has is never taken from it."""
    namespace, _, name = op.schema.name.partition("::")
    overload = op.schema.overload
    is_ours = has_name and registry.find(op.name) is op and namespace not in _RESERVED
    if (
        is_ours
        and _private.is_namespace(namespace)
        and not _private.has_op(op.schema.name, overload)
    ):
        return namespace, name, overload
    namespace = f"opreg_{namespace}"
    others = (f"{overload or 'overload'}_{number}" for number in itertools.count(2))
    names = itertools.chain([overload], others)
    return namespace, name, next(o for o in names if not _private.has_op(f"{namespace}::{name}", o))


def define(op: Op, text: str, tags: Any, has_name: bool) -> tuple[torch.library.Library, Any]:
    """A new torch op, and the library whose removal takes it and its kernels back."""
    namespace, name, overload = free_name(op, has_name)
    library = _private.lasting_library(namespace)
    if hasattr(type(getattr(torch.ops, namespace)), name) or name in ("name", "_dir"):
        raise UnsupportedError(f"torch.ops cannot show an op that is called {name!r}")
    try:
        library.define(f"{name}{f'.{overload}' * bool(overload)}{text}", tags=tags)
    except RuntimeError as error:
        raise UnsupportedError(f"PyTorch does not take its schema ({error})") from None
    target = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    _forgotten.discard(_types_of(target))
    return library, target


def remove(library: torch.library.Library, target: Any) -> bool:
    """False if it must stay."""
    if (types := _types_of(target)) in _forgotten:
        return False
    _forgotten.add(types)
    _private.remove_op(library, target, _successor(str(target)))
    return True


def _types_of(target: Any) -> str:
    schema = _private.schema_of(target)
    return repr([schema.name, *[str(part.type) for part in (*schema.arguments, *schema.returns)]])


def _successor(path: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        namespace, name, overload = path.split(".")
        if not _private.has_op(f"{namespace}::{name}", overload.removeprefix("default")):
            raise UnknownOpError(f"torch.ops.{path} is gone, as its op was removed.")
        return getattr(getattr(getattr(torch.ops, namespace), name), overload)(*args, **kwargs)

    return call
