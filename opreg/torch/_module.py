"""`to_module`: a graph as an `nn.Module` of ATen ops.

Dynamo traces only the taking apart and the building of nests. The run between is one call in its
graph, which AOTAutograd and export then trace to ATen ops. PyTorch's caches on disk take no graph
with a call that they do not know, so they are keyed by those ops.
"""

from __future__ import annotations

import keyword
from collections.abc import Callable, Sequence
from typing import Any, Final, Self

import numpy as np
import torch

from opreg._compile import guards
from opreg._compile.graph import Graph
from opreg._core import pytree
from opreg._core.pytree import Tree, flatten, key_types, unflatten
from opreg._core.registry import changes
from opreg._core.schema_info import info_of
from opreg._errors import CallError, GuardError, UnsupportedError
from opreg._ir.signature import ANY_KEYWORDS, CallGuards, canonical, check_registry
from opreg._lowering.program import leaf_stays
from opreg.torch import _private
from opreg.torch._aten import holds
from opreg.torch._custom_calls import has_kernel
from opreg.torch._host import Constant
from opreg.torch._module_guards import Binder, check_other, differs
from opreg.torch._module_marks import ModuleHost
from opreg.torch._module_state import Held, call_tree, copied_state, with_lifted_parameters
from opreg.torch._overlaps import guard_writes
from opreg.torch._programs import Executable
from opreg.torch._views import follow

_MISSING: Final = object()
_NUMBERS: Final = (bool, int, float)


def to_module(graph: Graph) -> torch.nn.Module:
    """A module of ATen ops that does what the graph does, writes included, on torch tensors.

    Its parameters and buffers are copies, named `p0`, `p1` and so on. Custom ops and custom
    gradients stay themselves. `UnsupportedError` names an op that PyTorch cannot run, and its line.
    """
    if not isinstance(graph, Graph):
        raise CallError(
            f"to_module takes a Graph, but got {type(graph).__name__}. Call "
            "opreg.capture(fn)(*examples) first."
        )
    signature = graph._signature
    if signature.outer_symbols or any(p._owner is not None for p in graph.parameters):
        raise UnsupportedError(
            f"the graph {graph._name} holds values of an enclosing capture. Capture it outside."
        )
    guards.check_state(signature.state)
    call = signature.call and CallGuards(
        signature.call.same, signature.call.distinct, fields=signature.call.fields
    )
    tensors, held = copied_state(graph)
    module = _Runner(with_lifted_parameters(graph), call, held).new_module()
    for name, tensor in tensors.items():
        if isinstance(tensor, torch.nn.Parameter):
            module.register_parameter(name, tensor)
        else:
            module.register_buffer(name, tensor)
    return module


class GraphModule(torch.nn.Module):
    """Each graph has a subclass, since Dynamo keeps what it compiles with a function's code."""

    _runner: _Runner

    def __init__(self) -> None:
        super().__init__()
        self._place = torch.device("cpu")  # For a run with no tensor to give one.

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        for dtype in {tensor.dtype for tensor in (*self.parameters(), *self.buffers())}:
            if (new := fn(torch.empty(0, dtype=dtype, device="cpu")).dtype) != dtype:
                raise UnsupportedError(
                    f"a graph's dtypes are fixed, so its module cannot go from {dtype} to {new}. "
                    "Capture again, or export again, with arrays of that dtype."
                )
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        try:
            self._place = fn(torch.empty(0, device=self._place)).device
        except NotImplementedError:  # No tensor comes back from meta.
            self._place = fn(torch.empty(0, device="cpu")).device
        return self

    def extra_repr(self) -> str:
        return f"{self._runner.graph._name}, {len(self._runner.graph.nodes)} nodes"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _Runner.new_module, (self._runner,), self.__getstate__()  # type: ignore[no-untyped-call]


class _Runner:
    """All of a module but its tensors. Copies of the module share it."""

    def __init__(self, graph: Graph, call: CallGuards | None, held: Sequence[Held]) -> None:
        self.graph, self._call, self._held = graph, call, held
        self._ops = {node.op for node in graph.nodes}
        self._lower()
        signature = graph._signature
        self._names = tuple(each.name for each in held)
        self._positional, self._tree = signature.positional, call_tree(graph)
        self._key_types, self._result_tree = key_types(self._tree), graph._tree
        # An FX graph can hold no other constants, so those go round it.
        self._objects = {
            at: slot.content
            for at, slot in enumerate(signature.slots)
            if slot.kind == "constant" and type(slot.content) not in _NUMBERS
        }
        results = graph._output_spec.results
        self._scalars = {
            at: Constant(np.asarray(content))
            for at, (_, content) in enumerate(results)
            if isinstance(content, np.generic) and holds(content.dtype)
        }
        self._count = len(results)
        self._fixed = {
            at: content
            for at, (kind, content) in enumerate(results)
            if kind == "constant" and at not in self._scalars
        }
        forward, self._traced_run = _generate(self, self._positional, self._tree)
        self._class = type("GraphModule", (GraphModule,), {"forward": forward, "_runner": self})

    def __reduce__(self) -> tuple[Any, ...]:
        return _Runner, (self.graph, self._call, self._held)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def new_module(self) -> GraphModule:
        return self._class()  # type: ignore[no-any-return]

    def _lower(self) -> None:
        self._epoch = changes.count
        check_registry(self.graph._signature, self._ops)
        self._executable = Executable(self.graph, ModuleHost())
        self._binder = Binder(self._executable.graph._signature, self._call)
        self._leaves = {op: leaf_stays(op) for op in _leaves_in(self.graph, self._executable.graph)}

    def _current(self) -> Executable:
        """Lowers again after a change to an impl that the lowering rests on."""
        guards.check_state(self.graph._signature.closures)
        if self._epoch != (epoch := changes.count):
            check_registry(self.graph._signature, self._ops)
            if not self._is_lowered():
                self._lower()
            self._epoch = epoch
        return self._executable

    def _is_lowered(self) -> bool:
        used = self._executable.graph._signature.impl_dependencies
        is_same = all(op._impl(key) is impl for (op, key), impl in used.items())
        return is_same and all(leaf_stays(op) == stays for op, stays in self._leaves.items())

    def _is_current(self, executable: Executable) -> bool:
        try:
            return self._current() is executable
        except GuardError:
            return False

    def forward(self, module: GraphModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Dynamo traces this."""
        given, tree = flatten(canonical(self._positional, args, kwargs))
        if tree != self._tree or (self._key_types and self._key_types != key_types(tree)):
            raise guards.bad_form(self._tree, tree)
        for at, content in self._objects.items():
            if given[at] is not content and not _is_equal(given[at], content):
                check_other(self.graph._signature.slots[at], given[at], {})
            given[at] = None
        given += [getattr(module, name) for name in self._names]
        run = self._traced_run if torch.compiler.is_dynamo_compiling() else self.run
        made = iter(run(module._place, given))
        results = [
            self._fixed[at] if at in self._fixed else next(made) for at in range(self._count)
        ]
        return unflatten(self._result_tree, iter(results))

    @_private.untraced
    def run(self, place: torch.device, given: Sequence[Any]) -> list[Any]:
        """The results that are no constants. Every guard is checked before anything is written."""
        if _private.is_jit_tracing():
            raise UnsupportedError("torch.jit.trace would drop the guards. Use torch.export.")
        output = _private.dynamo_output()
        is_trial = output is not None and _private.is_dynamo_fake_run(output)
        try:
            executable = self._current()
            sources, bindings, place = self._bind(executable, given, place)
            # After Dynamo's trial, AOTAutograd first runs it on tensors that are all apart.
            if (is_trial or output is None) and (problem := executable.memory_problem(sources)):
                raise differs(problem)
        except GuardError as error:
            if is_trial:  # Dynamo breaks its graph for this one, and the eager call then raises.
                raise NotImplementedError(f"GuardError: {error}") from error
            raise
        results = executable(sources, bindings, place)
        if is_trial:
            self._tell_dynamo(output, executable, sources)
        for at, constant in self._scalars.items():
            results[at] = constant(place).clone()
        return [result for at, result in enumerate(results) if at not in self._fixed]

    def _bind(self, executable: Executable, given: Sequence[Any], place: torch.device) -> Any:
        leaves = list(given)
        for at, content in self._objects.items():
            leaves[at] = content
        for at, (_, path, detached) in enumerate(self._held, len(leaves) - len(self._held)):
            if path or detached:
                leaves[at] = follow(leaves[at].detach() if detached else leaves[at], path)
        sources, bindings = self._binder(leaves)
        return sources, bindings, _on_one_device(executable, sources, place)

    def _tell_dynamo(self, output: Any, executable: Executable, fakes: list[torch.Tensor]) -> None:
        for op in {node.op.original for node in executable.graph.nodes}:
            is_ours = not (op._builtin or isinstance(op, _private.CustomOpDef))
            if is_ours and info_of(op).has_views and has_kernel(op):
                raise NotImplementedError(
                    f"{op.name} returns a view, which PyTorch's compilers take for a copy. Give it "
                    "a Composite, and decompose the graph."
                )
        specs = executable.graph._signature.sources
        overlapping = {at for at, spec in enumerate(specs) if spec.placement is not None}
        overlapping |= {spec.placement.leader for spec in specs if spec.placement is not None}
        for alias in executable.graph._output_spec.aliases:
            if alias.kind == "source" and alias.at in overlapping:
                raise NotImplementedError(
                    f"a result shows {specs[alias.at].name}, which overlaps a written tensor. "
                    "PyTorch's compilers would take that view from the wrong base. Return a copy."
                )
        pairs = zip(specs, fakes, strict=True)
        written = [_private.unwrapped(fake) for spec, fake in pairs if spec.written]

        def add_guards(module: Any) -> None:
            guard_writes(output, written)
            _private.add_guard(output, "opreg_graph_holds", lambda: self._is_current(executable))

        if not torch.compiler.is_exporting():
            output.add_graph_finalizer(add_guards)
        _private.forget_inner_symbols(output)


@torch.compiler.substitute_in_graph(pytree._attributes)
def _attributes(value: Any) -> dict[str, Any]:
    """Dynamo cannot trace the search for slots. A container that has any fails the guards."""
    return {} if isinstance(value, tuple) and not hasattr(value, "__dict__") else {**vars(value)}


def _leaves_in(*graphs: Graph) -> set[Any]:
    return {node.op.original for graph in graphs for node in graph.nodes if node.op.original._leaf}


def _is_equal(given: Any, content: Any) -> bool:
    """What Dynamo can trace of the comparison with a constant."""
    return type(content) in (str, bytes) and type(given) is type(content) and given == content


def _on_one_device(executable: Executable, sources: list[torch.Tensor], place: Any) -> Any:
    """The device of the run. As in PyTorch, a 0-d tensor may come from the CPU."""
    places = {tensor.device for tensor in sources}
    if len(places) < 2:
        return places.pop() if places else place
    specs, place = executable.graph._signature.sources, next(p for p in places if p.type != "cpu")
    for at, (spec, tensor) in enumerate(zip(specs, sources, strict=True)):
        if tensor.device != place and (tensor.ndim or spec.written or not tensor.is_cpu):
            raise GuardError(
                f"{spec.name} is on {tensor.device}, but other tensors of the call are on {place}. "
                "Call .to(device) on the module and its arguments."
            )
        sources[at] = tensor.to(place)
    return place


def _generate(runner: _Runner, positional: tuple[str, ...], tree: Tree) -> tuple[Any, Any]:
    """A `forward` that names the graph's arguments, for export, and the call for Dynamo's graph."""
    args, kwargs = (child or tree for child in tree.children)
    names = [name for name in positional if name != ANY_KEYWORDS][: len(args.children)]
    keywords = [] if ANY_KEYWORDS in positional else list(kwargs.keys or ())
    keywords = [name for name in keywords if _is_name(name) and name not in names]
    names = [name if _is_name(name) else f"arg_{at}" for at, name in enumerate(names)]
    names += [f"arg_{at}" for at in range(len(names), len(args.children))]
    declared = [f"{name}=_MISSING" for name in names] + ["*_args"]
    declared += [f"{name}=_MISSING" for name in keywords] + ["**_kwargs"]
    source = (
        f"def forward(self, {', '.join(declared)}):\n"
        f"    _args = _given([{', '.join(names)}]) + _args\n"
        f"    _kwargs = _given_by_name({{{', '.join(f'{n!r}: {n}' for n in keywords)}}}, _kwargs)\n"
        "    return _runner.forward(self, _args, _kwargs)\n"
        "def run_graph(place, given):\n"
        "    return _runner.run(place, given)\n"
    )
    scope = {"_runner": runner, "_MISSING": _MISSING, "_given": _given, "_given_by_name": _by_name}
    exec(compile(source, f"<opreg graph {runner.graph._name}>", "exec"), scope)
    scope["run_graph"].__module__ = __name__  # FX wants one.
    return scope["forward"], torch.compiler.allow_in_graph(scope["run_graph"])


def _is_name(name: str) -> bool:
    is_taken = name == "self" or name.startswith(("_", "arg_")) or keyword.iskeyword(name)
    return name.isidentifier() and not is_taken


def _given(values: list[Any]) -> tuple[Any, ...]:
    return tuple([value for value in values if value is not _MISSING])


def _by_name(named: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    return {**{key: value for key, value in named.items() if value is not _MISSING}, **others}
