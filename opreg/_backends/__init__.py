"""Devices other than the CPU. What runs a call on one loads on first use, to keep import quick."""

import importlib
from typing import Any

from opreg._backends.backend import Backend
from opreg._backends.discovery import (
    backend_names,
    find_backend,
    get_backend,
    load_vendor_of,
    register_backend,
    unregister_backend,
)
from opreg._core import hooks


def _on_first_use(module: str, name: str) -> Any:
    def load(*args: Any) -> Any:
        function = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        setattr(hooks, name, function)
        return function(*args)

    return load


hooks.buffer_of = _on_first_use("opaque", "buffer_of")
hooks.load_vendor_of = load_vendor_of
hooks.route_of = _on_first_use("routing", "route_of")
hooks.run_on_device = _on_first_use("routing", "run_on_device")
hooks.run_without_kernel = _on_first_use("fallback", "run_without_kernel")
hooks.store = _on_first_use("routing", "store")
hooks.strides_on_device = _on_first_use("routing", "strides_on_device")
hooks.transfer = _on_first_use("transfers", "transfer")

__all__ = [
    "Backend",
    "backend_names",
    "find_backend",
    "get_backend",
    "register_backend",
    "unregister_backend",
]
