"""Ops, the registry, Tensors and dispatch. The names here are what the layers above use most."""

from opreg._C import configure, connect
from opreg._context import context
from opreg._core import call_support, hooks
from opreg._core.definitions import define_builtin
from opreg._core.device import CPU, Device
from opreg._core.dispatch import call, constant, default_device, number_of
from opreg._core.dispatch import dispatch as _dispatch
from opreg._core.memory.views import bump_version, memo, root_of
from opreg._core.op import Op
from opreg._core.tensor import (
    Array,
    Shape,
    Tensor,
    abstract_like,
    abstract_tensor,
    as_scalar,
    is_floating,
    needs_grad,
    wrap,
)
from opreg._symbolic import SymBool, SymFloat, SymInt

connect(call_support, Device, CPU)
configure(
    tensor_type=Tensor,
    sym_int=SymInt,
    sym_bool=SymBool,
    sym_float=SymFloat,
    context_var=context,
    dispatch=_dispatch,
    scalar_of=number_of,
)

__all__ = [
    "CPU",
    "Array",
    "Device",
    "Op",
    "Shape",
    "Tensor",
    "abstract_like",
    "abstract_tensor",
    "as_scalar",
    "bump_version",
    "call",
    "constant",
    "default_device",
    "define_builtin",
    "hooks",
    "is_floating",
    "memo",
    "needs_grad",
    "root_of",
    "wrap",
]
