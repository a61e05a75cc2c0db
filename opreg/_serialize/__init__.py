"""Graphs in files and in pickles. docs/graph-files.md describes the format."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from opreg._core import Array
from opreg._core.stack import isolated
from opreg._errors import CallError, GraphFileError, OpregError
from opreg._serialize import container, pickling, soundness
from opreg._serialize.container import Refusal
from opreg._serialize.reader import Reader
from opreg._serialize.writer import Unsavable, Writer

if TYPE_CHECKING:
    from opreg._compile.graph import Graph


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    path = as_path(path, "save")
    with _working(f"save the graph {graph._name} to {path}"):
        manifest, buffers = Writer().write(graph)
        try:
            soundness.check(graph)  # Better now than at the load, when the graph may be gone.
        except (OpregError, ValueError) as error:
            raise Refusal(f"it would not load: {error}") from error
        container.write(path, manifest, buffers)


def load(cls: type[Graph], path: str | os.PathLike[str]) -> Graph:
    path = as_path(path, "load")
    with _working(f"load {path}"):
        manifest, buffers = container.read(path)
        return Reader(buffers).read(cls, manifest)


def pickle_state(graph: Graph) -> tuple[Any, ...]:
    writer = pickling.PickleWriter()
    with _working(f"pickle the graph {graph._name}"):
        manifest, buffers = writer.write(graph)
    guards = pickling.state_guards_of(graph)
    return container.VERSION, manifest, buffers, writer.objects, guards


def from_pickle_state(
    cls: type[Graph],
    version: int,
    manifest: bytes,
    buffers: list[Array],
    objects: list[Any],
    guards: Any,
) -> Graph:
    with _working("unpickle a graph"):
        container.check_version(version)
        graph = pickling.PickleReader(buffers, objects).read(cls, manifest)
    pickling.restore_state_guards(graph, guards)
    return graph


def as_path(path: Any, action: str) -> str:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise CallError(f"{action} takes a path, but got {type(path).__name__}")
    name = os.fsdecode(path)
    if not name or "\0" in name:
        raise CallError(f"{action} takes a path, but got {name!r}")
    return name


@contextlib.contextmanager
def _working(action: str) -> Iterator[None]:
    """Gives a refusal its subject."""
    try:
        with isolated():
            yield
    except (Refusal, Unsavable) as error:
        raise GraphFileError(f"cannot {action}: {error}") from error.__cause__
