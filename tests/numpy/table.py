"""The table of built-in functions: what a row is, and the inputs that it stands for.

Each `rows_<topic>.py` holds a list `ROWS`, and the `test_table_*.py` files drive them all:

    row("sum", lambda xp, x: xp.sum(x, axis=0), "n m")
    row("log", lambda xp, x: xp.log(x), arr("*", lo=0.5))
    row("take", lambda xp, x, i: xp.take(x, i, axis=0), "n m", index("k", below="n"))

The oracle is the same function with NumPy as `xp` and bare arrays. Where that raises, for a dtype
or a size, opreg must raise too, so a row need not list what NumPy rejects. A row may write its
arguments, and may return any nest of tuples and lists.
"""

import importlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

import ml_dtypes
import numpy as np


def _dtypes(*names):
    return tuple(np.dtype(name) for name in names)


BOOL = _dtypes("bool")
SIGNED = _dtypes("int8", "int32", "int64")
UNSIGNED = _dtypes("uint8", "uint64")
INTEGERS = SIGNED + UNSIGNED
FLOATS = _dtypes("float16", "float32", "float64")
NARROW = _dtypes(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn)
COMPLEX = _dtypes("complex64", "complex128")
REAL = BOOL + INTEGERS + FLOATS + NARROW
ALL = REAL + COMPLEX
# One of each kind, for functions that only move elements and for a function's further options.
FEW = _dtypes("bool", "int64", "float32", "float64")

# The first is the example that graphs are captured on. All of its sizes differ, and exceed 1.
SIZES = (
    {"n": 3, "m": 4, "k": 2, "b": 5},
    {"n": 6, "m": 2, "k": 5, "b": 3},
    {"n": 1, "m": 1, "k": 1, "b": 1},
    {"n": 0, "m": 3, "k": 1, "b": 2},
    {"n": 2, "m": 0, "k": 0, "b": 0},
)


@cache
def _code(size):
    return compile(size, "<size>", "eval")


@dataclass(frozen=True)
class Arg:
    """One array argument. See `arr`."""

    shape: str
    dtype: object = None
    lo: float | None = None
    hi: float | None = None
    make: Callable | None = None
    grad: bool = True

    def shape_at(self, sizes, zero_d=False):
        spec = self.shape
        if spec == "*":
            spec = "" if zero_d else "n m"
        return tuple(max(eval(_code(size), {}, dict(sizes)), 0) for size in spec.split())


def arr(shape, dtype=None, *, lo=None, hi=None, make=None, grad=True):
    """An argument of a row.

    shape: sizes in n, m, k and b, such as "n 2*m 1". "" is 0-d, and "*" is both "n m" and 0-d.
    dtype: fixed, if it is not to follow the row's dtypes.
    lo, hi: the range of ordinary values (-3 to 3). The pass with special values ignores it.
    make: `make(rng, shape, dtype, sizes)` gives the values, which are then never made special.
    grad: False leaves a floating argument out of the gradient checks.
    """
    return Arg(shape, dtype, lo, hi, make, grad)


def index(shape, below, dtype="int64", *, negative=True):
    """Indices into an axis of size `below`. For an empty axis they are 0, and so out of range."""

    def make(rng, shape, dtype, sizes):
        size = eval(str(below), {}, dict(sizes))
        return rng.integers(-size if negative else 0, max(size, 1), shape)

    return arr(shape, dtype, make=make)


def mask(shape):
    return arr(shape, "bool")


@dataclass(frozen=True)
class Row:
    """One call of a built-in function. The options of `row` are the fields after `args`."""

    name: str
    fn: Callable
    args: tuple[Arg, ...]
    dtypes: tuple = ALL
    # Stands in for `fn(np, *arrays)` as `oracle(*arrays)`, where NumPy has no such function.
    oracle: Callable | None = None
    # Whether `fn(np, *tensors)` reaches opreg as well. It does not for factories.
    protocol: bool = True
    # Whether to run it on NaN, infinities, signed zeros and the ends of integer ranges.
    special: bool = True
    # False where NumPy itself leaves the sign of a zero open, as in max(0.0, -0.0).
    signed_zeros: bool = True
    # False where the order of a fresh result in memory departs from NumPy's.
    layout: bool = True
    # False where the function needs data, so that it only runs eagerly.
    traced: bool = True
    # False where the row holds a bare array with axes, which only the CPU takes.
    devices: bool = True
    # True where a graph may answer other sizes with a GuardError. It may never be wrong.
    pins: bool = False
    # True where the graph keeps a node with no Composite: linalg, fft, foreign ufuncs.
    opaque: bool = False
    # The highest order of derivative to check. It is 0 where finite differences mean nothing.
    grad: int = 2
    # Scales the tolerance, which is a few units in the last place of the result's dtype.
    tol: float = 1.0
    topic: str = ""

    @property
    def id(self):
        return f"{self.topic}-{self.name}"

    @property
    def main_dtype(self):
        """The dtype for the checks that vary something else."""
        return np.dtype("float64") if np.dtype("float64") in self.dtypes else self.dtypes[0]

    @property
    def any_rank(self):
        return any(arg.shape == "*" for arg in self.args)

    def expect(self, *arrays):
        return self.oracle(*arrays) if self.oracle else self.fn(np, *arrays)

    def inputs(self, dtype=None, sizes=SIZES[0], *, special=False, zero_d=False, layout="C"):
        """Fresh arrays, with the same values each time. `layout` is "C", "F" or "strided"."""
        dtype = np.dtype(self.main_dtype if dtype is None else dtype)
        arrays = _values(self.name, self.args, dtype, tuple(sizes.items()), special, zero_d)
        return [_laid_out(values, layout) for values in arrays]


@lru_cache(maxsize=32)
def _values(name, args, dtype, sizes, special, zero_d):
    rng, sizes, arrays = np.random.default_rng(zlib.crc32(name.encode())), dict(sizes), []
    for arg in args:
        own = np.dtype(dtype if arg.dtype is None else arg.dtype)
        shape = arg.shape_at(sizes, zero_d)
        if arg.make:
            values = np.array(arg.make(rng, shape, own, sizes)).astype(own)
        else:
            values = _ordinary(rng, shape, own, arg)
            if special:
                _sprinkle(rng, values)
        arrays.append(values)
    return arrays


def row(name, fn, *args, dtypes=ALL, **options):
    """A row that calls `fn(xp, *arrays)`. A string among `args` is short for `arr(string)`."""
    args = tuple(arr(arg) if isinstance(arg, str) else arg for arg in args)
    return Row(name, fn, args, _dtypes(*dtypes), **options)


@cache
def all_rows():
    rows = []
    for path in sorted(Path(__file__).parent.glob("rows_*.py")):
        module = importlib.import_module(f"tests.numpy.{path.stem}")
        rows += [replace(each, topic=path.stem.removeprefix("rows_")) for each in module.ROWS]
    return tuple(rows)


def is_real_float(dtype):
    return dtype.kind == "f" or "float" in dtype.name


def _ordinary(rng, shape, dtype, arg):
    lo = -3 if arg.lo is None else arg.lo
    hi = 3 if arg.hi is None else arg.hi
    if dtype.kind == "b":
        values = rng.random(shape) < 0.5
    elif dtype.kind in "iu":
        lo = int(np.ceil(max(lo, 0) if dtype.kind == "u" else lo))
        values = rng.integers(lo, max(int(hi), lo), shape, endpoint=True)
    elif dtype.kind == "c":
        values = rng.uniform(lo, hi, shape) + 1j * rng.uniform(lo, hi, shape)
    else:
        values = rng.uniform(lo, hi, shape)
    return np.array(values).astype(dtype)


def _sprinkle(rng, values):
    """Overwrites two thirds of the elements with special values."""
    if values.dtype.kind == "b":
        return
    if values.dtype.kind in "iu":
        info = np.iinfo(values.dtype)
        pool = np.array([info.min, info.max, 0, 1, info.max - 1, 0], values.dtype)
    else:
        with np.errstate(all="ignore"):
            pool = np.array([np.nan, np.inf, -0.0, 0.0, -np.inf, 1, -1, 1e-5]).astype(values.dtype)
    flat = values.reshape(-1)
    places = rng.permutation(flat.size)[: (2 * flat.size + 2) // 3]
    flat[places] = np.resize(rng.permutation(pool), places.size)


def _laid_out(values, layout):
    if layout != "strided" or values.ndim == 0:
        return np.array(values, order="F" if layout == "F" else "C")
    # Every second element of a larger buffer, from an offset, with the first axis reversed.
    buffer = np.zeros([2 * size + 1 for size in values.shape], values.dtype)
    view = buffer[(slice(1, None, 2),) * values.ndim][::-1]
    view[...] = values
    return view
