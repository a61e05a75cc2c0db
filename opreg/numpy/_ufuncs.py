"""The ufuncs' other names, and what the rest of the package needs to call any ufunc."""

from opreg.numpy._arithmetic import absolute, conjugate, divide, power, remainder
from opreg.numpy._logic import invert, left_shift, right_shift
from opreg.numpy._pointwise import OPS as OPS
from opreg.numpy._transcendental import arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh
from opreg.numpy._ufunc_calls import apply as apply

__all__ = [
    "abs",
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_not",
    "bitwise_right_shift",
    "conj",
    "mod",
    "pow",
    "true_divide",
]

abs, conj, mod, pow, true_divide = absolute, conjugate, remainder, power, divide
acos, asin, atan, atan2 = arccos, arcsin, arctan, arctan2
acosh, asinh, atanh = arccosh, arcsinh, arctanh
bitwise_invert = bitwise_not = invert
bitwise_left_shift, bitwise_right_shift = left_shift, right_shift
