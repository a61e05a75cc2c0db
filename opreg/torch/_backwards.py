"""Runs an op's backward that is written in torch, on torch tensors."""

from __future__ import annotations

import contextlib
import itertools
import keyword
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from opreg._core import Op
from opreg._core.impls import Impl
from opreg._core.reachable import reachable_from
from opreg._core.results import summarize
from opreg._core.schema_info import info_of, leaves, map_leaves
from opreg._errors import GradientError, UnknownNameError
from opreg._transforms.autograd.context import by_argument
from opreg._transforms.autograd.tape import functional_outputs
from opreg.torch import _private
from opreg.torch._reading import works_in_place
from opreg.torch._results import checked_results
from opreg.torch._unsaved import Unsaved

Gradients = list[torch.Tensor | None]


class ByName:
    __slots__ = ("__dict__", "_op")

    def __init__(self, op: Op, values: Sequence[Any]) -> None:
        self._op = op
        self.__dict__ = dict(zip(op._info.names, values))  # noqa: B905

    def __getattr__(self, name: str) -> Any:
        names = self._op._info.names
        if name not in names and keyword.iskeyword(name[:-1]):
            name = name[:-1]  # `from_` for the keyword `from`.
        if name not in names:
            raise UnknownNameError(
                f"{self._op.name} has no argument {name!r}, only {', '.join(names)}"
            )
        return self._value(name)

    def _value(self, name: str) -> Any:
        return self.__dict__[name]


class Context:
    """What an Autograd or JVP impl in torch gets as `ctx`, which is as a NumPy one's."""

    __slots__ = ("_op", "_values", "_wanted", "inputs", "outputs")

    def __init__(self, op: Op, values: list[Any], outputs: list[Any], wanted: Sequence[bool]):
        self._op, self._values, self._wanted = op, values, wanted
        self.inputs, self.outputs = ByName(op, values), outputs

    @property
    def needs_grad(self) -> Any:
        flags, tensor_at = iter(self._wanted), info_of(self._op).tensor_at
        found = [
            map_leaves(lambda _: bool(next(flags)), value, torch.Tensor) if i in tensor_at else None
            for i, value in enumerate(self._values)
        ]
        return ByName(self._op, [False if flag is None else flag for flag in found])


def backward_in_torch(op: Op) -> Impl | None:
    """The op's Autograd impl, or else its Composite, if that is in torch."""
    impl = op._impl("Autograd")
    return impl and impl.origin


def gradients(ctx: Context, grads: Sequence[Any]) -> Gradients:
    """One for each tensor of the call. `grads` has an entry for each output."""
    op = ctx._op
    if _private.is_autocasting():  # A compiler traces a backward under its forward's autocast.
        with _private.no_autocast():
            return gradients(ctx, grads)
    impl: Any = backward_in_torch(op)
    if impl.key == "Composite":
        return _through_composite(ctx, grads, impl)
    if works_in_place(op, "Autograd"):  # The tape may hand the same gradient to other nodes.
        grads = map_leaves(torch.clone, grads, torch.Tensor)
    return fitted_gradients(ctx, impl, impl.fn(ctx, *grads))


def fitted_gradients(ctx: Context, impl: Impl, result: Any) -> Gradients:
    """What an Autograd impl returned, checked, with one gradient for each tensor of the call."""
    op = ctx._op
    node = SimpleNamespace(op=op, info=op._info, values=ctx._values, impl=impl)
    found: Gradients = []
    for at, gradient in zip(op._info.tensor_at, by_argument(node, result)):  # type: ignore[arg-type]  # noqa: B905
        _collect(node, at, ctx._values[at], gradient, found)
    return found


def _collect(node: Any, at: int, value: Any, gradient: Any, found: Gradients) -> None:
    if isinstance(value, torch.Tensor):
        if isinstance(gradient, Unsaved):
            gradient.refuse()
        if gradient is None or (
            isinstance(gradient, torch.Tensor) and _same_shape(gradient.shape, value.shape)
        ):
            return found.append(gradient)
    elif gradient is None or value is None:
        return found.extend([None] * len(leaves(value, torch.Tensor)))
    elif isinstance(value, dict) and isinstance(gradient, dict):
        value, gradient = [*value.values()], [*map(gradient.get, value)]
    if not isinstance(value, (list, tuple)) or not (
        isinstance(gradient, (list, tuple)) and len(gradient) == len(value)
    ):
        raise GradientError(
            f"the backward of {node.op.name}, at {node.impl.location}, returned "
            f"{summarize(gradient)} for argument {node.info.names[at]!r}, which is "
            f'{summarize(value)}. With arrays="torch", each gradient is a torch tensor like that.'
        )
    for item, part in zip(value, gradient, strict=True):
        _collect(node, at, item, part, found)


def _same_shape(a: Any, b: Any) -> bool:
    """A size that is symbolic is left to PyTorch's own check."""
    if leaves([*a, *b], torch.SymInt):
        return len(a) == len(b)
    return bool(a == b)


def by_autograd(ctx: Context, grads: Any, forward: Callable[[list[Any]], Any]) -> Gradients:
    """The gradients that PyTorch gives `forward`, which takes the call's values."""
    info, tensors = info_of(ctx._op), leaves(ctx._values, torch.Tensor)
    for unsaved in leaves([*itertools.compress(tensors, ctx._wanted)], Unsaved):
        unsaved.refuse()

    def pairs_for(inputs: Sequence[Any]) -> list[tuple[torch.Tensor, Any]]:
        feed = iter(inputs)
        values = map_leaves(lambda _: next(feed), ctx._values, torch.Tensor)
        for i in info.written_at:
            values[i] = map_leaves(torch.clone, values[i], torch.Tensor)
        outputs = functional_outputs(info, values, forward(values))
        return [pair for y, g in zip(outputs, grads, strict=True) for pair in _paired(y, g)]

    if _private.in_functorch() or _private.in_dual_level():
        return _by_func(pairs_for, tensors, ctx._wanted)
    with by_tape(tensors, ctx._wanted) as (inputs, varied, create_graph):
        return pull_back(pairs_for(inputs), varied, create_graph)


def _by_func(pairs_for: Callable[..., Any], tensors: list[Any], wanted: Any) -> Gradients:
    """torch.func allows no new leaf of PyTorch's tape, and such a leaf would have no tangent."""
    weights: list[torch.Tensor] = []

    def outputs(*varied: torch.Tensor) -> list[torch.Tensor]:
        feed = iter(varied)
        pairs = pairs_for([next(feed) if w else x for x, w in zip(tensors, wanted, strict=True)])
        weights.extend(g for _, g in pairs if g is not None)
        return [y for y, g in pairs if g is not None]

    found = iter(torch.func.vjp(outputs, *itertools.compress(tensors, wanted))[1](weights))
    return [next(found) if want else None for want in wanted]


@contextlib.contextmanager
def by_tape(tensors: Sequence[Any], wanted: Sequence[bool]) -> Iterator[tuple[Any, Any, bool]]:
    """Turns the tape on. It gives the tensors, each apart from the others and with its history if
    that is needed; then the same with None for those not `wanted`; and `create_graph`."""
    create_graph = torch.is_grad_enabled()

    def own(tensor: Any, want: bool) -> Any:
        if tensor is None or isinstance(tensor, Unsaved):
            return tensor
        if create_graph and tensor.requires_grad:
            return tensor.view_as(tensor)
        return tensor.detach().requires_grad_(bool(want))

    with _private.with_autograd(), torch.enable_grad():
        inputs = list(map(own, tensors, wanted))
        yield inputs, [x if w else None for x, w in zip(inputs, wanted, strict=True)], create_graph


def _paired(output: Any, grad: Any) -> list[tuple[torch.Tensor, Any]]:
    if isinstance(output, torch.Tensor):
        return [(output, grad)]
    if isinstance(output, dict) and grad:
        output, grad = [*output.values()], [*grad.values()]
    if not (isinstance(output, (list, tuple)) and grad):
        return []
    return [pair for y, g in zip(output, grad, strict=True) for pair in _paired(y, g)]


def pull_back(pairs: Any, inputs: Sequence[torch.Tensor | None], create_graph: bool) -> Gradients:
    """`pairs` are outputs with their gradients. None among the inputs asks for nothing."""
    live = [(y, g) for y, g in pairs if g is not None and y is not None and y.requires_grad]
    varied = [x for x in inputs if x is not None]
    if not (live and varied):
        return [None] * len(inputs)
    outputs, weights = zip(*live, strict=True)
    found = iter(
        torch.autograd.grad(outputs, varied, weights, create_graph=create_graph, allow_unused=True)
    )
    return [None if x is None else next(found) for x in inputs]


def by_arguments(ctx: Context, flat: Gradients) -> dict[str, Any]:
    """Gradients as an Autograd impl may return them."""
    feed, info = iter(flat), info_of(ctx._op)
    return {
        info.names[i]: map_leaves(lambda _: next(feed), ctx._values[i], torch.Tensor)
        for i in info.tensor_at
    }


def _through_composite(ctx: Context, grads: Any, impl: Impl) -> Gradients:
    op = ctx._op

    def forward(values: list[Any]) -> Any:
        state = None if _private.is_functionalizing() else torch.get_rng_state()
        args, kwargs = info_of(op).split(values)
        result = checked_results(op, impl, values, impl.fn(*args, **kwargs))
        with _private.unwatched():
            has_drawn = state is not None and not torch.equal(state, torch.get_rng_state())
        if op.effectful or has_drawn:
            raise GradientError(
                f"the backward of {op.name} runs its Composite again, which draws or has an "
                "effect, and so would not do what the forward did. Give it an Autograd impl."
            )
        return result

    return by_autograd(ctx, grads, forward)


def closed_over(op: Op) -> list[torch.Tensor]:
    """The tensors that the op's Composite can reach, if that is in torch."""
    row = op._declared.get("Composite")
    if not row or not row[0].takes_torch(op):
        return []
    return [each for each in reachable_from(op).objects if isinstance(each, torch.Tensor)]


def not_differentiable(op: Op, key: str) -> GradientError:
    return GradientError(
        f"the {key} impl of {op.name} reads its tensors' memory or drops their history, so "
        "PyTorch cannot differentiate it. Move that part into an op of its own, with an Autograd "
        "impl, or pass create_graph=True to its own gradients."
    )
