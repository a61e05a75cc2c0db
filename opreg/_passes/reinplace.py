"""Reinplacing: turns a graph's functional nodes back into calls that write in place.

The result is a *plan*: a list of nodes again, but of the original ops, in which a value that was
written keeps its name. Nothing here trusts that the graph came straight from a capture. A node
writes in place only where the graph itself shows that nobody reads the old data afterwards, and
gets a copy otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from opreg._C import untrack
from opreg._core import Op, Tensor, abstract_tensor
from opreg._core.abstract_eval import infer
from opreg._core.describe import describe
from opreg._core.memory.indices import same_structure
from opreg._core.memory.overlap import path_overlaps_itself, paths_overlap, view_overlaps_itself
from opreg._core.memory.views import Path, Step, shape_at
from opreg._core.schema_info import SchemaInfo, info_of, map_leaves, tensors_in
from opreg._errors import OpregError
from opreg._ir.nodes import Block, Node, Value, operands, renamed_outputs, values_in
from opreg._ir.output_spec import OutputSpec
from opreg._ir.signature import SourceSpec
from opreg._ops import basics
from opreg._ops.views import GETITEM
from opreg._ops.writes import ASSIGN


class Copy(NamedTuple):
    """A copy that a run makes and eager NumPy would not."""

    value: Value
    reason: str
    node: Node | None = None

    def __str__(self) -> str:
        where = "" if self.node is None else f" for {self.node.op.name} at {self.node.source}"
        return f"copy of {describe(self.value)}{where}: {self.reason}"


class Plan(NamedTuple):
    block: Block  # Its nodes may write. An output that no run needs is None.
    writes: tuple[tuple[int, int], ...]  # The output spec's writes that the epilogue must make.
    copies: list[Copy]


@dataclass(eq=False)
class _Buffer:
    root: Value
    owner: str | None  # Who else has it, if it is not the run's own.
    writable: bool = True
    until: float = -1  # The last node that reads it through any value.


class _Place(NamedTuple):
    buffers: tuple[_Buffer, ...]  # More than one for a custom view of one of several arguments.
    path: Path | None = ()  # None where it is not known.
    writable: bool = True


def reinplace(
    block: Block,
    sources: tuple[SourceSpec, ...],
    output_spec: OutputSpec,
    gives_view: Callable[[Node], bool] = lambda node: True,
) -> Plan:
    """`gives_view` is false for a view op that the run may copy, so nothing writes through it."""
    return _Reinplacer(block, sources, output_spec, gives_view).run()


class _Reinplacer:
    def __init__(
        self,
        block: Block,
        sources: tuple[SourceSpec, ...],
        output_spec: OutputSpec,
        gives_view: Callable[[Node], bool],
    ) -> None:
        self.block, self.sources, self.output_spec = block, sources, output_spec
        self.gives_view = gives_view
        self.flat_outputs = output_spec.needed(block.outputs)
        self.nodes, self.last = _live_nodes(block.nodes, self.flat_outputs)
        self.places: dict[Value, _Place] = {}
        self.names: dict[Value, Value] = {}  # The value under which a written one lives on.
        self.out: list[Node] = []
        self.copies: list[Copy] = []

    def run(self) -> Plan:
        for spec in self.sources:
            if spec.placement is None or spec.placement.strides is not None:
                writable = spec.written and spec.placement is None
                self._put(spec.value, _Place((_Buffer(spec.value, spec.name, writable),)))
        for spec in self.sources:
            if spec.placement is not None and spec.placement.strides is None:
                self._put(spec.value, self.places[self.sources[spec.placement.leader].value])
            elif spec.placement is not None:
                self.copies.append(
                    Copy(spec.value, f"{spec.name} overlaps a written input in part")
                )
        if not self.copies:
            reason = "the inputs of an inner graph overlap in part, and one is written"
            joins = [node for node in self.nodes if node.op is basics.JOINT_MEMORY]
            self.copies += [Copy(node.outputs[0], reason, node) for node in joins]
        at = 0
        while at < len(self.nodes):
            node = self.nodes[at]
            if node.op._original is None:
                self._pure(node)
                at += 1
            else:
                at = self._write(node, at) + 1
        writes = self._finish()
        block = Block(self.block.inputs, self.out, self.flat_outputs)
        return Plan(block._replace(outputs=renamed_outputs(block, self.names)), writes, self.copies)

    def _place(self, value: Value) -> _Place:
        place = self.places.get(value)
        if place is None:  # A constant, or a fresh result that nothing has asked about yet.
            constant = value.constant is not None
            buffer = _Buffer(value, "a constant" if constant else None, not constant)
            place = self._put(value, _Place((buffer,)))
        return place

    def _put(self, value: Value, place: _Place) -> _Place:
        self.places[value] = place
        untrack(place, place, Value)  # As for a Node.
        last = self.last.get(value, -1)
        for buffer in place.buffers:
            buffer.until = max(buffer.until, last)
        return place

    def _rename(self, nest: Any) -> Any:
        return map_leaves(lambda value: self.names.get(value, value), nest, Value)

    def _pure(self, node: Node) -> None:
        info = info_of(node.op)
        if info.is_view_step:
            step = Step(node.op, tuple(node._values[1:]))
            self._put(node.outputs[0], _after(self._place(node._values[0]), (step,)))
        elif info.has_views:
            self._place_views(node.op, info, node._values, node.outputs)
        if info.has_views and not self.gives_view(node):
            for value in filter(self.places.__contains__, values_in(node.outputs)):
                self.places[value] = _Place(self.places[value].buffers, None, False)
        if self.names and any(value in self.names for value in operands(node)):
            node = node._with(node.op, self._rename(node._values), node.outputs)
        self.out.append(node)

    def _place_views(self, op: Op, info: SchemaInfo, values: Any, results: Any) -> None:
        paths = view_paths(op, info, values, results)
        for role, result in zip(info.returns, results, strict=True):
            if role.kind != "view":
                continue
            candidates = [self._place(v) for v in values_in([values[i] for i in role.sources])]
            for value in values_in(result):
                if value in paths:
                    self._put(value, _after(self._place(paths[value][0]), paths[value][1]))
                else:
                    buffers = tuple(b for place in candidates for b in place.buffers)
                    self._put(value, _Place(buffers, None, all(map(_is_writable, candidates))))

    def _write(self, node: Node, at: int) -> int:
        """Reinplaces a functional node and the write-backs after it. Gives the last one's index."""
        op = node.op.original
        info = info_of(op)
        *values, views = node._values
        if op is ASSIGN and self._is_no_change(*values):
            self._overwrite(values[0], node.outputs[0])
            return at
        count = len(node.outputs) - len(info.written_at)
        olds = values_in([values[i] for i in info.written_at])
        news = values_in(node.outputs[count:])
        flat = operands(node)
        written_at = _written_positions(info, values)
        groups = {position: group for position, group, _ in views or ()}
        backs = self._write_backs(at, dict(zip(news, olds, strict=True)))
        end = at + len(backs)
        reasons = [self._obstacle(op, flat, p, groups, backs, end) for p in written_at]
        if backs and any(reasons):
            # The write-backs then stand alone, and the bases that they read are still in use.
            backs, end = [], at
            reasons = [self._obstacle(op, flat, p, groups, backs, end) for p in written_at]
        for position, reason in zip(written_at, reasons, strict=True):
            if reason is not None and flat[position] is operands(node)[position]:
                own = self._copy(flat[position], reason, node)
                for other in range(len(flat)):
                    if other == position or groups.get(other, -1) == groups.get(position):
                        flat[other] = own
        self._emit_write(node, info, values, flat, views, count)
        for position, new in zip(written_at, news, strict=True):
            self._overwrite(flat[position], new)
        for back in backs:
            base, _, path, _ = back._values
            if any(step.op._may_copy for step in path):
                # Nothing is moved if the step gave a view, as it does on the captured layouts.
                self.out.append(back._with(ASSIGN, self._rename(back._values[:3]), ()))
            self._overwrite(base, back.outputs[0])
        return end

    def _emit_write(
        self, node: Node, info: SchemaInfo, values: Any, flat: list[Value], views: Any, count: int
    ) -> None:
        given = list(flat)
        for position, _, path in views or ():
            for step in path:
                parent = given[position]
                like = shape_at(abstract_tensor(parent.shape, parent.dtype), (step,))
                given[position] = Value(like.shape, like.dtype, parent.device)
                inputs = [parent, *step.args]
                self._pure(node._with(step.op, inputs, [given[position]]))
        feed = iter(given)
        values = list(values)
        for i in info.tensor_at:
            values[i] = map_leaves(lambda _: next(feed), values[i], Value)
        fresh = iter(node.outputs[:count])
        results = [_UNUSED if role.kind == "written" else next(fresh) for role in info.returns]
        op = node.op.original
        if info.has_views:
            self._place_views(op, info, values, results)
        if op is ASSIGN and _is_parted(self.out[-2:], values[1]):
            self.out[-2:] = self.out[-1], self.out[-2]
        self.out.append(node._with(op, self._rename(values), results))

    def _overwrite(self, old: Value, new: Value) -> None:
        self.names[new] = self.names.get(old, old)
        self._put(new, self._place(old))

    def _copy(self, value: Value, reason: str | None, node: Node | None) -> Value:
        own = Value(value.shape, value.dtype, value.device)
        source = "" if node is None else node.source
        inputs = [self.names.get(value, value), "strides" if node else "K"]
        self.out.append(Node(basics.COPY, inputs, [own], source))
        if reason is not None:
            self.copies.append(Copy(value, reason, node))
        return own

    def _is_no_change(self, base: Value, value: Value, path: Path) -> bool:
        """Whether an assignment stores a view into its own place, as `x[i] += y` ends with."""
        a, b = self._place(base), self._place(value)
        if a.path is None or b.path is None or a.buffers != b.buffers:
            return False
        return same_structure(_after(a, path).path, b.path)

    def _write_backs(self, at: int, written: dict[Value, Value]) -> list[Node]:
        """The assignments right after a node that put its new values where the old ones are."""
        backs: list[Node] = []
        bases: dict[Value, Value] = {}
        for index in range(at + 1, min(at + 1 + len(written), len(self.nodes))):
            node = self.nodes[index]
            if node.op._original is not ASSIGN or node._values[1] not in written:
                break
            base, new, path, _ = node._values
            base = bases.get(base, base)
            if base in written or not self._is_no_change(base, written[new], path):
                break
            backs.append(node)
            bases[node.outputs[0]] = base
        # A base that is only half way to its last value does not exist when all is in place.
        for back in backs[1:]:
            if back._values[0] in bases and self.last[back._values[0]] > at + len(backs):
                return []
        return backs

    def _obstacle(
        self, op: Op, flat: list[Value], position: int, groups: Any, backs: list[Node], end: int
    ) -> str | None:
        """Why the argument at `position` cannot be written where it is."""
        place = self._place(flat[position])
        for buffer in place.buffers:
            if not buffer.writable:
                return f"its memory is that of {buffer.owner}, which must not change"
            if buffer.until > end:
                return "its old value is used later"
        if not _is_writable(place):
            return "it is a read-only view"
        if backs and not self._is_written_back(flat[position], backs):
            return "its base is used later"
        for other, value in enumerate(flat):
            if other == position or op._builtin or groups.get(other, -1) == groups.get(position):
                continue
            if _may_overlap(place, self._place(value)):
                return "it overlaps another argument"
        return None

    def _is_written_back(self, value: Value, backs: list[Node]) -> bool:
        """False if its buffer lives on through write-backs, none of which is for this value."""
        place = self._place(value)
        first = [b for b in backs if b._values[0] in self.places]
        if not any(set(self._place(b._values[0]).buffers) & set(place.buffers) for b in first):
            return True
        return any(
            self._is_no_change(start._values[0], value, back._values[2])
            for start in first
            for back in backs
        )

    def _finish(self) -> tuple[tuple[int, int], ...]:
        """Gives fresh results memory of their own, and finds the write-backs that remain."""
        flat_outputs, taken = self.flat_outputs, set[_Buffer]()
        fresh = [alias.at for alias in self.output_spec.aliases if alias.kind == "fresh"]
        for i in dict.fromkeys(
            fresh + [alias.at for alias in self.output_spec.aliases if alias.kind == "scalar"]
        ):
            place = self._place(flat_outputs[i])
            owner = next((b.owner for b in place.buffers if b.owner is not None), None)
            if owner is not None or not _is_writable(place) or not taken.isdisjoint(place.buffers):
                reason = f"a result must not share memory with {owner or 'another value'}"
                flat_outputs[i] = self._copy(flat_outputs[i], reason if i in fresh else None, None)
            taken.update(self._place(flat_outputs[i]).buffers)
        writes = []
        for source, i in self.output_spec.writes:
            spec, place = self.sources[source], self._place(flat_outputs[i])
            own = self._place(spec.value)
            if place.buffers == own.buffers and place.path == ():
                continue
            if any(b.owner is not None and b not in own.buffers for b in place.buffers):
                flat_outputs[i] = self._copy(
                    flat_outputs[i], "another write would change it first", None
                )
            if spec.placement is None or spec.placement.strides is None:
                self.copies.append(
                    Copy(flat_outputs[i], f"{spec.name} could not be written in place")
                )
            writes.append((source, i))
        return tuple(writes)


_UNUSED = ...  # In a reinplaced node's outputs, for a returned written argument.


def _live_nodes(nodes: Any, wanted: list[Any]) -> tuple[list[Node], dict[Value, float]]:
    """The nodes but for unused views and copies, and the last one that reads each value."""
    last: dict[Value, float] = dict.fromkeys(values_in(wanted), math.inf)
    live: list[Node] = []
    for node in reversed(nodes):
        if (node.op._moves_data or info_of(node.op).is_view_step) and node.outputs[0] not in last:
            continue
        for value in operands(node):
            last.setdefault(value, -len(live))
        live.append(node)
    return live[::-1], {value: at + len(live) - 1 for value, at in last.items()}


def _is_parted(last: list[Node], value: Value) -> bool:
    """Whether the copy that lets a wrapped array be written stands between `value` and its use."""
    if len(last) < 2 or last[1].op is not basics.COPY:
        return False
    return last[1]._values[0].constant is not None and last[0].outputs == (value,)


def _written_positions(info: SchemaInfo, values: Any) -> list[int]:
    positions: list[int] = []
    at = 0
    for i in info.tensor_at:
        count = len(values_in(values[i]))
        positions += range(at, at + count) if i in info.written_at else ()
        at += count
    return positions


def _after(place: _Place, steps: Path) -> _Place:
    writable = place.writable and not any(op._read_only and op._read_only(*a) for op, a in steps)
    if place.path is None:
        return _Place(place.buffers, None, writable and not path_overlaps_itself(steps))
    steps = tuple(step for step in steps if not step.op._detaches)
    return _Place(place.buffers, place.path + steps, writable)


def _is_writable(place: _Place) -> bool:
    """Whether it can be written, with each element in a place of its own."""
    return place.writable and not view_overlaps_itself(place.buffers[0].root, place.path or ())


def _may_overlap(a: _Place, b: _Place) -> bool:
    if set(a.buffers).isdisjoint(b.buffers):
        return False
    if a.path is None or b.path is None:
        return True
    root = a.buffers[0].root
    try:
        return paths_overlap(root.shape, root.dtype, a.path, b.path)
    except OpregError:
        return True


def view_paths(
    op: Op, info: SchemaInfo, values: Any, results: Any
) -> dict[Value, tuple[Value, Path]]:
    """For each result of a custom view op, the argument and the steps that its Abstract gives."""
    made: dict[int, Value] = {}

    def stand_in(value: Value) -> Tensor:
        tensor = abstract_tensor(value.shape, value.dtype, value.device)
        made[id(tensor)] = value
        return tensor

    stand_ins = map_leaves(stand_in, list(values), Value)
    try:
        likes, aliases = infer(op, info, stand_ins, tensors_in(stand_ins)[0].device)
    except OpregError:  # It branched on a size, which only its capture could decide.
        return {}
    for like, result in zip(likes, results, strict=True):
        if result is not _UNUSED:
            made.update(zip(map(id, tensors_in(like)), values_in(result), strict=True))
    return {
        made[id(child)]: (made[id(parent)], path or (Step(GETITEM, ((...,),)),))
        for child, parent, path in aliases
        if path is not None
    }
