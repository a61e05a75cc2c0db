"""`Functionalize`: the interpreter that turns views and writes into calls of pure ops.

Each root Tensor stands for its latest *value*. A write gives its root a new one, and views are
made again from that. What a value is, and what becomes of a call, is up to the parent: `Record`
makes a node, and a `Transform` runs the op.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from opreg._C import unwatched
from opreg._context import context
from opreg._core import (
    Array,
    Device,
    Op,
    Tensor,
    abstract_like,
    abstract_tensor,
    bump_version,
    needs_grad,
    root_of,
    wrap,
)
from opreg._core.abstract_eval import infer
from opreg._core.closures import Closure
from opreg._core.describe import describe, user_line
from opreg._core.interpreter import Hint, Interpreter, Tracer
from opreg._core.memory.overlap import share_memory
from opreg._core.memory.views import (
    Path,
    Step,
    always_views,
    is_writeable,
    lineage,
    link_step,
    path_of,
    shape_at,
    stale_views,
)
from opreg._core.origins import ARRAY, SIZED, TENSOR, mark
from opreg._core.pytree import flatten, unflatten
from opreg._core.schema_info import SchemaInfo, info_of, leaves, map_leaves, tensors_at, tensors_in
from opreg._core.stack import GradMode, grad_enabled, setting
from opreg._core.tensor import leaked
from opreg._errors import CaptureError
from opreg._ir.sources import Source
from opreg._ops.basics import COPY
from opreg._ops.views import GETITEM
from opreg._ops.writes import ASSIGN
from opreg._transforms.autograd.edges import mirror_edge
from opreg._transforms.functionalize import overlapping_sources
from opreg._transforms.functionalize.bare_writes import BareWrites, follow_open, hold_open_memory
from opreg._transforms.functionalize.may_alias import (
    MaybeView,
    add_maybe_view,
    alias_by_schema,
    alias_state,
    make_view_of,
    needs_abstract_impl,
    poison,
    pop_maybe_view,
)
from opreg._transforms.functionalize.overlapping_arguments import group_overlapping
from opreg.numpy._ordinary import memory
from opreg.numpy._ordinary.calls import run

_OWN_ARRAY = (
    "Make that array inside the function, with np.zeros or np.array (spelled with `np.`), or pass "
    "it as an argument, or hold it in a Tensor."
)


class Functionalize(Tracer):
    parent: Interpreter
    shares_grads = False  # True where `backward()` may set the `grad` of the caller's Tensors.

    def __init__(self, parent: Interpreter, sources: list[Source] | None = None) -> None:
        """Each new source is added to `sources`, for a parent that must know them."""
        super().__init__(parent)
        self.enclosing = context.get()
        self.sources = [] if sources is None else sources
        self.closures: list[tuple[Closure, bool]] = []
        self._held: dict[int, Source] = {}
        self._bare_writes = BareWrites()

    def _emit(
        self, op: Op, inputs: list[Any], device: Device, hint: Hint, grad_mode: GradMode
    ) -> list[Any]:
        """The outputs of a pure op, one entry for each return."""
        info = info_of(op)
        if grad_enabled.get() is grad_mode:
            return info.unpack(self.parent.process(op, info, inputs, device, hint))
        with setting(grad_enabled, grad_mode):
            return info.unpack(self.parent.process(op, info, inputs, device, hint))

    def track(self, value: Any, line: str) -> Tensor:
        tensor = abstract_tensor(value.shape, value.dtype, value.device)
        tensor._owner = self
        tensor._value = value
        tensor._source = line
        return tensor

    def add_source(self, name: str, outer: Tensor, value: Any) -> Tensor:
        tensor = self.track(value, user_line())
        tensor._scalar = outer._scalar
        tensor._origin = ARRAY if outer._bare or outer._origin else TENSOR
        tensor._readonly = not outer._scalar and not is_writeable(outer)
        source = Source(len(self.sources), name, outer, tensor, value, enclosing=self.enclosing)
        alias_state(tensor).source = source
        self.sources.append(source)
        if needs_grad(outer):
            mirror_edge(tensor, outer)
            source.leaf = tensor._edge[0]
        return tensor

    def lift(self, tensor: Tensor, device: Device) -> Tensor:
        owner = tensor._owner
        if owner is self:
            return tensor
        if owner is not None and owner.closed:
            raise leaked(tensor)
        if tensor._bare and owner is None:
            result = self.track(self._freeze(tensor._buffer, device), "a constant")
            result._bare = True
            result._scalar = tensor._scalar
            if memory.is_open(tensor._buffer):
                alias_state(result).owner = weakref.ref(tensor._buffer.base)
            return result
        if id(tensor) not in self._held:
            self.add_source(
                f"a closed-over {describe(tensor)}", tensor, self.parent.lift(tensor, tensor.device)
            )
            self._held[id(tensor)] = self.sources[-1]
            overlapping_sources.admit_late(self.sources[-1], self.sources)
        return self._held[id(tensor)].tensor

    def constant(self, array: Array) -> Tensor:
        tensor = abstract_tensor(array.shape, array.dtype)
        tensor._owner = self
        tensor._source = user_line()
        tensor._readonly = not array.flags.writeable
        alias_state(tensor).wrapped = array
        follow_open(tensor, array)
        return tensor

    def run(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls the user's function. No proxy stays in the result, so a live proxy was stored."""

        def call() -> Any:
            result = fn(*args, **kwargs)
            if not self._bare_writes.arrays:
                return result
            items, tree = flatten(result)
            return unflatten(tree, iter(memory.with_tensors(items)))

        return run(call, (), {})

    def must_not_outlive(self, array: Any, tensor: Tensor) -> None:
        self._bare_writes.arrays.append(ref := weakref.ref(array))
        self._bare_writes.tensors[id(array)] = ref, tensor

    def tensor_for(self, value: Any) -> Any:
        """The Tensor that an array from NumPy's factories has turned into, or else `value`."""
        ref, tensor = self._bare_writes.tensors.get(id(value), (None, None))
        return tensor if ref is not None and ref() is value else value

    def has_only_arrays(self) -> bool:
        return self.gave_namespace and all(source.tensor._origin for source in self.sources)

    def _freeze(self, array: Any, device: Device) -> Any:
        self._bare_writes.refuse_stale(array)
        return self.parent.freeze(array, device)

    def read(self, tensor: Tensor) -> Any:
        """The present value of one of its own Tensors."""
        if tensor._base is None:
            value = tensor._value
            return self._read_wrapped(tensor) if value is None else value
        root = root_of(tensor)
        top = self.read(root)
        for view in stale_views(tensor, "_stamp", root._version):
            link = view._view
            assert link is not None
            value = top if link.parent is root else link.parent._value
            for step in link.steps:
                like = view if len(link.steps) == 1 else shape_at(abstract_like(value), (step,))
                hint, inputs = ([like], view._source or ""), [value, *step.args]
                value = self._emit(step.op, inputs, root._device, hint, not link.detached)[0]
            view._value = value
            view._stamp = root._version
        return tensor._value

    def _read_wrapped(self, root: Tensor) -> Any:
        aliasing = alias_state(root)
        if aliasing.poison is not None:
            raise CaptureError(aliasing.poison)
        value = self._freeze(aliasing.wrapped, root.device)
        if aliasing.frozen is not None and aliasing.frozen is not value:
            bump_version(root)
        aliasing.frozen = value
        return value

    def snapshot(self, tensor: Tensor) -> Tensor:
        return self.track(self.read(tensor), tensor._source or "")

    def process(
        self, op: Op, info: SchemaInfo, values: list[Any], device: Device, hint: Hint | None = None
    ) -> Any:
        line = user_line()
        if info.returns_one_fresh and info.is_builtin:  # Most calls, so they pass no other test.
            return self._call_fresh(op, info, values, device, line)
        if info.has_views:
            hold_open_memory(tensors_at(values, info.tensor_at))
        if info.is_view_step:
            child = infer(op, info, values, device)[0][0]
            return self._view(child, values[0], Step(op, tuple(values[1:])), line)
        if op is ASSIGN:
            infer(op, info, values, device)
            self._store(values[0], self.read(values[1]), values[2], line)
            return None
        if op._builtin:
            return self._call(op, info, values, device, line)
        if self.parent.has_data:
            return self._call_custom(op, info, values, device, line)
        # Of the user's code only an Abstract impl runs, and that has a watch of its own.
        return unwatched(values, self._call_custom, op, info, values, device, line)

    def _call_custom(
        self, op: Op, info: SchemaInfo, values: list[Any], device: Device, line: str
    ) -> Any:
        if op._impl("Composite") is not None:
            self.closures.append((Closure(op, info, values, device), bool(grad_enabled.get())))
        emit = self._call_fresh if info.returns_one_fresh else self._call
        result = emit(op, info, values, device, line)
        are_arrays = all(t._origin or t._bare for t in tensors_at(values, info.tensor_at))
        return mark(result, ARRAY) if are_arrays else result

    def _call_fresh(
        self, op: Op, info: SchemaInfo, values: list[Any], device: Device, line: str
    ) -> Tensor:
        """A call with one fresh result."""
        parent, inputs = self.parent, map_leaves(self.read, values, Tensor)
        if parent.has_data:
            return self.track(parent.process(op, info, inputs, device, (None, line)), line)
        shapes: Any = (infer if info.is_builtin else parent.infer)(op, info, values, device)
        result: Tensor = shapes[0][0]  # It is new, so it can be the traced Tensor.
        result._value = parent.process(op, info, inputs, device, (shapes[0], line))
        result._owner, result._source = self, line
        return result

    def _view(self, child: Tensor, parent: Tensor, step: Step, line: str) -> Tensor:
        """Makes the abstract `child` the result of a step. No node is needed until it is read."""
        child._owner = self
        child._source = line
        if not step.op._may_copy or always_views(step, parent.shape, child.shape):
            link_step(child, parent, step)._stamp = -1
            return child
        old, detached = self.read(parent), grad_enabled.get() is False
        inputs, hint = [old, *step.args], ([child], line)
        child._value = self._emit(step.op, inputs, child._device, hint, not detached)[0]
        cause = f"the {step.op.name.partition('::')[2]} at {line}"
        add_maybe_view(child, MaybeView(parent, step, detached, cause, (old, child._value)))
        return child

    def _call(self, op: Op, info: SchemaInfo, values: list[Any], device: Device, line: str) -> Any:
        """A call with several results, views or writes."""
        returned = [i for i, role in enumerate(info.returns) if role.kind != "written"]
        may_overlap = info.written_at and not op._builtin
        targets, views = group_overlapping(info, values) if may_overlap else (values, None)
        inputs = map_leaves(self.read, targets, Tensor) + [views] * bool(info.written_at)
        shapes = self.parent.infer(op, info, values, device)
        if shapes is None and needs_abstract_impl(op, info):
            shapes = infer(op, info, values, device)
        written = [targets[i] for i in info.written_at]
        like = shapes and [shapes[0][i] for i in returned] + written
        outputs = self._emit(op.functional, inputs, device, (like, line), grad_enabled.get())
        self._write_all(op, info, values, targets, outputs[len(returned) :], line)
        results = list(shapes[0]) if shapes else [None] * len(info.returns)
        for i, output in zip(returned, outputs, strict=False):
            results[i] = map_leaves(
                lambda value: self.track(value, line), output, self.parent.value_types
            )
        if shapes is None:
            alias_by_schema(op, info, values, results, line)
        elif shapes[1]:
            made = tensors_in([results[i] for i in returned])
            pairs = zip(tensors_in([shapes[0][i] for i in returned]), made, strict=True)
            results = self._link_views(op, results, {id(a): b for a, b in pairs}, shapes[1], line)
        return info.pack(results)

    def _write_all(
        self,
        op: Op,
        info: SchemaInfo,
        values: list[Any],
        targets: list[Any],
        new: list[Any],
        line: str,
    ) -> None:
        for tensor in tensors_at(values, info.written_at):
            self._mark_written(tensor)
        done = set()
        pairs = zip(
            tensors_at(targets, info.written_at), leaves(new, self.parent.value_types), strict=True
        )
        for tensor, value in pairs:
            if tensor._base is not None:
                self._store(tensor, value, (), line, op.name)
            elif id(tensor) not in done:
                done.add(id(tensor))
                tensor._value = value
                bump_version(tensor, op.name)

    def _store(
        self, tensor: Tensor, value: Any, path: Path, line: str, by: str = "an assignment"
    ) -> None:
        root = root_of(tensor)
        grad_mode = False if any(link.detached for link in lineage(tensor)) else grad_enabled.get()
        inputs = [self.read(root), value, path_of(tensor) + tuple(path), None]
        root._value = self._emit(
            ASSIGN.functional, inputs, root._device, ([root], line), grad_mode
        )[0]
        bump_version(root, by)
        self._mark_written(tensor)

    def _mark_written(self, tensor: Tensor) -> None:
        """Marks the outermost source that `tensor` is, or is a view of."""
        for candidate in (*[link.parent for link in lineage(tensor)], tensor):
            if (
                candidate._aliasing is not None
                and (source := candidate._aliasing.source) is not None
            ):
                if not source.written and type(source.outer._buffer) is np.ndarray:
                    self._bare_writes.memory.append(weakref.ref(source.outer._buffer))
                source.written = True
                return

    def _link_views(
        self, op: Op, results: list[Any], made: dict[int, Tensor], aliases: Any, line: str
    ) -> list[Any]:
        """Gives a custom view the steps that its Abstract impl took, and keeps the op's value."""
        views = {}
        for like, parent, path in aliases:
            child = made[id(like)]
            if path is None or not self.parent.can_replay(path):
                cause = f"{op.name} at {line}, whose Abstract impl does not return the view,"
                add_maybe_view(child, MaybeView(parent, None, False, cause, (None, None)))
                continue
            view = parent
            for step in path or (Step(GETITEM, ((...,),)),):
                view = self._view(shape_at(view, (step,)), view, step, line)
            view._value, view._stamp = child._value, root_of(view)._version
            alias_state(view).custom = child._value
            if (base := root_of(view)._value) is not None:
                self.parent.note_view(view._value, base, path_of(view))
            views[id(child)] = view
        return map_leaves(lambda tensor: views.get(id(tensor), tensor), results, Tensor)  # type: ignore[no-any-return]

    def concrete(self, value: Tensor) -> Tensor | None:
        if self.parent.has_data:
            return self.parent.concrete(self.read(self.lift(value, value.device)))
        if value._origin == SIZED and value._owner is self:
            array = self.parent.from_sizes(self.read(value))
            return None if array is None else wrap(array)
        return value if value._bare and value._owner is None else None

    def decided(self, value: Tensor) -> Array | None:
        is_own_scalar = value._owner is self and value._scalar
        return self.parent.decided(self.read(value)) if is_own_scalar else None

    def carries_derivative(self, value: Tensor) -> bool:
        parent = self.parent
        if not parent.has_data or (value._bare and value._owner is None):
            return False
        return parent.carries_derivative(self.read(self.lift(value, value.device)))

    def strides(self, value: Tensor) -> tuple[int, ...] | None:
        return self.parent.strides(self.read(value))

    def is_contiguous(self, value: Tensor) -> bool:
        return self.parent.is_contiguous(self.read(value))

    def is_view(self, old: Tensor, step: Step, new: Tensor) -> bool | None:
        return self.parent.is_view(self.read(old), step, self.read(new))

    def prepare_write(self, tensor: Tensor, op: Op) -> None:
        while (root := root_of(tensor))._aliasing is not None:
            source = root._aliasing.source
            if (found := pop_maybe_view(root)) is not None:
                self._resolve_maybe_view(*found, root, op)
            elif source is not None and not source.is_resolved and is_writeable(tensor):
                overlapping_sources.resolve_aliasing(source, self.sources, op.name)
            elif root._aliasing.wrapped is not None and memory.trace(root._aliasing.wrapped, ()):
                continue
            else:
                break
        if root._bare:
            raise CaptureError(
                f"{op.name} writes a bare {describe(root)}, which a trace holds as a constant. "
                + _OWN_ARRAY
            )
        if root._value is None:
            self._unwrap(root)

    def _resolve_maybe_view(
        self, child: Tensor, maybe_view: MaybeView, written: Tensor, op: Op
    ) -> None:
        step, (old, new) = maybe_view.step, maybe_view.values
        answer = None if step is None else self.parent.is_view(old, step, new)
        if answer:
            assert maybe_view.step is not None
            make_view_of(child, maybe_view.parent, (maybe_view.step,), maybe_view.detached, op.name)
        elif answer is None:
            cure = (
                "Return that view of its argument from the Abstract impl, or take a .copy()."
                if maybe_view.step is None
                else "Take a .copy() before or after it."
            )
            message = (
                f"{op.name} at {user_line()} writes memory that {maybe_view.cause} may or may not "
                f"share with another value in use, by a layout that capture cannot know. {cure}"
            )
            if not poison(
                root_of(maybe_view.parent) if child is written else child, message, op.name
            ):
                raise CaptureError(message)

    def _unwrap(self, root: Tensor) -> None:
        """Gives the Tensor that `asarray` made of a bare array memory of its own."""
        old = self.read(root)
        aliasing = alias_state(root)
        assert aliasing.wrapped is not None
        self._bare_writes.take_over(aliasing.wrapped, root)
        aliasing.wrapped = aliasing.frozen = None
        root._value = self._emit(COPY, [old, "strides"], root._device, ([root], user_line()), True)[
            0
        ]
        bump_version(root)

    def close(self) -> None:
        """Breaks its reference cycles, so that its arrays need not wait for the collector."""
        for source in self.sources:
            source.tensor._aliasing = None
        self.closed, self.sources, self.closures = True, [], []
        self._held, self._bare_writes = {}, BareWrites()

    def check_closures(self) -> None:
        """A Composite that serves as a kernel would miss the writes, which come at the end."""
        written = [s for s in self.sources if s.written and s.outer._buffer is not None]
        for closure, _ in self.closures if written else ():
            if closure.op._impl(closure.device._key) is not None:
                continue
            for tensor, _ in closure.tensors():
                if any(share_memory(tensor, source.outer) for source in written):
                    raise CaptureError(
                        f"the Composite of {closure.op.name} closes over a {describe(tensor)} that "
                        "the function writes. Make that an argument of the op, or use opreg.leaf."
                    )

    def check_bare_writes(self) -> None:
        """A traced write never reaches a bare array, so nobody may still hold that."""
        self._bare_writes.refuse_escaped()
