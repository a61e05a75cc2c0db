"""Devices other than the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opreg._backends.backend import Backend
from opreg._backends.discovery import (
    backend_names,
    find_backend,
    get_backend,
    load_vendor_of,
    register_backend,
    unregister_backend,
)
from opreg._core import Device, Op, Tensor, hooks
from opreg._core.explain import Route
from opreg._core.schema_info import SchemaInfo


class Driver:
    """Acts on the Tensors of any backend. Its code loads on first use, to keep import quick."""

    load_vendor_of = staticmethod(load_vendor_of)

    run: Callable[[Op, SchemaInfo, list[Any], Device], Any]  # NotImplemented with no kernel.
    run_without_kernel: Callable[[Op, SchemaInfo, list[Any], Device], Any]
    route_of: Callable[[Op, Device, tuple[Any, ...], dict[str, Any]], Route]
    buffer_of: Callable[[Tensor], Any]
    strides: Callable[[Tensor], tuple[int, ...]]
    store: Callable[[Tensor, Tensor, str], None]
    transfer: Callable[[Tensor, Device], Tensor]
    download_into: Callable[[Tensor, Tensor], None]

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            from opreg._backends import routing

            return vars(self).setdefault(name, getattr(routing, name))


hooks.driver = Driver()

__all__ = [
    "Backend",
    "backend_names",
    "find_backend",
    "get_backend",
    "register_backend",
    "unregister_backend",
]
