"""An ATen op that has no rule, as the ops that PyTorch's own decomposition of it calls.

It is traced on sizes of its own, since tracing adds guards and the user's program must not change.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from opreg._core.schema_info import leaves, map_leaves
from opreg.torch._importer.rules import RULES
from opreg.torch._importer.steps import Step, some_value
from opreg.torch._private import (
    ConstantSource,
    FakeTensorMode,
    OpOverload,
    check,
    core_aten_decompositions,
    decomposition_table,
    schema_of,
)


class Expansion(NamedTuple):
    module: Any
    inputs: list[Step]
    symbols: dict[Any, Any]  # Each of its symbols, with the program's size that it stands for.
    guards: list[Any]  # What the trace assumed of them.


def pure_form(op: Any) -> Any:
    """The overload that computes what an in-place or `out` overload writes."""

    def inputs(schema: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in schema.arguments if not a.is_out]

    name = op._opname
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, name, None) if op.namespace == "aten" else None
    for overload in packet.overloads() if packet is not None else ():
        schema = schema_of(other := getattr(packet, overload))
        if (
            not schema.is_mutable
            and len(schema.returns) == 1
            and inputs(schema) == inputs(schema_of(op))
        ):
            return other
    return None


@functools.cache
def _decompositions() -> dict[Any, Any]:
    table = {**decomposition_table, **core_aten_decompositions()}
    return {
        op: fn
        for op, fn in table.items()
        if isinstance(op, OpOverload)
        and op.name() not in RULES
        and not {torch.Tag.core, torch.Tag.nondeterministic_seeded} & {*op.tags}
        # It is read as its pure form and a write. PyTorch would open it down to `prims`.
        and not (schema_of(op).is_mutable and pure_form(op))
    }


def expand(op: Any, values: list[Any]) -> Expansion:
    """`values` are all the op's arguments. It raises whatever PyTorch does."""
    env = ShapeEnv()
    sizes: dict[Any, Any] = {}
    symbols: dict[Any, Any] = {}

    def size_of(size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        if (expression := size.node.expr).is_number:
            return int(expression)
        if expression not in sizes:
            source, value = ConstantSource(f"size{len(sizes)}"), some_value(size)
            symbol = env.create_unspecified_symbol(value, source, DimDynamic.DYNAMIC)
            sizes[expression] = new = env.create_symintnode(symbol, hint=value, source=source)
            symbols[symbol] = size
            check(new >= min(value, 2) if value >= 0 else new < 0)
        return sizes[expression]

    def fake(step: Step) -> Any:
        if isinstance(like := step.like, torch.Tensor):
            return torch.empty([*map(size_of, like.shape)], dtype=like.dtype)
        if isinstance(like, (torch.SymFloat, torch.SymBool)):
            raise NotImplementedError("only sizes get symbols of their own")
        return size_of(like)

    with FakeTensorMode(shape_env=env, allow_non_fake_inputs=True):
        fakes = {step: fake(step) for step in leaves(values, Step)}
    # A size that is fixed stays a constant, of which the tracer would make a new symbol.
    inputs = [step for step, value in fakes.items() if not isinstance(value, (int, float))]

    def call(*given: Any) -> Any:
        traced = fakes | dict(zip(inputs, given, strict=True))
        pairs = [*zip(schema_of(op).arguments, map_leaves(traced.get, values, Step), strict=True)]
        keywords = {a.name: value for a, value in pairs if a.kwarg_only}
        return op(*[value for a, value in pairs if not a.kwarg_only], **keywords)

    assumed = len(env.guards)  # Only that no size is 0 or 1, as the export itself assumes.
    with torch.no_grad():
        module = make_fx(call, _decompositions(), tracing_mode="symbolic")(*map(fakes.get, inputs))
    return Expansion(module, inputs, symbols, [guard.expr for guard in env.guards[assumed:]])
