"""Takes a graph file apart and puts one together, from docs/graph-files.md alone."""

import hashlib
import json
import struct

MAGIC = b"\x89OPREG\r\n"


def split(data, parse=True):
    """The manifest's lines and the buffers."""
    magic, version, count, length = struct.unpack_from("<8sIIQ", data)
    assert (magic, version) == (MAGIC, 1)
    parts, at = [], 24 + 8 * count
    for size in (length, *struct.unpack_from(f"<{count}Q", data, 24)):
        at += -at % 64
        parts.append(data[at : at + size])
        at += size
    return [*map(json.loads, parts[0].splitlines())] if parse else parts[0], parts[1:]


def join(table, buffers, version=1):
    manifest = table if isinstance(table, bytes) else "\n".join(map(json.dumps, table)).encode()
    head = struct.pack(
        f"<8sIIQ{len(buffers)}Q", MAGIC, version, len(buffers), len(manifest), *map(len, buffers)
    )
    body = b"".join(part + bytes(-len(part) % 64) for part in (head, manifest, *buffers))
    return with_checksum(body)


def with_checksum(body):
    return body + hashlib.sha256(body).digest()
