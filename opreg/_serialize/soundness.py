"""What a captured graph has by construction, and a loaded one must show before `verify` sees it.

A run hands arguments to the built-in kernels unchecked, and follows paths on arrays that have a
layout but no memory. So each argument must have its schema's type, and each step be a view op.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from opreg._context import using
from opreg._core import Device, Op, Tensor, abstract_like
from opreg._core.describe import describe
from opreg._core.memory.views import Step, shape_at
from opreg._core.pytree import Tree
from opreg._core.registry import find
from opreg._core.results import wrap_typed
from opreg._core.schema_info import info_of, leaves
from opreg._ir.nodes import Node, Passed, Value
from opreg._ir.output_spec import OutputAlias
from opreg._ir.symbols import GraphEnv
from opreg._ir.verification import differs, verify
from opreg._ops.marks import WITH_GRADIENT, MarkedCall
from opreg._ops.views import COMPLEX_PART, GETITEM
from opreg._ops.writes import ASSIGN
from opreg._schema import Type
from opreg._symbolic import Sym, SymBool, SymFloat, SymInt, as_symbol, symbols_of

if TYPE_CHECKING:
    from opreg._compile.graph import Graph

_INTS = (int, SymInt)
_BOOLS = (bool, SymBool)
_REALS = (*_INTS, float, SymFloat)
_TYPES: dict[str, tuple[type, ...]] = {
    "Tensor": (Value,),
    "int": _INTS,
    "SymInt": _INTS,
    "bool": _BOOLS,
    "SymBool": _BOOLS,
    "float": _REALS,
    "complex": (*_REALS, complex),
    "Scalar": (*_REALS, *_BOOLS, complex, np.number, np.bool_),
    "str": (str,),
    "ScalarType": (np.dtype,),
    "Device": (Device,),
    "Generator": (Passed, np.random.Generator),
}


def need(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def check(graph: Graph) -> None:
    """Raises ValueError or an OpregError unless the graph is safe to run."""
    _check_arguments(graph)
    _check_sources(graph)
    passed = {slot.content for slot in graph._signature.slots if slot.kind == "passed"}
    for at, node in enumerate(graph.nodes):
        try:
            _check_node(node, passed)
        except ValueError as error:
            raise ValueError(f"node {at}, {node.op.name} at {node.source}, {error}") from None
    _check_output_spec(graph)
    verify(graph)
    _check_views(graph)


def fits(value: Any, type: Type) -> bool:
    kind, parts = type.kind, type.elements
    if kind in _TYPES:
        return isinstance(value, _TYPES[kind]) and (kind not in ("int", "SymInt") or _whole(value))
    if kind == "Optional":
        return value is None or fits(value, parts[0])
    if kind == "List":
        return isinstance(value, (list, tuple)) and all(fits(item, parts[0]) for item in value)
    if kind == "Tuple":
        return (
            isinstance(value, tuple) and len(value) == len(parts) and all(map(fits, value, parts))
        )
    if kind == "Dict":
        return isinstance(value, dict) and all(fits(item, parts[1]) for item in value.values())
    return not leaves(value, Value)


def _whole(value: Any) -> bool:
    return type(value) in _INTS


def _check_node(node: Node, passed: set[Passed]) -> None:
    op, values, returns = node.op, node._values, node.op.schema.returns
    _check_values(op, values)
    types = [declared.type for declared in returns]
    need(
        len(node.outputs) == len(types) and all(map(fits, node.outputs, types)),
        "has outputs that its schema rules out",
    )
    if info_of(op).has_others:
        need(passed.issuperset(leaves(values, Passed)), "takes a Generator that is no argument")
    if info_of(op).is_view_step:
        check_path((Step(op, tuple(values[1:])),))
    elif op is WITH_GRADIENT:
        _check_mark(*values)
    elif op._original is not None:
        _check_overlaps(values[-1], len(leaves(values, Value)))
        need(values[-1] is None or not op._original._builtin, "has views")
        if op._original is ASSIGN:
            check_path(values[2])


def _check_values(op: Op, values: Any, skip: int = 0) -> None:
    info = info_of(op)
    names, types = info.names[skip:], info.types[skip:]
    if op.schema.is_vararg and len(values) > len(names):
        cut, extra = len(names) - len(info.keywords), len(values) - len(names)
        need(not leaves(values[cut : cut + extra], Value), "has a tensor among its `...`")
        values = [*values[:cut], *values[cut + extra :]]
    need(len(values) == len(names), "has more or fewer arguments than its schema")
    for name, wanted, value in zip(names, types, values, strict=True):
        if not fits(value, wanted):
            raise ValueError(f"has no {wanted} for the argument {name!r} of {op.name}")


def check_path(path: Any) -> None:
    need(type(path) is tuple and all(type(step) is Step for step in path), "has a bad path")
    for op, args in path:
        need(info_of(op).is_view_step, f"has {op.name}, which is no built-in view, in a path")
        _check_values(op, args, skip=1)
        if op is GETITEM:
            # With any other key, NumPy reads elements.
            key = args[0] if type(args[0]) is tuple else ()
            basic = all(item is None or item is ... or _is_position(item) for item in key)
            need(basic and any(item is ... for item in key), "has a key that gives no view")


def _is_position(item: Any) -> bool:
    if type(item) is not slice:
        return _whole(item)
    ends_fit = all(end is None or _whole(end) for end in (item.start, item.stop))
    return ends_fit and (item.step is None or type(item.step) is int)


def view_at(like: Tensor, path: Any) -> Tensor:
    """An abstract Tensor like the view at a path that `check_path` has passed."""
    for step in path:
        need(step.op is not COMPLEX_PART or like.dtype.kind == "c", "a real array has no parts")
        like = shape_at(like, (step,))
    return like


def _check_overlaps(views: Any, tensors: int) -> None:
    need(views is None or type(views) is tuple, "has bad views")
    for view in views or ():
        position, group, path = view
        need(type(position) is type(group) is int and 0 <= position < tensors, "has bad views")
        check_path(path)


def _check_mark(outputs: list[Value], inputs: list[Value], call: Any) -> None:
    if call is None:
        need(len(outputs) == len(inputs), "has more or fewer outputs than inputs")
        return
    name, arguments, results, batched = MarkedCall(*call)
    for flags in batched:
        need([*map(type, flags)] == [bool] * len(inputs), "does not say which inputs are batched")
    need(type(name) is str and type(results) is list, "marks no call")
    if arguments is None or (op := find(name)) is None:
        return
    for positions, declared, count in (
        (arguments, op.schema.arguments, len(inputs)),
        (results, op.functional.schema.returns, len(outputs)),
    ):
        found: list[Any] = []
        for value, argument in zip(positions, declared, strict=False):
            wrap_typed(value, argument.type, found.append)
        need(found == list(range(count)), f"does not fit the schema of {name}")


def _count(tree: Tree | None) -> int:
    return 1 if tree is None else sum(map(_count, tree.children))


def _check_arguments(graph: Graph) -> None:
    signature, tree = graph._signature, graph._signature.tree
    parts = [c and (c.kind, c.keys is None) for c in (tree, *tree.children)] if tree else []
    need(parts == [(tuple, True), (tuple, True), (dict, False)], "its arguments are no call")
    need(_count(tree) == len(signature.slots), "its slots are not those of its arguments")
    arrays = [slot.content for slot in signature.slots if slot.kind == "array"]
    count = len(signature.sources) - len(graph.parameters)
    need(count >= 0 and arrays == list(range(count)), "its sources are not those of its slots")
    numbers = [slot.content for slot in signature.slots if slot.kind == "number"]
    need(all(as_symbol(number) is not None for number in numbers), "a number is no symbol")
    sizes = [size for value in graph.inputs for size in value.shape]
    given = {symbol for term in (*sizes, *numbers) for symbol in symbols_of(term)}
    need(given == set(signature.symbols), "its symbols are not those of its arguments")
    for guard in signature.guards:
        need(given.issuperset(symbols_of(guard.condition)), "a guard names an unknown size")


def _check_sources(graph: Graph) -> None:
    specs = graph._signature.sources
    for spec, tensor in zip(specs[len(graph.inputs) :], graph.parameters, strict=True):
        value = spec.value
        need(
            not leaves(value.shape, Sym) and not differs(value, tensor) and not spec.scalar,
            f"a parameter is a {describe(tensor)}, not a {describe(value)}",
        )
    for spec in specs:
        if spec.placement is None:
            continue
        need(0 <= spec.placement.leader < len(specs), f"{spec.name} overlaps nothing")
        if spec.placement.strides is None:
            leader = specs[spec.placement.leader]
            is_root = leader.placement is None or leader.placement.strides is not None
            need(is_root and not differs(spec.value, leader.value), f"{spec.name} has no twin")


def _check_output_spec(graph: Graph) -> None:
    output_spec, flat_outputs, specs = (
        graph._output_spec,
        graph._block.outputs,
        graph._signature.sources,
    )
    need(
        _count(graph._tree) == len(output_spec.results), "its results do not fill their containers"
    )
    results = [result for result in output_spec.results if result.kind != "constant"]
    need(
        len(results) + len(output_spec.writes) == output_spec.public <= len(flat_outputs),
        "it lacks outputs",
    )
    for at, output in enumerate(flat_outputs):
        kind, content = results[at] if at < len(results) else ("array", -1)
        if kind == "array":
            need(type(output) is Value, f"final value {at} is no array")
            need(
                at >= len(results) or _is_index(content, output_spec.aliases),
                "a result has no handle",
            )
        else:
            is_number = kind == "number" and _is_index(content, results)
            need(
                is_number and isinstance(flat_outputs[content], (Sym, int, float)),
                "a result is lost",
            )
    written = [i for i, spec in enumerate(specs) if spec.written]
    need(
        sorted(source for source, _ in output_spec.writes) == written,
        "it lacks a write, or adds one",
    )
    ends = [at for _, at in output_spec.writes]
    need(ends == list(range(len(results), output_spec.public)), "a write has no final value")
    for at, alias in enumerate(output_spec.aliases):
        need(_is_sound(alias, at, graph), f"handle {at} leads nowhere")
        check_path(alias.steps)


def _is_index(index: Any, items: Any) -> bool:
    return type(index) is int and 0 <= index < len(items)


def _is_sound(alias: OutputAlias, at: int, graph: Graph) -> bool:
    def is_array(index: int) -> bool:
        return _is_index(index, graph._block.outputs) and type(graph._block.outputs[index]) is Value

    if alias.kind == "view":
        return 0 <= alias.at < at and (alias.custom is None or is_array(alias.custom))
    if alias.steps or alias.custom is not None:
        return False
    if alias.kind == "source":
        return _is_index(alias.at, graph._signature.sources)
    return alias.kind in ("fresh", "loose", "scalar") and is_array(alias.at)


def _check_views(graph: Graph) -> None:
    """The epilogue takes the results by their aliases, which must give what the nodes do."""
    output_spec, flat_outputs, specs = (
        graph._output_spec,
        graph._block.outputs,
        graph._signature.sources,
    )
    env = GraphEnv(graph)
    env.on_assertion = lambda condition: None
    likes: list[Tensor] = []
    with using(shape_env=env):
        for kind, at, steps, _, _ in output_spec.aliases:
            if kind == "view":
                likes.append(view_at(likes[at], steps))
            else:
                likes.append(
                    abstract_like(specs[at].value if kind == "source" else flat_outputs[at])
                )
        results = [result for result in output_spec.results if result.kind != "constant"]
        for (form, at), output in zip(results, flat_outputs, strict=False):
            need(form != "array" or not differs(likes[at], output), "a result is not its handle")
