"""Writes a model: one file, or two where protobuf cannot hold the weights."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any

import onnx

from opreg._compile.graph import Graph
from opreg._core import Array
from opreg._core.stack import isolated
from opreg._errors import ExportError
from opreg._passes.editor import check_graph
from opreg._serialize import as_path
from opreg._serialize.container import write_atomically
from opreg.onnx._dtypes import Inexpressible
from opreg.onnx._leaves import Leaves
from opreg.onnx._protos import bytes_of, fill, model_proto
from opreg.onnx._translation import translate

MAX_MESSAGE = 2**31 - 1  # Protobuf's limit.
_OVERHEAD = 256  # More than the name, dtype and shape of an initializer take.
_INLINE = 1024  # Shape inference must be able to read the small initializers.
_ALIGNMENT = 65536  # So that a runtime can map the weights into memory, on any system.


def export(graph: Graph, path: Any, checks: bool) -> None:
    check_graph(graph, "export")
    path = as_path(path, "export")
    try:
        with isolated():
            leaves = Leaves(checks)
            program = translate(graph, checks, leaves.write)
        model = model_proto(graph._name or "graph", program, leaves.functions)
        outside = _add_initializers(model, program.arrays, f"{os.path.basename(path)}.data")
    except Inexpressible as error:
        raise ExportError(f"cannot export the graph {graph._name} to ONNX: {error}") from None
    if outside:
        _write_both(path, model, outside)
    else:
        write_atomically(path, [model.SerializeToString()])


def _write_both(path: str, model: Any, outside: list[Array]) -> None:
    """The old weights stay until both new files are whole, so that only a rename is left."""
    data = f"{path}.data"
    if os.path.isdir(data):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), data)
    scratch = f"{data}.{os.urandom(4).hex()}.tmp"
    try:
        write_atomically(scratch, _aligned(outside))
        write_atomically(path, [model.SerializeToString()])
        os.replace(scratch, data)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(scratch)


def _add_initializers(model: Any, arrays: dict[str, Array], location: str) -> list[Array]:
    """Gives the arrays that must go to the file `location`, in order."""
    room = MAX_MESSAGE - model.ByteSize() - _OVERHEAD * len(arrays)
    fits = sum(array.nbytes for array in arrays.values()) <= room
    outside, offset = [], 0
    for name, array in arrays.items():
        inline = fits or array.nbytes <= _INLINE
        tensor = fill(model.graph.initializer.add(), name, array, inline)
        if inline:
            room -= array.nbytes
            continue
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", location), ("offset", offset), ("length", array.nbytes)):
            tensor.external_data.add(key=key, value=str(value))
        outside.append(array)
        offset += array.nbytes + -array.nbytes % _ALIGNMENT
    if room < 0:
        raise Inexpressible(
            "without its weights it still takes more than protobuf's 2 GB. Hold a leaf's large "
            "constants as Tensors."
        )
    return outside


def _aligned(arrays: list[Array]) -> Iterator[Any]:
    for array in arrays:
        yield bytes_of(array)
        yield bytes(-array.nbytes % _ALIGNMENT)
