"""The call path, written in C++ (csrc/)."""

from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Final, Generic, Self, TypeAlias

from typing_extensions import ParamSpec, TypeVar

_P = ParamSpec("_P", default=...)
_R_co = TypeVar("_R_co", covariant=True, default=Any)
_Handler: TypeAlias = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_Kernel: TypeAlias = tuple[Callable[..., Any], Callable[..., Any] | None, bool]

class OpBase(Generic[_P, _R_co]):
    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R_co: ...
    def _bind(self, /, *args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Checks a call and gives its arguments as a kernel would get them."""

    def _run(self, key: str, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any:
        """Runs a device's kernel on its buffers. NotImplemented if no kernel takes them."""

    def _set_kernels(self, kernels: dict[str, tuple[_Kernel, ...]], retired: bool, /) -> None:
        """Replaces the table of (fn, when, contiguous), which a call tries in order."""

class Loop:
    """Steps of (function, argument slots, result slot, mask of arguments it may overwrite)."""

    def __new__(
        cls,
        slots: list[Any],
        steps: list[tuple[Callable[..., Any], tuple[int, ...], int, int]],
        result: int,
        translate: Callable[[int, Exception], Exception],
        /,
    ) -> Self: ...
    def run(self, /, *inputs: Any) -> Any: ...

class KernelBase:
    address: Final[int]
    context: Final[int]
    flags: Final[int]
    @property
    def strided(self) -> bool:
        """Whether it follows strides, and so needs no C-ordered copies."""

    def __new__(cls, address: int, context: int, flags: int, /) -> Self: ...
    def _call(self, op: Any, key: str, values: tuple[Any, ...], options: Any, /) -> Any:
        """Runs a native kernel as the call path does, without the checks around it."""

def tvm_ffi_kernel(*addresses: int) -> tuple[int, int, object]:
    """An OpregKernel that calls a tvm-ffi function, its context, and the owner of that."""

def connect(support: ModuleType, device_type: type, cpu: object) -> None:
    """Gives the call path what bare calls need. Comes before the first op."""

def configure(
    tensor_type: type,
    sym_int: type,
    sym_bool: type,
    sym_float: type,
    interpreter_var: ContextVar[Any],
    dispatch: _Handler,
    scalar_of: Callable[[Any], Any],
) -> None:
    """Says which calls leave the call path, and where they go."""

def set_foreign_handler(type: type, handler: _Handler | None) -> None:
    """Sends a call that holds a value of this type to `handler`, unbound and unchecked."""
