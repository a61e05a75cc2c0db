"""Guards compiled code on how the inputs that an op writes overlap the other inputs.

PyTorch looks at that once, when it compiles. Code for separate inputs may read one of them on the
wrong side of the write, and code for overlapping inputs has their offsets built in.
"""

from __future__ import annotations

import functools
from typing import Any, Final

import torch
from torch._dynamo import guards
from torch._dynamo.symbolic_convert import InstructionTranslator

from opreg._core.roles import leaves
from opreg.torch._library import replay_of
from opreg.torch._tracing import PLAIN

_storage_of: Final = torch._C._storage_address  # type: ignore[attr-defined]


def guard_overlaps() -> None:
    """For the graph that Dynamo is tracing. Its inputs are known only once it is whole."""
    output = InstructionTranslator.current_tx().output
    if not any(getattr(each, "func", None) is _install for each in output.register_finalizer_fns):
        output.add_graph_finalizer(functools.partial(_install, output))


def _written_storages(module: Any) -> set[int]:
    graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    written = [
        value
        for graph in graphs
        for node in graph.nodes
        if isinstance(node.target, torch._ops.OpOverload) and replay_of(node.target)
        for argument, value in zip(node.target._schema.arguments, node.args, strict=False)
        if argument.is_write
    ]
    return {_storage_of(node.meta["example_value"]) for node in leaves(written, torch.fx.Node)}


def _install(output: Any, module: Any) -> None:
    storages = _written_storages(module)
    matched = {g.originating_source for g in output.guards if g.create_fn_name() == "TENSOR_MATCH"}
    inputs = [
        each for each in output.graphargs if each.source in matched and type(each.example) in PLAIN
    ]
    written = [each for each in inputs if _storage_of(each.fake_tensor) in storages]
    # The check runs on each call, so it leaves out the many weights that are only read.
    read = [
        each
        for each in inputs
        if _storage_of(each.fake_tensor) not in storages and type(each.example) is torch.Tensor
    ]
    if not written or len(written) + len(read) < 2:
        return
    sources = [each.source for each in (*written, *read)]
    found = _overlaps(len(written), *[each.example for each in (*written, *read)])

    def same_overlaps(builder: Any, guard: Any) -> None:
        names = ", ".join(builder.arg_ref(source.name) for source in sources)
        code = [f"opreg_overlaps({len(written)}, {names}) == {found}"]
        scope = {**guards._get_closure_vars(), "opreg_overlaps": _overlaps}
        builder.add_python_lambda_leaf_guard_to_root(code, code, scope)

    output.guards.add(sources[0].make_guard(same_overlaps))
    if found:
        _mark(module, f"overlaps {found}")


def _mark(module: Any, text: str) -> None:
    """Puts text into the key of PyTorch's disk cache, which knows nothing of overlaps either."""
    with module.graph.inserting_before(module.graph.output_node()):
        module.graph.call_function(torch.ops.aten._assert_scalar.default, (True, text))
    module.recompile()


def _overlaps(count: int, *tensors: torch.Tensor) -> list[tuple[int, ...]]:
    """The pairs that overlap, of which one is among the first `count`, with their offsets."""
    storages = [*map(_storage_of, tensors)]
    if len({*storages}) == len(storages):
        return []
    return [
        (i, j, int(tensors[i].storage_offset()), int(tensors[j].storage_offset()))
        for i in range(count)
        for j in range(i + 1, len(tensors))
        if storages[i] == storages[j] and _may_overlap(tensors[i], tensors[j])
    ]


def _may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """By PyTorch's own test, which is not exact, since that decides how it compiles."""
    find = torch._C._dynamo.guards.compute_overlapping_tensors
    return a.dtype != b.dtype or bool(find([a, b], symbolic=False))
