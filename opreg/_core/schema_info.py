"""What each argument and return of an op is for, worked out once from its schema.

Past the call path, a call's arguments travel as one list of *values* in schema order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from opreg._C import leaves as leaves
from opreg._C import map_leaves as map_leaves
from opreg._core.tensor import Tensor
from opreg._core.values import sources_of

if TYPE_CHECKING:
    from opreg._core.op import Op
    from opreg._schema import Argument, Schema, Type


class Return(NamedTuple):
    kind: Literal["fresh", "view", "written", "value"]
    sources: tuple[int, ...] = ()  # The arguments that it may alias.


class SchemaInfo:
    def __init__(self, schema: Schema, builtin: bool) -> None:
        arguments = schema.arguments
        places = list(enumerate(arguments))
        self.names = tuple(a.name for a in arguments)
        self.types = tuple(a.type for a in arguments)
        self.keywords = tuple(a.name for a in arguments if a.kwarg_only)
        self.tensor_at = tuple(i for i, a in places if a.type.holds_tensor)
        self.tensors_are_flat = all(self.types[i].kind == "Tensor" for i in self.tensor_at)
        self.is_builtin = builtin
        self.inputs_class: type | None = None  # Of a backward's `ctx.inputs`, once one has run.
        self.written_at = tuple(i for i, a in places if a.is_mutable)
        self.device_at = tuple(i for i, a in places if str(a.type) in ("Device", "Device?"))
        # The arguments for which an int is widened, with the type that it becomes.
        self.reals = [] if builtin else [(i, t) for i, a in places if (t := _real_of(a.type))]
        self.has_others = schema.is_vararg or len(self.tensor_at) < len(arguments)
        if schema.is_varret:
            self.returns: tuple[Return, ...] = (Return("fresh"),)
        else:
            self.returns = tuple(_role_of(r, schema) for r in schema.returns)
        kinds = [r.kind for r in self.returns]
        one_tensor = [str(r.type) for r in schema.returns] == ["Tensor"] and not schema.is_varret
        self.has_views = "view" in kinds
        # The common case, which each layer serves first: one new Tensor and no write.
        self.returns_one_fresh = one_tensor and kinds == ["fresh"] and not self.written_at
        # See "The model of views" in memory/views.py.
        self.is_view_step = builtin and one_tensor and kinds == ["view"]

    def split(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The values as a kernel takes them: positional, and keyword-only."""
        if not self.keywords:
            return tuple(values), {}
        cut = len(values) - len(self.keywords)
        return tuple(values[:cut]), dict(zip(self.keywords, values[cut:], strict=True))

    def join(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        return [*args, *[kwargs[name] for name in self.keywords]] if kwargs else list(args)

    def unpack(self, result: Any) -> list[Any]:
        """A call's result as one entry for each return."""
        count = len(self.returns)
        return [result] if count == 1 else list(result) if count else []

    def pack(self, results: Sequence[Any]) -> Any:
        return results[0] if len(results) == 1 else tuple(results) if results else None


def _real_of(type: Type) -> Any:
    if type.kind in ("Optional", "List"):
        return _real_of(type.elements[0])
    return {"float": float, "complex": complex}.get(type.kind)


def _role_of(result: Argument, schema: Schema) -> Return:
    if not result.type.holds_tensor:
        return Return("value")
    sources = sources_of(schema, result)
    return Return("fresh" if not sources else "written" if result.is_mutable else "view", sources)


info_of: Callable[[Op], SchemaInfo] = attrgetter("_info")


def map_tensors(fn: Callable[[Tensor], Any], value: Any) -> Any:
    return fn(value) if type(value) is Tensor else map_leaves(fn, value, Tensor)


def tensors_in(value: Any) -> list[Tensor]:
    return leaves(value, Tensor)


def tensors_at(values: Sequence[Any], positions: Sequence[int]) -> list[Tensor]:
    return leaves([values[i] for i in positions], Tensor)


def map_arguments(
    fn: Callable[[Tensor], Any], info: SchemaInfo, values: Sequence[Any]
) -> list[Any]:
    """The values of a call with `fn` applied to each Tensor."""
    mapped = list(values)
    for i in info.tensor_at:
        value = values[i]
        mapped[i] = fn(value) if type(value) is Tensor else map_leaves(fn, value, Tensor)
    return mapped
