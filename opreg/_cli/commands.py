"""What each subcommand does. Each gives the text to print."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from argparse import Namespace
from typing import Any

from opreg._backends import backend_names, get_backend
from opreg._compile import Graph
from opreg._core import Op, registry
from opreg._errors import BackendError, CallError, GraphFileError
from opreg._serialize import as_path
from opreg._serialize.container import write_atomically
from opreg.testing._tables import format_table

_USUAL_KEYS = ("CPU", "CUDA", "Abstract", "Autograd", "Composite")


def _load(modules: list[str]) -> None:
    if modules and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # As `python -m` does, which an installed script does not.
    for name in modules:
        try:
            with contextlib.redirect_stdout(sys.stderr):  # So that --json stays JSON.
                if name.endswith(".py"):
                    _import_file(os.path.abspath(name))
                else:
                    importlib.import_module(name)
        except (Exception, SystemExit) as error:
            raise CallError(f"cannot import {name}: {type(error).__name__}: {error}") from None


def _import_file(path: str) -> None:
    """As a module, so that it runs once although another of the files imports it."""
    folder, stem = os.path.split(path.removesuffix(".py"))
    if getattr(sys.modules.get(stem), "__file__", None) == path:
        return
    sys.path.insert(0, folder)
    spec = importlib.util.spec_from_file_location(stem, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(stem, module)
    spec.loader.exec_module(module)


def _impls(op: Op) -> list[Any]:
    return [impl for row in op._declared.values() for impl in row]


def ops(options: Namespace) -> str:
    """The ops that the modules define, and those that they give a kernel."""
    before = {op: _impls(op) for op in registry.all_ops()}
    _load(options.modules)
    everything = "opreg" in options.modules
    found = [
        op
        for op in sorted(registry.all_ops(), key=lambda op: op.name)
        if everything or _impls(op) != before.get(op, _impls(op) if op._is_ours else None)
    ]
    entries = [*map(_entry, found), *_awaited()]
    if options.json:
        return json.dumps(entries, indent=2)
    if not entries:
        return f"{' and '.join(options.modules)}: no ops"
    others = {key for entry in entries for key in entry["keys"]} - {*_USUAL_KEYS}
    keys = [*_USUAL_KEYS, *sorted(others)]
    given = [name for name in ("autocast", "axes") if any(name in entry for entry in entries)]
    rows = [
        [entry["name"], _short(entry["location"] or "not yet")]
        + [", ".join(map(_short, entry["keys"].get(key, ()))) or "-" for key in keys]
        + [entry.get(name, "-") for name in given]
        for entry in entries
    ]
    return format_table(["op", "defined", *keys, *given], rows, len(keys) + len(given) + 2)


def _entry(op: Op) -> dict[str, Any]:
    impls = {key: [impl.location for impl in row] for key, row in op._declared.items()}
    if op._axes_abstract in op._declared.get("Abstract", ()):
        impls["Abstract"] = ["axes"]
    entry = {"name": op.name, "schema": str(op.schema), "location": op._location, "keys": impls}
    options = {"axes": op._axes, "autocast": op._autocast}
    return entry | {name: str(value) for name, value in options.items() if value is not None}


def _awaited() -> list[dict[str, Any]]:
    """The ops that nobody has defined, but that have impls by name, as from a vendor's package."""
    keys: dict[str, dict[str, list[str]]] = {}
    for name, impl in registry.all_impls():
        if impl.op is None and registry.find(name) is None:
            keys.setdefault(name, {}).setdefault(impl.key, []).append(impl.location)
    return [{"name": n, "schema": None, "location": None, "keys": keys[n]} for n in sorted(keys)]


def _short(location: str) -> str:
    return os.path.basename(location)


def backends(options: Namespace) -> str:
    _load(options.modules)
    found = [{"name": "cpu", "loaded": True, "devices": 1, "source": "numpy", "error": None}]
    for name in backend_names():
        entry: dict[str, Any] = dict(name=name, loaded=False, devices=None, source=None, error=None)
        try:
            with contextlib.redirect_stdout(sys.stderr):
                backend = get_backend(name)
                entry["source"] = f"{type(backend).__module__}.{type(backend).__qualname__}"
                entry |= {"devices": backend.device_count(), "loaded": True}
        except Exception as error:  # A vendor's fault must not hide the other backends.
            known = isinstance(error, BackendError)
            entry["error"] = str(error) if known else f"{type(error).__name__}: {error}"
        found.append(entry)
    if options.json:
        return json.dumps(found, indent=2)
    rows = [
        (
            entry["name"],
            "ok" if entry["loaded"] else "failed",
            "-" if entry["devices"] is None else entry["devices"],
            " ".join(str(entry["error"] or entry["source"]).split()),
        )
        for entry in found
    ]
    return format_table(("backend", "state", "devices", "source, or why it failed"), rows, 4)


def show(options: Namespace) -> str:
    suffix = os.path.splitext(options.output)[1].lower() if options.output else ".txt"
    if suffix not in (".txt", ".svg", ".dot", ".gv", ".png", ".pdf"):
        raise CallError(
            f"cannot write {options.output}: name a .txt, .svg, .dot, .png or .pdf file"
        )
    _load(options.modules)
    try:
        graph = Graph.load(options.file)
    except GraphFileError as error:
        if "is not registered" not in str(error):
            raise
        raise GraphFileError(f"{error} Here, name its module with --import MODULE.") from None
    if options.output is None:
        return str(graph)
    if suffix in (".png", ".pdf"):
        data = _render(graph.to_dot(), suffix[1:])
    else:
        text = {".txt": lambda: f"{graph}\n", ".svg": graph.to_svg}.get(suffix, graph.to_dot)()
        data = text.encode(errors="backslashreplace")
    write_atomically(as_path(options.output, "--output"), [data])
    return ""


def _render(dot: str, format: str) -> bytes:
    program = shutil.which("dot")
    if program is None:
        raise CallError(f"a .{format} needs Graphviz's `dot`. Install that, or write an .svg.")
    done = subprocess.run([program, f"-T{format}"], input=dot.encode(), capture_output=True)
    if done.returncode:
        raise CallError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
