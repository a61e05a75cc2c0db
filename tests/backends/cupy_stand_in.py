"""A stand-in for CuPy that runs on the host, and is as strict and as unlike NumPy as CuPy is.

Its arrays refuse conversion to NumPy and mix with no host array. Results are in C order and never
scalars. An index out of bounds wraps around, the first of equal indices wins, integer `fmod` and
`power` go through floats, `solve` does not broadcast, and a solver reports a failure only when
asked to.
"""

import math
import sys
import types
from contextlib import contextmanager

import numpy as np

from opreg._backends import unregister_backend
from opreg._core.schema_info import map_leaves
from tests.native.producers import Labelled

state = types.SimpleNamespace(device=0, stream=0, count=2, linalg="ignore", synchronized=[])


class ndarray:
    __hash__ = None

    def __init__(self, array, index):
        if array.dtype.kind not in "biufc":
            raise ValueError(f"Unsupported dtype {array.dtype}")
        self._array, self.device = array, Device(index)
        self.shape, self.dtype, self.strides = array.shape, array.dtype, array.strides
        self.ndim, self.size, self.itemsize = array.ndim, array.size, array.itemsize
        flags = array.flags
        self.flags = types.SimpleNamespace(
            c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous
        )

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use .get().")

    @property
    def __cuda_array_interface__(self):
        return self._array.__array_interface__

    def __dlpack_device__(self):
        return 2, self.device.id

    def __dlpack__(self, **options):
        return Labelled(self._array, self.device.id).__dlpack__(**options)

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        own = getattr(cupy, ufunc.__name__, None) or getattr(special, ufunc.__name__, None)
        return own(*inputs, **options) if own and method == "__call__" else NotImplemented

    def __array_function__(self, function, types, args, options):
        module = {"numpy": cupy, "numpy.linalg": cupy.linalg, "numpy.fft": cupy.fft}
        own = getattr(module.get(function.__module__), function.__name__, None)
        return NotImplemented if own is None else own(*args, **options)

    def _view(self, array):
        return ndarray(array, self.device.id)

    def _key(self, key):
        key = _opened(key if type(key) is tuple else (key,))
        if not any(isinstance(item, np.ndarray) for item in key):
            return key if ... in key else (*key, ...)
        pairs = zip(key, self.shape, strict=False)
        return tuple(item % size if isinstance(item, np.ndarray) else item for item, size in pairs)

    def __getitem__(self, key):
        return self._view(self._array[self._key(key)])

    def __setitem__(self, key, value):
        key, value = self._key(key), _opened(value)
        assert not np.shares_memory(self._array, value), "a copy between overlapping arrays races"
        if isinstance(key[-1], np.ndarray):
            axis = sum(type(item) is slice for item in key)
            key, value = (*key[:axis], *[index[::-1] for index in key[axis:]]), np.flip(value, axis)
        self._array[key] = value

    def __int__(self):
        return int(self._array)

    def __bool__(self):
        return bool(self._array)

    def astype(self, dtype, copy=True):
        return self if not copy and dtype == self.dtype else _made(_opened(self).astype(dtype))

    def copy(self, order="C"):
        return self._view(_opened(self).copy(order))

    def take(self, indices, axis=None):
        return _made(_opened(self).take(_opened(indices), axis, mode="wrap"))

    def argsort(self, axis=-1):
        return _made(_opened(self).argsort(axis, kind="stable"))

    real = property(lambda self: self._view(self._array.real))
    imag = property(lambda self: self._view(self._array.imag))


def _opened(nest):
    def host(value):
        if isinstance(value, np.ndarray):
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        assert value.device.id == state.device, "an array is used on another device"
        return value._array

    return map_leaves(host, nest, (ndarray, np.ndarray))


def _made(nest):
    return map_leaves(
        lambda a: ndarray(np.array(a, order="C"), state.device), nest, (np.ndarray, np.generic)
    )


def _lifted(function, *keywords):
    def lifted(*args, **options):
        assert set(options) <= set(keywords), f"CuPy's {function} has no {options}"
        with np.errstate(all="ignore"):
            return _made(function(*_opened(args), **options))

    return lifted


def _viewing(name):
    return lambda self, *args: self._view(getattr(self._array, name)(*args))


def _through_floats(ufunc):
    def compute(x, y):
        return ufunc(x, y) if x.dtype.kind in "fc" else ufunc(1.0 * x, 1.0 * y).astype(x.dtype)

    return _lifted(compute)


def _add_at(x, key, updates):
    if x.dtype.name not in ("int32", "uint32", "uint64", "float16", "float32", "float64"):
        raise TypeError(f"cupy.add.at does not support {x.dtype}")
    np.add.at(x._array, x._key(key), _opened(updates))


def _solver(function, *keywords):
    def solve(*args, **options):
        try:
            return _lifted(function, *keywords)(*args, **options)
        except np.linalg.LinAlgError:
            if state.linalg == "raise":
                raise
            return _made(np.full(args[-1].shape, np.nan))

    return solve


def _solve(a, b):
    if b.ndim > 1 and a.shape[:-1] != b.shape[:-1]:
        raise ValueError("the stacks of a and b differ")
    return np.linalg.solve(a, b)


def _to_real(transform):
    def checked(x, n, axis, norm):
        real_terms = [k for k in {0, 0 if n % 2 else n // 2} if k < x.shape[axis]]
        assert not x.take(real_terms, axis).imag.any(), "cuFFT leaves the result undefined"
        return transform(x, n, axis, norm)

    return _lifted(checked)


def _asarray(a):
    return a if isinstance(a, ndarray) else _made(np.asarray(a))


def _as_strided(x, shape, strides):
    return x._view(np.lib.stride_tricks.as_strided(x._array, shape, strides))


def _broadcast_to(x, shape):
    return _as_strided(x, shape, np.broadcast_to(x._array, shape).strides)


@contextmanager
def _setting(name, value):
    old = getattr(state, name)
    setattr(state, name, value)
    try:
        yield
    finally:
        setattr(state, name, old)


class Device:
    def __init__(self, index):
        self.id = index

    def __enter__(self):
        self._outer, state.device = state.device, self.id

    def __exit__(self, *error):
        state.device = self._outer

    def synchronize(self):
        state.synchronized.append(self.id)


def stream(handle):
    """A block in which the current stream has this handle."""
    return _setting("stream", handle)


def _device_count():
    if not state.count:
        raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return state.count


def _module(name, **members):
    module = types.ModuleType(name)
    vars(module).update(members)
    return module


_ABSENT = {"isnat", "matvec", "spacing", "vecdot", "vecmat"}
_UFUNCS = {n: _lifted(f) for n, f in vars(np).items() if type(f) is np.ufunc and n not in _ABSENT}
_FUNCTIONS = "arange clip concatenate empty flatnonzero full ones round where zeros"
_SOLVERS = "cholesky det eigh eigvalsh inv lstsq pinv qr slogdet"
_OPERATORS = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "matmul": "matmul", "lt": "less"},
    **{"ge": "greater_equal", "ne": "not_equal", "and": "bitwise_and", "rshift": "right_shift"},
}

cupy = _module(
    "cupy",
    **_UFUNCS | {"fmod": _through_floats(np.fmod), "power": _through_floats(np.power)},
    **{name: _lifted(getattr(np, name)) for name in _FUNCTIONS.split()},
    ndarray=ndarray,
    asarray=_asarray,
    asnumpy=lambda a: a._array.copy(),
    broadcast_to=_broadcast_to,
    may_share_memory=lambda a, b: np.may_share_memory(a._array, b._array),
    lib=_module("lib", stride_tricks=_module("stride_tricks", as_strided=_as_strided)),
    fft=_module("fft", **{n: _lifted(getattr(np.fft, n)) for n in np.fft.__all__}),
    linalg=_module(
        "linalg",
        **{name: _solver(getattr(np.linalg, name)) for name in _SOLVERS.split()},
        solve=_solver(_solve),
        svd=_solver(np.linalg.svd, "compute_uv"),
    ),
    cuda=_module(
        "cuda",
        Device=Device,
        get_current_stream=lambda: types.SimpleNamespace(ptr=state.stream),
        runtime=_module("runtime", getDeviceCount=_device_count),
    ),
)
cupy.add.at = _add_at
cupy.fft.irfft, cupy.fft.hfft = _to_real(np.fft.irfft), _to_real(np.fft.hfft)
special = _module("special", erf=_lifted(lambda x: np.vectorize(math.erf, [x.dtype])(x)))
MODULES = {
    "cupy": cupy,
    "cupyx": _module("cupyx", errstate=lambda linalg: _setting("linalg", linalg)),
    "cupyx.scipy.special": special,
}

for _name, _ufunc in _OPERATORS.items():
    setattr(ndarray, f"__{_name}__", _UFUNCS[_ufunc])
for _name in ("reshape", "swapaxes", "transpose", "view"):
    setattr(ndarray, _name, _viewing(_name))
for _name in "argmax argmin cumsum dot max min nonzero prod searchsorted std sum var".split():  # noqa: SIM905
    setattr(ndarray, _name, _lifted(getattr(np.ndarray, _name), "keepdims", "ddof", "dtype"))


@contextmanager
def as_cupy(count=2):
    """A block in which `import cupy` gives the stand-in, with this many GPUs."""
    saved = {name: sys.modules.get(name) for name in MODULES}
    unregister_backend("cuda")
    sys.modules.update(MODULES)
    try:
        with _setting("count", count):
            yield cupy
    finally:
        unregister_backend("cuda")
        for name, module in saved.items():
            del sys.modules[name]
            if module is not None:
                sys.modules[name] = module
