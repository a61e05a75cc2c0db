"""Registers a plug-in's entries: all of them, or none."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection
from typing import Any, Final

from opreg._core import registry
from opreg._core.decorators import target_of
from opreg._core.definitions import add_definition
from opreg._core.impls import Impl
from opreg._core.keys import canonical_key
from opreg._core.library import Library
from opreg._core.sites import Site, caller_site
from opreg._core.values import describe
from opreg._errors import CallError, OpregError
from opreg._native import abi
from opreg._native.kernel import NativeKernel
from opreg._native.reading import Entry, identify, read_entries
from opreg._native.shapes import ShapeExpression
from opreg._schema import Schema, judge, parse_schema

Claim = tuple[str, str | None]  # An op's name, with a key, or None for its definition.

_lock: Final = threading.RLock()
_loaded: dict[tuple[int, int], Plugin] = {}  # By the identity of the file.


class Plugin(Library):
    """The scope of one plug-in's registrations."""

    def __init__(self, path: str, namespace: str, inline_name: str | None) -> None:
        super().__init__(namespace)
        self._path = path
        self._inline_name = inline_name
        self._claims: set[Claim] = set()

    def __repr__(self) -> str:
        return f"<{'closed ' * self._closed}plug-in {self._path}>"


def load(given: Any, inline_name: str | None = None) -> Plugin:
    if not isinstance(given, str | bytes | os.PathLike):
        raise CallError(f"load_plugin takes the path of a shared library, not {describe(given)}")
    path = os.path.abspath(os.fsdecode(given))
    identity, module = identify(path), caller_site().module
    with _lock:
        plugin = _loaded.get(identity)
        if plugin is None or plugin._closed:
            plugin = _loaded[identity] = _register(path, read_entries(path), module, inline_name)
        return plugin


def _register(path: str, entries: list[Entry], module: str | None, name: str | None) -> Plugin:
    # Definitions go first, so that every impl is checked against its own.
    entries = sorted(entries, key=lambda entry: entry.kind != abi.DEFINE)
    items = [_prepare(entry) for entry in entries]
    claims = [claim for claim, _ in items]
    plugin = Plugin(path, claims[0][0].partition("::")[0] if claims else "plugin", name)
    plugin._claims = set(claims)
    earlier = _earlier_builds(name, plugin._claims)
    replaced = {claim for old in earlier for claim in old._claims}
    with registry.lock:
        try:
            for entry, (claim, item) in zip(entries, items, strict=True):
                override = bool(entry.flags & abi.OVERRIDE) or claim in replaced
                replaced.discard(claim)
                # With no `run`, a reload of the loading module leaves these in place.
                _add(plugin, entry, claim[0], item, Site(entry.location, module), override)
        except BaseException:
            plugin.close()
            raise
        for old in earlier:
            old.close()
    return plugin


def _earlier_builds(name: str | None, claims: Collection[Claim]) -> list[Plugin]:
    """Those of `load_inline` under this name that are in the way: the source was edited."""
    alive = [p for p in _loaded.values() if name and p._inline_name == name and not p._closed]
    return [plugin for plugin in alive if not plugin._claims.isdisjoint(claims)]


def _prepare(entry: Entry) -> tuple[Claim, Schema | Impl]:
    try:
        if entry.kind == abi.DEFINE:
            schema = judge(parse_schema(entry.text))
            return (schema.full_name, None), schema
        name = str(target_of(entry.op))
        if entry.kind == abi.ABSTRACT:
            return (name, "Abstract"), Impl("Abstract", ShapeExpression(entry.text, entry.location))
        key = canonical_key(entry.text)
    except OpregError as error:
        error.args = (f"{error}\n  at {entry.location}",)
        raise
    kernel = NativeKernel(
        entry.kernel, entry.context, entry.flags, location=entry.location, signature=entry.signature
    )
    return (name, key), Impl(key, kernel)


def _add(
    plugin: Plugin, entry: Entry, name: str, item: Schema | Impl, site: Site, override: bool
) -> None:
    if isinstance(item, Impl):
        item.site, item.scope, item.override, item.by_name = site, plugin, override, True
        plugin._add_impl(name, item)
    else:
        effectful = bool(entry.flags & abi.EFFECTFUL)
        add_definition(item, site, effectful=effectful, override=override, scope=plugin)
        plugin._defined.append(name)
