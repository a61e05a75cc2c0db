"""`leaf`, and the callable that it gives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from opreg._context import context
from opreg._core import Tensor, abstract_tensor, as_scalar
from opreg._core.decorators import target_of
from opreg._core.memory.views import follow_tensor
from opreg._core.pytree import unflatten
from opreg._core.schema_info import info_of
from opreg._core.stack import current_tracer
from opreg._errors import RegistrationError
from opreg._leaves.body import ARRAY, SCALAR, Body, Outcome, register_body
from opreg._leaves.calls import Layout, flat_call
from opreg._leaves.parameter_lifting import LiftedParameters
from opreg._leaves.variants import variant

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


def leaf(
    name: str,
    fn: Callable[P, R],
    *,
    mutates_args: Iterable[str] = (),
    effectful: bool = False,
    override: bool = False,
) -> Leaf[P, R]:
    """`fn` as one node named `name`, such as "mylib::dense", which `decompose` never expands.

    `fn` is a function or a callable object. The Tensors that it holds become inputs of the node,
    after its positional arguments. Shapes, writes and gradients come from the body. One that cannot
    be traced takes an Abstract and an Autograd impl, and names what it writes in `mutates_args`.
    Objects of one class may share a name, and then share its impls.
    """
    if not isinstance(name, str) or not callable(fn):
        raise RegistrationError('leaf takes a name and a callable: opreg.leaf("mylib::dense", fn)')
    target_of(name)
    written = (mutates_args,) if isinstance(mutates_args, str) else tuple(mutates_args)
    return Leaf(register_body(name, fn, written, bool(effectful), override))


class Leaf(Generic[P, R]):
    """Call it as you would its function. An object's attributes show through it."""

    def __init__(self, body: Body) -> None:
        functools.update_wrapper(self, body.fn, updated=())
        self.name = body.name
        self._body = body
        self._fn = body.fn  # In a copy that another leaf makes, it holds other Tensors.

    def impl(self, key: str, **options: Any) -> Callable[[F], F]:
        """As `Op.impl`, for all the leaves of this name."""
        return self._body.declaration.impl(key, **options)

    def impl_abstract(self, fn: F) -> F:
        """Short for `@leaf.impl("Abstract")`."""
        return self.impl("Abstract")(fn)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        body = self._body
        if context.get().stack is None and not body.declaration._impls:
            return self._fn(*args, **kwargs)  # type: ignore[no-any-return]
        given, values = flat_call(self.name, body.signature, args, kwargs)
        parameters = LiftedParameters(self._fn).tensors
        layout = Layout(given, tuple(parameters))
        values = layout.join(values, list(parameters.values()))
        outcome = self._probe(layout, values)
        if outcome is None:
            return self._fn(*args, **kwargs)  # type: ignore[no-any-return]
        op = body.last = variant(body, layout, outcome.schema, outcome.effectful)
        positional, keywords = info_of(op).split(values)
        outputs = list(info_of(op).unpack(op(*positional, **keywords)))
        for at, base, path in outcome.views:
            outputs[at] = follow_tensor(outputs[base], path)
        arrays = iter(outputs)
        results = (
            next(arrays) if each is ARRAY else _scalar(next(arrays)) if each is SCALAR else each
            for each in outcome.results
        )
        return unflatten(outcome.tree, results)  # type: ignore[no-any-return]

    def _probe(self, layout: Layout, values: list[Any]) -> Outcome | None:
        """None for a body that can only be run, where nothing needs more than that."""
        body = self._body
        try:
            return body.probe(layout, values)
        except Exception as error:
            if "Abstract" in body.declaration._impls:
                raise
            if current_tracer() is not None:
                names = ", ".join(name for name, _, _ in layout.arguments())
                error.add_note(
                    f"If the body of the leaf {self.name} cannot be traced, give its shapes:\n\n"
                    f"@opreg.impl_abstract({self.name!r})\ndef _({names}):\n    ..."
                )
                raise
        if not body.declaration._impls:
            return None
        return body.outcome(
            layout, [None] * len(values), abstract_tensor((), np.dtype(bool)), False
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"'Leaf' object has no attribute {name!r}")
        return getattr(self._fn, name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = name.startswith("_") or name == "name"
        object.__setattr__(self, name, value) if own else setattr(self._fn, name, value)

    def __reduce__(self) -> tuple[Any, ...] | str:
        body = self._body
        if getattr(body.fn, "__globals__", {}).get(getattr(body.fn, "__name__", "")) is self:
            return str(body.fn.__name__)
        return _new_leaf, (body.name, body.fn, body.written, body.effectful)

    def __repr__(self) -> str:
        return f"<leaf {self.name} of {self._fn!r}>"


def _scalar(result: Any) -> Any:
    return as_scalar(result) if type(result) is Tensor else result[()]


def _new_leaf(name: str, fn: Any, written: tuple[str, ...], effectful: bool) -> Leaf[..., Any]:
    return leaf(name, fn, mutates_args=written, effectful=effectful)
