"""`NativeKernel`: a C function as a kernel. The call itself is in csrc/native_*.cpp."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, final

import numpy as np

from opreg._backends.discovery import get_backend, usable_backend
from opreg._C import KernelBase
from opreg._core import registry
from opreg._core.buffers import BufferOps, buffer_ops
from opreg._core.contiguous import run_contiguous
from opreg._core.device import Device, device_of_buffer
from opreg._core.keys import ROLE_KEYS
from opreg._core.schema_info import info_of
from opreg._core.values import describe, tensor_arguments
from opreg._errors import CallError, UnsupportedError
from opreg._native import abi, errors
from opreg._native.shapes import Described, result_specs
from opreg._native.signatures import Misfit, check_signature

if TYPE_CHECKING:
    from opreg._core.op import Op
    from opreg._schema import Schema


class Options(NamedTuple):
    """What a bridge or a checker decides in the host's place. C++ reads the first three."""

    stream: int | None = None  # The raw handle, where 0 is the default stream.
    empty: Callable[[tuple[int, ...], np.dtype[Any]], Any] | None = None  # Makes each result.
    contiguous: bool = False
    buffers: BufferOps | None = None  # Copies the arguments whose layout the kernel cannot take.
    on_copies: bool = False


@final  # The call path knows a native kernel by the base of its type.
class NativeKernel(KernelBase):
    """`address` is an OpregKernel, and `context` its first argument."""

    def __new__(cls, address: int, context: int, flags: int, **_: Any) -> Self:
        return super().__new__(cls, address, context, flags)

    def __init__(
        self,
        address: int,
        context: int,
        flags: int,
        *,
        location: str,
        signature: str | None = None,
        owner: object = None,
    ) -> None:
        self.__name__ = "(native)"
        self.location = location
        self._signature = signature
        self._owner = owner  # Keeps the context alive.
        self._home: tuple[str, str] | None = None  # The op and key that it was last registered for.

    def run(self, op: Op, key: str, values: Sequence[Any], options: Options = Options()) -> Any:  # noqa: B008
        """Runs on checked values in schema order, whose tensors are arrays or DLPack producers."""
        return self._call(op, key, tuple(values), options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._home is None:
            raise CallError('this kernel has no schema yet. Register it: op.impl("CPU")(kernel).')
        op = registry.lookup(self._home[0])
        if problem := self._attach_to_schema(
            op.schema, self._home[1]
        ):  # The name may have a new schema.
            raise CallError(f"{op.name}: this kernel {problem}")
        return self.run(op, self._home[1], info_of(op).join(*op._bind(*args, **kwargs)))

    def __repr__(self) -> str:
        return f"<native kernel at {self.location}>"

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a native kernel is an address in this process. Pickle its op.")

    def _attach_to_schema(self, schema: Schema, key: str) -> str | None:
        if key in ROLE_KEYS:
            return "cannot be native: only a device's kernel can. For shapes, use m.impl_abstract."
        try:
            check_signature(schema, self._signature)
        except Misfit as misfit:
            return str(misfit)
        self._home = schema.full_name, key
        return None

    # C++ calls the rest by name.

    _dtype_code = staticmethod(abi.dtype_code)
    _device_code = staticmethod(abi.device_code)

    def _refuse(self, op: Op, reason: str, argument: int, detail: Any) -> NoReturn:
        raise errors.refusal(op, reason, argument, detail)

    def _fail(self, op: Op, key: str, status: int, kind: int, message: bytes | None) -> NoReturn:
        raise errors.failure(op, key, self.location, status, kind, message)

    def _infer(
        self, op: Op, key: str, index: int, values: tuple[Any, ...], tensors: list[Described]
    ) -> tuple[Any, ...]:
        return result_specs(op, Device(key, index), values, tensors)

    def _place(
        self, op: Op, key: str, values: tuple[Any, ...], stream: int | None
    ) -> tuple[Device, tuple[int, int], int]:
        """The device of a call that is not on the CPU, and the stream to run it on."""
        tensors = tensor_arguments(op.schema, *info_of(op).split(values))
        found = [device_of_buffer(tensor) for _, tensor in tensors[:1]] + list(values)
        device = Device(key, next((d.index for d in found if isinstance(d, Device)), 0))
        if stream is None:
            backend = usable_backend(device)  # Another library's arrays work without one.
            stream = None if backend is None else backend.stream(device.index)
        return device, abi.device_code(device), stream or 0

    def _empty(self, device: Device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return get_backend(device).empty(shape, dtype, device.index)

    def _export(self, op: Op, key: str, buffer: Any, stream: int) -> object:
        """A DLPack capsule whose data is ready on the stream."""
        if not hasattr(buffer, "__dlpack__"):
            raise UnsupportedError(
                f"{op.name}: the native {key} kernel cannot see into {describe(buffer)}. Give that "
                "type a __dlpack__ method."
            )
        # DLPack spells CUDA's default stream 1, and other devices' None.
        options = {"stream": stream or (1 if key == "CUDA" else None)}
        try:
            return buffer.__dlpack__(**options, max_version=(1, 0))
        except TypeError:  # A producer from before DLPack 1.0.
            return buffer.__dlpack__(**options)

    def _run_on_copies(
        self, op: Op, key: str, values: tuple[Any, ...], unfit: list[Any], given: Options | None
    ) -> Any:
        options = given or Options()
        if options.on_copies:
            raise UnsupportedError(
                f"{op.name}: the native kernel needs {describe(unfit[0])} aligned and in C order, "
                "and its copy is not. Pass one that is."
            )
        info = info_of(op)

        def again(*args: Any, **kwargs: Any) -> Any:
            return self.run(op, key, info.join(args, kwargs), options._replace(on_copies=True))

        copier = _Copier(options.buffers or buffer_ops(key), unfit)
        return run_contiguous(op, key, again, *info.split(values), copier)


class _Copier(BufferOps):
    """Copies just the buffers that the host found unfit, into the machine's byte order too."""

    def __init__(self, inner: BufferOps, unfit: list[Any]) -> None:
        self._inner = inner
        self._unfit = set(map(id, unfit))

    def is_contiguous(self, buffer: Any) -> bool:
        return id(buffer) not in self._unfit

    def copy(self, buffer: Any) -> Any:
        if isinstance(buffer, np.ndarray) and not buffer.dtype.isnative:
            return buffer.astype(buffer.dtype.newbyteorder("="), order="C")
        return self._inner.copy(buffer)

    def assign(self, destination: Any, source: Any) -> None:
        self._inner.assign(destination, source)

    def shares_memory(self, a: Any, b: Any) -> bool:
        return self._inner.shares_memory(a, b)
