"""Each use of what PyTorch keeps private, so that a new release of it is checked in one place."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, Final, NamedTuple, TypeVar

import torch
from torch._C import _functorch
from torch._C._dynamo import eval_frame
from torch._decomp import core_aten_decompositions as core_aten_decompositions
from torch._decomp import decomposition_table as decomposition_table
from torch._dynamo import guards
from torch._dynamo.source import AttrSource, GlobalStateSource
from torch._dynamo.source import ConstantSource as ConstantSource
from torch._dynamo.symbolic_convert import tls as _dynamo_thread
from torch._functorch.autograd_function import custom_function_call_vmap_helper
from torch._functorch.pyfunctorch import (
    retrieve_current_functorch_interpreter,
    temporarily_clear_interpreter_stack,
)
from torch._functorch.utils import enable_single_level_autograd_function
from torch._higher_order_ops import effects
from torch._higher_order_ops.auto_functionalize import (
    can_auto_functionalize as can_auto_functionalize,
)
from torch._library import custom_ops, fake_impl, simple_registry
from torch._library.custom_ops import CustomOpDef as CustomOpDef
from torch._library.effects import EffectType
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, fake_tensor_tls
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
from torch.autograd import forward_ad
from torch.export import _trace
from torch.fx.experimental import _config as _symbolic_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import (
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
    is_traceable_wrapper_subclass,
)
from torch.utils._pytree import SUPPORTED_NODES as SUPPORTED_NODES
from torch.utils._pytree import keystr as keystr
from torch.utils._pytree import tree_flatten_with_path as tree_flatten_with_path
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter as PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges

F = TypeVar("F", bound=Callable[..., Any])

_C: Final[Any] = torch._C
_BASE: Final[Any] = _C.TensorBase

# The state of a thread.

count_dispatch_modes: Final = _C._len_torch_dispatch_stack
has_function_mode: Final = _C._is_torch_function_mode_enabled
in_functorch: Final = _C._are_functorch_transforms_active
is_jit_tracing: Final = _C._is_tracing
is_profiling: Final = _C._autograd._profiler_enabled
is_autocasting: Final = _C._is_any_autocast_enabled
dynamo_callback: Final = eval_frame.get_eval_frame_callback
backward_task: Final = _C._current_graph_task_id  # -1 outside a backward.
next_sequence_number: Final = _C._autograd._get_sequence_nr
no_autocast: Final = _C._DisableAutocast
no_torch_function: Final = _C.DisableTorchFunction
profiled: Final = _C._profiler._RecordFunctionFast
FORWARD_AD: Final = vars(forward_ad)  # `_current_level` is -1 outside a dual level.
# Their sizes change with each kernel that Python, or a library that it loads, registers.
REGISTRATIONS: Final = (torch.library._impls, torch.ops.loaded_libraries, sys.modules)


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def has_tangent(tensor: torch.Tensor) -> bool:
    if not _C._is_fwd_grad_enabled() or tensor.layout is not torch.strided:
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None


def show_dual_levels(module: torch.fx.GraphModule) -> None:
    """Dynamo's graph enters a dual level in a way that `in_dual_level` would not see."""
    public = {"_enter_dual_level": "enter_dual_level", "_exit_dual_level": "exit_dual_level"}
    nodes = [node for node in module.graph.nodes if getattr(node.target, "__name__", "") in public]
    for node in nodes:
        node.target = getattr(forward_ad, public[node.target.__name__])
    if nodes:
        module.recompile()


def is_pre_dispatching() -> bool:
    return bool(_C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch))


def is_functionalizing() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FUNCTIONAL) is not None


def running_sequence_number() -> int | None:
    """That of the node whose backward is running."""
    node = _C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Hides opreg's own work from all modes, transforms and autocast."""
    no_levels = temporarily_clear_interpreter_stack()
    with _disable_current_modes(), no_torch_function(), no_levels, no_autocast():
        included = _C._dispatch_tls_local_include_set().remove(_C._dispatch_key_parse("Tracer"))
        excluded = _C._dispatch_tls_local_exclude_set()
        included = included.remove(_C.DispatchKey.FuncTorchVmapMode)
        for key in ("Python", "PythonTLSSnapshot", "ADInplaceOrView"):
            excluded = excluded.remove(getattr(_C.DispatchKey, key))
        with _C._ForceDispatchKeyGuard(included, excluded), _C._DisablePythonDispatcher():
            yield


def untraced(fn: F) -> F:
    """Keeps Dynamo out of a function and all that it calls, at no cost to a call.

    After a graph break Dynamo would take up each new frame, and run a kernel on its own NumPy.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(fn.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return fn


def graph_break(message: str) -> None:
    torch._dynamo.graph_break(msg=message)


# Tensors.

REQUIRES_GRAD: Final = vars(_BASE)["requires_grad"]
version_of: Final[Callable[[torch.Tensor], int]] = attrgetter("_version")
view_base: Final[Callable[[torch.Tensor], torch.Tensor | None]] = attrgetter("_base")
make_wrapper: Final = _BASE._make_wrapper_subclass
is_zero_tensor: Final = _BASE._is_zerotensor
raw_storage: Final = _BASE.untyped_storage
storage_address: Final = _C._storage_address
storage_users: Final = _C._storage_Use_Count
bump_versions: Final = _C._increment_version
to_capsule: Final = _C._to_dlpack_versioned
is_legacy_batched: Final = _functorch.is_legacy_batchedtensor


LAZY_KEYS: Final = sum(
    _C.DispatchKeySet(_C._dispatch_key_parse(key)).raw_repr()
    for key in ("Negative", "Conjugate", "ZeroTensor", "Batched", "FuncTorchGradWrapper")
)
_IMPL_SIZE: Final = 208  # PyTorch asserts that a TensorImpl is no larger.


def tensor_offsets() -> dict[str, int]:
    """Where C++ finds a tensor's TensorImpl, its dispatch keys and version counter in that, and the
    version in the counter. Each is the first place that shows what PyTorch says of some samples.
    """

    def first(size: int, holds: Callable[[int], bool]) -> int:
        for offset in filter(holds, range(0, size, 8)):
            return offset
        raise ImportError(f"opreg.torch cannot read the tensors of PyTorch {torch.__version__}")

    def word(address: int, kind: Any = ctypes.c_uint64) -> int:
        return int(kind.from_address(address).value)

    def shows_keys(at: int) -> bool:
        return all(word(t._cdata + at) == _C._dispatch_keys(t).raw_repr() for t in samples)

    def is_counter(at: int) -> bool:
        return word(base._cdata + at) == word(view._cdata + at) != word(unrelated._cdata + at)

    def shows_version(at: int) -> bool:
        bump_versions([base] * 1000)
        return word(word(base._cdata + counter) + at, ctypes.c_uint32) == base._version

    with torch.inference_mode(False), unwatched():
        base = torch.empty(1, dtype=torch.complex64, device="cpu")
        view, unrelated = base.detach(), base.data
        samples = [base, base.conj(), base._neg_view(), base.to("meta")]
        counter = first(_IMPL_SIZE, is_counter)
        return {
            "impl_offset": first(
                _BASE.__basicsize__, lambda at: word(id(base) + at) == base._cdata
            ),
            "keys_offset": first(_IMPL_SIZE, shows_keys),
            "counter_offset": counter,
            "version_offset": first(32, shows_version),
        }


def stable_function(name: str) -> int:
    """The address of a function of PyTorch's stable C interface."""
    function = ctypes.CDLL(_C.__file__)[f"aoti_torch_{name}"]
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)


def may_overlap(a: torch.Tensor, b: torch.Tensor, symbolic: bool) -> bool:
    """Of two tensors in one storage, by the inexact test that decides how PyTorch compiles."""
    find = _C._dynamo.guards.compute_overlapping_tensors
    return a.dtype != b.dtype or bool(find([a, b], symbolic=symbolic))


def is_ordinary_view(view: torch.Tensor) -> bool:
    """False for one made under no_grad, or by a Function or an op with several results."""
    return bool(_C._autograd._get_creation_meta(view) == _C._autograd.CreationMeta.DEFAULT)


def make_ordinary_view(view: torch.Tensor) -> None:
    _C._autograd._set_creation_meta(view, _C._autograd.CreationMeta.DEFAULT)


def functional_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that functionalization takes it to be a view of, or itself."""
    base = tensor._base
    if base is None:
        base = getattr(tensor, "_inference_mode_base", None)
    return tensor if base is None else base


def present(tensor: torch.Tensor) -> torch.Tensor:
    """Under functionalization a write lays a base out anew, and only its value knows that."""
    return tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor


def node_of(tensor: torch.Tensor) -> torch.fx.Node | None:
    """The node with the tensor's present value, while a functional graph is being recorded."""
    mode = get_proxy_mode()
    if mode is None or not isinstance(tensor, FunctionalTensor):
        return None
    slot = get_proxy_slot(present(tensor), mode.tracer, None)
    return None if slot is None else slot.proxy.node


def has_other_subclass(types: Sequence[type]) -> bool:
    """Whether a subclass must see a call before functionalization does."""
    return not {*types} <= {torch.Tensor, FakeTensor, FunctionalTensor}


# Autograd.


def function_named(base: type, name: str, members: dict[str, Any]) -> Any:
    """A subclass of a Function, whose backward the profiler lists under `name`."""
    cls: Any = type(name.replace("::", "_"), (base,), members)
    cls._backward_cls.__name__ = f"{name}Backward"
    cls._backward_cls.apply = cls.backward  # PyTorch's own would look for it on each call.
    return cls


def quick_apply(function: Any) -> Callable[..., Any]:
    """Its `apply` without the wrapper in Python, which serves only torch.func and is slow."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def with_autograd() -> Any:
    """Inside a kernel, where the dispatcher has turned the tape off."""
    excluded = _C._dispatch_tls_local_exclude_set()
    for key in (
        "AutogradFunctionality",
        "AutogradOther",
        "AutogradNestedTensor",
        "ADInplaceOrView",
    ):
        excluded = excluded.remove(getattr(_C.DispatchKey, key))
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)


SAVED_RESULT: Final = "_saved_result"  # How the attributes of a node that hold its results begin.


def raw_saved_tensors(ctx: Any) -> Sequence[Any]:
    return ctx._raw_saved_tensors  # type: ignore[no-any-return]


def below_autograd(target: Any, keyset: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with _C._AutoDispatchBelowAutograd():
        return target.redispatch(keyset & _C._after_autograd_keyset, *args, **kwargs)


# The levels of torch.func.

SingleLevelFunction: Final[Any] = torch.autograd.function._SingleLevelFunction
is_wrapped: Final = _functorch.is_functorch_wrapped_tensor
unwrap_if_dead: Final = _functorch.unwrap_if_dead  # Its level has ended.
_FUNCTORCH: Final[Any] = _functorch
_KINDS: Final = {
    value: name.lower() for name, value in _FUNCTORCH.TransformType.__members__.items()
}
_RANDOMNESS: Final = {
    value: name.lower() for name, value in _FUNCTORCH.RandomnessType.__members__.items()
}
_FRONT: Final = _C.DispatchKey.FuncTorchDynamicLayerFrontMode
# What the dispatcher turns off while it takes a call through one level.
_OFF_IN_A_LEVEL: Final = [
    _FRONT,
    *map(_C._dispatch_key_parse, ("FuncTorchBatched", "FuncTorchVmapMode", "Functionalize")),
    *map(_C._dispatch_key_parse, ("AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")),
    _C.DispatchKey.AutogradFunctionality,
]


class Level:
    """The innermost transform. Inside a `with` it is off, and those below it are on."""

    def __init__(self) -> None:
        top = _FUNCTORCH.peek_interpreter_stack()
        self.kind: str = _KINDS[top.key()]
        self.number, self._modes = top.level(), None
        if self.kind == "vmap":
            vmap = _FUNCTORCH.CVmapInterpreterPtr(top)
            self.size, self.randomness = vmap.batchSize(), _RANDOMNESS[vmap.randomness()]
            return
        self._top = top  # The typed one only points to it.
        self._typed = typed = getattr(_FUNCTORCH, f"C{self.kind.title()}InterpreterPtr")(top)
        # Those of the call, as a Function turns both off.
        self._modes = (
            torch.is_grad_enabled() and (self.kind != "grad" or typed.prevGradMode()),
            _C._is_fwd_grad_enabled() and (self.kind != "jvp" or typed.prevFwdGradMode()),
        )

    def __enter__(self) -> None:
        self._layer, self._guards = _FUNCTORCH.pop_dynamic_layer_stack(), []
        if _C._dispatch_tls_is_dispatch_key_excluded(_FRONT):  # Another op's kernel is calling.
            self._guards = [_C._SetExcludeDispatchKeyGuard(key, False) for key in _OFF_IN_A_LEVEL]
        if self._modes is not None:
            self._guards.append(torch.set_grad_enabled(self._modes[0]))
            self._guards.append(forward_ad._set_fwd_grad_enabled(self._modes[1]))
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *exception: object) -> None:
        while self._guards:
            self._guards.pop().__exit__(None, None, None)
        _FUNCTORCH.push_dynamic_layer_stack(self._layer)

    def lift(self, tensor: torch.Tensor) -> torch.Tensor:
        """With a wrapper of this `grad` or `jvp`, if it has none."""
        return self._typed.lift(unwrap_if_dead(tensor))  # type: ignore[no-any-return]

    def unwrap_batch(self, tensor: torch.Tensor) -> tuple[torch.Tensor, int | None]:
        return _FUNCTORCH._unwrap_batched(unwrap_if_dead(tensor), self.number)  # type: ignore[no-any-return]

    def unwrap(self, tensor: torch.Tensor) -> Any:
        if self.kind != "functionalize":
            return _FUNCTORCH._unwrap_for_grad(unwrap_if_dead(tensor), self.number)
        if _FUNCTORCH.maybe_get_level(tensor) != self.number:
            return tensor
        torch._sync(tensor)  # type: ignore[attr-defined, no-untyped-call]
        return _FUNCTORCH._unwrap_functional_tensor(tensor, self._typed.functionalizeAddBackViews())

    def wrap(self, tensor: torch.Tensor) -> Any:
        """For `vmap`, the batch is its first axis."""
        if self.kind == "vmap":
            return _FUNCTORCH._add_batch_dim(tensor, 0, self.number)
        if self.kind == "functionalize":
            return _FUNCTORCH._wrap_functional_tensor(tensor, self.number)
        return _FUNCTORCH._wrap_for_grad(tensor, self.number)

    def with_torch_rule(self, rule: Callable[..., Any], op: Any, args: Any, kwargs: Any) -> Any:
        """Under `vmap`, the call by a rule as `torch.library.register_vmap` takes it."""
        interpreter: Any = retrieve_current_functorch_interpreter()
        return custom_function_call_vmap_helper(interpreter, rule, op, *args, **kwargs)


def kinds_of_levels() -> set[str]:
    return {_KINDS[level.key()] for level in _FUNCTORCH.get_interpreter_stack() or ()}


def unwrapped(tensor: torch.Tensor, keeps_views: bool = False) -> torch.Tensor:
    """The tensor below all levels. Only a `functionalize` knows which of its own are views."""
    while is_wrapped(tensor) and not (keeps_views and _functorch.is_functionaltensor(tensor)):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def varies_at_a_level(tensor: torch.Tensor) -> bool:
    """Whether it is batched, or may have a derivative. Only the top level shows its tangents."""
    kinds = {each.level(): _KINDS[each.key()] for each in _FUNCTORCH.get_interpreter_stack() or ()}
    while is_wrapped(tensor):
        level = _FUNCTORCH.maybe_get_level(tensor)
        is_hidden = kinds.get(level) == "jvp" and level != max(kinds) and tensor.is_floating_point()
        if is_hidden or kinds.get(level) == "vmap" or (tensor.requires_grad and level in kinds):
            return True
        tensor = _functorch.get_unwrapped(tensor)
    return False


def apply_at_one_level(function: Any, *args: Any) -> Any:
    with enable_single_level_autograd_function():
        return function.apply(*args)


def register_before_levels(library: Any, target: Any, rule: Callable[..., Any]) -> None:
    """`rule(args, kwargs)` gets each call under torch.func. NotImplemented leaves it to PyTorch."""

    @untraced
    def kernel(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (result := rule(args, kwargs)) is NotImplemented:
            return by_default.call_boxed(keyset, *args, **kwargs)
        return result

    by_default: Any = torch.library.get_kernel(target, _FRONT)
    library.impl(target, kernel, _FRONT.name, with_keyset=True)


# Fakes.

PRINTED_SQRT: Final = "torch._sym_sqrt"  # By PythonPrinter.


def idle_fake_mode(tensors: Sequence[torch.Tensor]) -> FakeTensorMode | None:
    """The mode of these tensors, if they are fakes and no fake mode is on."""
    if _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None:
        return None
    return next((t.fake_mode for t in tensors if isinstance(t, FakeTensor)), None)


def size_oblivious() -> Any:
    """While this holds, PyTorch's own code makes no guard on a size being 0 or 1."""
    return _symbolic_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def fake_context(mode: FakeTensorMode) -> Any:
    """While this holds, `torch.library.get_ctx` makes its sizes in `mode`."""
    return fake_impl.set_ctx_getter(lambda: fake_impl.FakeImplCtx(mode, None))


@contextlib.contextmanager
def with_real_tensors() -> Iterator[None]:
    """While this holds, fakes may be computed with real tensors, such as a table."""
    before = fake_tensor_tls.allow_non_fake_inputs_override
    fake_tensor_tls.allow_non_fake_inputs_override = True
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


def shape_env_of(ctx: Any) -> Any:
    return ctx._shape_env


def strict_fake_mode(shape_env: Any) -> FakeTensorMode:
    """One in which asking for a tensor's address is an error, and no warning."""
    with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(shape_env=shape_env)


def bound_symbol(env: Any, symbol: Any, low: int | None, high: int | None) -> None:
    """States a range as a fact, which makes no guard."""
    limits = ValueRanges(-int_oo if low is None else low, int_oo if high is None else high)
    env.var_to_range[symbol] &= limits


def is_fixed(number: Any) -> bool:
    """Under Dynamo a symbolic integer passes for an `int`, and a comparison would guard on it."""
    return not torch.compiler.is_dynamo_compiling() or has_static_value(number)


def check(condition: Any, message: Callable[[], str] | None = None) -> None:
    torch._check(condition, message)


# Ops, and what is registered on them.

schema_of: Final[Callable[[Any], Any]] = attrgetter("_schema")
overload_in: Final[Callable[[Any], Any]] = attrgetter("_opoverload")  # Of a CustomOpDef.
DEFINITIONS: Final = custom_ops.OPDEFS  # `torch.library.register_*` calls the methods of these.
OWNERS: Final[dict[str, Any]] = custom_ops.OPDEF_TO_LIB  # `custom_op` calls their `_destroy`.
_removed: list[Any] = []


def lasting_library(namespace: str) -> torch.library.Library:
    """It outlives the exit, as PyTorch aborts on removing several overloads of one signature."""
    library = torch.library.Library(namespace, "FRAGMENT")
    for reference in weakref.getweakrefs(library):
        if isinstance(reference.__callback__, weakref.finalize):
            reference.__callback__.detach()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library


def is_namespace(name: str) -> bool:
    return isinstance(getattr(torch.ops, name, None), torch._ops._OpNamespace)


def has_op(name: str, overload: str) -> bool:
    return any(s.overload_name == overload for s in _C._jit_get_schemas_for_operator(name))


def remove_op(library: torch.library.Library, target: Any, instead: Callable[..., Any]) -> None:
    """The old objects would reach into freed memory, and the dispatcher may still point at them."""
    packet, name = target.overloadpacket, target.name()
    is_alone = len(packet.overloads()) == 1
    for handle in library._registration_handles:
        with contextlib.suppress(KeyError):  # Of a rule that another has replaced.
            handle.destroy()
    library._registration_handles.clear()
    library._destroy()
    torch.library._defs.discard(name)
    simple_registry.singleton._data.pop(name, None)
    schema = target._schema
    torch.fx.operator_schemas._SCHEMA_TO_SIGNATURE_CACHE.pop(
        (schema.name, schema.overload_name), None
    )
    torch.fx.node._side_effectful_functions.discard(target)
    _removed.append(target)
    vars(target).pop("_handle", None)
    target._op.__setstate__((instead, (), {}, vars(target._op)))  # Its hash is that of `_op`.
    target._op_dk = instead
    if is_alone:
        packet._op = instead
    else:  # The other overloads keep their objects.
        vars(packet).pop(schema.overload_name or "default", None)
        torch._ops._refresh_packet(packet)
        setattr(getattr(torch.ops, target.namespace), packet.__name__, packet)


def call_first(target: Any, entry: Callable[..., Any]) -> None:
    """Makes Python's calls of a new op `entry(dispatch, *args, **kwargs)`."""
    packet = target.overloadpacket
    for holder in (target, packet) if len(packet.overloads()) == 1 else (target,):
        holder._op = functools.update_wrapper(functools.partial(entry, holder._op), holder._op)
    torch.jit._builtins._register_builtin(packet._op, packet._qualified_op_name)


def register_fake(library: torch.library.Library, target: Any, fake: Callable[..., Any]) -> None:
    """The public one would read the source of its caller, for each op that is ever defined."""
    entry = simple_registry.singleton.find(target.name())
    library._registration_handles.append(entry.fake_impl.register(fake, __name__, lib=library))


def register_dispatch_rule(library: Any, target: Any, cls: type, rule: Callable[..., Any]) -> None:
    simple_registry.singleton.find(target.name()).torch_dispatch_rules._data.pop(cls, None)
    library._register_torch_dispatch_rule(target.name().partition("::")[2], cls, rule)


def keep_in_order(target: Any, is_effect: bool = True) -> None:
    """Makes a torch op an effect: never dropped, merged or moved past another."""
    effects._register_effectful_op(target, EffectType.ORDERED if is_effect else None)
    if is_effect:
        torch.fx.node.has_side_effect(target)


parse_schema: Final = _C.parse_schema


def track_views(library: Any, target: Any) -> None:
    """Makes its results views for autograd, even those that a subclass's own rule gives."""
    library.m.register_ad_inplace_or_view_fallback(target.name().partition("::")[2])


def check_tags(schema: str, tags: Sequence[torch.Tag]) -> None:
    """PyTorch's own errors for a schema that its tags rule out."""
    if torch.Tag.out in tags:
        torch.library._validate_out_schema(schema)
    if torch.Tag.inplace in tags:
        torch.library._validate_inplace_schema(schema)


def is_effect(target: Any) -> bool:
    return effects._get_effect(target) is not None


def registered_kernels(target: Any) -> set[str]:
    """A line for each: its dispatch key, and where it was registered."""
    lines = _C._dispatch_dump(target.name()).splitlines()
    return {line for line in lines if " :: " in line and "(inactive)" not in line}


def has_kernel(target: Any, *keys: str) -> bool:
    return any(_C._dispatch_has_kernel_for_dispatch_key(target.name(), key) for key in keys)


def has_backward(target: Any) -> bool:
    if (definition := DEFINITIONS.get(target.name())) is not None:
        return definition._backward_fn is not None
    return has_kernel(
        target, "Autograd", "AutogradCPU", "AutogradCUDA", "CompositeImplicitAutograd"
    )


def has_fake(target: Any) -> bool:
    if (definition := DEFINITIONS.get(target.name())) is not None:
        return definition._abstract_fn is not None
    is_aten = target.namespace in ("aten", "prims")
    return is_aten or has_kernel(target, "Meta", "CompositeImplicitAutograd")


# The compilers.


def watch_non_strict_export(around: Callable[[], Any]) -> None:
    """Non-strict export just runs Python, and has no hook for a call that PyTorch never sees."""
    export = _trace._non_strict_export

    @functools.wraps(export)
    def watched(*args: Any, **kwargs: Any) -> Any:
        with around():
            return export(*args, **kwargs)

    _trace._non_strict_export = watched


def dynamo_output() -> Any:
    """The graph that Dynamo is tracing or compiling in this thread, or None."""
    tracer = getattr(_dynamo_thread, "current_tx", None)
    return None if tracer is None else tracer.output


def is_dynamo_fake_run(output: Any) -> bool:
    """Whether Dynamo is running a call on its fakes, and is not yet compiling the graph."""
    mode = _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE)
    return mode is output.fake_mode and get_proxy_mode() is None and not is_functionalizing()


def forget_inner_symbols(output: Any) -> None:
    """Dynamo would want each size that the data decides in a call to show in its results."""
    env = output.shape_env
    env.ignorable_fresh_unbacked_symbols += env.pending_fresh_unbacked_symbols


def finalizers(output: Any) -> list[Any]:
    return output.register_finalizer_fns  # type: ignore[no-any-return]


def is_finished(output: Any) -> bool:
    """Whether Dynamo has left the function, and hands its graph to the backend."""
    return bool(output.should_exit)


class Input(NamedTuple):
    source: Any
    real: Any
    fake: Any
    is_wrapped: bool = False


def tensor_inputs(output: Any) -> list[Input]:
    """The dense tensors that hold the data of a graph's inputs, in wrapper subclasses too."""
    matched = {g.originating_source for g in output.guards if g.create_fn_name() == "TENSOR_MATCH"}
    inputs = [
        found
        for each in output.graphargs
        if each.source in matched
        for found in _stored_in(Input(each.source, each.example, each.fake_tensor))
    ]
    return list({each.source: each for each in inputs}.values())


def _stored_in(each: Input) -> list[Input]:
    if not is_traceable_wrapper_subclass(each.fake):
        is_strided = isinstance(each.fake, torch.Tensor) and each.fake.layout is torch.strided
        return [each] if is_strided else []
    inner = [
        Input(
            AttrSource(each.source, name), getattr(each.real, name), getattr(each.fake, name), True
        )
        for name in each.fake.__tensor_flatten__()[0]
    ]
    return [found for part in inner for found in _stored_in(part)]


def add_guard(
    output: Any, name: str, holds: Callable[..., bool], inputs: Sequence[Input] = ()
) -> None:
    """Compiled code runs only while `holds(*inputs)`. PyTorch's logs show it by `name`."""

    def build(builder: Any, guard: Any) -> None:
        code = [f"{name}({', '.join(builder.arg_ref(each.source.name) for each in inputs)})"]
        scope = {**guards._get_closure_vars(), name: holds}
        builder.add_python_lambda_leaf_guard_to_root(code, code, scope)

    output.guards.add((inputs[0].source if inputs else GlobalStateSource()).make_guard(build))


def add_to_cache_keys(entries: dict[str, str]) -> None:
    """Each disk cache's key has these versions of functions. The public tag would move the key of
    PyTorch's profile of dynamic shapes too, between its reading and its writing."""
    from torch._inductor import config

    versions = config.unsafe_marked_cacheable_functions
    config.unsafe_marked_cacheable_functions = dict(sorted({**versions, **entries}.items()))


def lower_after_readers(target: Any, keeps_apart: bool = True) -> None:
    """Mends Inductor's lowering of an op that writes, if Inductor is in use.

    It computes a pointwise result only when it must, and finds that a write forces one only once it
    has scheduled the write, so that `b.copy_(a + 1); op(a)` would read the new `a`. It also drops a
    `clone`, and may then pass one buffer for a read and a written argument.
    """
    lowering: Any = sys.modules.get("torch._inductor.lowering")
    if lowering is None or target in lowering.lowerings:
        return
    from torch._inductor import ir, virtualized

    tag = torch._library.utils.get_layout_constraint_tag(target)
    lowering.make_fallback(target, lowering.tag_to_layout_constraint(tag), warn=False)
    opaque, arguments = lowering.lowerings[target], target._schema.arguments
    only = torch.utils._pytree.tree_map_only

    def buffer_of(value: Any) -> Any:
        stored = value.data.unwrap_view() if isinstance(value.data, ir.BaseView) else value.data
        return stored.maybe_get_name()

    def lower(*args: Any, **kwargs: Any) -> Any:
        given = {a.name: value for a, value in zip(arguments, args, strict=False)} | kwargs
        written = set()

        def force_readers(value: Any) -> None:
            value.realize()
            written.add(buffer_of(value))
            virtualized.V.graph.mark_buffer_mutated(buffer_of(value))

        def apart(value: Any) -> Any:
            if buffer_of(value) not in written:
                return value
            strides = value.maybe_get_stride()
            copy = ir.ExternKernel.copy_input(value)
            return ir.ExternKernel.require_exact_strides(copy, strides) if strides else copy

        for argument in arguments:
            if argument.is_write:
                only(ir.TensorBox, force_readers, given.get(argument.name))
        for argument in arguments:
            if keeps_apart and not argument.is_write and argument.name in given:
                given[argument.name] = only(ir.TensorBox, apart, given[argument.name])
        positional = [given.pop(a.name) for a in arguments[: len(args)]]
        return opaque(*positional, **given)

    lowering.lowerings[target] = lower


# Checking.

dispatch_modes: Final = _get_current_dispatch_mode_stack
# A mode's own `with` also sets flags, which a Ctrl-C or an exit out of order would leave wrong.
push_mode: Final = _C._push_on_torch_dispatch_stack


def kernels_in(target: Any) -> dict[str | None, Callable[..., Any]]:
    """Those of a `torch.library.custom_op` by device type, without its checks of their results."""
    definition = DEFINITIONS.get(target.name())
    return dict(definition._backend_fns) if type(definition) is CustomOpDef else {}


def leave_mode(mode: Any) -> None:
    """Undoes `push_mode`, even from beneath others that were entered later and outlast it."""
    above = []
    while (top := _C._pop_torch_dispatch_stack(None)) is not mode:
        above.append(top)
    for each in reversed(above):
        push_mode(each)


# For the rules in `_aten`.


def has_proxy_mode() -> bool:
    """Whether `make_fx` is recording, as it does for export and for the compilers."""
    return bool(count_dispatch_modes() or is_pre_dispatching()) and get_proxy_mode() is not None


def assert_all(truths: torch.Tensor, message: str) -> None:
    """A check that the device makes, so it is traced. Under vmap it covers the whole batch."""
    torch._assert_async(torch._is_all_true(truths) if in_functorch() else truths.all(), message)


# Autocast.

AUTOCAST_DEVICES: Final = tuple(_C._autocast_supported_devices())
UNPROBED_AUTOCAST: Final = ("mps", "maia")  # `is_autocasting` overlooks these.


def autocast_key(device_type: str) -> str:
    return f"Autocast{_C._dispatch_key_for_device(device_type)}"


@functools.cache
def _autocast_keys(*device_types: str) -> Any:
    sets = [_C.DispatchKeySet(_C._dispatch_key_parse(autocast_key(t))) for t in device_types]
    return functools.reduce(_C.DispatchKeySet.__or__, sets, _C.DispatchKeySet.from_raw_repr(0))


def without_autocast_on(device_types: Any) -> Any:
    """Unlike `torch.autocast(enabled=False)`, it leaves nothing in an exported program."""
    return _C._ExcludeDispatchKeyGuard(_autocast_keys(*device_types))


# DTensor. Its package is slow to import, and a program that has a DTensor has imported it.


def dtensor_class() -> Any:
    """None until then."""
    return getattr(sys.modules.get("torch.distributed.tensor._api"), "DTensor", None)


class _RulesWithDTensor(simple_registry.GenericTorchDispatchRuleHolder):
    """An op's rules for subclasses, which PyTorch asks for on each call with one."""

    def __init__(self, own: Any, target: Any, rule: Callable[..., Any]) -> None:
        self._own, self._target, self._rule = own, target, rule
        vars(self).update(vars(own), register=own.register)

    def find(self, cls: Any) -> Any:
        found = self._own.find(cls)
        if found is not None or cls is not dtensor_class():
            return found
        dispatcher = cls._op_dispatcher
        strategies = dispatcher.sharding_propagator
        tables = (
            *(strategies.op_strategy_funcs, strategies.op_single_dim_strategy_funcs),
            *(strategies.op_to_rules, dispatcher._custom_op_handlers),
        )
        return None if any(self._target in table for table in tables) else self._rule


def offer_dtensor_rule(target: Any, rule: Callable[..., Any]) -> None:
    """It gives way to any that a user registers, with the subclass or as a strategy."""
    entry = simple_registry.singleton.find(target.name())
    entry.torch_dispatch_rules = _RulesWithDTensor(entry.torch_dispatch_rules, target, rule)


def replicates_implicitly() -> bool:
    return bool(dtensor_class()._op_dispatcher._allow_implicit_replication)


def is_failed_sharding(error: RuntimeError) -> bool:
    """Whether DTensor has found, from global shapes and placements, that it cannot run an op."""
    words = ("Sharding propagation failed", "not supported with DTensor")
    return any(each in str(error) for each in words)


def is_strided_shard(placement: Any) -> bool:
    return hasattr(placement, "split_factor")


def shard_like(shard: Any, dim: int) -> Any:
    options = {"split_factor": shard.split_factor} if is_strided_shard(shard) else {}
    return type(shard)(dim, **options)


def is_plain_partial(placement: Any) -> bool:
    """False for one with a mask or a norm to apply, and for a product."""
    is_base = type(placement).__name__ == "Partial"
    return is_base and placement.reduce_op in ("sum", "avg", "max", "min")


def from_first_rank(tensor: torch.Tensor, mesh: Any, dim: int) -> torch.Tensor:
    from torch.distributed import _functional_collectives as collectives

    return collectives.wait_tensor(collectives.broadcast(tensor, 0, (mesh, dim)))  # type: ignore[no-any-return]
