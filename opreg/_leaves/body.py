"""Runs a leaf's Python on a node's arguments, and learns its schema by a run without data."""

from __future__ import annotations

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opreg._context import context, using
from opreg._core import Array, Device, Op, Tensor, abstract_tensor, registry, root_of
from opreg._core.abstract_eval import AbstractEval
from opreg._core.definitions import add_definition
from opreg._core.describe import describe
from opreg._core.interpreter import Hint
from opreg._core.memory.views import Path
from opreg._core.pytree import Tree, flatten
from opreg._core.results import is_array, wrap_bare
from opreg._core.schema_info import SchemaInfo, tensors_in
from opreg._core.signatures import OpenSchema, check_impl
from opreg._core.sites import caller_site
from opreg._core.stack import grad_enabled, setting
from opreg._errors import CaptureError, RegistrationError
from opreg._ir.output_spec import PLAIN
from opreg._leaves.calls import Layout
from opreg._leaves.parameter_lifting import LiftedParameters
from opreg._leaves.rivals import note_trace
from opreg._leaves.sharing import shared_results
from opreg._ops.basics import REQUIRE
from opreg._pystate.trials import run_trial
from opreg._schema import parse_schema
from opreg.numpy._ordinary.calls import run

ARRAY, SCALAR = object(), object()


class Outcome(NamedTuple):
    """What a run without data has shown."""

    schema: str
    effectful: bool
    tree: Tree | None
    results: tuple[Any, ...]  # For each pytree leaf of the result: ARRAY, SCALAR or a constant.
    # For each array that shares the memory of another: that one's place, and the steps from it.
    views: tuple[tuple[int, int, Path], ...] = ()


# For each name, the bodies that are in use. The newest stays, for a graph that is loaded later.
BODIES: dict[str, weakref.WeakSet[Body]] = {}
NEWEST: dict[str, Body] = {}


class Body:
    # With no __dict__, a capture that gets a leaf among its arguments guards none of these.
    __slots__ = (
        *("__weakref__", "declaration", "effectful", "fn", "last"),
        *("name", "signature", "variants", "written"),
    )

    def __init__(self, declaration: Op, fn: Any, written: tuple[str, ...], effectful: bool) -> None:
        self.declaration, self.name, self.fn = declaration, declaration.name, fn
        self.written, self.effectful = written, effectful
        self.variants: weakref.WeakValueDictionary[Any, Op] = weakref.WeakValueDictionary()
        self.last: Op | None = None  # Kept alive, as the next call will want it again.
        self.signature: inspect.Signature | None = None
        if not isinstance(fn, np.ufunc):  # Its signature has options that are best left out.
            try:
                self.signature = inspect.signature(fn)
            except (TypeError, ValueError):
                self.signature = None

    def __reduce__(self) -> tuple[Any, ...]:
        return register_body, (self.name, self.fn, self.written, self.effectful)

    def run(self, layout: Layout, values: Sequence[Any], is_real: bool) -> Any:
        """Calls a copy of the callable that holds the node's parameters in place of its own."""
        args, kwargs, parameters = layout.split(values)
        if not parameters:
            return self.fn(*args, **kwargs)
        lifted = LiftedParameters(self.fn)
        if tuple(lifted.tensors) != layout.paths:
            raise CaptureError(
                f"the leaf {self.name} no longer holds the Tensors that its node takes: it has "
                f"{list(lifted.tensors)} in place of {list(layout.paths)}. Capture again."
            )
        copy = lifted.rebound(dict(zip(layout.paths, parameters, strict=True)))
        result = copy.fn(*args, **kwargs)
        copy.copy_back(self.name, is_real)
        return result

    def probe(self, layout: Layout, values: list[Any]) -> Outcome:
        """By the Abstract impl if there is one, else by the body."""
        arguments = layout.arguments()
        stand_ins = [
            _stand_in(value) if type.startswith("Tensor") else value
            for value, (_, type, _) in zip(values, arguments, strict=True)
        ]
        first = tensors_in(stand_ins)[:1]
        probe, impl = _Probe(self.name), self.declaration._impl("Abstract")
        with (
            using(stack=probe.stack, device=first[0].device if first else context.get().device),
            setting(grad_enabled, None),
        ):
            if impl is None:
                call = functools.partial(run, self.run, (layout, stand_ins, False), {})
                result = run_trial(f"the leaf {self.name}", self.fn, stand_ins, call)
            else:
                named = list(zip(arguments, stand_ins, strict=True))
                check_impl(parse_schema(self._schema(layout, stand_ins, [])), impl)
                result = run(impl.fn, [v for a, v in named if not a[2]], _keywords(named))
        outcome = self.outcome(layout, stand_ins, result, probe.effectful)
        if impl is not None:
            return outcome
        note_trace(self, stand_ins, probe.calls)
        arrays = [wrap_bare(item) for item in flatten(result)[0] if is_array(item)]
        return outcome._replace(views=shared_results(self.name, arrays, tensors_in(stand_ins)))

    def outcome(self, layout: Layout, stand_ins: list[Any], result: Any, effect: bool) -> Outcome:
        items, tree = flatten(result)
        for item in items:
            if not is_array(item) and not isinstance(item, PLAIN):
                raise CaptureError(
                    f"the leaf {self.name} returns a {type(item).__name__}. Return arrays and "
                    "constants, in tuples, lists, dicts or dataclasses."
                )
        arrays = [wrap_bare(item) for item in items if is_array(item)]
        results = [
            item if not is_array(item) else SCALAR if wrap_bare(item)._scalar else ARRAY
            for item in items
        ]
        schema = self._schema(layout, stand_ins, arrays)
        return Outcome(schema, effect or self.effectful, tree, tuple(results))

    def _schema(self, layout: Layout, stand_ins: list[Any], results: list[Tensor]) -> str:
        arguments = layout.arguments()
        if unknown := set(self.written) - {name for name, _, _ in arguments}:
            names = ", ".join(name for name, _, _ in arguments)
            raise RegistrationError(f"{self.name}: mutates_args names {unknown}, but has: {names}")
        places = {id(t): i for i, value in enumerate(stand_ins) for t in tensors_in(value)}
        viewed = [places.get(id(root_of(result))) for result in results]
        parts = []
        for i, (name, type, by_keyword) in enumerate(arguments):
            written = name in self.written or any(t._version for t in tensors_in(stand_ins[i]))
            if written or i in viewed:
                type = type.replace("Tensor", f"Tensor(a{i}{'!' * written})")
            parts += ["*"] * (by_keyword and "*" not in parts) + [f"{type} {name}"]
        returns = ["Tensor" if i is None else f"Tensor(a{i})" for i in viewed]
        return f"{self.name}({', '.join(parts)}) -> ({', '.join(returns)})"


def register_body(
    name: str, fn: Any, written: tuple[str, ...], effectful: bool, override: bool = False
) -> Body:
    """Defines the op of the name, unless a body with the same code has defined it."""
    site = caller_site()
    with registry.lock:
        op, other = registry.find(name), NEWEST.get(name)
        joins = other is not None and other.declaration is op and kind_of(other.fn) == kind_of(fn)
        if op is None or not joins or site.reruns(op._site):
            parsed = parse_schema(f"{name}(...) -> ...")
            schema = OpenSchema(parsed.name, parsed.overload, (), (), True, True)
            op = add_definition(schema, site, override=override)
            op._leaf, op._followers = True, op._followers or weakref.WeakSet()
        body = NEWEST[name] = Body(op, fn, written, effectful)
        BODIES.setdefault(name, weakref.WeakSet()).add(body)
    return body


def _keywords(named: list[Any]) -> dict[str, Any]:
    return {name: value for (name, _, by_keyword), value in named if by_keyword}


def _stand_in(array: Any) -> Any:
    if type(array) is list:
        return list(map(_stand_in, array))
    tensor = wrap_bare(array)
    return abstract_tensor(tensor.shape, tensor.dtype, tensor.device)


class _Probe(AbstractEval):
    effectful = False

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.calls: list[tuple[Op, list[Any]]] = []

    def process(
        self, op: Op, info: SchemaInfo, values: list[Any], device: Device, hint: Hint | None = None
    ) -> Any:
        self.effectful = self.effectful or (op.effectful and op is not REQUIRE)
        self.calls.append((op, values))
        return super().process(op, info, values, device)

    def constant(self, array: Array) -> Tensor:
        return abstract_tensor(array.shape, array.dtype)

    def concrete(self, tensor: Tensor) -> Tensor:
        return self.lift(tensor, tensor.device)

    def lift(self, tensor: Tensor, device: Device) -> Tensor:
        if not tensor._bare and (tensor._buffer is not None or tensor._owner is not None):
            raise CaptureError(
                f"the leaf {self.name} uses a {describe(tensor)} that is neither among its "
                "arguments nor held by it, so its node would lack that input. Pass it as an "
                "argument, or keep it in an attribute."
            )
        return tensor


def kind_of(fn: Callable[..., Any]) -> Any:
    """The code that a callable runs. The leaves of one name have the same."""
    while isinstance(fn, (functools.partial, types.MethodType)):
        fn = fn.func if isinstance(fn, functools.partial) else fn.__func__
    if isinstance(fn, types.FunctionType):
        return fn.__code__
    return type(fn) if type(fn).__call__.__class__ is types.FunctionType else fn
