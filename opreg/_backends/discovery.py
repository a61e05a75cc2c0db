"""The backends by name: those that were registered, the built-in ones, and those of entry points.

No lock is held while a vendor's package is imported, as that import may register a backend.
"""

from __future__ import annotations

import importlib
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

from opreg._backends.backend import Backend
from opreg._backends.copying import OpaqueBuffers
from opreg._context import using
from opreg._core import CPU, Device
from opreg._core.abstract_eval import as_dtype
from opreg._core.buffers import set_buffer_ops
from opreg._core.call_errors import suggestion
from opreg._core.device import register_buffer_type, unregister_buffer_type
from opreg._core.impls import Impl
from opreg._core.registry import all_impls, changes, lock, remove_impl
from opreg._core.sites import Site, caller_site
from opreg._errors import (
    BackendError,
    DeviceError,
    DuplicateRegistrationError,
    MissingExtraError,
    OpregError,
    RegistrationError,
)

GROUP = "opreg.backends"
_NO_VENDORS = ("builtins", "numpy", "ml_dtypes", "opreg")
_BUILT_IN = {"cuda": "opreg._backends.cuda:Cuda", "xla": "opreg.jax._backend:Xla"}
_OWN_SITE = Site("opreg")

_backends: dict[str, Backend] = {}
_sites: dict[str, Site] = {}
_failures: dict[str, BackendError] = {}
_importing: dict[str, str] = {}  # For a device, the module of its entry point while that loads.


def register_backend(backend: Backend, *, override: bool = False) -> Backend:
    """Makes the device `backend.name` usable, and gives the backend back.

    A name that is taken is an error, unless `override` is true or its module is being reloaded.
    A built-in backend always gives way.
    """
    device, site = _checked(backend), caller_site()
    with lock:
        old = _backends.get(device.type)
        if old is backend:
            return backend
        is_taken = old is not None and _sites[device.type] is not _OWN_SITE
        if is_taken and not override and not site.reruns(_sites[device.type]):
            raise DuplicateRegistrationError(
                f"the device {device.type} already has a backend.\n"
                f"  first:  {_sites[device.type].location}\n  second: {site.location}\n"
                "Rename one, or pass override=True to replace the first."
            )
        _install(backend, device, site)
    return backend


def unregister_backend(name: str) -> None:
    with lock:
        _failures.pop(name, None)
        if (old := _backends.pop(name, None)) is not None:
            set_buffer_ops(Device(name)._key, None)
            if old.buffer_type is not None:
                unregister_buffer_type(old.buffer_type)
            changes.count += 1


def get_backend(device: Device | str) -> Backend:
    """The backend of a device, loaded if need be. The error says why there is none."""
    name = Device(device).type
    backend = find_backend(name)
    if backend is not None:
        return backend
    if name == "cpu":
        raise BackendError("the CPU has no backend: its kernels run on NumPy's arrays")
    raise BackendError(
        f"no backend serves the device {name}.{suggestion(name, backend_names())} Install its "
        "vendor's package, or call opreg.register_backend."
    )


def find_backend(name: str) -> Backend | None:
    """None if nobody offers this type of device. A `BackendError` if it fails to load."""
    if (backend := _loaded(name)) is not None:
        return backend
    # A second import of a package that failed half way would only report its own leftovers.
    if name in _failures and name in _offers():
        raise BackendError(*_failures[name].args) from _failures[name].__cause__
    if name not in _offers() and name not in _BUILT_IN:
        return None
    before = set(all_impls())
    try:
        with using(stack=None, device=None):
            _load(name)
    except (Exception, SystemExit) as error:
        unregister_backend(name)
        _take_back(name, [entry for entry in all_impls() if entry not in before])
        _failures[name] = _failure(name, error)
        raise _failures[name] from error.__cause__ if name not in _offers() else error
    return _backends[name]


def _loaded(name: str) -> Backend | None:
    """A vendor may register its backend before its kernels, so this waits for the whole import."""
    if name in _backends and (module := _importing.get(name)) in sys.modules:
        importlib.import_module(module)  # It returns at once in the thread that is importing.
    return _backends.get(name)


def _take_back(name: str, added: list[tuple[str, Impl]]) -> None:
    """Removes what a vendor registered before it failed, but not what other packages did."""
    packages = {point.module.partition(".")[0] for point in _offers().get(name, ())}
    for op_name, impl in added:
        if (impl.site.module or "").partition(".")[0] in packages and not impl.is_body:
            remove_impl(op_name, impl)


def usable_backend(device: Device) -> Backend | None:
    """As `find_backend`, for a call that may do without: another library's arrays need none."""
    try:
        return _loaded(device.type) or (
            None if device.type in _failures else find_backend(device.type)
        )
    except BackendError:
        return None


def load_vendor_of(value: object) -> bool:
    """A bare buffer is a first use too: loads what its package offers. True if that is news."""
    package = str(type(value).__module__).partition(".")[0]
    if package in _NO_VENDORS or not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return False
    names = [
        name
        for name, points in _offers().items()
        if name not in _backends and name not in _failures
        if any(point.module.partition(".")[0] == package for point in points)
    ]
    for name in names:
        with suppress(BackendError):  # The reason shows when the device is asked for.
            find_backend(name)
    return any(name in _backends for name in names)


def backend_names() -> list[str]:
    """Every device that is registered or on offer. It loads none."""
    return sorted({*_BUILT_IN, *_backends, *_offers()})


def check_index(backend: Backend, device: Device) -> None:
    if device.index and (count := backend.device_count()) is not None and device.index >= count:
        raise DeviceError(f"there is no {device}: its backend has {count} of them, from index 0.")


def _offers() -> dict[str, list[Any]]:
    return _scan(tuple(sys.path))


@lru_cache(maxsize=1)
def _scan(path: tuple[str, ...]) -> dict[str, list[Any]]:
    from importlib.metadata import distributions

    offers: dict[str, dict[str, Any]] = {}
    for distribution in distributions():
        try:
            points = distribution.entry_points.select(group=GROUP)
        except Exception:  # One package's damaged metadata must not hide the others.
            continue
        for point in points:
            offers.setdefault(point.name.lower(), {}).setdefault(point.value, point)
    return {name: list(points.values()) for name, points in offers.items()}


def _load(name: str) -> None:
    points = _offers().get(name, [])
    if len(points) > 1:
        raise RegistrationError(
            f"{' and '.join(point.value for point in points)} both offer it. Uninstall one, or "
            "choose with opreg.register_backend."
        )
    if points:
        _importing[name] = points[0].module
        try:
            made = points[0].load()
        finally:
            _importing.pop(name, None)
    else:
        module, _, cls = _BUILT_IN[name].partition(":")
        made = getattr(importlib.import_module(module), cls)
    if name not in _backends and callable(made):
        made = made()
    with lock:
        if name not in _backends:
            device = _checked(made)
            if device.type != name:
                raise RegistrationError(f"its entry point gives the backend of {device.type}")
            _install(made, device, Site(points[0].value) if points else _OWN_SITE)


def _failure(name: str, error: BaseException) -> BackendError:
    if name not in _offers() and isinstance(error, (BackendError, MissingExtraError)):
        return BackendError(*error.args)
    origin = " or ".join(point.value for point in _offers().get(name, ())) or "opreg"
    return BackendError(
        f"the {name} backend, from {origin}, failed to load: {type(error).__name__}: {error}"
    )


def _checked(backend: Any) -> Device:
    """The first device of a backend that has all it needs."""
    if not isinstance(backend, Backend):
        got = f"the class {backend.__name__}" if isinstance(backend, type) else repr(backend)
        raise RegistrationError(f"a backend is an instance of opreg.Backend, but got {got}")
    kind, name = type(backend).__name__, getattr(backend, "name", None)
    if not isinstance(name, str) or not name.isidentifier():
        raise RegistrationError(f'{kind} needs a name such as name = "npu", but has {name!r}')
    if missing := [hook for hook in ("upload", "download") if not backend._overrides(hook)]:
        raise RegistrationError(f"{kind} must define {' and '.join(missing)}")
    try:
        device = Device(name)
        for dtype in backend.dtypes or ():
            as_dtype(dtype)
    except (OpregError, TypeError) as error:
        raise RegistrationError(f"{kind}: {error}") from None
    if device is CPU:
        raise RegistrationError(f"{kind} cannot be named cpu: register CPU kernels instead")
    _check_buffer_type(backend, device)
    return device


def _check_buffer_type(backend: Backend, device: Device) -> None:
    cls, kind = backend.buffer_type, type(backend).__name__
    if cls is None:
        return
    if not isinstance(cls, type) or cls.__module__ in ("builtins", "numpy"):
        raise RegistrationError(f"{kind}.buffer_type must be a class of its own, not {cls!r}")
    for name, other in tuple(_backends.items()):
        if other.buffer_type is cls and name != device.type:
            raise RegistrationError(
                f"{kind}.buffer_type is also that of {name}, so a bare {cls.__name__} would not "
                "show its device. Give each backend a class of its own."
            )


def _install(backend: Backend, device: Device, site: Site) -> None:
    name = device.type
    unregister_backend(name)
    if backend.buffer_type is not None:
        register_buffer_type(backend.buffer_type, lambda b: Device(name, backend.index_of(b)))
    if not backend._has_views:
        set_buffer_ops(device._key, OpaqueBuffers(backend))
    _backends[name], _sites[name] = backend, site
    changes.count += 1
