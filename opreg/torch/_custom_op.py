"""`custom_op` with the signature and the methods of `torch.library.custom_op`."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

import torch

from opreg._core import Op, registry
from opreg._core.definitions import add_definition
from opreg._core.impls import Impl
from opreg._core.keys import DEFAULT
from opreg._core.op import is_effectful
from opreg._core.registration import check_callable, checked_key
from opreg._core.schema_info import info_of
from opreg._core.signatures import check_impl
from opreg._core.sites import Site, location_of
from opreg._errors import GradientError, RegistrationError, UnsupportedError
from opreg._schema import Schema, judge, parse_schema
from opreg.torch import _private
from opreg.torch._batching import BatchRule
from opreg.torch._bridge import Bridge, bridge_of
from opreg.torch._formula import Formula
from opreg.torch._values import binder_of

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])
DeviceTypes = str | Sequence[str] | None
Tags = torch.Tag | Sequence[torch.Tag] | None


class Registrar(_private.CustomOpDef):
    """PyTorch's `register_*` methods, as impls of an op.

    `torch.library.register_fake("mylib::foo")` and its kin come here too, for any of opreg's ops,
    so that what they register holds in every mode and on every kind of array.
    """

    def __init__(self, op: Op) -> None:
        self._op = op
        self._kernels: dict[str | None, Callable[..., Any]] = {}
        self._disabled: set[str] = set()

    if not TYPE_CHECKING:  # What PyTorch reads of its own.
        _opoverload = property(lambda self: bridge_of(self._op).target)
        _qualname = property(lambda self: self._opoverload.name())
        _lib = property(lambda self: bridge_of(self._op).library)
        _abstract_fn = property(lambda self: self._op._python_of("Abstract"))
        _backward_fn = property(lambda self: self._op._python_of("Autograd"))

    def _register(self, key: str, fn: Callable[..., Any], written: object = None) -> None:
        """As in PyTorch, the last one wins, and a function need not take a trailing default."""
        op = self._op
        check_callable(op.name, f"the {key} impl", fn)
        impl = Impl(checked_key(op.name, key), fn)
        impl.arrays, impl.override = "torch", True
        impl.site = Site(location_of(written or fn))
        try:
            check_impl(op.schema, impl)
        except RegistrationError:
            impl.fn = _without_defaults(op, fn)
        registry.add_impl(op, impl)

    def register_kernel(self, device_types: DeviceTypes, fn: Any = None, /) -> Any:
        """Registers a kernel for these device types, or with None for all that have none."""
        info = info_of(self._op)
        if device_types is not None and not (info.tensor_at or info.device_at):
            raise RegistrationError(
                f"{self._op.name}: functions without tensor inputs are required to have a "
                "`device: torch.device` argument, by which a kernel is chosen."
            )
        is_one = device_types is None or isinstance(device_types, str)
        types: Any = [device_types] if is_one else list(device_types or ())

        def register(fn: F) -> F:
            for device_type in types:
                self._kernels[device_type] = fn
                self._serve(device_type)
            return fn

        return register if fn is None else register(fn)

    def _serve(self, device_type: str | None) -> None:
        body = vars(self._op).get("__wrapped__")
        fn = body if device_type in self._disabled and body else self._kernels[device_type]
        self._register(device_type or DEFAULT, fn)

    @contextlib.contextmanager
    def set_kernel_enabled(self, device_type: str, enabled: bool = True) -> Iterator[None]:
        """While a device's kernel is disabled, the op's body runs in its place."""

        def switch(is_on: bool) -> None:
            (self._disabled.discard if is_on else self._disabled.add)(device_type)
            if device_type in self._kernels:
                self._serve(device_type)

        was_enabled = device_type not in self._disabled
        switch(enabled)
        try:
            yield
        finally:
            switch(was_enabled)

    def register_fake(self, fn: F, /) -> F:
        """Registers the Abstract impl, which gets fake tensors."""
        if {torch.Tag.inplace, torch.Tag.out} & {*self._opoverload.tags}:
            warnings.warn(
                f"{self._op.name} returns only what it writes, so its fake is unnecessary.",
                stacklevel=2,
            )
        self._register("Abstract", fn)
        return fn

    def register_autograd(
        self, backward: Callable[..., Any], /, *, setup_context: Callable[..., Any] | None = None
    ) -> None:
        """Registers a backward, whose `ctx` is that of a `torch.autograd.Function`."""
        op, info = self._op, info_of(self._op)
        if info.written_at or not info.returns:
            raise GradientError(
                f"Cannot register autograd formula for non-functional operator {op.name}. For an "
                'op that writes, use @op.impl("Autograd"), which gets a gradient for each write.'
            )
        if any(name in info.keywords for name in (info.names[i] for i in info.tensor_at)):
            raise UnsupportedError(
                f"{op.name}: register_autograd takes no op with kwarg-only Tensor args. Use "
                '@op.impl("Autograd").'
            )
        self._register("Autograd", Formula(op, backward, setup_context), backward)

    def register_vmap(self, func: Any = None) -> Any:
        """Registers `func(info, in_dims, *args, **kwargs) -> (output, out_dims)`."""

        def register(func: F) -> F:
            self._register("Vmap", BatchRule(self._op, func), func)
            return func

        return register if func is None else register(func)

    def register_autocast(self, device_type: str, cast_inputs: torch.dtype) -> None:
        """Under that device's autocast, casts the floating arguments that are not written."""
        if not isinstance(device_type, str) or not torch.amp.is_autocast_available(device_type):
            raise RegistrationError(
                f"{self._op.name}: Device type {device_type!r} does not support autocast. Name "
                'one that does, such as "cuda" or "cpu".'
            )
        bridge_of(self._op).cast_under_autocast(device_type, cast_inputs)
        _renew(self._op)

    def register_torch_dispatch(self, torch_dispatch_class: Any, fn: Any = None, /) -> Any:
        """Registers the rule of a tensor subclass or a dispatch mode for this op."""

        def register(fn: F) -> F:
            _private.register_dispatch_rule(self._lib, self._opoverload, torch_dispatch_class, fn)
            _renew(self._op)
            return fn

        return register if fn is None else register(fn)

    def register_effect(self, effect: Any) -> None:
        """Makes the op effectful, or with None takes that back."""
        op = self._op
        op.effectful = is_effectful(op.schema, effect is not None)
        _private.keep_in_order(self._opoverload, op.effectful)
        _renew(op)

    def _destroy(self) -> None:
        """`torch.library.custom_op` asks for the name, as it would of an op of its own."""
        with registry.lock:
            bridge = vars(self._op).get("_bridge")
            if bridge is not None and bridge.target is not None:
                bridge.remove()
                bridge.define(has_name=False)
                _renew(self._op)


def _renew(op: Op) -> None:
    """Drops all that was derived from the op, compiled code included."""
    with registry.lock:
        op._derived.clear()
        op._install(op._records)
        registry.changes.count += 1


def _without_defaults(op: Op, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, which gets no argument that has its default and may be left out, as in PyTorch."""
    binder = binder_of(op)

    def is_default(i: int, value: Any) -> bool:
        default = binder.defaults[i]
        return not binder.required[i] and type(value) is type(default) and value == default

    def call(*args: Any, **kwargs: Any) -> Any:
        count = len(args)
        while count and is_default(count - 1, args[count - 1]):
            count -= 1
        names = binder.names
        return fn(
            *args[:count], **{k: v for k, v in kwargs.items() if not is_default(names.index(k), v)}
        )

    call.__name__ = getattr(fn, "__name__", "_")
    return call


def lend_name(bridge: Bridge) -> None:
    """Lets PyTorch's own functions find the op, and `torch.library.custom_op` take its name."""
    op = bridge.op
    if bridge.target is not None:
        registrar = (
            op if isinstance(op, Registrar) else vars(op).setdefault("_registrar", Registrar(op))
        )
        bridge.lend(registrar)


class CustomOp(Op[P, R], Registrar):
    """An opreg op that also has the methods of the result of `torch.library.custom_op`."""

    def __init__(self, schema: Schema, text: str, tags: Sequence[torch.Tag]) -> None:
        Op.__init__(self, schema, False, "torch")
        Registrar.__init__(self, self)
        self._torch_definition = text, tags


@overload
def custom_op(
    name: str,
    fn: None = None,
    /,
    *,
    mutates_args: str | Iterable[str],
    device_types: DeviceTypes = None,
    schema: str | None = None,
    tags: Tags = None,
) -> Callable[[Callable[P, R]], CustomOp[P, R]]: ...


@overload
def custom_op(
    name: str,
    fn: Callable[P, R],
    /,
    *,
    mutates_args: str | Iterable[str],
    device_types: DeviceTypes = None,
    schema: str | None = None,
    tags: Tags = None,
) -> CustomOp[P, R]: ...


def custom_op(
    name: str,
    fn: Callable[..., Any] | None = None,
    /,
    *,
    mutates_args: str | Iterable[str],
    device_types: DeviceTypes = None,
    schema: str | None = None,
    tags: Tags = None,
) -> Any:
    """`torch.library.custom_op`, for a library that moves to opreg by changing one import.

    The op has PyTorch's `register_*` methods, and is an opreg op with `arrays="torch"`.
    """
    if fn is None:
        return functools.partial(
            custom_op,
            name,
            mutates_args=mutates_args,
            device_types=device_types,
            schema=schema,
            tags=tags,
        )
    given = (tags,) if isinstance(tags, torch.Tag) else tuple(tags or ())
    written = mutates_args if isinstance(mutates_args, str) else tuple(mutates_args)
    text = schema or torch.library.infer_schema(fn, mutates_args=written, tags=given)
    parsed = judge(parse_schema(f"{name}{text}"))
    marked = {argument.name for argument in parsed.arguments if argument.is_mutable}
    if schema is not None and marked != set(written):
        raise RegistrationError(
            f"{name}: the schema writes {sorted(marked)}, but mutates_args is {mutates_args!r}. "
            "Please make these consistent."
        )
    _private.check_tags(f"{name}{text}", given)
    op: CustomOp[..., Any] = CustomOp(
        parsed, text, tuple(dict.fromkeys([torch.Tag.pt2_compliant_tag, *given]))
    )
    op.register_kernel(device_types, fn)
    with registry.lock:
        replaces = isinstance(registry.find(op.name), CustomOp)  # As PyTorch's does.
        add_definition(
            parsed, Site(location_of(fn), fn.__module__), override=replaces, fn=fn, op=op
        )
    return op
