"""Define a custom operator once: run it, differentiate it, capture it and lower it."""

from opreg import _backends, _core  # noqa: F401
from opreg import numpy as numpy
from opreg._autograd import grad, no_grad
from opreg._backends.native import from_tvm_ffi, get_include, load_inline, load_plugin
from opreg._core import Device, Op, Tensor
from opreg._core.abstract import abstract, dynamic_size
from opreg._core.decorators import custom_op, define, impl, impl_abstract
from opreg._core.library import Library
from opreg._core.modes import Mode
from opreg._core.namespaces import ops
from opreg._errors import *  # noqa: F403
from opreg._functional import forms as _forms  # noqa: F401
from opreg._prims.basics import require
from opreg._prims.creation import tensor
from opreg._schema import Schema, parse_schema
from opreg._symbolic import Dim
