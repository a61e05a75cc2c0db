"""`from_exported`: a program of `torch.export` as a Graph.

`flattening` reads the FX graph into Steps: by the `rules`, or for an op that has none by its
`expansion`. `running` then calls them under `capture`, so the result is a graph like any other.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

import opreg.numpy as xp
from opreg._compile import Graph, remove_dead_code
from opreg._compile.capture import Capture
from opreg._core import CPU, Tensor, abstract_tensor
from opreg._core.stack import current_tracer
from opreg._errors import CallError, UnsupportedError
from opreg._ops.writes import assign
from opreg._symbolic import ShapeEnv
from opreg._transforms.functionalize.may_alias import alias_state
from opreg.torch._arrays import numpy_dtype
from opreg.torch._importer import state
from opreg.torch._importer.flattening import Flattener
from opreg.torch._importer.layouts import deciding_steps, layout_of
from opreg.torch._importer.running import Runner
from opreg.torch._importer.sizes import source_patterns
from opreg.torch._importer.steps import Step, hint, some_value
from opreg.torch._importer.structure import Structure
from opreg.torch._private import tree_flatten_with_path

_WRITES = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)


def from_exported(program: ExportedProgram) -> Graph:
    """The graph of an exported model. It takes the model's inputs as arrays, in the same nest.

    It holds copies of the parameters and buffers, and refuses sizes that the program does not
    allow. If the program calls ops that are not supported, one `UnsupportedError` lists them all.
    """
    if not isinstance(program, ExportedProgram):
        raise CallError(
            f"from_exported takes an ExportedProgram, but got {type(program).__name__}. Call "
            "torch.export.export(model, example_inputs) first."
        )
    return remove_dead_code(_Import(program).graph())


class _Import:
    def __init__(self, program: ExportedProgram) -> None:
        self.program, self.flattener = program, Flattener()
        self.in_spec: Any = program.call_spec.in_spec
        self.names = _argument_names(program, self.in_spec.child(0).num_children)
        self.inputs: list[Step] = []
        self.held: dict[Step, Tensor] = {}
        self.constants: dict[Step, Any] = {}
        self.targets: dict[str, Step] = {}  # By the names under which the program writes them.
        given = self._placeholders()

        # A class of the model's, such as a cache, may compute with the tensors that it is built of.
        nest = self.in_spec.unflatten([_blank(step.like) for step in self.inputs])
        paths = [path for path, _ in tree_flatten_with_path(nest)[0]]
        self.flattener.sizes.check_inputs(program, self.inputs, source_patterns(paths, self.names))
        outputs = self.flattener.inline(program.graph_module, given)
        if self.flattener.missing:
            raise _unsupported(self.flattener.missing)
        specs = list(zip(program.graph_signature.output_specs, outputs, strict=True))
        self.outputs = [value for spec, value in specs if spec.kind is OutputKind.USER_OUTPUT]
        self.writes = [(self.targets[str(s.target)], v) for s, v in specs if s.kind in _WRITES]

    def _placeholders(self) -> list[Any]:
        program, add = self.program, self.flattener.add
        specs = program.graph_signature.input_specs
        tensors = {**program.state_dict, **program.constants}
        kept = [s.target for s in specs if s.kind in (InputKind.PARAMETER, InputKind.BUFFER)]
        copies = state.copies({name: tensors[name] for name in map(str, kept)})
        tied: dict[int, Step] = {}
        given: list[Any] = []
        for spec, node in zip(specs, program.graph.find_nodes(op="placeholder"), strict=True):
            name, like = spec.target or spec.arg.name, node.meta.get("val")
            if spec.kind is InputKind.USER_INPUT:
                self.inputs.append(step := add(None, (), getattr(spec.arg, "value", like)))
            elif name in copies:
                step = tied.get(id(copies[name])) or add(None, (), like)
                tied[id(copies[name])], self.held[step] = step, copies[name]
            elif spec.kind is InputKind.CONSTANT_TENSOR:
                self.constants[step := add(None, (), like)] = tensors[name]
            else:  # The token of effects, or an object that only unsupported ops take.
                step = add(None)
                self.constants[step] = None
            self.targets[name] = step
            given.append(step)
        return given

    def graph(self) -> Graph:
        arguments, results = Structure(self.in_spec), Structure(self.program.call_spec.out_spec)
        written = {t.root for step in self.flattener.steps for t in step.writes}
        written.update(target for target, _ in self.writes)
        for step, tensor in self.constants.items():
            if step in written:
                self.held[step] = state.copies({"a constant": tensor})["a constant"]

        def forward(*args: Any, **kwargs: Any) -> Any:
            kwargs = {
                key: kwargs[key] for key in self.in_spec.child(1).context
            }  # They came sorted.
            given = {self.inputs[at]: leaf for at, leaf in arguments.leaves((args, kwargs)).items()}
            for step, tensor in self.constants.items():
                given[step] = None if tensor is None else xp.asarray(state.constant(tensor))
            # All of them and in order, so that `graph.parameters` follows the program.
            tracer: Any = current_tracer()
            given.update({step: tracer.lift(tensor, CPU) for step, tensor in self.held.items()})
            outputs, values = Runner(self.flattener.steps, self.outputs, self.writes, given).run()
            for (target, _), value in zip(self.writes, values, strict=True):
                assign(given[target], value)
            for step in deciding_steps(self.flattener.steps, self.outputs) & {*self.inputs}:
                if type(tensor := given.get(step)) is Tensor and tensor.ndim:
                    source: Any = alias_state(tensor).source
                    tracer.parent.layouts.guards[source.index] = layout_of(step.like)
            return results.nest(outputs)

        forward.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [
                inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD)
                for name in self.names
            ]
        )
        env = ShapeEnv()
        args, kwargs = arguments.nest(_examples(env, [step.like for step in self.inputs]))
        return Capture(forward, False).run(tuple(args), dict(kwargs))


def _blank(like: Any) -> Any:
    if not isinstance(like, torch.Tensor):
        return hint(like)
    return torch.empty([*map(some_value, like.shape)], dtype=like.dtype, device="meta")


def _argument_names(program: ExportedProgram, count: int) -> list[str]:
    """Of those that the export gave by position. The order of the others is not the model's."""
    signature = program.module_call_graph[0].signature
    names = signature.forward_arg_names if signature is not None else None
    return names[:count] if names else [f"arg_{i}" for i in range(count)]


def _examples(env: ShapeEnv, likes: list[Any]) -> list[Any]:
    """Abstract inputs, with one symbol for each expression among PyTorch's sizes."""
    symbols: dict[Any, Any] = {}

    def size_of(size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        if (expression := size.node.expr).is_number:
            return int(expression)
        if expression not in symbols:
            symbols[expression] = env.input_symbol("size", hint(size), min=None)
        return symbols[expression]

    return [
        abstract_tensor([*map(size_of, like.shape)], numpy_dtype(like.dtype), CPU)
        if isinstance(like, torch.Tensor)
        else size_of(like)
        for like in likes
    ]


def _unsupported(missing: dict[str, list[str]]) -> UnsupportedError:
    lines = []
    for what, sources in sorted(missing.items()):
        calls = f"{len(sources)} calls, the first" if len(sources) > 1 else "called"
        lines.append(f"  {what} ({calls} at {sources[0] or 'an unknown line'})")
    return UnsupportedError(
        "from_exported does not support these ops of the program:\n"
        + "\n".join(lines)
        + "\nDefine each as an opreg op and call that in the model, or write it with other ops."
    )
