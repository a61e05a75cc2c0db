"""The call path, written in C++ (csrc/)."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Final, Generic, Self, TypeAlias

import numpy as np
from typing_extensions import ParamSpec, TypeVar

from opreg._core.device import Device
from opreg._core.interpreter import Tracer
from opreg._core.memory.views import View, Watch
from opreg._core.tensor import Tensor

_P = ParamSpec("_P", default=...)
_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])
_R_co = TypeVar("_R_co", covariant=True, default=Any)
_Handler: TypeAlias = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_Kernel: TypeAlias = tuple[Callable[..., Any], Callable[..., Any] | None, bool]

class OpBase(Generic[_P, _R_co]):
    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R_co: ...
    def _bind(self, /, *args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Checks a call and gives its arguments as a kernel would get them."""

    def _run(self, key: str, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any:
        """Runs a device's kernel on its buffers. NotImplemented if no kernel takes them."""

    def _call_torch(self, otherwise: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A call of the torch op. `otherwise` gets it unless it is a common one, unwatched."""

    def _run_torch(self, values: Sequence[Any], for_torch_op: bool, /) -> Any:
        """Runs the kernel for torch tensors. NotImplemented unless the call is a common one."""

    def _set_kernels(
        self,
        kernels: dict[str, tuple[_Kernel, ...]],
        retired: bool,
        diverts: Callable[[Any], bool] | None = None,
        is_in_torch: bool = False,
        /,
    ) -> None:
        """Replaces the table of (fn, when, contiguous), which a call tries in order.

        While `diverts(op)` is true, each call goes to the dispatcher. With `is_in_torch`, one with
        no array in it goes to opreg.torch.
        """

class TensorBase:
    """The fields of a `Tensor`."""

    # None if abstract or traced. Not named `_data`, which numpy.ma takes from any object.
    _buffer: Any
    _shape: tuple[Any, ...]  # These two stay empty where `_buffer` is a NumPy array.
    _dtype: Any
    _device: Device
    _scalar: bool  # NumPy would hold an immutable scalar here.
    _readonly: bool
    _bare: bool  # Wraps a bare array for the length of one call.
    _borrowed: bool  # The user holds its device buffer too, so a write cannot replace that.
    _strides: tuple[int, ...] | None  # NumPy's, on a device without views. None is C order.
    _unsaved: str | None  # Why a backward cannot read this one's data.

    # See "The model of views" in _core/memory/views.py.
    _view: View | None
    _base: Tensor | None
    _version: int
    _watch: Watch | None
    _memo: tuple[int, dict[Any, Any]] | None

    # What a tracer or a device without views holds for it, as of version `_stamp`.
    _owner: Tracer | None
    _value: Any
    _stamp: int
    _source: str | None
    _aliasing: Any
    _origin: int  # What the untraced function has in its place: see `_core/origins.py`.

    # Its place on the tape, as of version `_edge_stamp`.
    _edge: Any
    _edge_stamp: int
    _grad: Tensor | None

    @property
    def shape(self) -> tuple[Any, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def device(self) -> Device: ...

def wrap(buffer: Any, device: Device = ..., /) -> Tensor:
    """A new root Tensor over a buffer of `device`, by default the CPU."""

def abstract_tensor(shape: Any, dtype: Any, device: Device = ..., /) -> Tensor:
    """A new abstract Tensor. `dtype` is an `np.dtype`."""

def call_plain(op: Any, values: tuple[Any, ...], /) -> Any:
    """The fast path: runs or records a call with one fresh result, real CPU Tensors and numbers.

    No interpreter may be current. Any other call gives NotImplemented.
    """

def run_plain(op: Any, values: tuple[Any, ...], /) -> Tensor:
    """Runs the CPU kernel of a call that `call_plain` has accepted."""

class SavedTensor:
    """What a backward knows of one Tensor: its shape and dtype, and its data if that was saved."""

    shape: Final[tuple[Any, ...]]
    dtype: Final[np.dtype[Any]]
    tensor: Final[Tensor | None]
    watch: Final[Watch | None]
    def __new__(cls, like: Tensor, saved: Tensor = ..., watch: Watch = ..., /) -> Self: ...

def keep_plain(
    values: tuple[Any, ...], saved: tuple[bool, ...], watch: type, edge_of: Any, result: Tensor, /
) -> tuple[list[Any], list[Any], list[Any]]:
    """What the tape saves of a fast-path call: its values, its Tensors' edges, and its outputs."""

def neighbours(array: Any, tensors: list[Tensor], /) -> list[int]:
    """The positions of the Tensors that hold a NumPy array whose bounds meet this one's."""

def profiled(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    on_code: Callable[[Any], int],
    on_frame: Callable[[Any, Any], None],
    on_call: Callable[[Any, Any], bool],
    on_question: Callable[..., Any],
    /,
) -> tuple[Any, bool]:
    """`fn(*args)` under a profile hook of this thread, and whether that stayed to the end.

    `on_question(frame, function, *args)` gets each call of `id`, and of `type` or `isinstance` on
    what may be a stand-in. It gives the answer, or None for Python's own.
    """

def note_collection(phase: str, info: Any, /) -> None:
    """For `gc.callbacks`: that hook reports nothing of what the collector runs."""

def unwatched(operands: Any, fn: Callable[..., Any], /, *args: Any) -> Any:
    """`fn(*args)`, a built-in function. That hook pauses unless `operands` can run user code."""

def unwatched_method(fn: _F, /) -> _F:
    """A method that is `unwatched`, with all its arguments as the operands."""

def for_others(own: Any, read: Callable[[Any], Any], holder: Any, /) -> Any:
    """`own` if the running code is opreg's, else `read(holder)`."""

def first_doubt(guards: tuple[Any, ...], start: int, absent: object, /) -> int | None:
    """The position of the first guard from `start` on whose addresses or bytes differ."""

def fingerprint(
    call: Any, parameters: tuple[Tensor, ...], written: tuple[int, ...], may_have_edges: bool, /
) -> tuple[bytes, list[Any], list[Any]] | None:
    """All that a guard can see of a nest and some Tensors, their arrays, and the other objects.

    The bytes hold containers, numbers, text and each array's dtype, shape, strides and
    writeability. Any other object is there by its address. None for a rare dtype, if an array at a
    position in `written` may overlap another, or if a parameter is no real CPU Tensor or, without
    `may_have_edges`, may need a gradient.
    """

def check_result(shape: Any, dtype: Any, check: Any, result: Any, bindings: Any, /) -> None:
    """Calls `check(result, bindings)`, unless `result` is an ndarray of this shape and dtype."""

def all_fit(gradients: Any, values: list[Any], /) -> bool:
    """Whether a tuple has None or a like real CPU Tensor for each `SavedTensor` in `values`."""

def map_leaves(fn: Callable[[Any], Any], value: Any, kind: Any, /) -> Any:
    """`value` with `fn` applied to each instance of `kind` in its lists, tuples, dicts, slices."""

def leaves(value: Any, kind: Any, /) -> list[Any]:
    """The instances of `kind` that `map_leaves` would find, in its order."""

def untrack(holder: object, nest: Any, kind: type, /) -> None:
    """Hides `holder`, and the lists, tuples and `kind`s of a nest, from the cycle collector."""

def line_outside(folders: tuple[str, ...], /) -> str:
    """The innermost "file:line" on the stack whose file is in none of these folders."""

def array_class(is_subclass: bool, /) -> Any:
    """A new class whose instances are laid out as ndarray's, derived from that or from object."""

def set_class(array: Any, cls: type, /) -> None:
    """Changes the class of an array in place, among ndarray and those of `array_class`."""

def kernels_running() -> int:
    """How many kernels the calling thread is inside."""

class setting:
    """`with setting(variable, value, ...):` gives up to four context variables values."""

    def __new__(cls, variable: ContextVar[_T], value: _T, /, *more: Any) -> Self: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

def using(**fields: Any) -> setting:
    """`with using(stack=None):` gives fields of the `Context` in `_context.py` values."""

def set_allocator(choice: object, /) -> object:
    """Makes NumPy fill new memory with a byte, between guard zones. Gives the choice to go back."""

def count_overruns() -> int:
    """How many of this thread's guarded allocations since the last count were written beyond."""

def note_alias(op: Any, argument: int, /) -> None:
    """Tells `take_alias`."""

def take_alias(op: Any, /) -> int:
    """The argument that a fresh result of this thread's last call shared memory with, or -1."""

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
    context_var: ContextVar[Any],
    dispatch: _Handler,
    scalar_of: Callable[[Any], Any],
) -> None:
    """Says which calls leave the call path, and where they go."""

def configure_tape(grad_var: ContextVar[Any], record_plain: Callable[[Any, Any], Any]) -> None:
    """Says where a fast-path call goes if it may need a gradient and the variable is True."""

def set_foreign_handler(type: type, handler: _Handler | None) -> None:
    """Sends a call that holds a value of this type to `handler`, unbound and unchecked."""

def configure_torch(support: ModuleType, probes: Any, /) -> None:
    """Makes ops take torch tensors. See `opreg.torch._routes`."""

def outline(values: Sequence[Any], /) -> list[Any]:
    """The values, with (shape, dtype, device, version) in place of each torch tensor."""

def are_eager(grads: tuple[Any, ...], /) -> bool:
    """Whether a backward has plain tensors, and no tape, mode or tracer is on."""

def placed_gradients(
    found: Any, outlines: list[Any], tensor_at: tuple[int, ...], count: int, /
) -> tuple[Any, ...] | None:
    """One for each argument, if `found` is plainly one of the right shape for each tensor."""

def holds_alone(box: list[Any], /) -> bool:
    """True only if nothing but this list of one result leads to the memory of its tensors."""
