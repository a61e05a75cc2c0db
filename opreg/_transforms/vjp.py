"""`vjp`: reverse mode as a function transform, on the tape that is current."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import Any

from opreg._core import Device, Op, Tensor, abstract_like, needs_grad, root_of
from opreg._core.interpreter import split_modes
from opreg._core.memory.layout import is_surely_contiguous
from opreg._core.pytree import Tree, flatten, leaf_names, unflatten
from opreg._core.results import is_array
from opreg._core.schema_info import info_of, map_tensors, tensors_in
from opreg._core.stack import grad_enabled, setting
from opreg._ops.basics import copy, full
from opreg._transforms.autograd.edges import carries_grad, edge_of
from opreg._transforms.autograd.engine import propagate
from opreg._transforms.autograd.nodes import Edge, Junction, Leaf
from opreg._transforms.decompose import Decompose
from opreg._transforms.running import (
    Kinds,
    Run,
    argument_tensor,
    beside_abstract,
    check_function,
    derivative_for,
    is_float,
    matching_leaves,
    refuse_aliased_closure,
    split_aux,
)
from opreg._transforms.transform import is_recording


class _Start(Junction):
    """Where the gradients of one `vjp` end. Once its function has returned, no others do."""

    __slots__ = ("is_open",)

    def __init__(self, edge: Edge | None) -> None:
        super().__init__([edge])
        self.is_open = True


class _Taping(Decompose):
    """Passes each call on to the tape below."""

    tapes_backward = True

    def apply_rule(self, op: Op, values: list[Any], device: Device) -> Any:
        if op.original._impl("Autograd") is None and self.closes_over_values(op):
            return NotImplemented
        if info_of(op).returns_one_fresh:
            with self.outside():
                values = map_tensors(lambda x: _apart_from_written(op, x), values)
        return self.pass_on(op, values)


def _apart_from_written(op: Op, x: Tensor) -> Tensor:
    """Each write makes a new array. A row that the tape saves must not keep all of an old one."""
    root = root_of(x)
    if root is x or not root._version or x._buffer is None or 2 * x.size > root.size:
        return x
    return copy(x, "K") if op._builtin or is_surely_contiguous(x) else x  # A kernel sees strides.


def vjp(fn: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fn(*primals)`, and its pullback: a function from cotangents to a tuple of gradients.

    The cotangents have the structure of the result, and the gradients that of `primals`, with None
    for what is not floating. With `has_aux`, `fn` returns `(output, aux)`, and `aux` comes last.
    """
    check_function("vjp", fn)
    leaves, tree = flatten((primals, {}))
    with beside_abstract(leaves), closing(_run_for(leaves)) as run:
        return _vjp(run, fn, leaves, tree, has_aux)


def _run_for(leaves: list[Any]) -> Run:
    with setting(grad_enabled, True):  # A `no_grad` around the call is for the tape outside.
        return Run(_Taping(split_modes()[1]), leaves)


def _vjp(
    run: Run, fn: Callable[..., Any], leaves: list[Any], tree: Any, has_aux: bool
) -> tuple[Any, ...]:
    names = leaf_names(tree.children[0], "primals")
    outers = [
        argument_tensor(name, leaf) if is_array(leaf) or is_float(leaf) else None
        for name, leaf in zip(names, leaves, strict=True)
    ]
    # Copies, so that the pullback holds whatever is written later.
    values = [None if outer is None else copy(outer, "strides") for outer in outers]
    starts: list[Edge | None] = []
    for value in values:
        if value is not None and carries_grad(value.dtype):
            value._edge = (_Start(value._edge), 0)
        starts.append(None if value is None else value._edge)
    try:
        with setting(grad_enabled, True):
            inner = [
                leaf if outer is None else run.add(name, leaf, outer, value)
                for name, leaf, outer, value in zip(names, leaves, outers, values, strict=True)
            ]
            results, out_tree = run.call(fn, tree, inner, keeps_modes=True)
    finally:
        for start, _ in filter(None, starts):
            start.is_open = False  # type: ignore[attr-defined]
    refuse_aliased_closure(fn, [(source.name, source.outer) for source, _ in run.writes])
    written = [tensor for source, new in run.writes for tensor in (source.outer, new)]
    is_live = _leads_outside(tensors_in([results, written]))
    with _taping(is_live):
        made = [
            run.kinds.to_caller(_copied(result, is_live), is_scalar)
            if type(result) is Tensor
            else result
            for result, is_scalar in zip(results, run.scalars, strict=True)
        ]
        for source, new in run.writes:
            run.store(source, source.outer, _copied(new, is_live))
    count, out_tree, aux_tree = (
        split_aux("vjp", out_tree) if has_aux else (len(made), out_tree, None)
    )
    pullback = _Pullback(
        tree.children[0], outers, starts, results[:count], out_tree, is_live, run.kinds
    )
    output = unflatten(out_tree, iter(made))
    return (
        (output, pullback, unflatten(aux_tree, iter(made[count:])))
        if has_aux
        else (output, pullback)
    )


class _Pullback:
    """From cotangents of a function's result to the gradients of its arguments."""

    def __init__(
        self,
        tree: Tree | None,
        outers: list[Tensor | None],
        starts: list[Edge | None],
        results: list[Any],
        out_tree: Tree | None,
        is_live: bool,
        kinds: Kinds,
    ) -> None:
        self._tree, self._starts, self._out_tree, self._is_live = tree, starts, out_tree, is_live
        self._likes = [None if x is None else (abstract_like(x), x._scalar) for x in outers]
        self._ends = [
            (abstract_like(y), edge_of(y)) if type(y) is Tensor and carries_grad(y.dtype) else None
            for y in results
        ]
        self._kinds = kinds
        self._abstract = [y for y in tensors_in(results) if y._buffer is None and y._owner is None]

    def __call__(self, cotangents: Any, /) -> tuple[Any, ...]:
        given = matching_leaves("the cotangents of a vjp", cotangents, self._out_tree)
        with beside_abstract([*given, *self._abstract]):
            seeds = []
            for name, cotangent, end in zip(
                leaf_names(self._out_tree, "cotangents"), given, self._ends, strict=True
            ):
                weight = None if end is None else derivative_for(name, cotangent, end[0])
                if end is not None and end[1] is not None and weight is not None:
                    seeds.append((end[1], weight))
            is_live = self._is_live or any(needs_grad(weight) for _, weight in seeds)
            with _taping(is_live):
                found = propagate(seeds, set(filter(None, self._starts)))
                gradients = self._gradients(found, is_live, self._kinds.including(given))
        return unflatten(self._tree, iter(gradients))  # type: ignore[no-any-return]

    def _gradients(self, found: dict[Edge, Tensor], is_live: bool, kinds: Kinds) -> list[Any]:
        gradients: list[Any] = []
        for start, like in zip(self._starts, self._likes, strict=True):
            if start is None or like is None:
                gradients.append(None)
                continue
            x, is_scalar = like
            own = (
                _copied(found[start], is_live)
                if start in found
                else full(x.shape, 0, x.dtype, x.device)
            )
            gradients.append(kinds.to_caller(own, is_scalar))
        return gradients


def _leads_outside(tensors: list[Tensor]) -> bool:
    """Whether anything but a `vjp` that has ended can ask for a gradient through these."""
    stack = [edge[0] for edge in map(edge_of, tensors) if edge is not None]
    seen = set(stack)
    while stack:
        node = stack.pop()
        if isinstance(node, Leaf) or (type(node) is _Start and node.is_open):
            return True
        further = {edge[0] for edge in node.edges if edge is not None} - seen
        seen |= further
        stack += further
    return False


def _taping(is_live: bool) -> setting:
    """Pauses the tape if nothing needs it. A graph does, as it may be differentiated later."""
    mode = grad_enabled.get()
    return setting(grad_enabled, mode if is_live or not mode or is_recording() else None)


def _copied(tensor: Tensor, is_live: bool) -> Tensor:
    result = copy(tensor, "K")
    if not is_live:
        result._edge = None
    return result
