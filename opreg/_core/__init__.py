"""Ops, the registry, Tensors and dispatch. The names here are what the layers above use most."""

from opreg._C import configure
from opreg._core import hooks, reachable  # noqa: F401
from opreg._core.device import CPU, Device
from opreg._core.dispatch import call, constant, default_device, number_of
from opreg._core.dispatch import dispatch as _dispatch
from opreg._core.execute import HANDLE_RULES, PURE_FORMS, SHAPE_ONLY
from opreg._core.op import Op
from opreg._core.registry import define_builtin
from opreg._core.state import interpreter
from opreg._core.tensor import (
    Array,
    Shape,
    Tensor,
    as_scalar,
    blank,
    blank_like,
    is_floating,
    needs_grad,
    wrap,
)
from opreg._core.views import memo, root_of, touch
from opreg._symbolic import SymBool, SymFloat, SymInt

configure(
    tensor_type=Tensor,
    sym_int=SymInt,
    sym_bool=SymBool,
    sym_float=SymFloat,
    interpreter_var=interpreter,
    dispatch=_dispatch,
    scalar_of=number_of,
)

__all__ = [
    "CPU",
    "HANDLE_RULES",
    "PURE_FORMS",
    "SHAPE_ONLY",
    "Array",
    "Device",
    "Op",
    "Shape",
    "Tensor",
    "as_scalar",
    "blank",
    "blank_like",
    "call",
    "constant",
    "default_device",
    "define_builtin",
    "hooks",
    "interpreter",
    "is_floating",
    "memo",
    "needs_grad",
    "root_of",
    "touch",
    "wrap",
]
