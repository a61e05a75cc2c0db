"""Checks a call against the guards in a graph's signature. Nothing here writes."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg._bits import arrays_overlap
from opreg._C import neighbours
from opreg._context import context
from opreg._core import CPU, Tensor
from opreg._core.call_support import accepted_device
from opreg._core.describe import describe
from opreg._core.interpreter import Tracer
from opreg._core.memory.layout import is_contiguous, strides_of
from opreg._core.memory.overlap import address, share_memory, stand_ins
from opreg._core.memory.views import is_writeable
from opreg._core.pytree import container_pairs, flatten, key_types, sketch
from opreg._core.results import is_array, overrides_ndarray, subclass_refusal, summarize, wrap_bare
from opreg._core.wrong_arrays import bridge_for, is_torch
from opreg._errors import GuardError
from opreg._ir.output_spec import PLAIN
from opreg._ir.signature import Signature, Slot, SourceSpec, canonical, tensor_field
from opreg._ops.writes import ASSIGN
from opreg._pystate.guards import Guards, Kind, same
from opreg._symbolic import Sym, SymFloat, SymInt, evaluate, expect, solve, sym_of, symbols_of
from opreg._transforms.autograd.edges import edge_of
from opreg._transforms.autograd.engine import leads_to
from opreg._transforms.functionalize.overlapping_sources import is_same, repeats_elements

Bindings = dict[Any, Any]  # What each symbol, and each `Passed`, stands for in one run.


def bind(
    signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Tensor], Bindings]:
    """The array arguments as Tensors, and what the other inputs stand for."""
    given, tree = flatten(call := canonical(signature.positional, args, kwargs))
    if tree != signature.tree or (signature.key_types and signature.key_types != key_types(tree)):
        raise bad_form(signature.tree, tree)
    bindings: Bindings = {symbol: sym_of(symbol) for symbol in signature.outer_symbols}
    tensors, sizes = [], []
    for slot, leaf in zip(signature.slots, given, strict=True):
        if slot.kind == "array":
            spec = signature.sources[slot.content]
            tensors.append(tensor := _array(spec, leaf))
            if type(leaf) is not Tensor and type(leaf) is not np.ndarray:
                _check_attributes(spec.name, leaf, signature.attributes)
            for want, have in zip(spec.value.shape, tensor.shape, strict=True):
                if type(want) is not int or type(have) is not int:
                    sizes.append((want, have, spec, tensor))
                elif want != have:
                    raise _misfit(spec, tensor)
        else:
            check_other(slot, leaf, bindings)
    if sizes:
        _solve(sizes, bindings)
    if signature.symbols or signature.guards:
        _check_facts(signature, bindings)
    if signature.call is not None:
        check_call(signature, given, call)
    check_state(signature.state)
    check_state(signature.closures)
    return tensors, bindings


def check_state(guards: Guards) -> None:
    if (failed := guards.failure()) is not None:
        cure = ". Keep an array that changes in a Tensor." if failed.kind is Kind.ARRAY else ""
        raise GuardError(f"{failed.name} has changed since the capture{cure}")
    if (enclosing := context.get().state_guards) is not None:
        enclosing += guards


def check_call(signature: Signature, leaves: Sequence[Any], call: Any) -> None:
    assert signature.call is not None
    twins, distinct, others, types, fields, apart, kinds, containers = signature.call
    slots = signature.slots
    if kinds:
        given = [id(each) for each, _ in container_pairs(call, call) if type(each) in kinds]
        if len({*given, *map(id, containers)}) < len(given) + len(containers):
            raise _differs("a container among the arguments is one that the function has otherwise")
    for i, j in twins:
        if leaves[i] is not leaves[j]:
            raise GuardError(f"{slots[i].name} and {slots[j].name} were one object in the capture")
    if distinct:
        seen = dict.fromkeys(map(id, others), "an array that the function holds")
        for i in distinct:
            if (other := seen.setdefault(id(leaves[i]), slots[i].name)) is not slots[i].name:
                raise _differs(f"{slots[i].name} is {other}, which the function may test with `is`")
    for i, kind in types:
        if type(leaves[i]) is not kind:
            raise GuardError(f"{slots[i].name} was a {kind.__name__}, which the function asked")
    for i, name, value in fields:
        if tensor_field(leaves[i], name) is not value:
            raise _differs(f"{slots[i].name}.{name} has changed since the capture")
    for i, array in apart:
        if overlaps_array(leaves[i], array):
            raise _differs(
                f"{slots[i].name} is written, and overlaps an array that the function holds"
            )


def added_names(array: Any, read: frozenset[str]) -> list[str]:
    """The attributes that may be `read`, of those that only an array of a user's subclass has."""
    if type(array) is np.memmap or not isinstance(array, np.ndarray):
        return []
    added = [name for name in dir(array) if name[:2] != "__" and not hasattr(np.ndarray, name)]
    return [name for name in added if name in read or "__dict__" in read]


def _check_attributes(name: str, leaf: Any, names: frozenset[str]) -> None:
    for each in added_names(leaf, names):
        raise GuardError(
            f"the function may read {name}.{each}, which a graph does not see. Pass "
            f"np.asarray({name}), or use opreg.compile."
        )


def overlaps_array(leaf: Any, array: Any) -> bool:
    data = leaf._buffer if type(leaf) is Tensor else leaf
    return isinstance(data, np.ndarray) and arrays_overlap(data, array)


def bad_form(wanted: Any, given: Any) -> GuardError:
    return GuardError(
        f"the graph takes arguments of the form {_sketch(wanted)}, but got {_sketch(given)}"
    )


def _sketch(tree: Any) -> str:
    args, kwargs = tree.children
    named = [f"{key}={sketch(c)}" for key, c in zip(kwargs.keys, kwargs.children, strict=True)]
    return f"({', '.join([*map(sketch, args.children), *named])})"


def as_argument(name: str, leaf: Any) -> Tensor:
    if type(leaf) is Tensor or type(leaf) is np.ndarray:
        return wrap_bare(leaf)
    if overrides_ndarray(leaf):
        raise GuardError(subclass_refusal(f"argument {name}", leaf))
    if not isinstance(leaf, (np.ndarray, np.generic)) and accepted_device(leaf) is None:
        kind = "torch.Tensor" if is_torch(leaf) else type(leaf).__name__
        cure = bridge_for(leaf) if is_torch(leaf) else "Pass np.asarray(x) or np.from_dlpack(x)."
        raise GuardError(
            f"argument {name} is a {kind}, which does not behave as a plain array. {cure}"
        )
    return wrap_bare(leaf)


def _array(spec: SourceSpec, leaf: Any) -> Tensor:
    if type(leaf) is not np.ndarray and not is_array(leaf):
        raise _misfit(spec, leaf)
    tensor, value = as_argument(spec.name, leaf), spec.value
    if (
        tensor.dtype != value.dtype
        or tensor._device is not value.device
        or len(tensor.shape) != len(value.shape)
    ):
        raise _misfit(spec, tensor)
    if spec.scalar and not tensor._scalar and tensor._buffer is not None:
        raise GuardError(f"{spec.name} was a NumPy scalar, but is a 0-d array: pass x[()]")
    return tensor


def _misfit(spec: SourceSpec, given: Any) -> GuardError:
    return GuardError(f"{spec.name} must be {describe(spec.value)}, but is {summarize(given)}")


def check_other(slot: Slot, leaf: Any, bindings: Bindings) -> None:
    """For an argument that is no array."""
    name, kind, content = slot
    if kind == "passed":
        if not isinstance(leaf, np.random.Generator):
            raise GuardError(f"{name} must be a Generator, but is {summarize(leaf)}")
        if bindings.setdefault(content, leaf) is not leaf:
            raise GuardError(f"{name} must be the same Generator as {content.name}")
    elif kind == "number":
        kinds = (float, SymFloat) if isinstance(content, SymFloat) else (int, SymInt)
        if type(leaf) not in kinds:
            raise GuardError(f"{name} must be a Python {kinds[0].__name__}: got {summarize(leaf)}")
        solve(content, leaf, bindings)
    elif isinstance(leaf, Sym) and type(content) in (int, float, bool):
        expect(leaf == content, lambda: GuardError(f"{name} must be {content!r}, but is {leaf}"))
    elif not same(leaf, content):
        shown = [repr(v) if isinstance(v, PLAIN) else summarize(v) for v in (content, leaf)]
        if shown[0] == shown[1] and not isinstance(content, PLAIN):
            raise GuardError(f"{name} must be the very {shown[0]} that was captured")
        raise GuardError(f"{name} is the constant {shown[0]} in this graph, but got {shown[1]}")


def _solve(sizes: list[Any], bindings: Bindings) -> None:
    """Binds lone symbols first, as a size such as `n + m` needs them."""
    while sizes:
        later = []
        for entry in sizes:
            want, have = entry[:2]
            unbound = [s for s in symbols_of(want) if s not in bindings]
            if not unbound:
                _holds(evaluate(want, bindings) == have, lambda: _bad_size(entry, bindings))  # noqa: B023
            elif not solve(want, have, bindings):
                later.append(entry)
        if len(later) == len(sizes):
            raise _misfit(*later[0][2:])
        sizes = later


def _bad_size(entry: Any, bindings: Bindings) -> GuardError:
    want, _, spec, tensor = entry
    return GuardError(f"{_misfit(spec, tensor)}{_where(want, bindings)}")


def _where(term: Any, bindings: Bindings) -> str:
    known = sorted(f"{s.name} = {bindings[s]}" for s in symbols_of(term) if s in bindings)
    return f", where {', '.join(known)}" if known else ""


def _holds(condition: Any, error: Callable[[], Exception]) -> None:
    # Under another capture a condition may be undecided, and becomes a guard of that capture.
    if condition is not True:
        expect(condition, error)


def _check_facts(signature: Signature, bindings: Bindings) -> None:
    for symbol in signature.symbols:
        if symbol.kind == "int":
            check_bounds(symbol, bindings, GuardError)
    for guard in signature.guards:

        def error() -> GuardError:
            term, line = guard.condition, guard.location  # noqa: B023
            return GuardError(f"{line} assumed {term}, which fails{_where(term, bindings)}")

        try:
            condition = evaluate(guard.condition, bindings)
        except (ArithmeticError, ValueError):
            raise error() from None
        _holds(condition, error)


def check_bounds(symbol: Any, bindings: Bindings, kind: Callable[[str], Exception]) -> None:
    value = bindings[symbol]
    for bound, word, sign in ((symbol.min, "least", 1), (symbol.max, "most", -1)):
        if bound is None or any(s not in bindings for s in symbols_of(bound)):
            continue
        limit = evaluate(bound, bindings)
        _holds(
            sign * (value - limit) >= 0,
            lambda: kind(f"the size {symbol.name} must be at {word} {limit}, but is {value}"),  # noqa: B023
        )


def check_memory(
    specs: tuple[SourceSpec, ...], tensors: list[Tensor], tracer: Tracer | None
) -> None:
    """Checks layouts, and that the written sources can be written and overlap as they did."""
    if tracer is not None:
        tensors = [tracer.lift(t, t.device) if not t._bare else t for t in tensors]
        # Until it is asked, an enclosing capture has not resolved which of them share memory.
        for spec, tensor in zip(specs, tensors, strict=True):
            if spec.written:
                tracer.prepare_write(tracer.lift(tensor, tensor.device), ASSIGN)
    leaders = {spec.placement.leader for spec in specs if spec.placement is not None}
    groups = [
        spec.placement.leader if spec.placement is not None else i if i in leaders else None
        for i, spec in enumerate(specs)
    ]
    for i, (spec, tensor) in enumerate(zip(specs, tensors, strict=True)):
        if spec.layout is not None and not _has_layout(tensor, spec.layout):
            want = "C order" if spec.layout == "C" else f"the strides {spec.layout}"
            raise _differs(f"{spec.name} must have {want}, which decided what shares its memory")
        if spec.placement is not None and not _is_placed(spec, tensor, tensors):
            other = specs[spec.placement.leader].name
            raise _differs(f"{spec.name} must overlap {other} just as it did in the capture")
        if not spec.written:
            continue
        if not is_writeable(tensor):
            raise GuardError(f"{spec.name} is written, but is read-only. Pass a copy of it.")
        if spec.placement is None and repeats_elements(tensor):
            raise _differs(f"{spec.name} is written, but has elements that share memory")
        for j in _overlapping(tensor, tensors):
            if j != i and (groups[i] is None or groups[i] != groups[j]):
                raise _differs(
                    f"{spec.name} is written and overlaps {specs[j].name}, which it did not in "
                    "the capture"
                )


def _differs(problem: str) -> GuardError:
    return GuardError(f"{problem}. Capture again with these arguments, or use opreg.compile.")


def _overlapping(tensor: Tensor, tensors: list[Tensor]) -> list[int]:
    data = tensor._buffer
    if tensor._device is not CPU or data is None:
        return [j for j, other in enumerate(tensors) if share_memory(tensor, other)]
    return [j for j in neighbours(data, tensors) if arrays_overlap(data, tensors[j]._buffer)]


def _has_layout(tensor: Tensor, layout: Any) -> bool:
    if layout == "C":
        return is_contiguous(tensor)
    return _same_strides(tensor.shape, strides_of(tensor), layout)


def _same_strides(shape: Any, a: Any, b: Any) -> bool:
    return 0 in shape or all(size == 1 or x == y for size, x, y in zip(shape, a, b, strict=True))


def _is_placed(spec: SourceSpec, tensor: Tensor, tensors: list[Tensor]) -> bool:
    assert spec.placement is not None
    leader, offset, strides = spec.placement
    if strides is None:
        return is_same(tensor, tensors[leader])
    arrays = stand_ins([tensor, tensors[leader]])
    if arrays is None:
        return False
    a, b = arrays
    return address(a) - address(b) == offset and _same_strides(a.shape, a.strides, strides)


def check_histories(specs: tuple[SourceSpec, ...], tensors: list[Tensor]) -> None:
    """A joint graph's gradients hold only if no path leads from one source to another."""
    edges = [edge_of(tensor) for tensor in tensors]
    targets = [e for spec, e in zip(specs, edges, strict=True) if spec.differentiated and e]
    counts = collections.Counter(targets)
    for spec, edge in zip(specs, edges, strict=True):
        if edge is None or not spec.independent:
            continue
        history = [e for e in edge[0].edges if e is not None]
        if counts[edge] > spec.differentiated or (history and leads_to(history, set(counts))):
            raise GuardError(
                f"{spec.name} is, or was computed from, another Tensor that the graph takes a "
                "gradient for. Compute it inside the function, or detach() it."
            )
