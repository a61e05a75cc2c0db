"""An OpenCL device for opreg. Importing this registers the kernels of the primitives."""

import opreg
from opreg_opencl import primitives, runtime


class OpenCL(opreg.Backend):
    name = "opencl"
    buffer_type = runtime.Buffer
    dtypes = tuple(runtime.C_TYPES)

    def __init__(self):
        runtime.devices()  # An error here becomes the reason why the backend did not load.

    def upload(self, array, index):
        return runtime.upload(array, index)

    def download(self, buffer):
        return runtime.download(buffer)

    # All that follows is optional.

    def empty(self, shape, dtype, index):
        return runtime.empty(shape, dtype, index)

    def write_slice(self, buffer, update, starts, steps):
        primitives.write_slice(buffer, update, starts, steps)

    def index_of(self, buffer):
        return buffer.index

    def stream(self, index):
        return runtime.queue(index).int_ptr

    def synchronize(self, index=0):
        runtime.queue(index).finish()

    def device_count(self):
        return len(runtime.devices())
