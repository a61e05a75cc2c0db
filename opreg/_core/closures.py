"""The Tensors that an op's Composite closes over, which a tracer does not see at the call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from opreg._context import context, using
from opreg._core.abstract_eval import AbstractEval
from opreg._core.device import Device
from opreg._core.eval import run_composite
from opreg._core.interpreter import Hint
from opreg._core.memory.views import root_of
from opreg._core.reachable import reachable_from
from opreg._core.schema_info import SchemaInfo, info_of, map_arguments, tensors_at
from opreg._core.stack import grad_enabled, setting
from opreg._core.tensor import Tensor, abstract_like
from opreg._errors import OpregError
from opreg._symbolic import ShapeEnv

if TYPE_CHECKING:
    from opreg._core.op import Op


def try_out(op: Op, run: Callable[[], object]) -> bool:
    """Calls `run`, which runs the Composite of `op`, and takes back what that changes in Python.

    False, with no call, where that may be impossible.
    """
    from opreg._pystate.trials import run_trial

    reachable = reachable_from(op)
    if reachable.is_pure:
        run()
    elif reachable.can_undo:
        run_trial(f"the Composite of {op.name}", run, reachable.roots, run)
    return reachable.can_undo


class Closure(AbstractEval):
    """One call of an op that has a Composite, which runs, with no data, only for `tensors`."""

    def __init__(self, op: Op, info: SchemaInfo, values: list[Any], device: Device) -> None:
        super().__init__()
        self.op, self.device = op, device
        self._values = map_arguments(abstract_like, info, values)
        self._found: list[tuple[Tensor, bool]] | None = None
        self._active_ops: set[Op] = set()
        # These two are known once `tensors` has been called.
        self.is_complete = True  # The Composite needed no data, so no Tensor is missing.
        self.written: list[Tensor] = []

    def tensors(self) -> list[tuple[Tensor, bool]]:
        """Each real Tensor that the Composite reads, and whether a gradient can pass that use."""
        if self._found is None:
            self._found = []
            with (
                using(
                    stack=self.stack,
                    impl_dependencies=None,
                    shape_env=ShapeEnv(context.get().shape_env),
                ),
                setting(grad_enabled, None),
            ):
                has_run = try_out(self.op, partial(self._trace, self.op, self._values, self.device))
            if not has_run:
                self.is_complete = False
                self._found = [
                    (t, True) for t in reachable_from(self.op).tensors if t._buffer is not None
                ]
        return self._found

    def _trace(self, op: Op, values: list[Any], device: Device) -> None:
        if op._builtin or op in self._active_ops or op._impl("Composite") is None:
            return
        if op.effectful and op._impl("Abstract"):
            self.is_complete = False
            return
        self._active_ops.add(op)
        # A Composite that needs data is traced as far as it gets.
        try:
            run_composite(op, info_of(op), list(values), device)
        except OpregError:
            self.is_complete = False
        self._active_ops.remove(op)

    def _note(self, tensor: Tensor, passes: bool) -> None:
        if self._found is not None and tensor._buffer is not None and not tensor._bare:
            self._found.append((tensor, passes))

    def concrete(self, tensor: Tensor) -> Tensor:
        self._note(tensor, False)
        return tensor

    def process(
        self, op: Op, info: SchemaInfo, values: list[Any], device: Device, hint: Hint | None = None
    ) -> Any:
        passes = grad_enabled.get() is not False and not op._detaches and not op._nondifferentiable
        for tensor in tensors_at(values, info.tensor_at):
            self._note(tensor, passes)
        for tensor in tensors_at(values, info.written_at):
            if (root := root_of(tensor))._buffer is not None and not root._bare:
                self.written.append(root)
        self._trace(op, values, device)
        return super().process(op, info, values, device)
