"""Compiles the source of a plug-in into a cache that many processes can share.

A build has a directory, named by a hash of its source, compiler and flags. The manifest there
gives the library and the hash of every file that went into it, so a changed header or a damaged
library means a new build. Files appear by renaming, so none is ever seen half written; the lock
only saves processes from doing the same work.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final, NamedTuple

from opreg._core.values import describe
from opreg._errors import BuildError, CallError


class Toolchain(NamedTuple):
    variable: str  # Of the environment, to name the compiler.
    programs: tuple[str, ...]
    suffix: str
    flags: tuple[str, ...]


_HOST_FLAGS: Final = ("-O3", "-shared", "-fPIC", "-fvisibility=hidden")
_CUDA_FLAGS: Final = ("-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden")
_TOOLCHAINS: Final = {
    "c": Toolchain("CC", ("cc", "gcc", "clang"), ".c", _HOST_FLAGS),
    "c++": Toolchain("CXX", ("c++", "g++", "clang++"), ".cpp", ("-std=c++17", *_HOST_FLAGS)),
    "cuda": Toolchain("CUDACXX", ("nvcc", "/usr/local/cuda/bin/nvcc"), ".cu", _CUDA_FLAGS),
}
_NOT_CODE: Final = r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"'
_CUDA_SIGNS: Final = r"\b__global__\b|#\s*include\s*<cuda"
_GPU_CHOICES: Final = ("-arch", "--gpu-architecture", "-gencode", "--generate-code")
_SEARCH_PATHS: Final = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")


def build(name: str, source: str, language: str | None, flags: Sequence[str], include: str) -> Path:
    _check_request(name, source, language, flags)
    if language is None:
        code = re.sub(_NOT_CODE, "", source, flags=re.DOTALL)
        language = "cuda" if re.search(_CUDA_SIGNS, code) else "c++"
    toolchain = _TOOLCHAINS[language]
    extra = [os.fspath(flag) for flag in flags]
    if language == "c":
        extra.append("-lm")
    if language == "cuda" and not any(flag.startswith(_GPU_CHOICES) for flag in extra):
        extra.append("-arch=native")
    command = [*_compiler(toolchain), *toolchain.flags, f"-I{include}"]
    directory = _cache_root() / f"{name}-{_key(source, command, extra, bool(flags))}"
    try:
        if library := _cached(directory):
            return library
        directory.mkdir(parents=True, exist_ok=True)
        with _locked(directory):
            source_file = directory / f"{name}{toolchain.suffix}"
            return _cached(directory) or _compile(source_file, source, command, extra)
    except OSError as error:
        raise BuildError(
            f"cannot build the plug-in {name!r} in {directory}: {error}. Set OPREG_CACHE_DIR to a "
            "directory that you can write."
        ) from None


def _check_request(name: object, source: object, language: object, flags: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII)):
        wanted, got = 'a name of letters, digits and "_.-"', name
    elif not isinstance(source, str):
        wanted, got = "the source as one str", source
    elif language not in (None, *_TOOLCHAINS):
        wanted, got = 'the language "c", "c++" or "cuda"', language
    elif not isinstance(flags, list | tuple) or not all(
        isinstance(flag, str | os.PathLike) for flag in flags
    ):
        wanted, got = 'flags as a list of str, such as ["-O2"]', flags
    else:
        return
    raise CallError(f"load_inline takes {wanted}, but got {describe(got)}")


def _compiler(toolchain: Toolchain) -> list[str]:
    named = shlex.split(os.environ.get(toolchain.variable, ""))
    candidates = named[:1] or toolchain.programs
    for candidate in candidates:
        if program := shutil.which(candidate):
            return [program, *named[1:]]
    raise BuildError(
        f"load_inline needs a compiler, and found none of: {', '.join(candidates)}. Install one, "
        f"or name it in the environment variable {toolchain.variable}."
    )


def _cache_root() -> Path:
    if named := os.environ.get("OPREG_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(named)))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "opreg").absolute()


def _key(source: str, command: list[str], extra: list[str], may_name_files: bool) -> str:
    compiler = os.stat(command[0])
    parts = [source, command, extra, compiler.st_size, compiler.st_mtime_ns, platform.machine()]
    parts += [os.environ.get(variable) for variable in _SEARCH_PATHS]
    if may_name_files:
        parts.append(os.getcwd())
    if any(flag.endswith("=native") for flag in command + extra):
        parts.append(platform.node())  # A home directory may be shared by unlike machines.
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]


def _digest(path: str | Path) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _cached(directory: Path) -> Path | None:
    try:
        manifest = json.loads((directory / "manifest.json").read_bytes())
        library: Path = directory / manifest["library"]
        fresh = all(_digest(path) == digest for path, digest in manifest["inputs"].items())
        return library if fresh and _digest(library) == manifest["digest"] else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """The system drops the lock with the process, so one that is killed blocks nobody."""
    with open(directory / "lock", "a") as lock:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _compile(source_file: Path, source: str, command: list[str], extra: list[str]) -> Path:
    directory, name = source_file.parent, source_file.stem
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        draft, rules, output = (Path(scratch, part) for part in ("draft", "rules.d", "output.so"))
        draft.write_text(source, encoding="utf-8", errors="replace")
        draft.replace(source_file)
        line = [*command, "-MMD", "-MF", str(rules), str(source_file), "-o", str(output), *extra]
        done = subprocess.run(
            line, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        if done.returncode or not output.exists():
            raise BuildError(
                f"the plug-in {name!r} did not compile.\n$ {shlex.join(line)}\n"
                f"{(done.stdout + done.stderr).rstrip()}"
            )
        named = [*_prerequisites(rules), *extra]
        inputs = {os.path.abspath(path): _digest(path) for path in named if os.path.isfile(path)}
        digest = _digest(output)
        library = output.replace(directory / f"{name}-{digest[:8]}.so")
        draft.write_text(json.dumps({"library": library.name, "digest": digest, "inputs": inputs}))
        draft.replace(directory / "manifest.json")
    return library


def _prerequisites(rules: Path) -> list[str]:
    """The words of the make rule that `-MMD` wrote."""
    text = os.fsdecode(rules.read_bytes()).replace("\\\n", " ") if rules.exists() else ""
    words = re.findall(r"(?:\\[ #]|\S)+", text)
    return [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words]
