"""Devices other than the CPU."""

from opreg._backends import fallback, opaque, routing, transfers
from opreg._backends.backend import Backend
from opreg._backends.discovery import (
    backend_names,
    find_backend,
    get_backend,
    register_backend,
    unregister_backend,
)
from opreg._backends.events import Event, observing
from opreg._backends.routing import has_kernel
from opreg._core import hooks

hooks.buffer_of = opaque.buffer_of
hooks.route_of = routing.route_of
hooks.run_on_device = routing.run_on_device
hooks.run_without_kernel = fallback.run_without_kernel
hooks.store = routing.store
hooks.strides_on_device = routing.strides_on_device
hooks.transfer = transfers.transfer

__all__ = [
    "Backend",
    "Event",
    "backend_names",
    "find_backend",
    "get_backend",
    "has_kernel",
    "observing",
    "register_backend",
    "unregister_backend",
]
