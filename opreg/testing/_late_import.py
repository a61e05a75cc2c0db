"""Waits for the program itself to import a module."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any


@contextlib.contextmanager
def once_imported(name: str, then: Callable[[], object]) -> Iterator[None]:
    """Calls `then` at once if the module is loaded, or else when the block has loaded it."""
    if sys.modules.get(name) is not None:
        then()
        yield
        return
    finder = _Finder(name, then)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # The block may have put another list in place.
            sys.meta_path.remove(finder)


class _Finder:
    def __init__(self, name: str, then: Callable[[], object]) -> None:
        self._name, self._then = name, then
        self._is_asking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_tell(module: Any) -> None:
                load(module)
                if module.__name__ == name and self in sys.meta_path:
                    self._then()

            spec.loader.exec_module = load_and_tell  # type: ignore[method-assign]
        return spec
