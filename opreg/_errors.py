"""Every error that opreg raises. Each also derives from the built-in a Python user would catch."""

from typing import Any, TypeVar

from numpy.exceptions import AxisError as NumpyAxisError
from numpy.linalg import LinAlgError as NumpyLinAlgError

from opreg._context import context

E = TypeVar("E", bound=Exception)


class OpregError(Exception):
    """The base of all of opreg's errors. An exception from a user's kernel is never wrapped."""


def note_refusal(error: Exception) -> None:
    if (noted := context.get().refusals) is not None:
        noted.append(error)


def _refusal(cls: type[E]) -> type[E]:
    """For an error that the plain function would not meet, so its `except` is not meant for it."""

    def __init__(self: E, *args: object) -> None:
        Exception.__init__(self, *args)
        note_refusal(self)

    cls.__init__ = __init__  # type: ignore[method-assign, assignment]
    return cls


class SchemaError(OpregError, ValueError):
    """A schema does not parse, or means nothing. Mend the underlined part."""


class RegistrationError(OpregError, ValueError):
    """A key, option or function does not fit the op. Nothing was registered."""


class DuplicateRegistrationError(RegistrationError):
    """A name or key is taken. Remove one of the two sites, or pass `override=True`."""


class UnknownOpError(OpregError, AttributeError, LookupError):
    """No op has this name. Import the module that defines it."""


class UnknownNameError(OpregError, AttributeError):
    """A backward asked `ctx` for an argument that its op does not have."""


class CallError(OpregError, TypeError):
    """Arguments do not fit a schema or a function. The kernel did not run."""


class ReadOnlyError(CallError, ValueError):
    """A written argument cannot be written. Pass a copy of it."""


class ResultError(OpregError, TypeError):
    """An impl returned what its schema or its Abstract impl rules out. Mend one of them."""


@_refusal
class MissingKernelError(OpregError, NotImplementedError):
    """The op has no impl for the key that a call needs. Register one, or a Composite."""


class DeviceError(OpregError, ValueError):
    """A text names no device. Write a name and an optional index, as in "cuda:1"."""


class BackendError(OpregError, RuntimeError):
    """A device has no backend, or its backend failed to load. The message gives the reason."""


class ShapeError(OpregError, ValueError):
    """Shapes, axes or values do not fit a built-in op, as they would not in NumPy."""


class IndexingError(OpregError, IndexError):
    """An index is out of bounds, or of a kind that NumPy does not take."""


class AxisError(OpregError, NumpyAxisError):
    """An axis does not exist in an array of this rank."""


class ConversionError(OpregError, TypeError):
    """Data was asked of a value that has none, or whose gradient would be lost.

    Keep the value a Tensor, or `detach()` it.
    """


@_refusal
class UnsupportedError(OpregError, NotImplementedError, TypeError):
    """opreg has no rule for this NumPy function or option. Wrap the call in a custom op."""


class LinAlgError(OpregError, NumpyLinAlgError):
    """A solver cannot take this matrix: it is singular, not square, or the like."""


class DivisionError(OpregError, ZeroDivisionError):
    """An average has no weight to divide by. Give weights that do not sum to zero."""


class FloatError(OpregError, FloatingPointError):
    """A graph met an error that its `np.errstate` raises. Catch it around the call of the graph."""


@_refusal
class CaptureError(OpregError, RuntimeError):
    """A graph could differ from the function, so none was made. The message gives the cure."""


class GuardError(OpregError, ValueError):
    """A graph was called outside its assumptions, and wrote nothing.

    Capture again with these arguments, or let `opreg.compile` do that.
    """


class GraphError(OpregError, ValueError):
    """A pass would leave, or has left, a malformed graph. The message names the node."""


class GraphFileError(OpregError, ValueError):
    """A graph cannot be saved, or a file loaded. No file was changed. The message says why."""


class ExportError(OpregError, ValueError):
    """ONNX cannot express a graph. No file was changed. The message names the node and its line."""


class RequirementError(OpregError, ValueError):
    """A condition given to `opreg.require`, or a declared bound on a size, does not hold."""


@_refusal
class GradientError(OpregError, RuntimeError):
    """A gradient cannot be computed rightly. The message names the op and what it lacks."""


class OpCheckError(OpregError, AssertionError):
    """An op does not do what its schema or impls claim. `faults` lists each fault, with a cure."""

    faults: tuple[Any, ...] = ()


class MissingExtraError(OpregError, ImportError):
    """An optional package is missing. The message names the extra that installs it."""


class PluginError(OpregError, ImportError):
    """A native plug-in cannot be loaded, and nothing of it was registered. Rebuild it."""


class BuildError(OpregError, RuntimeError):
    """`load_inline` has no compiler or cache, or the source does not compile. See the message."""


class KernelError(OpregError, RuntimeError):
    """A native kernel failed, and may have written. The message is the kernel's own.

    It is also a ValueError, TypeError, IndexError or MemoryError where the kernel says so.
    """


class RangeError(OpregError, OverflowError):
    """A number does not fit the dtype that it must take. Use a wider dtype."""
