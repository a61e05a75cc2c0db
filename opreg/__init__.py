"""Define a custom operator once: run it, differentiate it, capture it and lower it."""

import importlib as _importlib
import typing as _typing

from opreg import numpy
from opreg._backends import Backend, get_backend, register_backend
from opreg._core import Device, Op, Tensor
from opreg._core.abstract_eval import abstract, dynamic_size
from opreg._core.decorators import custom_op, define, impl, impl_abstract
from opreg._core.library import Library
from opreg._core.modes import Mode
from opreg._core.namespaces import ops
from opreg._errors import (
    AxisError,
    BackendError,
    BuildError,
    CallError,
    CaptureError,
    ConversionError,
    DeviceError,
    DivisionError,
    DuplicateRegistrationError,
    ExportError,
    FloatError,
    GradientError,
    GraphError,
    GraphFileError,
    GuardError,
    IndexingError,
    KernelError,
    LinAlgError,
    MissingExtraError,
    MissingKernelError,
    OpCheckError,
    OpregError,
    PluginError,
    RangeError,
    ReadOnlyError,
    RegistrationError,
    RequirementError,
    ResultError,
    SchemaError,
    ShapeError,
    UnknownNameError,
    UnknownOpError,
    UnsupportedError,
)
from opreg._native import from_tvm_ffi, get_include, load_inline, load_plugin
from opreg._ops import functional_forms as _forms  # noqa: F401
from opreg._ops import linearity as _linearity  # noqa: F401
from opreg._ops.basics import require
from opreg._schema import Schema, parse_schema
from opreg._symbolic import Dim
from opreg._transforms import gradient_marks as _marks  # noqa: F401
from opreg._transforms.autograd import grad, no_grad
from opreg.numpy._tensor import tensor

if _typing.TYPE_CHECKING:
    from opreg._compile import (
        Graph,
        Node,
        Value,
        compile,
        decompose,
        evaluate,
        leaf,
        merge_repeats,
        primitives,
        remove_dead_code,
        replace_nodes,
        rewrite,
    )
    from opreg._compile.capture import capture
    from opreg._transforms.functionalize.eager import functionalize
    from opreg._transforms.jvp import jvp
    from opreg._transforms.vjp import vjp
    from opreg._transforms.vmap import vmap
    from opreg.testing import checked, opcheck
    from opreg.testing._profile import profile

__version__ = "0.1.0"

# These load on first use, so that a package which only defines ops does not pay for them.
_SUBMODULES = ("jax", "onnx", "testing", "torch")
# Any other name is one of `_compile`.
_HOMES = {
    "profile": "testing._profile",
    "checked": "testing",
    "functionalize": "_transforms.functionalize.eager",
    "opcheck": "testing",
    "jvp": "_transforms.jvp",
    "vjp": "_transforms.vjp",
    "vmap": "_transforms.vmap",
}

if not _typing.TYPE_CHECKING:  # Or any misspelt name would pass the type check.

    def __getattr__(name):
        if name in _SUBMODULES:
            return _importlib.import_module(f"opreg.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'opreg' has no attribute {name!r}")
        home = _importlib.import_module(f"opreg.{_HOMES.get(name, '_compile')}")
        return globals().setdefault(name, getattr(home, name))

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "AxisError",
    "Backend",
    "BackendError",
    "BuildError",
    "CallError",
    "CaptureError",
    "ConversionError",
    "Device",
    "DeviceError",
    "Dim",
    "DivisionError",
    "DuplicateRegistrationError",
    "ExportError",
    "FloatError",
    "GradientError",
    "Graph",
    "GraphError",
    "GraphFileError",
    "GuardError",
    "IndexingError",
    "KernelError",
    "Library",
    "LinAlgError",
    "MissingExtraError",
    "MissingKernelError",
    "Mode",
    "Node",
    "Op",
    "OpCheckError",
    "OpregError",
    "PluginError",
    "RangeError",
    "ReadOnlyError",
    "RegistrationError",
    "RequirementError",
    "ResultError",
    "Schema",
    "SchemaError",
    "ShapeError",
    "Tensor",
    "UnknownNameError",
    "UnknownOpError",
    "UnsupportedError",
    "Value",
    "abstract",
    "capture",
    "checked",
    "compile",
    "custom_op",
    "decompose",
    "define",
    "dynamic_size",
    "evaluate",
    "from_tvm_ffi",
    "functionalize",
    "get_backend",
    "get_include",
    "grad",
    "impl",
    "impl_abstract",
    "jvp",
    "leaf",
    "load_inline",
    "load_plugin",
    "merge_repeats",
    "no_grad",
    "numpy",
    "opcheck",
    "ops",
    "parse_schema",
    "primitives",
    "profile",
    "register_backend",
    "remove_dead_code",
    "replace_nodes",
    "require",
    "rewrite",
    "tensor",
    "vjp",
    "vmap",
]
