"""One call of an op, taken apart into its JAX operands and all that is fixed when it is traced."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opreg._core import CPU, Device, Op, Tensor, abstract_tensor
from opreg._core.abstract_eval import infer
from opreg._core.axes import Shapes
from opreg._core.describe import describe
from opreg._core.impls import Impl
from opreg._core.results import wrap_typed
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import CallError, UnsupportedError
from opreg._schema import Type
from opreg._symbolic import Sym, SymBool, SymFloat, data_symbol
from opreg._transforms.autograd.tape import functional_outputs
from opreg.jax._numbers import narrowed

_NUMBERS = (Sym, bool, int, float, complex)
_ANY = Type("Any")


class Operand:
    """The place of an operand among a call's values."""

    def __init__(self, index: int, kind: str | None) -> None:
        self.index = index
        self.kind = kind  # That of the op's number, for a traced scalar.
        self.is_number = kind is not None

    def __repr__(self) -> str:
        return f"<{self.kind or 'tensor'}>"


def struct_of(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(np.shape(array), array.dtype)


def default_device() -> Device:
    return Device("cuda") if jax.default_backend() in ("gpu", "cuda") else CPU


def _map_typed(fn: Callable[[Any, Type], Any], value: Any, kind: Type) -> Any:
    """`fn(item, its type)` for each item of a container."""
    if kind.kind == "Optional":
        return fn(value, kind.elements[0])
    last = kind.elements[-1] if kind.elements else _ANY
    if isinstance(value, dict):
        return {key: fn(item, last) for key, item in value.items()}
    types = kind.elements if kind.kind == "Tuple" else itertools.repeat(last)
    return type(value)(map(fn, value, types))


class Call:
    """`values` are the op's with an `Operand` for each array, and `outputs` its functional form's
    with a `ShapeDtypeStruct` for each array or number. `results` are those, flat.
    """

    def __init__(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if op.schema.is_varret:
            raise UnsupportedError(f"{op.name} returns `...`: spell out its returns for JAX")
        self.op, self.info = op, info_of(op)
        self.device = default_device()
        self.operands: list[Any] = []
        self.has_traced_complex = False  # No symbol can stand for that.
        self.stand_ins = self._bind(args, kwargs)
        results, _ = infer(op, self.info, self.stand_ins, self.device)
        outputs = functional_outputs(self.info, self.stand_ins, self.info.pack(results))
        self.outputs = map_leaves(self._result, outputs, (Tensor, *_NUMBERS))
        self.results = leaves(self.outputs, jax.ShapeDtypeStruct)
        self.is_number = [not leaves(output, Tensor) for output in outputs]
        written = leaves([self.values[i] for i in self.info.written_at], Operand)
        first = len(self.results) - len(written)
        # For each written operand, the result that is its new value.
        self.aliases = {operand.index: first + i for i, operand in enumerate(written)}
        if leaves(outputs, (str, np.dtype, Device)):
            raise UnsupportedError(f"{op.name} returns a value that no JAX array can hold")
        self.tensor_operands = [p.index for p in leaves(self.values, Operand) if not p.is_number]
        flat = leaves(outputs, (Tensor, *_NUMBERS))
        self.tensor_results = [i for i, like in enumerate(flat) if type(like) is Tensor]

    def take_operands(self) -> list[Any]:
        """Leaves their types in `operands`. A jaxpr keeps the call, and must keep no tracer."""
        operands, self.operands = self.operands, [*map(struct_of, self.operands)]
        self.specs = [jax.typeof(x).sharding.spec for x in operands]  # Along explicit axes.
        return operands

    @property
    def key(self) -> Any:
        """Equal for calls of an op that trace alike. A `repr` tells 1 from 1.0, and 0 from -0."""
        types = [(x.shape, x.dtype) for x in (*self.operands, *self.results)]
        return repr(self.values), self.device, *types

    def kernel(self) -> Impl | None:
        """The device's first kernel that may take the call. With a traced number, any may."""
        args, kwargs = self.info.split(self.stand_ins)
        for impl in self.op._impls.get(self.device._key, ()):
            if impl.when is None or self.has_numbers or impl.when(*args, **kwargs):
                return impl
        return None

    @property
    def is_complex(self) -> bool:
        return any(x.dtype.kind == "c" for x in (*self.operands, *self.results))

    @property
    def has_numbers(self) -> bool:
        return len(self.tensor_operands) < len(self.operands)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Checks the call on abstract Tensors, and gives those in schema order."""
        arrays: dict[int, Any] = {}
        alive: list[Any] = []

        def stand_in(array: Any) -> Tensor:
            if not all(type(size) is int for size in array.shape):
                raise UnsupportedError(f"{self.op.name}: JAX's symbolic shapes are not supported")
            if not isinstance(array.dtype, np.dtype):
                raise CallError(
                    f"{self.op.name}: a {array.dtype} array is not a tensor. "
                    "Pass jax.random.key_data(key)."
                )
            tensor = abstract_tensor(array.shape, array.dtype, self.device)
            alive.append(tensor)
            arrays[id(tensor)] = array
            if not array.shape and tensor.dtype.kind != "c":
                arrays[id(tensor.item())] = array  # What a numeric argument makes of it.
            return tensor

        if leaves((args, kwargs), Tensor):
            raise CallError(f"{self.op.name}: under JAX, pass JAX arrays and not opreg Tensors")
        args, kwargs = map_leaves(stand_in, (args, kwargs), jax.Array)
        values = self.info.join(*self.op._bind(*args, **kwargs))
        for i in self.info.tensor_at:
            values[i] = wrap_typed(
                values[i],
                self.info.types[i],
                lambda x: (
                    x if type(x) is Tensor else stand_in(jnp.asarray(narrowed(self.op.name, x)))
                ),
            )

        def settled(value: Any, kind: Type) -> Any:
            """A known number as the schema converts it. A traced int for a float is a float."""
            if not leaves(value, Sym):
                return value
            if kind.kind == "Any" and not isinstance(value, Sym):
                return map_leaves(lambda number: settled(number, kind), value, Sym)
            if not isinstance(value, Sym) or kind.kind == "Optional":
                return _map_typed(settled, value, kind)
            array = arrays[id(value)]
            if not isinstance(array, jax.core.Tracer):
                return {"float": float, "complex": complex}.get(kind.kind, lambda x: x)(
                    array.item()
                )
            self.has_traced_complex |= kind.kind == "complex"
            if kind.kind == "float" and not isinstance(value, SymFloat):
                alive.append(value := data_symbol("float"))
                arrays[id(value)] = array
            return value

        def operand(value: Any) -> Operand:
            self.operands.append(arrays[id(value)])
            return Operand(
                len(self.operands) - 1, None if type(value) is Tensor else value.node.kind
            )

        types = itertools.chain(self.info.types, itertools.repeat(_ANY))  # For a schema with `...`.
        values = list(map(settled, values, types))
        self.values = map_leaves(operand, values, (Tensor, Sym))
        return values

    def _result(self, like: Any) -> jax.ShapeDtypeStruct:
        name = self.op.name
        if type(like) is not Tensor:
            kind = (
                bool if isinstance(like, SymBool) else float if isinstance(like, SymFloat) else int
            )
            dtype = np.dtype(kind if isinstance(like, Sym) else type(like))
            return jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(dtype))
        if leaves(like.shape, Sym):
            raise UnsupportedError(
                f"{name} gives a {describe(like)}, whose size the data or a traced number decides, "
                "and JAX needs each shape in advance. Pad the result to a fixed size."
            )
        if jax.dtypes.canonicalize_dtype(like.dtype) != like.dtype:
            raise UnsupportedError(
                f"{name} gives a {describe(like)}, which JAX would narrow. Have it return 32 "
                'bits, or call jax.config.update("jax_enable_x64", True).'
            )
        return jax.ShapeDtypeStruct(like.shape, like.dtype)

    def with_arrays(self, arrays: Sequence[Any]) -> list[Any]:
        """The op's values, with a number's array left in its place."""
        return map_leaves(lambda operand: arrays[operand.index], self.values, Operand)  # type: ignore[no-any-return]

    def shapes(self) -> Shapes:
        """As `bind_axes` takes them."""
        groups = (leaves(self.values[i], Operand) for i in self.info.tensor_at)
        return [[self.operands[operand.index].shape for operand in group] for group in groups]

    def output_places(self) -> list[int]:
        """For each result, the position of the output that it is part of."""
        parts = (leaves(output, jax.ShapeDtypeStruct) for output in self.outputs)
        return [at for at, part in enumerate(parts) for _ in part]

    @property
    def follows_axes(self) -> bool:
        """Whether the op's `axes` may merge or split it. No term says how a number would be."""
        return self.op._axes is not None and len(self.tensor_results) == len(self.results)

    def filled(self, arrays: Sequence[Any]) -> list[Any]:
        """The op's values, given an array for each operand."""

        def fill(operand: Operand) -> Any:
            array = arrays[operand.index]
            return array.item() if operand.is_number else array

        return map_leaves(fill, self.values, Operand)  # type: ignore[no-any-return]

    def shaped(self, results: Sequence[Any]) -> list[Any]:
        """The functional form's outputs, given a flat list of them."""
        feed = iter(results)
        return map_leaves(lambda _: next(feed), self.outputs, jax.ShapeDtypeStruct)  # type: ignore[no-any-return]
