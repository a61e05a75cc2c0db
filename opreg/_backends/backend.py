"""`Backend`: what a vendor writes to add a device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np

from opreg._core import Array, Device, Op
from opreg._errors import UnsupportedError


class Backend:
    """A kind of device. A subclass gives `name`, `upload` and `download`; the rest is optional.

    A *buffer* is the vendor's own object, with `.shape` and `.dtype`. It needs no views and need
    not be writable: with pure kernels for `opreg.primitives()`, opreg supplies both.
    """

    name: str
    #: The class of the buffers. If it is given, an op can be called on bare ones.
    buffer_type: type | None = None
    #: The dtypes that the device holds, or None for all. Any other counts as a missing kernel.
    dtypes: Collection[Any] | None = None
    #: Whether an op with no kernel runs on the CPU, with a warning, in place of an error.
    cpu_fallback: bool = False

    # Its buffers are strided arrays that alias and are written as NumPy's are.
    _has_views = False

    def upload(self, array: Array, index: int) -> Any:
        """A buffer on device `index` with the data of a C-ordered array, which it may keep."""
        raise NotImplementedError

    def download(self, buffer: Any) -> Array:
        """The data of a buffer, once the work that makes it has ended."""
        raise NotImplementedError

    def borrow(self, array: Array, index: int) -> Any:
        """As `upload`, for the caller's own array, which saves a copy of it.

        The buffer goes to one call of a function from `compile`. That must not write the array,
        and must have finished reading it when it returns.
        """
        raise UnsupportedError(f"the {self.name} backend has no borrow")

    def donate(self, buffer: Any) -> Array:
        """As `download`, for a result of a part that is dead afterwards, which saves a copy of it.

        The array becomes the caller's. It must be writable, and valid for as long as it lives.
        """
        raise UnsupportedError(f"the {self.name} backend has no donate")

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], index: int) -> Any:
        """A buffer with any content. Native kernels get their results from here."""
        return self.upload(np.empty(shape, dtype), index)

    def write_slice(
        self, buffer: Any, update: Any, starts: Sequence[int], steps: Sequence[int]
    ) -> None:
        """`prim::update_slice`, in place. Without it, a write to a part copies the whole."""
        raise UnsupportedError(f"the {self.name} backend has no write_slice")

    def index_of(self, buffer: Any) -> int:
        """The index of the device that holds a bare buffer."""
        return 0

    def stream(self, index: int) -> int | None:
        """The handle of the caller's stream, for native kernels. None is the default stream."""
        return None

    def synchronize(self, index: int = 0) -> None:
        """Waits until the device has done all that it was given."""

    def device_count(self) -> int | None:
        """How many devices there are. With None, any index is passed on."""
        return None

    def compile(self, graph: Any) -> Callable[..., Sequence[Any]] | None:
        """A function that does the work of a `Graph`, or None to have its ops run one by one.

        `opreg.compile(fn, device=...)` asks once for each part that runs here, and each set of
        sizes. The graph writes nothing and has no symbolic size. The function takes a buffer for
        each of `graph.inputs`, and gives a new one for each of `graph.outputs`.
        """
        return None

    def supports(self, node: Any) -> bool:
        """Whether `compile` takes this `Node`, whose sizes may still be symbolic.

        An op that it does not take is decomposed, or else runs outside the parts. If a backend
        does not define this, the parts hold the ops that it has kernels for.
        """
        raise UnsupportedError(f"the {self.name} backend has no supports")

    @cached_property
    def fallbacks(self) -> Counter[str]:
        """How often each op, by name, has run on the CPU in this device's place."""
        return Counter()

    def __repr__(self) -> str:
        return f"<backend {getattr(self, 'name', 'with no name')}: {type(self).__qualname__}>"

    def _overrides(self, hook: str) -> bool:
        return getattr(getattr(self, hook), "__func__", None) is not getattr(Backend, hook)

    def _holds(self, dtype: np.dtype[Any]) -> bool:
        return self.dtypes is None or dtype in tuple(self.dtypes)

    def _on(self, device: Device) -> AbstractContextManager[Any]:
        """A block in which kernels run on this one of its devices."""
        return nullcontext()

    def _kernel(self, op: Op, values: Sequence[Any]) -> Callable[..., Any] | None:
        """Its own kernel for a built-in op. Any that is registered for the device comes first."""
        return None

    def _has_kernel(self, op: Op, values: Sequence[Any], results: Any) -> bool:
        """Whether `_kernel` has one for a call on abstract Tensors, whose sizes may be symbolic."""
        return self._kernel(op, values) is not None
