"""Buffers, and one in-order queue for each device."""

import dataclasses
import functools
import importlib.resources
import math
import threading

import numpy as np
import pyopencl as cl

C_TYPES = {
    np.dtype(np.bool_): "uchar",
    np.dtype(np.int32): "int",
    np.dtype(np.int64): "long",
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
}
# With one size of work group, a driver compiles each kernel once.
_GROUP = 64
# A kernel object holds its arguments from when they are set until it is enqueued.
_lock = threading.RLock()


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """Elements in C order. opreg reads only `shape` and `dtype`."""

    memory: cl.Buffer
    shape: tuple[int, ...]
    dtype: np.dtype
    index: int

    @property
    def size(self):
        return math.prod(self.shape)


@functools.cache
def devices():
    """Those that can build a kernel in double precision."""
    found, reasons = [], []
    for device in (d for platform in cl.get_platforms() for d in platform.get_devices()):
        try:
            cl.Program(cl.Context([device]), "kernel void probe(double x) {}").build()
            found.append(device)
        except cl.Error as error:
            reasons.append(str(error))
    if not found:
        raise RuntimeError("\n".join(["no OpenCL device can build a kernel.", *reasons]))
    return found


@functools.cache
def _queue(index):
    return cl.CommandQueue(cl.Context([devices()[index]]))


def queue(index):
    with _lock:
        return _queue(index)


def empty(shape, dtype, index):
    nbytes = max(math.prod(shape) * dtype.itemsize, 1)  # OpenCL has no empty buffer.
    memory = cl.Buffer(queue(index).context, cl.mem_flags.READ_WRITE, nbytes)
    return Buffer(memory, tuple(shape), dtype, index)


def upload(array, index):
    if not array.size:
        return empty(array.shape, array.dtype, index)
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    memory = cl.Buffer(queue(index).context, flags, hostbuf=array.reshape(-1))
    return Buffer(memory, array.shape, array.dtype, index)


def download(buffer):
    array = np.empty(buffer.size, buffer.dtype)
    if array.size:
        cl.enqueue_copy(queue(buffer.index), array, buffer.memory)
    return array.reshape(buffer.shape)


def copy(buffer):
    result = empty(buffer.shape, buffer.dtype, buffer.index)
    if buffer.size:
        cl.enqueue_copy(queue(buffer.index), result.memory, buffer.memory)
    return result


@functools.cache
def _kernels(index, dtype):
    source = importlib.resources.files(__package__).joinpath("kernels.cl").read_text()
    options = [f"-DT={C_TYPES[dtype]}", f"-DKIND_{dtype.kind.upper()}"]
    program = cl.Program(queue(index).context, source).build(options)
    return {kernel.function_name: kernel for kernel in program.all_kernels()}


def launch(name, dtype, count, *arguments):
    """Enqueues `count` items of a kernel. The first argument is a buffer; numbers go as longs."""
    if not count:
        return
    index = arguments[0].index
    values = [a.memory if isinstance(a, Buffer) else np.int64(a) for a in (count, *arguments)]
    with _lock:
        kernel = _kernels(index, dtype)[name]
        kernel(queue(index), (-(-count // _GROUP) * _GROUP,), (_GROUP,), *values)
