"""`Tensor`: a wrapper of an array, or the shape and dtype of one."""

from __future__ import annotations

import copy
import math
import sys
from types import CodeType
from typing import TYPE_CHECKING, Any, NoReturn, final

import numpy as np

from opreg._C import TensorBase
from opreg._C import abstract_tensor as abstract_tensor
from opreg._C import wrap as wrap
from opreg._core import hooks
from opreg._core.describe import describe, user_line
from opreg._core.device import CPU, Device
from opreg._core.origins import IfUntracedHasIt, apparent_class
from opreg._core.stack import current_tracer, grad_enabled, setting
from opreg._errors import (
    CallError,
    CaptureError,
    ConversionError,
    GradientError,
    ShapeError,
    note_refusal,
)
from opreg._symbolic.callers import (
    asker_of_text,
    is_traced_code,
    use_of_text,
)

if TYPE_CHECKING:
    from opreg._core.memory.views import Path
    from opreg._transforms.autograd.members import GradientMembers
    from opreg.numpy._methods import ArrayMethods

    class _Members(ArrayMethods, GradientMembers): ...
else:
    _Members = object  # The layers above install those: see `install_members`.

Array = np.ndarray[Any, np.dtype[Any]]
Shape = tuple[Any, ...]  # Of ints and symbolic sizes.

_KEEP_A_TENSOR = (
    "Keep it a Tensor: make the array that receives it with np.zeros_like(x), or wrap that array "
    "with opreg.numpy.asarray(bare). Arrays from np.zeros, np.array and their kind take it too, if "
    "they are made inside the function that is traced and are spelled with `np.`: a name bound by "
    "`from numpy import zeros` does not. Where NumPy sees no Tensor, as in a list or "
    "in `bare.dot(x)`, use opreg.numpy. If SciPy made this call, set SCIPY_ARRAY_API=1 before you "
    "import it."
)
# An array or a scalar lacks these, so `hasattr` must not find them on a Tensor that stands for one.
_NOT_OF_ALL_ARRAYS: tuple[str, ...] = ("backward", "detach", "grad", "numpy", "requires_grad", "to")
_NOT_OF_ALL_ARRAYS += ("__index__", "__iter__", "__len__")
DETACH_FIRST = "If that is meant, call detach() first."


@final
class Tensor(TensorBase, _Members):
    """An array with a device, a gradient state and a version. It behaves as NumPy's arrays do.

    Make one with `opreg.tensor`, `opreg.abstract` or a factory of `opreg.numpy`.
    """

    __slots__ = ()  # Its fields are in C++, and `opreg/_C.pyi` says what they mean.

    # As for ndarray. A scalar that hashed by identity would silently miss in a dict.
    __hash__ = None  # type: ignore[assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> Tensor:
        raise CallError("opreg.Tensor is not called: use opreg.tensor(data) or opreg.abstract(...)")

    if not TYPE_CHECKING:

        @property
        def __class__(self):
            return apparent_class(self, sys._getframe(1))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def numpy(self) -> Array:
        """The data as a NumPy array: shared on the CPU, a copy from any other device."""
        return self._to_array(allow_transfer=True)

    def _real(self) -> Tensor | None:
        """A Tensor that holds this one's data, if the running program may depend on that."""
        tracer = current_tracer()
        if self._owner is not None and self._owner is not tracer and tracer is None:
            raise leaked(self)
        if self._unsaved is not None:
            raise GradientError(self._unsaved)
        real = self if tracer is None else tracer.concrete(self)
        return None if real is None or real._buffer is None else real

    def _refuse(self, action: str, cure: str) -> NoReturn:
        tracer = current_tracer()
        kind = "abstract" if self._buffer is None and self._owner is None else "traced"
        error = ConversionError(
            f"cannot {action}: this {describe(self)} is {kind}, so it has no data. {cure}"
        )
        if tracer is not None and not (tracer.refusal and compares(tracer.refusal[1])):
            tracer.refusal = error, _user_instruction()
        note_refusal(error)
        raise error

    def _refuse_if_taped(self, action: str, cure: str) -> None:
        """Refuses an action that would take this value off the tape."""
        if is_taped(self):
            raise ConversionError(
                f"cannot {action}: this {describe(self)} needs a gradient, which would be lost. "
                + cure
            )

    def _to_array(self, allow_transfer: bool, shares: bool = True) -> Array:
        real = self._real()
        if real is None:
            self._refuse("turn a Tensor into a bare array", _KEEP_A_TENSOR)
        self._refuse_if_taped("turn a Tensor into a bare array", f"{DETACH_FIRST} {_KEEP_A_TENSOR}")
        if real._device is not CPU and not allow_transfer:
            raise ConversionError(
                f"NumPy cannot read a Tensor on {real._device}: call numpy() or to('cpu')"
            )
        array = host_array(real)
        if self._scalar:
            return array.copy()
        if self._readonly or self._owner is not None:
            array = array.view()
            array.flags.writeable = False
        elif shares and real._device is CPU:
            hooks.lend(real)
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        try:
            array = self._to_array(allow_transfer=False, shares=not copy)
        except ConversionError:
            if not compares(_user_instruction()):
                raise
            if (real := self._real()) is None:
                shape = [size if type(size) is int else 1 for size in self.shape]
                return np.full(shape, _Unknown(), object)
            array = host_array(real)
        return np.array(array, dtype=dtype, copy=copy)

    def _number(self, action: str, cure: str) -> Any:
        real = self._real()
        if real is not None:
            return host_array(real)
        tracer = current_tracer()
        value = None if tracer is None else tracer.decided(self)
        if value is None:
            self._refuse(action, cure)
        return value

    def __bool__(self) -> bool:
        cure = "Compute both sides and choose with np.where, or state a fact with opreg.require."
        array = self._number("branch on data", cure)
        if array.size != 1:
            raise ShapeError(f"the truth of a {describe(self)} is ambiguous: use any() or all()")
        return bool(array)

    def _to_python(self, convert: Any) -> Any:
        cure = f"item() gives a symbolic number that ops and sizes take. {_KEEP_A_TENSOR}"
        array = self._number("turn a Tensor into a Python number", cure)
        if convert in (float, complex):  # An int is a step function, whose gradient is 0.
            self._refuse_if_taped(
                "turn a Tensor into a Python number",
                "If that is meant, call item(). Else use NumPy's functions, not those of math. "
                + _KEEP_A_TENSOR,
            )
        try:
            return convert(array)
        except TypeError as error:
            raise ConversionError(f"a {describe(self)} is no such number: {error}") from None

    def __int__(self) -> int:
        return self._to_python(int)  # type: ignore[no-any-return]

    def __index__(self) -> int:
        return self._to_python(np.ndarray.__index__)  # type: ignore[no-any-return]

    def __float__(self) -> float:
        return self._to_python(float)  # type: ignore[no-any-return]

    def __complex__(self) -> complex:
        return self._to_python(complex)  # type: ignore[no-any-return]

    def __len__(self) -> int:
        if not self.shape:
            raise ConversionError("a 0-d Tensor has no len()")
        return int(self.shape[0])

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self)
        return format(self._number("format a Tensor", "Print it outside the capture."), spec)

    def __repr__(self) -> str:
        if self._buffer is None:
            kind = "abstract" if self._owner is None else "traced"
            if self._owner is not None and is_traced_code(frame := asker_of_text(sys._getframe(1))):
                self._owner.texts = {*self._owner.texts, (user_line(), use_of_text(frame))}
            sizes = ", ".join(map(str, self._shape))
            return f"Tensor({kind} {self._dtype}[{sizes}] {self._device})"
        text = np.array2string(host_array(self), separator=", ", prefix="Tensor(")
        device = "" if self._device is CPU else f", device='{self._device}'"
        grad = ", requires_grad=True" if needs_grad(self) else ""
        return f"Tensor({text}, dtype={self.dtype}{device}{grad})"

    def __copy__(self) -> Tensor:
        return self.copy("K")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if (link := self._history()) is not None:
            return _view_again(copy.deepcopy(link.parent, memo), link.steps)
        tracer = current_tracer()
        if self._owner is None and (tracer is None or tracer.concrete(self) is self):
            rebuild, (data, *state) = self.__reduce__()
            return rebuild(None if data is None else data.copy("K"), *state)  # type: ignore[no-any-return]
        if not needs_grad(self):
            return self.copy("K")
        twin = self.detach().copy("K")
        twin._scalar, twin.requires_grad = self._scalar, True
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        if self._owner is not None:
            self._refuse("pickle a Tensor", "Use its copy() method.")
        if (link := self._history()) is not None:
            return _view_again, (link.parent, link.steps)
        data = None if self._buffer is None else host_array(self)
        state = (data, self.shape, self.dtype, self._device, needs_grad(self), self._scalar)
        return _rebuild, state


for _name in vars(Tensor).keys() & _NOT_OF_ALL_ARRAYS:
    setattr(Tensor, _name, IfUntracedHasIt(_name, vars(Tensor)[_name]))


class _Unknown:
    """An element with no data. `np.array_equal` swallows a failed conversion, but not this."""

    def __eq__(self, other: object) -> NoReturn:
        raise ConversionError(
            "cannot compare Tensors inside a list or tuple: they have no data. Use "
            "opreg.numpy.array_equal, or join them with np.stack first."
        )


def install_members(members: type) -> None:
    """Gives Tensor the members of a class that is its base only to a type checker."""
    for name, member in vars(members).items():
        if hasattr(member, "__get__") and name not in (
            "__dict__",
            "__weakref__",
            "__annotate_func__",
        ):
            is_hidden = name in _NOT_OF_ALL_ARRAYS
            setattr(Tensor, name, IfUntracedHasIt(name, member) if is_hidden else member)


def borrow(buffer: Any, device: Device) -> Tensor:
    """As `wrap`, over a buffer that the caller keeps.

    A write must reach that very buffer, and the caller may write it with no new version.
    """
    tensor = wrap(buffer, device)
    tensor._borrowed = True
    return tensor


def abstract_like(x: Any) -> Tensor:
    return abstract_tensor(x.shape, x.dtype, x.device)


def as_scalar(tensor: Tensor) -> Tensor:
    """Marks a fresh 0-d result as one that NumPy gives as an immutable scalar."""
    if not tensor.shape:
        tensor._scalar = True
    return tensor


def needs_grad(tensor: Tensor) -> bool:
    base = tensor._base
    if base is None:
        return tensor._edge is not None
    if tensor._edge is None and base._edge is None and base._base is None:
        return False
    return hooks.edge_of(tensor) is not None


def is_taped(tensor: Tensor) -> bool:
    """Whether what is computed from it here and now needs a gradient, or has a tangent."""
    if grad_enabled.get() and needs_grad(tensor):
        return True
    tracer = current_tracer()
    return tracer is not None and tracer.carries_derivative(tensor)


def is_floating(dtype: np.dtype[Any]) -> bool:
    """True for NumPy's real floats and for those of ml_dtypes, without loading that package."""
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.name.startswith(("float", "bfloat")))


def leaked(tensor: Tensor) -> CaptureError:
    assert tensor._owner is not None
    made = f"a traced {describe(tensor)}, made at {tensor._source},"
    if tensor._owner.closed:
        return CaptureError(
            f"{made} was used after its capture had ended. Return it from the captured function, "
            "or write it into a Tensor that the function closes over."
        )
    return CaptureError(
        f"{made} was used outside its capture: in another thread, a kernel or an Abstract impl. "
        "Pass it as an argument, or run the thread in contextvars.copy_context()."
    )


def _user_instruction() -> tuple[CodeType, int]:
    """The code and offset of the innermost instruction outside opreg that is running."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("opreg."):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def compares(instruction: tuple[CodeType, int]) -> bool:
    """Whether it is in a function of NumPy that answers False for all that it cannot convert."""
    functions: Any = (np.array_equal, np.array_equiv)
    return any(instruction[0] is function.__wrapped__.__code__ for function in functions)


def host_array(tensor: Tensor) -> Array:
    real = tensor if tensor._device is CPU else hooks.driver.transfer(tensor, CPU)
    return real._buffer  # type: ignore[no-any-return]


def _view_again(parent: Tensor, steps: Path) -> Tensor:
    with setting(grad_enabled, True):
        for op, args in steps:
            parent = op(parent, *args)
    return parent


def _rebuild(
    data: Array | None, shape: Shape, dtype: Any, device: Device, grad: bool, scalar: bool
) -> Tensor:
    tensor = abstract_tensor(shape, dtype, device) if data is None else wrap(data)
    if tensor._device != device:
        tensor = hooks.driver.transfer(tensor, device)
    tensor._scalar = scalar
    if grad:
        tensor.requires_grad = True
    return tensor
