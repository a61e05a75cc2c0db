"""NumPy's functions on Tensors, as a namespace of the array API standard.

Each takes Tensors, bare arrays, scalars and nested lists, and gives Tensors.
"""

# ruff: noqa: F403

import typing as _typing

from numpy import bool as bool
from numpy import complex64 as complex64
from numpy import complex128 as complex128
from numpy import e as e
from numpy import float16 as float16
from numpy import float32 as float32
from numpy import float64 as float64
from numpy import inf as inf
from numpy import int8 as int8
from numpy import int16 as int16
from numpy import int32 as int32
from numpy import int64 as int64
from numpy import nan as nan
from numpy import newaxis as newaxis
from numpy import pi as pi
from numpy import uint8 as uint8
from numpy import uint16 as uint16
from numpy import uint32 as uint32
from numpy import uint64 as uint64

from opreg.numpy import _inspection, _methods  # noqa: F401
from opreg.numpy import fft as fft
from opreg.numpy import linalg as linalg
from opreg.numpy._arithmetic import *
from opreg.numpy._conversion import *
from opreg.numpy._creation import *
from opreg.numpy._cumulative import *
from opreg.numpy._diagonals import *
from opreg.numpy._dtypes import *
from opreg.numpy._einsum import *
from opreg.numpy._elementwise import *
from opreg.numpy._floats import *
from opreg.numpy._joining import *
from opreg.numpy._logic import *
from opreg.numpy._manipulation import *
from opreg.numpy._nans import *
from opreg.numpy._numerics import *
from opreg.numpy._ordinary import calls as _calls  # noqa: F401
from opreg.numpy._padding import *
from opreg.numpy._products import *
from opreg.numpy._quantiles import *
from opreg.numpy._reductions import *
from opreg.numpy._repeating import *
from opreg.numpy._samples import *
from opreg.numpy._selection import *
from opreg.numpy._sets import *
from opreg.numpy._sorting import *
from opreg.numpy._statistics import *
from opreg.numpy._transcendental import *
from opreg.numpy._ufuncs import *

__array_api_version__ = _inspection.API_VERSIONS[-1]
__array_namespace_info__ = _inspection.Info


def __getattr__(name: str) -> _typing.Any:
    if name == "bfloat16" or name.startswith("float8_"):
        import ml_dtypes  # Slow to import, so only when one of its dtypes is asked for.

        if hasattr(ml_dtypes, name):
            return getattr(ml_dtypes, name)
    raise AttributeError(f"module 'opreg.numpy' has no attribute {name!r}")
