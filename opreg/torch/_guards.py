"""Guards compiled code on how the inputs that an op writes overlap the other inputs.

PyTorch looks at that once, when it compiles. Code for separate inputs may read one of them on the
wrong side of the write, and code for overlapping inputs has their offsets built in.
"""

from __future__ import annotations

import functools
from typing import Any, Final, NamedTuple

import torch
from torch._dynamo import guards
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from opreg._core.schema_info import leaves
from opreg._errors import UnsupportedError
from opreg.torch._library import replay_of
from opreg.torch._packing import digest

_storage_of: Final = torch._C._storage_address  # type: ignore[attr-defined]


def guard_overlaps() -> None:
    """For the graph that Dynamo is tracing. Its inputs are known only once it is whole."""
    output = InstructionTranslator.current_tx().output
    if not any(getattr(each, "func", None) is _install for each in output.register_finalizer_fns):
        output.add_graph_finalizer(functools.partial(_install, output))


def _calls(module: Any) -> list[torch.fx.Node]:
    graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    return [
        node
        for graph in graphs
        for node in graph.nodes
        if isinstance(node.target, torch._ops.OpOverload) and replay_of(node.target)
    ]


def _install(output: Any, module: Any) -> None:
    calls = _calls(module)
    _guard_overlaps(output, module, calls)
    # An Abstract impl may rest on anything, such as the environment, so its answers count too.
    results = leaves([node.meta.get("example_value") for node in calls], torch.Tensor)
    if results:
        _mark(module, f"results {digest(repr([(t.shape, t.dtype) for t in results]))}")


class _Input(NamedTuple):
    source: Any
    real: Any
    fake: Any
    is_wrapped: bool = False


def _stored_in(each: _Input) -> list[_Input]:
    """Itself, or the tensors that hold the data of a wrapper subclass."""
    if not is_traceable_wrapper_subclass(each.fake):
        is_strided = isinstance(each.fake, torch.Tensor) and each.fake.layout is torch.strided
        return [each] if is_strided else []
    inner = [
        _Input(
            each.source and AttrSource(each.source, name),
            getattr(each.real, name),
            getattr(each.fake, name),
            True,
        )
        for name in each.fake.__tensor_flatten__()[0]
    ]
    return [found for part in inner for found in _stored_in(part)]


def _written_storages(calls: list[Any]) -> set[int]:
    written = [
        value
        for node in calls
        for argument, value in zip(node.target._schema.arguments, node.args, strict=False)
        if argument.is_write
    ]
    fakes = [node.meta["example_value"] for node in leaves(written, torch.fx.Node)]
    return {_storage_of(each.fake) for t in fakes for each in _stored_in(_Input(None, t, t))}


def _guard_overlaps(output: Any, module: Any, calls: list[torch.fx.Node]) -> None:
    storages = _written_storages(calls)
    matched = {g.originating_source for g in output.guards if g.create_fn_name() == "TENSOR_MATCH"}
    inputs = [
        found
        for each in output.graphargs
        if each.source in matched
        for found in _stored_in(_Input(each.source, each.example, each.fake_tensor))
    ]
    inputs = list({each.source: each for each in inputs}.values())
    written = [each for each in inputs if _storage_of(each.fake) in storages]
    inputs = written + [each for each in inputs if _storage_of(each.fake) not in storages]
    if not written or len(inputs) < 2:
        return
    sources = [each.source for each in inputs]
    found = _overlaps(len(written), *[each.real for each in inputs])
    if any(inputs[i].is_wrapped or inputs[j].is_wrapped for i, j, *_ in found):
        raise UnsupportedError(
            "an input that an op writes overlaps another by way of a tensor subclass, which "
            "PyTorch's compilers would lose. Pass a clone() of what is only read."
        )

    def same_overlaps(builder: Any, guard: Any) -> None:
        names = ", ".join(builder.arg_ref(source.name) for source in sources)
        code = [f"opreg_overlaps({len(written)}, {names}) == {found}"]
        scope = {**guards._get_closure_vars(), "opreg_overlaps": _overlaps}
        builder.add_python_lambda_leaf_guard_to_root(code, code, scope)

    output.guards.add(sources[0].make_guard(same_overlaps))
    if found:
        _mark(module, f"overlaps {found}")


def _mark(module: Any, text: str) -> None:
    """Puts text into the key of PyTorch's disk cache, which knows only the graph's code."""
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
