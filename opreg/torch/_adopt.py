"""`adopt`: an opreg op for one that PyTorch already has."""

from __future__ import annotations

import re
import weakref
from typing import Any

import torch

from opreg._core import Op, registry
from opreg._core.definitions import add_definition
from opreg._core.impls import Impl
from opreg._core.keys import DEFAULT, canonical_key
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._core.sites import Site, caller_site
from opreg._core.values import describe
from opreg._errors import CallError, UnknownOpError
from opreg._schema import Schema, judge, parse_schema
from opreg.torch import _private
from opreg.torch._backwards import Context, by_arguments, by_autograd
from opreg.torch._unsaved import Unsaved

_unlisted: weakref.WeakKeyDictionary[Any, Op] = weakref.WeakKeyDictionary()


def adopt(op: Any) -> Op:
    """An opreg op with the schema, kernels, fake and backward of an existing torch op.

    `op` is an overload such as `torch.ops.mylib.foo.default`, a `torch.library.custom_op`, or the
    name of either. It then runs on NumPy's arrays, in graphs and under JAX. PyTorch's own
    registrations are untouched, and on torch tensors it is that very op.
    """
    return op_for(op, listed=True)


def op_for(given: Any, listed: bool = False) -> Op:
    """Unless `listed`, the op stays out of the registry, so that its name remains free."""
    if isinstance(given, Op):
        return given
    target = overload_of(given)
    with registry.lock:
        known = registry.find(target.name().removeprefix("opreg_"))
        if known is not None and getattr(vars(known).get("_bridge"), "target", None) is target:
            return known
        known = registry.find(target.name())
        is_free = known is None or "_adopted" in vars(known)
        op = known if known and vars(known).get("_adopted") is target else _unlisted.get(target)
        if op is None:
            seeded = torch.Tag.nondeterministic_seeded in target.tags
            schema = _schema_of(target)
            op = _unlisted[target] = Op(schema, seeded or _private.is_effect(target), "torch")
            vars(op)["_adopted"] = target
        if listed and is_free and known is not op:
            add_definition(op.schema, caller_site(), override=True, op=op)
        _take_impls(op, target)
    return op


def _schema_of(target: Any) -> Schema:
    """PyTorch prints `Tensor!` as `Tensor($0! -> )`, and a default device without its quotes."""
    text = re.sub(r"\(\$\d+! -> \)", "!", str(_private.schema_of(target)))
    return judge(parse_schema(re.sub(r"(\bDevice\?? \w+=)([a-z][\w:]*)", r'\1"\2"', text)))


def overload_of(given: Any) -> Any:
    if isinstance(given, _private.CustomOpDef):
        return _private.overload_in(given)
    if isinstance(given, str):
        full_name, _, overload = given.strip().partition(".")
        namespace, _, name = full_name.partition("::")
        if not name or not _private.has_op(full_name, overload.removeprefix("default")):
            raise UnknownOpError(
                f'PyTorch has no op {given!r}. Write its name as "mylib::foo", and import or load '
                "the library that defines it."
            )
        return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    if isinstance(given, _private.OpOverloadPacket):
        overloads = given.overloads()
        if len(overloads) > 1:
            raise CallError(
                f"torch.ops.{given} has several overloads, each an op of its own. Name one of "
                f"{', '.join(overloads)}, as in torch.ops.{given}.{overloads[0]}."
            )
        return getattr(given, overloads[0])
    if not isinstance(given, _private.OpOverload):
        raise CallError(
            "expected a torch op, such as torch.ops.mylib.foo.default or a "
            f"torch.library.custom_op, but got {describe(given)}"
        )
    return given


def _take_impls(op: Op, target: Any) -> None:
    """Adds those that PyTorch has by now, below any that were registered with opreg."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    call.__name__ = str(target)
    everywhere = ("CompositeExplicitAutograd", "CompositeImplicitAutograd")
    is_cuda_only = _private.has_kernel(target, "CUDA") and not _private.has_kernel(
        target, "CPU", *everywhere
    )
    fns: dict[str, Any] = {"CUDA" if is_cuda_only else "Default": call}
    if _private.has_fake(target):
        fns["Abstract"] = call
    if _private.has_backward(target) and any(p.type.holds_tensor for p in op.schema.returns):
        fns["Autograd"] = _Replay(target, info_of(op).names)
    taken = {record.key for record in op._records if _is_taken(record)}
    new = [Impl(key, fn, getattr(fn, "saves", None)) for key, fn in fns.items() if key not in taken]
    for impl in new:
        impl.site, impl.scope = Site(f"torch.ops.{target}"), adopt
    if new:
        op._install([*new, *op._records])


def _is_taken(record: Any) -> bool:
    return getattr(record, "scope", None) is adopt


def kernels_of(op: Op) -> dict[str, list[Impl]]:
    """The op's impls, with each kernel of an adopted `custom_op` apart, and bare of its checks."""
    target = forwarded(op)
    kernels = {} if target is None else _private.kernels_in(target)
    table = {}
    for device_type, fn in kernels.items():
        impl = Impl(canonical_key(device_type or DEFAULT), fn)
        impl.site = Site(f"torch.ops.{target}")
        table[impl.key] = [impl]
    return table or op._declared


def forwarded(op: Op) -> Any:
    """The torch op that takes its calls on torch tensors, unless it has impls of its own."""
    target = vars(op).get("_adopted")
    is_untouched = all(_is_taken(impl) for row in op._declared.values() for impl in row)
    return target if is_untouched and not op._retired else None


class _Replay:
    """The backward of a torch op. It is called again for its tape, and answered from the first."""

    def __init__(self, target: Any, names: tuple[str, ...]) -> None:
        self.target = target
        self.saves = (*names, *range(len(names) + len(_private.schema_of(target).returns)))

    def __call__(self, ctx: Context, *grads: Any) -> dict[str, Any]:
        def forward(values: list[Any]) -> Any:
            args, kwargs = info_of(ctx._op).split(values)
            with _Answering(self.target, ctx, values):
                return self.target(*args, **kwargs)

        return by_arguments(ctx, by_autograd(ctx, grads, forward))


class _Answering(_private.TorchDispatchMode):
    def __init__(self, target: Any, ctx: Context, values: list[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.target, self.ctx, self.values = target, ctx, values

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info, saved = info_of(self.ctx._op), self.ctx.outputs
        is_lost = bool(leaves(saved, Unsaved))
        is_cheap = info.has_views or (is_lost and not self.ctx._op.effectful)
        if func is not self.target or is_cheap:
            return func(*args, **(kwargs or {}))
        outputs = iter(map_leaves(lambda tensor: tensor.clone(), saved, torch.Tensor))
        results = [
            self.values[role.sources[0]] if role.kind == "written" else next(outputs)
            for role in info.returns
        ]
        written = leaves([self.values[i] for i in info.written_at], torch.Tensor)
        for tensor, new in zip(written, leaves([*outputs], torch.Tensor), strict=True):
            tensor.copy_(new)
        return info.pack(results)
