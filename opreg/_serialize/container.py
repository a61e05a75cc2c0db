"""The bytes of a graph file: a header, the manifest, the buffers and a checksum."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import stat
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from opreg._core import Array

VERSION = 1
# As in PNG, a transfer that drops the high bit or changes line ends spoils the first bytes.
MAGIC = b"\x89OPREG\r\n"
MAX_MANIFEST = 1 << 28
MAX_BUFFERS = 1 << 20

_HEADER = struct.Struct("<8sIIQ")  # The magic, the version, how many buffers, the manifest's size.
_ALIGNMENT = 64
_CHECKSUM = 32
_OTHER_FORMATS = {
    b"\x89OPREG": "its line ends were changed, so it was copied as text. Copy it again as binary",
    b"PK\x03\x04": "it is a zip archive",
    b"\x1f\x8b": "it is compressed with gzip",
    b"\x80": "it looks like a pickle",
    b"\x93NUMPY": "it is a NumPy array file",
    b"version https://git-lfs": "it is a Git LFS pointer. Run `git lfs pull`",
}


class Refusal(Exception):
    """Why a graph cannot be saved or loaded. Whoever catches it adds which graph or file."""


def damaged(problem: str) -> Refusal:
    return Refusal(f"it is damaged: {problem}. Save or copy it again.")


def write(path: str, manifest: bytes, buffers: Sequence[Array]) -> None:
    if len(manifest) > MAX_MANIFEST or len(buffers) > MAX_BUFFERS:
        raise Refusal(_too_large(len(manifest), len(buffers)))
    write_atomically(path, _chunks(manifest, buffers))


def _chunks(manifest: bytes, buffers: Sequence[Array]) -> Iterator[Any]:
    checksum = hashlib.sha256()
    sizes = struct.pack(f"<{len(buffers)}Q", *map(len, buffers))
    head = _HEADER.pack(MAGIC, VERSION, len(buffers), len(manifest)) + sizes
    parts: list[Any] = [head, manifest, *[buffer.data for buffer in buffers]]
    for part in parts:
        for chunk in (part, bytes(_padding(len(part)))):
            checksum.update(chunk)
            yield chunk
    yield checksum.digest()


def _padding(size: int) -> int:
    return -size % _ALIGNMENT


def write_atomically(path: str, chunks: Iterable[Any]) -> None:
    """Whatever interrupts this, `path` is left as it was, or has all the chunks."""
    target = os.path.realpath(path)  # A symbolic link stays one.
    scratch = os.path.join(os.path.dirname(target), f".opreg-{os.urandom(8).hex()}.tmp")
    try:
        mode = _mode_to_keep(target)
        with open(scratch, "xb") as file:
            if mode is not None:
                os.chmod(scratch, mode)
            for chunk in chunks:
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(scratch)
        if isinstance(error, OSError) and error.errno is not None:
            raise OSError(error.errno, error.strerror, path) from None  # Not the scratch file.
        raise


def _mode_to_keep(target: str) -> int | None:
    """The permissions of the file to be replaced. A rename would replace what `open` refuses."""
    try:
        mode = os.stat(target).st_mode
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    if not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return stat.S_IMODE(mode)


def read(path: str) -> tuple[bytes, list[Array]]:
    """The manifest and the buffers. Nothing is allocated for a size that the file does not have."""
    checksum = hashlib.sha256()
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise Refusal("it is not a regular file. Copy it to one first.")
        head = file.read(_HEADER.size)
        count, length = _parse_header(head)
        if 8 * count > status.st_size - len(head):
            raise _wrong_size(status.st_size, len(head) + 8 * count)
        head += file.read(8 * count)
        sizes = [length, *struct.unpack_from(f"<{count}Q", head, _HEADER.size)]
        total = sum(size + _padding(size) for size in (len(head), *sizes)) + _CHECKSUM
        if total != status.st_size:
            raise _wrong_size(status.st_size, total)
        checksum.update(head + file.read(_padding(len(head))))
        parts = [np.empty(size, np.uint8) for size in sizes]
        for part in parts:
            file.readinto(part.data)
            checksum.update(part.data)
            checksum.update(file.read(_padding(len(part))))
        if file.read(_CHECKSUM) != checksum.digest():
            raise damaged("its checksum shows that it was changed after it was saved")
    return parts[0].tobytes(), parts[1:]


def _parse_header(head: bytes) -> tuple[int, int]:
    if not head:
        raise Refusal("it is empty. Save or copy it again.")
    if not MAGIC.startswith(head[: len(MAGIC)]):
        hint = next(
            (f": {text}" for mark, text in _OTHER_FORMATS.items() if head.startswith(mark)), ""
        )
        raise Refusal(f"it is not a graph file, as graph.save writes them{hint}.")
    if len(head) < _HEADER.size:
        raise _wrong_size(len(head), _HEADER.size)
    _, version, count, length = _HEADER.unpack(head)
    check_version(version)
    if length > MAX_MANIFEST or count > MAX_BUFFERS:
        raise damaged(_too_large(length, count))
    return count, length


def check_version(version: int) -> None:
    if version > VERSION:
        raise Refusal(
            f"it has format {version}, which is newer than this opreg reads (up to {VERSION}). "
            "Upgrade opreg."
        )
    if version < 1:
        raise damaged(f"there is no format {version}")


def _wrong_size(size: int, wanted: int) -> Refusal:
    if size < wanted:
        return Refusal(
            f"it is truncated: it has {size} bytes, but its header calls for at least {wanted}. "
            "Save or copy it again."
        )
    return damaged(f"it has {size} bytes, but its header calls for only {wanted}")


def _too_large(length: int, count: int) -> str:
    return (
        f"it has a manifest of {length} bytes and {count} buffers, but the limits are "
        f"{MAX_MANIFEST} and {MAX_BUFFERS}"
    )
