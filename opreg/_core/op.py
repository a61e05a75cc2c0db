"""`Op`: the callable that stands for one operator."""

from __future__ import annotations

import importlib
import inspect
import keyword
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from opreg._C import OpBase, connect
from opreg._core import call_support, hooks
from opreg._core.call_errors import missing_kernel_error
from opreg._core.device import CPU, Device
from opreg._core.explain import explain
from opreg._core.impls import Impl, Record, table_of
from opreg._core.keys import ROLE_KEYS, canonical_key
from opreg._core.sites import Site
from opreg._errors import UnknownOpError, UnsupportedError
from opreg._schema import Schema, Type, call_default

if TYPE_CHECKING:
    from typing_extensions import ParamSpec, TypeVar

    P = ParamSpec("P", default=...)
    R_co = TypeVar("R_co", covariant=True, default=Any)
    F = TypeVar("F", bound=Callable[..., Any])
else:
    P = R_co = Any  # typing_extensions is slow to import.

connect(call_support, Device, CPU)


class _Signature:
    """Gives an op that has no body its signature, and leaves that of the class alone."""

    def __get__(self, op: Op | None, cls: type) -> inspect.Signature | None:
        if op is None:
            return None
        wrapped = vars(op).get("__wrapped__")
        return inspect.signature(wrapped) if wrapped else _signature_of(op.schema)


class Op(OpBase[P, R_co]):
    """An operator. Call it like a function. `custom_op` and `define` make one."""

    name: str
    schema: Schema
    effectful: bool
    __name__: str
    __signature__ = _Signature()

    _builtin = False
    _leaf = False  # `decompose` never opens it.
    _followers: Any = ()  # For a leaf's name, the ops of its nodes, which share its impls.
    _original: Op | None = None  # Of a functional form.
    _site = Site("")
    _retired = ""  # Why it can no longer be called, as the rest of a sentence about it.
    _records: Sequence[Record] = ()
    _body: Impl | None = None

    def __init__(self, schema: Schema, effectful: bool = False) -> None:
        self.name = schema.full_name
        self.schema = schema
        self.effectful = is_effectful(schema, effectful)
        self.__name__ = schema.name.partition("::")[2]
        self._impls: dict[str, list[Impl]] = {}
        self._cache: dict[Any, Any] = {}  # Derived from the impls, so emptied when they change.
        # As `_cache`, but it outlasts a change of device kernels, which no compiler bakes in.
        self._derived: dict[str, Any] = {}

    def impl(
        self,
        key: str,
        *,
        override: bool = False,
        when: Callable[..., Any] | None = None,
        contiguous: bool = False,
        saves: Iterable[str | int] | None = None,
    ) -> Callable[[F], F]:
        """A decorator that registers a function for one key, and returns the function.

        `key` is a device ("CPU", "CUDA", "npu"), "Abstract", "Autograd" or "Composite". A device
        kernel with `when` gets only the calls that this predicate accepts, and one with
        `contiguous` only C-ordered arrays. `saves` lists the arguments and the positions of the
        outputs whose data an Autograd impl reads.
        """
        from opreg._core.decorators import registrar

        return registrar(self, key, None, override, when, contiguous, saves)

    def impl_abstract(self, fn: F) -> F:
        """Short for `@op.impl("Abstract")`."""
        return self.impl("Abstract")(fn)

    def kernel(self, key: str) -> Callable[..., Any]:
        """The function registered for a key. Where kernels stack, the one without `when`."""
        key = canonical_key(key)
        if impl := self._impl(key):
            return impl.fn
        raise missing_kernel_error(self, key)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Text that says which kernel this call would get, why, and where it was registered."""
        return explain(self, *self._bind(*args, **kwargs))

    @property
    def functional(self) -> Op:
        """The op that returns the new values of the written arguments and writes nothing."""
        return hooks.functional_form(self)

    @property
    def original(self) -> Op:
        """The op that this is the functional form of; for any other, the op itself."""
        return self._original or self

    @property
    def _location(self) -> str:
        written = (impl.location for row in self._impls.values() for impl in row)
        return self._site.location or max(written, key=lambda at: ":" in at, default="opreg")

    def _impl(self, key: str) -> Impl | None:
        """The plain impl for a canonical key, else the newest with a `when`."""
        row = self._impls.get(key)
        if not row:
            return None
        return row[-1] if row[-1].when is None else row[0]

    def _install(self, records: Sequence[Record]) -> None:
        """Puts these records in force. Only the registry calls this, under its lock."""
        self._records = records
        before = self._impls
        self._impls = {} if self._retired else table_of(records, self._body)
        if self._retired or any(before.get(key) != self._impls.get(key) for key in ROLE_KEYS):
            self._derived.clear()
        kernels = {
            key: tuple([(impl.fn, impl.when, impl.contiguous) for impl in row])
            for key, row in self._impls.items()
            if key not in ROLE_KEYS
        }
        self._set_kernels(kernels, bool(self._retired))
        self._cache.clear()
        for follower in list(self._followers):
            follower._follow()

    if not TYPE_CHECKING:  # Or any misspelt member would pass the type check.

        def __getattr__(self, name):
            if name.startswith("__") or "schema" not in vars(self):
                raise AttributeError(f"'Op' object has no attribute {name!r}")
            if hasattr(Op, name):  # A property failed: show its own error.
                return object.__getattribute__(self, name)
            from opreg._core.namespaces import overload_of

            return overload_of(self.schema.name, name)

    def __repr__(self) -> str:
        return f"<op {vars(self).get('schema', 'with no schema')}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        from opreg._core.registry import find

        if self._original is not None:
            return getattr, (self._original, "functional")
        if find(self.name) is not self:
            state = self._retired or "is not in the registry."
            raise UnsupportedError(f"ops pickle by name, but {self.name} {state}")
        return unpickle, (self.name, self._site.module, str(self.schema))


def unpickle(name: str, module: str | None, schema: str) -> Op:
    """Finds a pickled op, importing the module that defined it if need be."""
    from opreg._core.registry import find

    missing = f"cannot unpickle the op {name}"
    if find(name) is None and module not in (None, "__main__"):
        try:
            importlib.import_module(str(module))
        except ImportError as error:
            raise UnknownOpError(
                f"{missing}: its module, {module}, cannot be imported ({error}). Install it here."
            ) from error
    op = find(name)
    if op is None:
        raise UnknownOpError(
            f"{missing}: it was defined in {module or 'code with no module'}, but this process "
            "has not defined it. Define it at the top level of a module that can be imported."
        )
    if str(op.schema) != schema:
        raise UnknownOpError(f"{missing}: its schema was\n  {schema}\nand here is\n  {op.schema}")
    return op


def is_effectful(schema: Schema, declared: bool) -> bool:
    if declared or not (schema.returns or schema.is_varret or schema.is_mutable):
        return True
    return any(_holds_generator(argument.type) for argument in schema.arguments)


def _holds_generator(type: Type) -> bool:
    return type.kind == "Generator" or any(map(_holds_generator, type.elements))


def _signature_of(schema: Schema) -> inspect.Signature:
    make = inspect.Parameter
    parameters = [
        make(
            a.name + "_" * keyword.iskeyword(a.name),
            make.KEYWORD_ONLY if a.kwarg_only else make.POSITIONAL_OR_KEYWORD,
            default=call_default(a) if a.has_default else make.empty,
        )
        for a in schema.arguments
    ]
    if schema.is_vararg:
        positional = sum(not a.kwarg_only for a in schema.arguments)
        parameters.insert(positional, make("args", make.VAR_POSITIONAL))
    # Unlike Python, a schema may put a required argument after one with a default.
    return inspect.Signature(parameters, __validate_parameters__=False)
