"""Native kernels: plug-ins behind the C ABI of include/opreg/opreg.h, and tvm-ffi's functions.

These four names are all that `import opreg` pays for. The rest loads with the first plug-in.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from opreg._core.library import Library


def get_include() -> str:
    """The directory to give a compiler's `-I` for <opreg/opreg.h> and <opreg/opreg.hpp>."""
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    return os.path.join(package, "include")


def load_plugin(path: str | os.PathLike[str]) -> Library:
    """Registers all of a shared library's ops and kernels, or none of them.

    Loading the same file again changes nothing. The result's `close()` takes the registrations
    back; the code itself stays in the process.
    """
    from opreg._native.plugins import load

    return load(path)


def load_inline(
    name: str,
    source: str,
    *,
    language: Literal["c", "c++", "cuda"] | None = None,
    flags: Sequence[str] = (),
) -> Library:
    """Compiles the source of a plug-in, unless the cache has it, and loads it.

    The language is C++ by default, or CUDA if the source has a `__global__` function or includes
    a CUDA header. `flags` go to the compiler. An edited source replaces what the last one of this
    `name` registered.
    """
    from opreg._native.building import build
    from opreg._native.plugins import load

    return load(build(name, source, language, flags, get_include()), inline_name=name)


def from_tvm_ffi(function: Callable[..., Any], *, strided: bool = False) -> Callable[..., Any]:
    """A `tvm_ffi.Function` as a native kernel, for `op.impl("CUDA")(kernel)`.

    The function gets the op's arguments and then its fresh results, and runs on the caller's
    stream. Its tensors are in C order, unless `strided` says that it follows strides.
    """
    from opreg._native.tvm import adapt

    return adapt(function, strided)
