"""Holds the results of a torch op to its fake, which compiled code takes on trust.

It reads a result as the fake's dtype and with the fake's strides, and it may overwrite it.
"""

from __future__ import annotations

import operator
from typing import Any, Final, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from opreg._core import Op
from opreg._core.memory.layout import Order, dense_strides, order_of
from opreg._core.schema_info import SchemaInfo, info_of, leaves, map_leaves
from opreg._errors import ResultError
from opreg.torch import _private
from opreg.torch._fakes import fake_results, has_own_fake
from opreg.torch._tracing import SYMBOLIC, example_of, fakes_like, faking

_ALIGNMENT: Final = 16  # As Inductor assumes.
_MAX_KNOWN: Final = 256


class _Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int | None, ...]  # None for a size that data decides.
    order: Order | None
    gaps: tuple[Any, ...] | None  # The shape and the strides, of a result that is not dense.


def agreed_of(op: Op) -> set[int | None]:
    """The kinds of call whose results have been as the fake has them. Empty turns the check off.

    For an op of `opreg.torch.custom_op`, as in PyTorch, the fake has no say until it is compiled.
    """
    start = set() if isinstance(op, _private.CustomOpDef) else {0}
    return op._derived.setdefault("torch agreed", start)  # type: ignore[no-any-return]


def conform_results(
    op: Op,
    values: list[Any],
    box: list[Any],
    is_alone: bool,
    agreed: set[int | None] | None = None,
    kind: int | None = None,
) -> Any:
    """The result in `box`. Unless `is_alone`, the kernel may have kept its memory."""
    info = info_of(op)
    results = info.unpack(box.pop())
    fresh = [i for i, role in enumerate(info.returns) if role.kind == "fresh"]
    for i in () if is_alone else fresh:
        box, results[i] = [results[i]], None
        results[i] = unshared(box)
    if agreed is None or kind not in agreed:
        with _private.unwatched():
            given = leaves([results[i] for i in fresh], torch.Tensor)
            numbers = _numbers(info, results) if has_own_fake(op) else []
            fitted = _fitted(op, values, given, numbers)
            is_same = not numbers and all(map(operator.is_, given, fitted))
            if agreed is not None and kind is not None and is_same:
                agreed.add(kind)
            feed = iter(fitted)
            for i in fresh:
                results[i] = map_leaves(lambda _: next(feed), results[i], torch.Tensor)
    return info.pack(results)


def unshared(box: list[Any]) -> Any:
    """The nest in `box`, with a copy of each tensor whose memory something else still holds."""
    # That shows once the tensors themselves, and the bases of views, are gone.
    aliases = map_leaves(lambda tensor: tensor.data, box.pop(), torch.Tensor)
    return map_leaves(_unshared, aliases, torch.Tensor)


def _unshared(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout is not torch.strided:
        return tensor
    storage = tensor.untyped_storage()
    users = _private.storage_users(_private.storage_address(tensor))
    return tensor if users == 2 and storage.resizable() else tensor.clone()


def _numbers(info: SchemaInfo, results: list[Any]) -> list[Any]:
    pairs = zip(results, info.returns, strict=True)
    return leaves([y for y, role in pairs if role.kind == "value"], (int, float, *SYMBOLIC))


def _fitted(
    op: Op, values: list[Any], given: list[torch.Tensor], numbers: list[Any]
) -> list[torch.Tensor]:
    promise = _promised(op, values)
    if promise is None:
        return given
    layouts, fixed = promise
    found: list[Any] = [(t.dtype, tuple(t.shape)) for t in given]
    promised: list[Any] = [(layout.dtype, layout.shape) for layout in layouts]
    if not _agree([found, numbers], [promised, fixed]):
        impl: Any = op._impl("Abstract") or op._impl("Composite")
        raise ResultError(
            f"{op.name}: its kernel returned {_listed(found, numbers)}, but PyTorch was told "
            f"{_listed(promised, fixed)} by the impl at {impl.location}. Mend one of them. For a "
            "number that data decides, a fake gives torch.library.get_ctx().new_dynamic_size()."
        )
    return list(map(_laid_out, given, layouts))


def _agree(found: Any, promised: Any) -> bool:
    if isinstance(promised, (list, tuple)):
        return len(found) == len(promised) and all(map(_agree, found, promised))
    return promised is None or bool(found == promised)


def _listed(tensors: list[Any], numbers: list[Any]) -> str:
    shown = [f"{dtype}{list(shape)}".removeprefix("torch.") for dtype, shape in tensors]
    return ", ".join([*shown, *map(str, numbers)]).replace("None", "?") or "no tensor"


def _laid_out(tensor: torch.Tensor, layout: _Layout) -> torch.Tensor:
    if tensor.layout is not torch.strided or not tensor.numel():
        return tensor
    order = layout.order if len(layout.order or ()) == tensor.ndim else None
    strides = dense_strides(tensor.shape, 1, order)
    if layout.gaps is not None and layout.gaps[0] == tensor.shape:
        strides = layout.gaps[1]
    axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if all(n < 2 or a == b for n, a, b in axes) and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy = tensor.new_empty_strided(tensor.shape, strides)
    copy[distinct].copy_(tensor[distinct])
    return copy


def in_c_order(tensor: torch.Tensor) -> torch.Tensor:
    return _laid_out(tensor, _Layout(tensor.dtype, (), None, None))


def _promised(op: Op, values: list[Any]) -> tuple[list[_Layout], list[Any]] | None:
    """The layouts, and the numbers, with None for one that data decides.

    None if the op has no fake for this call, so that no compiled code can have made it.
    """
    if any(tensor.layout is not torch.strided for tensor in leaves(values, torch.Tensor)):
        return None
    known = op._derived.setdefault("torch layouts", {})
    key = repr(map_leaves(lambda t: (t.shape, t.stride(), t.dtype), values, torch.Tensor))
    if key not in known:
        if len(known) >= _MAX_KNOWN:
            known.clear()
        with faking(_private.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)):
            given = fakes_like(values)
            try:
                fakes = fake_results(op, given, boxed=True)
            except Exception:
                known[key] = None
                return None
        numbers = _numbers(info_of(op), fakes) if has_own_fake(op) else []
        roles = zip(fakes, info_of(op).returns, strict=True)
        fresh = [fake for fake, role in roles if role.kind == "fresh"]
        layouts = [_layout_of(fake) for fake in leaves(fresh, torch.Tensor)]
        known[key] = layouts, [*map(_fixed, numbers)]
    return known.get(key)  # type: ignore[no-any-return]


def _fixed(number: Any) -> Any:
    return None if isinstance(number, SYMBOLIC) else number


def _layout_of(fake: torch.Tensor) -> _Layout:
    shape, strides = (tuple(map(example_of, sizes)) for sizes in (fake.shape, fake.stride()))
    order = order_of(shape, strides)
    axes = zip(shape, strides, dense_strides(shape, 1, order), strict=True)
    is_dense = all(n < 2 or a == b for n, a, b in axes)
    return _Layout(
        fake.dtype, tuple(map(_fixed, fake.shape)), order, None if is_dense else (shape, strides)
    )
