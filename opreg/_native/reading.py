"""Opens a shared library and copies its entries out."""

from __future__ import annotations

import ctypes
import itertools
import os
import struct
from typing import Final, NamedTuple

from opreg._errors import PluginError
from opreg._native import abi

_FLAGS: Final = {
    abi.DEFINE: abi.OVERRIDE | abi.EFFECTFUL,
    abi.KERNEL: abi.OVERRIDE | abi.STRIDED | abi.RELEASE_GIL,
    abi.ABSTRACT: abi.OVERRIDE,
}
_REBUILD: Final = "Rebuild it with the headers in opreg.get_include()"
_openings: dict[str, itertools.count[int]] = {}
_mapped: dict[tuple[int, int], tuple[int, int]] = {}  # A file's size and time, by its identity.


class Entry(NamedTuple):
    kind: int
    flags: int
    op: str
    text: str
    kernel: int
    context: int
    signature: str | None
    location: str


def refusal(path: str, problem: str) -> PluginError:
    return PluginError(f"cannot load the plug-in {path}: {problem}", path=path)


def identify(path: str) -> tuple[int, int]:
    """The same for every path to one file, and for no other file while this one is mapped."""
    try:
        status = os.stat(path)
    except (OSError, ValueError) as error:
        raise refusal(path, f"{getattr(error, 'strerror', error)}.") from None
    identity, state = (status.st_dev, status.st_ino), (status.st_size, status.st_mtime_ns)
    if _mapped.get(identity, state) != state:
        raise refusal(
            path,
            "it was overwritten while its code was in this process. Restart Python, and remove a "
            "library before you write a new one in its place.",
        )
    return identity


def read_entries(path: str) -> list[Entry]:
    plugin = _header(path, _open(path))
    return [
        _entry(path, i, abi.Entry.from_address(plugin.entries + i * plugin.entry_size))
        for i in range(plugin.entry_count)
    ]


def _open(path: str) -> ctypes.CDLL:
    """ctypes never unloads, and binds every symbol at once, so a missing one shows here."""
    # The loader knows a library by its name before its inode, and would give the old code for a
    # file that was rebuilt. So each opening spells the path in a new way.
    directory, name = os.path.split(path)
    spelling = os.path.join(
        directory, *"." * next(_openings.setdefault(path, itertools.count())), name
    )
    try:
        if _is_cut_short(path):
            raise refusal(path, "the file is cut short. Build or install it again.")
        library, status = ctypes.CDLL(spelling), os.stat(path)
    except OSError as error:
        raise refusal(path, f"{str(error).removeprefix(f'{spelling}: ')}.") from None
    _mapped[status.st_dev, status.st_ino] = status.st_size, status.st_mtime_ns
    return library


def _is_cut_short(path: str) -> bool:
    """The loader would map the part that is missing, and the process die on touching it."""
    with open(path, "rb") as file:
        header = file.read(64)
    if len(header) < 64 or not header.startswith(b"\x7fELF\x02\x01"):
        return False
    start, size, count = struct.unpack_from("<Q10xHH", header, 40)  # The table of sections is last.
    return bool(start + size * count > os.path.getsize(path))


def _header(path: str, library: ctypes.CDLL) -> abi.Plugin:
    symbol = f"opreg_plugin_v{abi.MAJOR}"
    if not hasattr(library, symbol):
        for major in range(100):
            if hasattr(library, f"opreg_plugin_v{major}"):
                problem = f"it is for version {major} of the ABI, and this opreg has {abi.MAJOR}"
                raise refusal(path, f"{problem}. {_REBUILD}.")
        raise refusal(
            path,
            f"it does not export the symbol {symbol}. Define that with OPREG_PLUGIN(m) {{ ... }} "
            "in C++, or OPREG_EXPORT_ENTRIES in C.",
        )
    function = library[symbol]
    function.restype = ctypes.c_void_p
    if not (address := function()):
        raise refusal(path, f"its {symbol} returned null.")
    plugin = abi.Plugin.from_address(address)
    if plugin.size < ctypes.sizeof(abi.Plugin):
        raise refusal(path, f"its OpregPlugin has the size {plugin.size}, too small. {_REBUILD}.")
    if plugin.min_host_minor > abi.MINOR:
        raise refusal(
            path,
            f"it needs version {abi.MAJOR}.{plugin.min_host_minor} of the ABI, and this opreg has "
            f"{abi.MAJOR}.{abi.MINOR}. {_REBUILD}, or upgrade opreg.",
        )
    if plugin.error is not None:
        raise refusal(path, _text(plugin.error))
    if plugin.entry_count and (not plugin.entries or plugin.entry_size < ctypes.sizeof(abi.Entry)):
        raise refusal(path, f"its entries are null or too small. {_REBUILD}.")
    return plugin


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _entry(path: str, number: int, raw: abi.Entry) -> Entry:
    source = _text(raw.location)
    which = f"its entry at {source}" if source else f"its entry {number}"
    if raw.kind not in _FLAGS:
        raise refusal(path, f"{which} is of the unknown kind {raw.kind}.")
    if extra := raw.flags & ~_FLAGS[raw.kind]:
        raise refusal(path, f"{which} has the flag {extra}, which is not for its kind.")
    if raw.kind == abi.KERNEL and not raw.kernel:
        raise refusal(path, f"{which} has a null kernel.")
    signature = None if raw.signature is None else _text(raw.signature)
    location = f"{source} in {path}" if source else f"entry {number} of {path}"
    texts = _text(raw.op), _text(raw.text)
    return Entry(raw.kind, raw.flags, *texts, raw.kernel, raw.context or 0, signature, location)
