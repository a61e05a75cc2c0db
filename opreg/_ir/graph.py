"""What a `Graph` holds, which is all that passes and files need. `opreg._compile` runs one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

from opreg._core import Tensor
from opreg._core.pytree import Tree
from opreg._errors import CallError
from opreg._ir.nodes import Block, Node, Value
from opreg._ir.output_spec import OutputSpec
from opreg._ir.signature import Signature
from opreg._ir.use_def import UseDef


class GraphBase:
    """A block, with a signature that guards its inputs and a spec for its outputs."""

    parameters: tuple[Tensor, ...]
    _name: str
    _signature: Signature
    # Its inputs are the arguments' arrays, then the parameters. Its *flat outputs* are `outputs`,
    # then the bases of those that are views.
    _block: Block
    _output_spec: OutputSpec
    _tree: Tree | None  # The pytree structure of the function's result.

    @classmethod
    def _make(
        cls,
        name: str,
        signature: Signature,
        parameters: Sequence[Tensor],
        nodes: Sequence[Node],
        flat_outputs: Sequence[Any],
        output_spec: OutputSpec,
        tree: Tree | None,
    ) -> Self:
        graph = object.__new__(cls)
        inputs = tuple(spec.value for spec in signature.sources)
        graph._name, graph._signature, graph.parameters = name, signature, tuple(parameters)
        graph._block = Block(inputs, tuple(nodes), tuple(flat_outputs))
        graph._output_spec, graph._tree = output_spec, tree
        return graph

    def _with(
        self,
        nodes: Sequence[Node],
        flat_outputs: Sequence[Any],
        new_parameters: Sequence[Tensor] = (),
        output_spec: OutputSpec | None = None,
        **changed: Any,
    ) -> Self:
        """The result of every pass: the same function by other nodes.

        `changed` are fields of the signature.
        """
        signature = dataclasses.replace(self._signature, **changed)
        return self._make(
            self._name,
            signature,
            [*self.parameters, *new_parameters],
            nodes,
            flat_outputs,
            output_spec or self._output_spec,
            self._tree,
        )

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The calls, in the order that they run."""
        return tuple(self._block.nodes)

    @property
    def inputs(self) -> tuple[Value, ...]:
        """A value for each array among the arguments, in order."""
        inputs = self._block.inputs
        return tuple(inputs[: len(inputs) - len(self.parameters)])

    @property
    def outputs(self) -> tuple[Any, ...]:
        """The arrays and symbolic numbers returned, then the new value of each written source."""
        return tuple(self._block.outputs[: self._output_spec.public])

    def producer(self, value: Value) -> Node | None:
        """The node that gives `value`. None for an input, a parameter or a constant."""
        return self._use_def.producers.get(self._own(value))

    def users(self, value: Value) -> tuple[Node, ...]:
        """The nodes that read `value`, in order, each once. It may be among `outputs` too."""
        return tuple(self._use_def.users[self._own(value)])

    def parameter_of(self, value: Value) -> Tensor | None:
        """The Tensor among `parameters` that `value` stands for, if it is one."""
        first = len(self._block.inputs) - len(self.parameters)
        at = self._use_def.inputs.get(self._own(value), -1)
        return self.parameters[at - first] if at >= first else None

    @functools.cached_property
    def _use_def(self) -> UseDef:
        return UseDef(self._block)

    def _own(self, value: Value) -> Value:
        if type(value) is not Value or value not in self._use_def.users:
            raise CallError(f"expected a Value of the graph {self._name}, but got {value!r}")
        return value
