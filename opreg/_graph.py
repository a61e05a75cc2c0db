"""Opens the pickles of release 0.1, which name their loaders by the modules of that release."""

from __future__ import annotations

import sys
import types
from typing import Any

from opreg._compile import compiled, graph
from opreg._core import pytree
from opreg._leaves import calls, variants
from opreg._leaves.leaf import _new_leaf

__path__: list[str] = []  # Pickle imports each of the names below as a module of this package.

_LOADERS: dict[str, dict[str, Any]] = {
    "_graph.files": {"unpickle": graph.unpickle},
    "_graph.compiled": {"Compiled": compiled.Compiled},
    "_graph.leaves": {},
    "_graph.leaves.calls": {"Given": calls.Given, "Layout": calls.Layout},
    "_graph.leaves.leaf": {
        "_new_leaf": _new_leaf,
        "_function_variant": variants._function_variant,
        "_object_variant": lambda leaf, *rest: variants.variant(leaf._body, *rest),
    },
    # Only ever inside a graph, whose loader a pickle names first.
    "_functional": {},
    "_functional.trees": {"Tree": pytree.Tree},
}

for _name, _members in _LOADERS.items():
    sys.modules[f"opreg.{_name}"] = _module = types.ModuleType(f"opreg.{_name}")
    vars(_module).update(_members, __path__=[])
