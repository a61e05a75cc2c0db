"""Checks a node's results against its Abstract impl's, and binds the sizes that they give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opreg._C import check_result
from opreg._compile.guards import Bindings, check_bounds
from opreg._core.describe import describe
from opreg._core.memory.views import Step
from opreg._core.results import native, summarize
from opreg._core.schema_info import leaves
from opreg._errors import RequirementError, ResultError
from opreg._ir.nodes import Node, Value, values_in
from opreg._ops.views import BITCAST, VIEW_DTYPE
from opreg._symbolic import Sym, Symbol, evaluate, expect, solve, symbols_of


def result_check(
    node: Node, new_symbols: list[Symbol], reads_bytes: Callable[[], bool]
) -> Callable[[Any, Bindings], None]:
    outputs = node.outputs
    # `empty_like(x)` keeps a foreign byte order, which arithmetic drops. Only a dtype view sees it.
    any_order = any(not v.dtype.isnative for v in values_in(outputs)) and not reads_bytes()

    def check(result: Any, bindings: Bindings) -> None:
        results = [result] if len(outputs) == 1 else result or ()
        for i, (want, have) in enumerate(zip(outputs, results, strict=True)):
            if not _fits(want, have, bindings, any_order):
                raise _misfit(node, i, want, have, bindings)
        for symbol in new_symbols:
            if symbol.kind == "int":
                check_bounds(symbol, bindings, lambda problem: _out_of_bounds(node, problem))

    if len(outputs) != 1 or type(outputs[0]) is not Value:
        return check
    shape, dtype = outputs[0].shape, outputs[0].dtype
    if any(isinstance(size, Sym) for size in shape):
        return check
    return partial(check_result, shape, dtype, check)


def has_dtype_view(nodes: Sequence[Node], wanted: Any) -> bool:
    steps = leaves([wanted, [node._values for node in nodes]], Step)
    ops = {node.op for node in nodes} | {step.op for step in steps}
    return VIEW_DTYPE in ops or BITCAST in ops


def _fits(want: Any, have: Any, bindings: Bindings, any_order: bool = False) -> bool:
    if want is ...:
        return True
    if type(want) is Value:
        if have is None or len(have.shape) != len(want.shape):
            return False
        if have.dtype != want.dtype and not (any_order and have.dtype == native(want.dtype)):
            return False
        return all(_fits(a, b, bindings) for a, b in zip(want.shape, have.shape, strict=True))
    if isinstance(want, dict):
        return want.keys() == have.keys() and all(
            _fits(want[k], have[k], bindings, any_order) for k in want
        )
    if isinstance(want, (list, tuple)):
        if have is None or len(want) != len(have):
            return False
        return all(_fits(a, b, bindings, any_order) for a, b in zip(want, have, strict=True))
    if isinstance(want, Sym) and any(s not in bindings for s in symbols_of(want)):
        return have is not None and solve(want, have, bindings)
    if want is None or have is None:
        return want is have
    equal = evaluate(want, bindings) == have
    if isinstance(equal, Sym):
        expect(equal, lambda: ResultError(f"a result of size {have} should have size {want}"))
        return True
    return bool(equal)


def _shown(want: Any, bindings: Bindings) -> str:
    if type(want) is Value:
        sizes = [
            evaluate(size, bindings) if symbols_of(size) <= bindings.keys() else size
            for size in want.shape
        ]
        return _shape_text(sizes, want.dtype)
    if isinstance(want, (list, tuple)):
        return f"[{', '.join(_shown(item, bindings) for item in want)}]"
    return describe(want) if hasattr(want, "dtype") else str(want)


def _shape_text(shape: Any, dtype: Any) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)}) {dtype}"


def _sites(node: Node) -> tuple[str, str]:
    op = node.op.original
    devices = [v.device for v in values_in([node._values, node.outputs])]
    key = devices[0]._key if devices else "CPU"
    impls = op._impl("Abstract") or op._impl("Composite"), op._impl(key) or op._impl("Composite")
    shapes, kernel = (f"{i.key} impl at {i.location}" if i else "schema" for i in impls)
    return shapes, kernel


def _misfit(node: Node, index: int, want: Any, have: Any, bindings: Bindings) -> ResultError:
    shapes, kernel = _sites(node)
    if hasattr(have, "dtype"):
        got = _shape_text(have.shape, have.dtype)
    else:
        got = str(have) if isinstance(have, (int, float, str)) else summarize(have)
    return ResultError(
        f"{node.op.original.name}, called at {node.source}: for output {index}, the {shapes} "
        f"gives {_shown(want, bindings)}, but the {kernel} returned {got}. Mend one of them, or "
        "use opreg.dynamic_size() for a size that the data decides."
    )


def _out_of_bounds(node: Node, problem: str) -> RequirementError:
    return RequirementError(
        f"{node.op.original.name}, called at {node.source}: {problem}. The {_sites(node)[0]} "
        "declares that bound."
    )
