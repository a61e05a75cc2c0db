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
from opreg.torch._defaults import Defaults, widened
from opreg.torch._devices import key_of
from opreg.torch._formula import Formula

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
        self._backend_fns = {}
        self._disabled_kernel = set()

    if not TYPE_CHECKING:  # What PyTorch, and libraries that build on it, read of its own.
        _opoverload = property(lambda self: bridge_of(self._op).target)
        _qualname = property(lambda self: self._opoverload.name())
        _namespace = property(lambda self: self._qualname.partition("::")[0])
        _name = property(lambda self: self._qualname.partition("::")[2])
        _lib = property(lambda self: bridge_of(self._op).library)
        _init_fn = property(lambda self: vars(self._op).get("__wrapped__"))
        _abstract_fn = property(lambda self: self._op._python_of("Abstract"))
        _formula = property(lambda self: self._op._python_of("Autograd"))
        _backward_fn = property(lambda self: getattr(self._formula, "backward", self._formula))
        _setup_context_fn = property(lambda self: getattr(self._formula, "setup_context", None))
        _vmap_fn = property(lambda self: getattr(self._op._python_of("Vmap"), "rule", None))

    def _register(self, key: str, fn: Callable[..., Any], written: object = None) -> None:
        """As in PyTorch, the last one wins, and a function need not take a trailing default."""
        op = self._op
        check_callable(op.name, f"the {key} impl", written or fn)
        impl = Impl(checked_key(op.name, key), fn)
        impl.arrays, impl.override = "torch", True
        impl.site = Site(location_of(written or fn))
        defaults = Defaults(op)
        try:
            check_impl(op.schema, impl)
            takes_all = not defaults.differ_from(fn)
        except RegistrationError:
            takes_all = False
        impl.fn = fn if takes_all else defaults.left_to(fn)
        registry.add_impl(op, impl)

    def register_kernel(self, device_types: DeviceTypes, fn: Any = None, /) -> Any:
        """Registers a kernel for these device types, or with None for all that have none."""
        info = info_of(self._op)
        if device_types is not None and not (info.tensor_at or info.device_at):
            raise RegistrationError(
                f"{self._op.name}: Functions without tensor inputs are required to have a "
                "`device: torch.device` argument, by which a kernel is chosen."
            )
        is_one = device_types is None or isinstance(device_types, str)
        types: Any = [device_types] if is_one else list(device_types or ())
        keys = {device_type: _key_for(device_type) for device_type in types}

        def register(fn: F) -> F:
            for device_type, key in keys.items():
                self._register(key, self._unless_disabled(device_type, fn))
                self._backend_fns[device_type] = fn
            return fn

        return register if fn is None else register(fn)

    def _unless_disabled(self, device_type: str | None, fn: Callable[..., Any]) -> Any:
        is_disabled = device_type in self._disabled_kernel
        return vars(self._op).get("__wrapped__", fn) if is_disabled else fn

    @contextlib.contextmanager
    def set_kernel_enabled(self, device_type: str, enabled: bool = True) -> Iterator[None]:
        """While a device's kernel is disabled, the op's body runs in its place."""

        def serve() -> None:
            if (fn := self._backend_fns.get(device_type)) is not None:
                self._register(_key_for(device_type), self._unless_disabled(device_type, fn))

        try:
            with super().set_kernel_enabled(device_type, enabled):
                serve()
                yield
        finally:
            serve()

    def register_fake(self, fn: F, /) -> F:
        """Registers the Abstract impl, which gets fake tensors."""
        for tag in {torch.Tag.inplace, torch.Tag.out} & {*self._opoverload.tags}:
            warnings.warn(
                f"The fake registration for {self._op.name} is unnecessary: with torch.{tag}, it "
                "returns only what it writes.",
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
            is_out = torch.Tag.out in self._opoverload.tags
            kind = "operator tagged with torch.Tag.out:" if is_out else "non-functional operator"
            raise GradientError(
                f"Cannot register autograd formula for {kind} {op.name}. For an op that writes, "
                'use @op.impl("Autograd"), which gets a gradient for each write.'
            )
        _refuse_keyword_tensors(op, "register_autograd", '@op.impl("Autograd")')
        self._register("Autograd", Formula(op, backward, setup_context), backward)

    def register_vmap(self, func: Any = None) -> Any:
        """Registers `func(info, in_dims, *args, **kwargs) -> (output, out_dims)`."""
        _refuse_keyword_tensors(self._op, "register_vmap", "positional arguments for them")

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


def _key_for(device_type: str | None) -> str:
    return DEFAULT if device_type is None else key_of(torch.device(device_type))


def _refuse_keyword_tensors(op: Op, function: str, cure: str) -> None:
    if any(a.kwarg_only and a.type.holds_tensor for a in op.schema.arguments):
        raise UnsupportedError(
            f"{op.name}: as in PyTorch, {function} takes no op with kwarg-only Tensor args. Use "
            f"{cure}."
        )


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
        self._schema, self._tags = text, tuple(tags)
        self._torch_definition = text, [*dict.fromkeys([torch.Tag.pt2_compliant_tag, *tags])]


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
    given = (tags,) if isinstance(tags, torch.Tag) else tuple(dict.fromkeys(tags or ()))
    written = mutates_args if isinstance(mutates_args, str) else tuple(mutates_args)
    text = widened(schema or torch.library.infer_schema(fn, mutates_args=written, tags=given))
    parsed = judge(parse_schema(f"{name}{text}"))
    marked = {argument.name for argument in parsed.arguments if argument.is_mutable}
    if schema is not None and marked != set(written):
        raise RegistrationError(
            f"{name}: by its schema the op mutates {marked or 'nothing'}, but mutates_args is "
            f"{mutates_args!r}. Make these consistent."
        )
    _private.check_tags(f"{name}{text}", given)
    op: CustomOp[..., Any] = CustomOp(parsed, text, given)
    if torch.Tag.out not in given:
        _refuse_keyword_tensors(op, "custom_op", 'opreg.custom_op with arrays="torch"')
    op.register_kernel(device_types, fn)
    site = Site(location_of(fn), getattr(fn, "__module__", None))
    with registry.lock:
        replaces = isinstance(registry.find(op.name), CustomOp)  # As PyTorch's does.
        add_definition(parsed, site, override=replaces, fn=fn, op=op)
    return op
