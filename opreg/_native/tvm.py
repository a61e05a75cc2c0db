"""Makes a native kernel of a tvm-ffi function. The call itself is in csrc/native_tvm.cpp."""

from __future__ import annotations

import ctypes
import importlib
from typing import Any, Final

from opreg._C import tvm_ffi_kernel
from opreg._core.sites import caller_site
from opreg._core.values import describe
from opreg._errors import PluginError, RegistrationError
from opreg._native import abi
from opreg._native.kernel import NativeKernel

# In the order of the members of csrc/native_tvm.cpp's Adapter.
_SYMBOLS: Final = (
    "TVMFFIFunctionCall",
    "TVMFFITensorFromDLPack",
    "TVMFFIObjectDecRef",
    "TVMFFIErrorMoveFromRaised",
    "TVMFFIEnvSetStream",
)


def adapt(function: Any, strided: bool) -> NativeKernel:
    try:
        tvm_ffi = importlib.import_module("tvm_ffi")  # It imports torch, where that is installed.
    except ImportError as error:
        raise PluginError(
            'from_tvm_ffi needs apache-tvm-ffi. Install it with: pip install "opreg[tvm]"'
        ) from error
    if not isinstance(function, tvm_ffi.Function):
        raise RegistrationError(
            f"from_tvm_ffi takes a tvm_ffi.Function, such as a member of a loaded module, but got "
            f"{describe(function)}. A Python function is a kernel as it is."
        )
    functions = function, tvm_ffi.get_global_func("ffi.Array")
    symbols = [ctypes.cast(tvm_ffi.LIB[name], ctypes.c_void_p).value or 0 for name in _SYMBOLS]
    address, context, memory = tvm_ffi_kernel(*[f.__chandle__() for f in functions], *symbols)
    return NativeKernel(
        address,
        context,
        abi.STRIDED if strided else 0,
        location=f"a tvm-ffi function, from {caller_site().location}",
        owner=(functions, memory),
    )
