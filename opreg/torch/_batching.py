"""A Vmap impl in torch and a rule of `torch.library.register_vmap`, each as the other."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from opreg._core import Op
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import ResultError, UnsupportedError
from opreg.torch._defaults import Defaults
from opreg.torch._results import typed_results


class BatchRule:
    """PyTorch's `rule(info, in_dims, *args, **kwargs) -> (output, out_dims)`, as a Vmap impl."""

    def __init__(self, op: Op, rule: Callable[..., Any]) -> None:
        self.rule, self._names = rule, info_of(op).names
        self._defaults = Defaults(op)

    def __call__(self, ctx: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._defaults.passed(args, kwargs)
        flags = [getattr(ctx.batched, name, False) for name in self._names[: len(args)]]
        in_dims = tuple(
            _zipped(lambda _, flag: 0 if flag else None, value, flag)
            for value, flag in zip(args, flags, strict=True)
        )
        info = SimpleNamespace(batch_size=ctx.size, randomness="different")
        output, out_dims = self.rule(info, in_dims, *args, **kwargs)

        def batch_first(value: Any, dim: int | None) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            return value.expand(ctx.size, *value.shape) if dim is None else value.movedim(dim, 0)

        return _zipped(batch_first, output, out_dims)


def _zipped(fn: Callable[[Any, Any], Any], value: Any, marks: Any) -> Any:
    """`fn` of each leaf and its mark. One mark may stand for a whole list."""
    if not isinstance(value, (list, tuple)):
        return fn(value, marks)
    spread = marks if isinstance(marks, (list, tuple)) else [marks] * len(value)
    found = [_zipped(fn, *pair) for pair in zip(value, spread, strict=True)]
    return tuple(found) if isinstance(value, tuple) else found


def vmap_in_torch(op: Op) -> Any:
    impl = op._impl("Vmap")
    return impl and impl.origin


def run_vmap_impl(op: Op, ctx: Any, values: list[Any]) -> Any:
    """The results, batch first. It loops if the impl declines, or is gone."""
    info, impl = info_of(op), vmap_in_torch(op)
    args, kwargs = info.split(values)
    result = NotImplemented if impl is None else impl.fn(ctx, *args, **kwargs)
    if result is NotImplemented:
        return _looped(op, ctx, values)
    if result is None and all(role.kind == "written" for role in info.returns):
        result = info.pack([values[role.sources[0]] for role in info.returns])
    results = typed_results(op, impl, values, result)
    for tensor in leaves(results, torch.Tensor):
        if not tensor.ndim or tensor.shape[0] != ctx.size:
            raise ResultError(
                f"{op.name}: each result of the Vmap impl at {impl.location} must have the batch "
                f"of {ctx.size} as its first axis, but one has the shape {list(tensor.shape)}"
            )
    return info.pack(results)


def _looped(op: Op, ctx: Any, values: list[Any]) -> Any:
    info = info_of(op)
    flags = [getattr(ctx.batched, name, False) for name in info.names]
    rows = []
    for k in range(ctx.size):
        element = _zipped(lambda value, flag, k=k: value[k] if flag else value, values, flags)  # type: ignore[misc]
        args, kwargs = info.split(element)
        rows.append(info.unpack(op(*args, **kwargs)))
    stacked = map(torch.stack, zip(*[leaves(row, torch.Tensor) for row in rows], strict=True))
    results = map_leaves(lambda _: next(stacked), rows[0], torch.Tensor)
    pairs = zip(results, info.returns, strict=True)
    return info.pack([values[r.sources[0]] if r.kind == "written" else y for y, r in pairs])


def batch_rule(op: Op, bind: Callable[..., list[Any]]) -> Callable[..., Any]:
    """What `torch.vmap` calls for the op. `bind` gives the values of a call of its torch op."""
    info = info_of(op)

    def rule(batch: Any, in_dims: Any, /, *args: Any, **kwargs: Any) -> Any:
        impl = vmap_in_torch(op)
        if impl is not None and isinstance(impl.fn, BatchRule):
            return impl.fn.rule(batch, in_dims, *args, **kwargs)
        moved = _zipped(lambda x, dim: x if dim is None else x.movedim(dim, 0), args, in_dims)
        flags = dict.fromkeys(info.names, False)
        for i, dims in enumerate(in_dims):
            if i in info.tensor_at:
                flags[info.names[i]] = _zipped(lambda _, dim: dim is not None, args[i], dims)
        values = bind(moved, kwargs)
        for i in info.written_at:
            if leaves(values[i], torch.Tensor) and not all(leaves(flags[info.names[i]], bool)):
                raise UnsupportedError(
                    f"torch.vmap cannot map {op.name}: it writes {info.names[i]!r}, which is one "
                    "tensor for the whole batch. Map over that too."
                )
        ctx = SimpleNamespace(size=batch.batch_size, batched=SimpleNamespace(**flags))
        result = run_vmap_impl(op, ctx, values)
        return result, _zipped(
            lambda y, _: 0 if isinstance(y, torch.Tensor) else None, result, None
        )

    return rule
