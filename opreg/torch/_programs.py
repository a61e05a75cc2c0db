"""`Executable`: a graph as PyTorch's own ops, with its writes and the aliasing of its results.

Where a gradient may be asked for, the graph's functional nodes run as they are, since the tape
saves values that a write would spoil. Any other run writes in place: see `_in_place.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from opreg._compile.graph import Graph
from opreg._context import using
from opreg._errors import GradientError, UnsupportedError
from opreg._ir.layouts import old_value
from opreg._ir.nodes import Block, Value, values_in
from opreg._ir.output_spec import OutputAlias
from opreg._lowering.program import PLACE, HostProgram, lower
from opreg._ops.marks import WITH_GRADIENT
from opreg._ops.views import VIEW_DTYPE
from opreg.torch import _in_place, _private
from opreg.torch._custom_calls import prepare_custom_calls
from opreg.torch._dtensors import mesh_of
from opreg.torch._grafts import graft_view, may_differentiate
from opreg.torch._host import TorchHost
from opreg.torch._memory_guards import memory_problem
from opreg.torch._ownership import copied_results, is_saved, recomputed_from
from opreg.torch._storages import shares_storage
from opreg.torch._views import follow
from opreg.torch._writes import KEEP

_REAL = (torch.Tensor, torch.nn.Parameter)


class Executable:
    """Lowers a graph. `UnsupportedError` names an op that PyTorch cannot run, and its line.

    `graph` is the lowered one, which may have more guards and parameters.
    """

    def __init__(self, graph: Graph, host: TorchHost | None = None) -> None:
        self._host = host = host or TorchHost()
        self._untaped = _written_without_gradient(graph)
        graph = prepare_custom_calls(graph)
        has_writes = any(node.op._original is not None for node in graph.nodes)
        self._with_writes = lower(graph, _in_place.writing(host) if has_writes else host)
        self.graph = lower(self._with_writes, host) if has_writes else self._with_writes
        self._has_plan = _in_place.has_plan(self._with_writes.nodes)
        _check_dtypes(self.graph, host)
        self._specs = specs = self.graph._signature.sources
        self._needs_memory_guards = any(s.written or s.layout or s.placement for s in specs)
        self._changing = [i for i, spec in enumerate(specs) if spec.written or spec.placement]
        spec = self.graph._output_spec
        self._saved = recomputed_from(self.graph._block, spec) if self._changing else set()
        self._functional = _Program(self.graph, self.graph._block, spec.writes, host)

    @cached_property
    def _planned(self) -> _Program:
        graph, host = self._with_writes, _in_place.writing(self._host)
        plan = _in_place.plan_of(graph)
        return _Program(graph, plan.block, plan.writes, host)

    def memory_problem(self, sources: Sequence[torch.Tensor]) -> str:
        """Nothing, or why these tensors break the graph's assumptions on layout or overlap."""
        return memory_problem(self._specs, sources) if self._needs_memory_guards else ""

    def __call__(
        self, sources: Sequence[torch.Tensor], bindings: dict[Any, Any], place: torch.device
    ) -> list[Any]:
        """The pytree leaves of the result. The caller has checked the guards."""
        if _private.is_autocasting():
            with _private.no_autocast():
                return self._run(sources, bindings, place)
        return self._run(sources, bindings, place)

    def _run(
        self, sources: Sequence[torch.Tensor], bindings: dict[Any, Any], place: torch.device
    ) -> list[Any]:
        if sources and type(sources[0]) not in _REAL and (mode := _private.idle_fake_mode(sources)):
            with mode:  # Or constants and new arrays would be real.
                return self._run(sources, bindings, place)
        bindings = {**bindings, PLACE: place}
        is_taped = may_differentiate(sources)
        if self._has_plan and not is_taped and self._may_follow_plan(sources):
            program = self._planned
            outputs, paths = program(bindings, sources, False)
            for at, new in program.writes:
                sources[at].copy_(outputs[new])
        elif not self._changing:
            program = self._functional
            outputs, paths = program(bindings, sources, is_taped)
        else:
            program = self._functional
            outputs, paths = self._run_on_copies(sources, bindings, is_taped)
        return program.results(sources, outputs, paths)

    def _may_follow_plan(self, sources: Sequence[torch.Tensor]) -> bool:
        """Any exported program may be trained. One for inference may then raise, never differ."""
        if mesh_of(sources) is not None:  # A view of a DTensor may be a copy, and lose a write.
            return False
        if not torch.compiler.is_exporting():
            return True
        return not torch.is_grad_enabled() and _in_place.keeps_gradients(self._with_writes.nodes)

    def _run_on_copies(self, sources: Sequence[torch.Tensor], bindings: Any, is_taped: bool) -> Any:
        starts = list(sources)
        for at in self._changing:
            if self._specs[at].written and at not in self._untaped:
                _check_target(self._specs[at].name, sources[at])
            is_kept = is_taped and self._specs[at].value in self._saved and _is_compiled()
            starts[at] = KEEP(sources[at]) if is_kept else sources[at].clone()
        outputs, paths = self._functional(bindings, starts, is_taped)
        for at, new in self._functional.writes:
            if at in self._untaped and sources[at].requires_grad:
                with torch.no_grad():
                    sources[at].copy_(outputs[new])
            else:
                sources[at].copy_(outputs[new])
        return outputs, paths


class _Program:
    """The nodes of one way to run, and the epilogue."""

    def __init__(
        self, graph: Graph, block: Block, writes: Sequence[tuple[int, int]], host: TorchHost
    ) -> None:
        self.writes, self._spec = writes, graph._output_spec
        spec, signature = self._spec, graph._signature
        outputs = [spec.needed(block.outputs), [alias.steps for alias in spec.aliases]]
        symbols = (*signature.symbols, *signature.outer_symbols)
        with using(shape_env=None):
            self._program = HostProgram(block._replace(outputs=outputs), symbols, host)
        self._always, self._on_tape, self._if_saved = copied_results(block, spec)
        is_one = len(spec.results) == len(spec.aliases) == 1 and spec.results[0].kind == "array"
        self._only = spec.aliases[0].at if is_one and spec.aliases[0].kind == "fresh" else None

    def __call__(self, bindings: Any, sources: Sequence[torch.Tensor], is_taped: bool) -> Any:
        outputs, paths = self._program(bindings, sources)
        for at in self._always:
            outputs[at] = outputs[at].clone()
        if is_taped:
            for at in self._on_tape:
                outputs[at] = outputs[at].clone()
            for at in self._if_saved:
                # Each level of torch.func has a tape of its own.
                if _private.in_functorch() or is_saved(outputs[at]):
                    outputs[at] = outputs[at].clone()
        return outputs, paths

    def results(self, sources: Sequence[torch.Tensor], outputs: Any, paths: Any) -> list[Any]:
        if self._only is not None:
            return [outputs[self._only]]
        made: list[torch.Tensor] = []
        for alias, path in zip(self._spec.aliases, paths, strict=True):
            if alias.kind == "view":
                made.append(_view(made[alias.at], alias, path, outputs))
            else:
                made.append((sources if alias.kind == "source" else outputs)[alias.at])
        return [
            content if kind == "constant" else (made if kind == "array" else outputs)[content]
            for kind, content in self._spec.results
        ]


def _view(parent: torch.Tensor, alias: OutputAlias, path: Any, outputs: Any) -> torch.Tensor:
    own = None if alias.custom is None else outputs[alias.custom]
    if own is not None and own.requires_grad and not alias.detached:
        # The steps give its memory, but the custom op has the say on its gradient.
        is_view = shares_storage(_private.unwrapped(own), _private.unwrapped(parent))
        return own if is_view else graft_view(follow(parent, path), own)
    parent = parent.detach() if alias.detached else parent
    return follow(parent, path) if path else parent[...]


def _is_compiled() -> bool:
    """Then PyTorch would see through a `clone`, and save the input that is to be overwritten."""
    is_own = torch.compiler.is_exporting() or _private.in_functorch()
    return _private.is_functionalizing() and not is_own


def _check_dtypes(graph: Graph, host: TorchHost) -> None:
    """Those that no node shows."""
    dtypes = {spec.value.dtype: spec.name for spec in graph._signature.sources}
    for alias in graph._output_spec.aliases:
        dtypes |= {args[0]: "a result" for op, args in alias.steps if op is VIEW_DTYPE}
    for dtype, name in dtypes.items():
        if not host.holds(dtype):
            raise UnsupportedError(
                f"{name} is a {dtype} array, and PyTorch lacks that dtype. Use astype first."
            )


def _written_without_gradient(graph: Graph) -> set[int]:
    """The sources whose writes are all under `no_grad`, which leaves their history as it is."""
    heirs = {spec.value: at for at, spec in enumerate(graph._signature.sources) if spec.written}
    for node in graph.nodes if heirs else ():
        for at, new in enumerate(values_in(node.outputs)):
            old: Value | None = old_value(node, new) if node.no_grad else None
            if node.op is WITH_GRADIENT and node._values[2] is None:
                old = node._values[1][at]
            if old in heirs:
                heirs[new] = heirs[old]
    outputs = graph._block.outputs
    return {at for at, new in graph._output_spec.writes if heirs.get(outputs[new]) == at}


def _check_target(name: str, tensor: torch.Tensor) -> None:
    """PyTorch would say the same, but only after other writes."""
    base = _private.view_base(tensor)
    if torch.is_grad_enabled() and any(
        each is not None and each.requires_grad and each.is_leaf for each in (tensor, base)
    ):
        raise GradientError(
            f"the graph writes {name}, which is a leaf that requires a gradient, or a view of "
            "one. Call it under torch.no_grad(), or pass a clone()."
        )
