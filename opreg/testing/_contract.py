"""Holds one call against the schema and the Abstract impl. `opcheck` and `checked` share this."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opreg._bits import arrays_overlap
from opreg._core import Array, Device, Op, Tensor, abstract_tensor
from opreg._core.abstract_eval import infer
from opreg._core.impls import Impl
from opreg._core.memory.overlap import address
from opreg._core.memory.views import Path, follow_array
from opreg._core.results import native
from opreg._core.schema_info import info_of, tensors_at
from opreg._symbolic import Sym, Symbol, evaluate, is_solvable, solve, symbols_of
from opreg.testing._cases import Slot, map_slots, result_name, result_slots, show
from opreg.testing._memory import same_elements
from opreg.testing._report import Fault, Findings


class Shapes(NamedTuple):
    """What the Abstract impl says of one call."""

    results: list[Any]
    # For each tensor among the results: the argument's tensor that it is a view of, and the steps.
    # A fake in torch shows no steps.
    views: list[tuple[int, Path] | None] | None


def shapes_source(op: Op) -> str | None:
    """What gives the op's shapes, as the subject of a sentence."""
    if impl := own_impl(op.original, "Abstract"):
        return f"the {'fake' if impl.origin else 'Abstract impl'} at {impl.location}"
    impl = op.original._impl("Abstract") or op.original._impl("Composite")
    return None if impl is None else f"the Composite at {impl.location}, run without data,"


def own_impl(op: Op, key: str) -> Impl | None:
    """The impl for a key, unless a Composite in torch only stands in for one."""
    impl = op._impl(key)
    return impl if impl is not None and impl.declared.key == key else None


def is_adopted(op: Op) -> bool:
    """Whether it stands for an op of `torch.library`, whose author has none of opreg's options."""
    return "_adopted" in vars(op)


def has_fake(op: Op) -> bool:
    """Whether its Abstract impl is in torch."""
    impl = own_impl(op, "Abstract")
    return impl is not None and impl.origin is not None


def infer_shapes(op: Op, values: Sequence[Any], device: Device) -> Shapes:
    info = info_of(op)
    blanks = map_slots(op, values, lambda x: abstract_tensor(tuple(x.shape), x.dtype, device))
    # In an empty context, no mode sees this and no capture learns from it.
    results, aliases = contextvars.Context().run(infer, op, info, list(blanks), device)
    if (impl := op._impl("Abstract")) is not None and impl.origin is not None:
        return Shapes(results, None)
    if info.is_view_step:
        return Shapes(results, [(0, ((op, tuple(values[1:])),))])  # type: ignore[list-item]
    places = {id(t): k for k, t in enumerate(tensors_at(blanks, info.tensor_at))}
    paths = {id(t): (places[id(base)], path) for t, base, path in aliases if path is not None}
    return Shapes(results, [paths.get(id(slot.value)) for slot in result_slots(op, results)])


class Call:
    """One call, with the words for its faults."""

    def __init__(self, found: Findings, who: str, input: Callable[[], str]) -> None:
        self.found, self.op, self.who, self.input = found, found.op, who, input

    def fault(self, check: str, subject: Any, claim: str, happened: str, cure: str) -> None:
        if self.found.wants(check, subject):
            self.found.add(subject, Fault(check, claim, happened, self.input(), cure))

    def schema_fault(self, check: str, subject: Any, claim: str, happened: str, cure: str) -> bool:
        fault = Fault(check, claim, happened, self.input(), cure)
        return self.found.add(subject, fault, in_schema=True)

    def undeclared_write(self, argument: Slot, change: str) -> None:
        if self.schema_fault(
            "writes",
            argument.at,
            f"the schema says that argument {argument.name!r} is not written",
            f"{self.who} changed {change}",
            "declare the write, or let the kernel work on a copy.",
        ):
            self.found.truth.written[argument.at] = True

    def undeclared_alias(self, result: Slot, argument: Slot, is_itself: bool) -> None:
        role = info_of(self.op).returns[result.at]
        names = " or ".join(repr(info_of(self.op).names[i]) for i in role.sources)
        claim = f"a view of {names}" if names else "fresh"
        what = "is" if is_itself else "shares memory with"
        if self.schema_fault(
            "aliases",
            result.at,
            f"the schema says that {result.name} is {claim}",
            f"from {self.who} it {what} argument {argument.name!r}",
            "declare the alias, or return a copy." if not names else "declare the true alias.",
        ):
            self.found.truth.aliases[result.at] = argument.at, is_itself

    def shared_results(self, result: Slot, other: Slot) -> None:
        claim = f"the schema says that {result.name} is fresh"
        happened = f"from {self.who} it shares memory with {other.name}"
        self.fault("aliases", result.at, claim, happened, "return a copy.")

    def copied_alias(self, result: Slot, always: bool) -> None:
        sources = info_of(self.op).returns[result.at].sources
        names = " or ".join(repr(info_of(self.op).names[i]) for i in sources)
        claim = f"the schema says that {result.name} is a view of {names}"
        happened = f"{self.who} returned a copy{' on every input' * always}"
        cure = "return the view, or declare a fresh result and always copy."
        if self.schema_fault("aliases", result.at, claim, happened, cure):
            self.found.truth.aliases[result.at] = None

    def reused_buffer(self, name: str) -> None:
        self.fault(
            "reuse",
            self.who,
            f"the schema says that {name} is fresh",
            f"{self.who} returned the same buffer as in an earlier call, so that one result "
            "overwrites another",
            "allocate the result in each call, or take the buffer as a written argument.",
        )

    def check_shapes(self, shapes: Shapes, results: Sequence[Any]) -> bool:
        """Whether the results are as the Abstract impl has them."""
        bindings: dict[Symbol, Any] = {}
        source, fits = shapes_source(self.op), True
        for at, (want, have) in enumerate(zip(shapes.results, results, strict=True)):
            for name, claim, got, cure in _misfits(result_name(self.op, at), want, have, bindings):
                happened = f"{self.who} returned {got}"
                self.fault(
                    "abstract", (at, cure), f"{source} gives {claim} for {name}", happened, cure
                )
                fits = False
        for symbol, value in bindings.items():
            for word, bound, sign in (("least", symbol.min, -1), ("most", symbol.max, 1)):
                is_known = bound is not None and symbols_of(bound) <= bindings.keys()
                if is_known and sign * (value - (limit := evaluate(bound, bindings))) > 0:
                    claim = f"{source} declares a size of at {word} {limit}"
                    happened = f"{self.who} made it {value}, outside those bounds"
                    self.fault("abstract", word, claim, happened, "widen opreg.dynamic_size.")
                    fits = False
        return fits

    def check_view(
        self, result: Slot, arguments: Sequence[Slot], view: tuple[int, Path] | None
    ) -> None:
        """Holds a result that the schema calls a view against the steps of the Abstract impl."""
        source, array = shapes_source(self.op), result.value
        parent = next((a for a in arguments if arrays_overlap(a.value, array)), None)
        cure = "return from the Abstract impl the very view that the kernel takes."
        if view is None:
            if parent is not None:
                claim = f"{source} gives a new array for {result.name}"
                happened = f"{self.who} returned a view of {parent.name!r}"
                self.fault("abstract", (result.at, "view"), claim, happened, cure)
            return
        base = arguments[view[0]]
        try:
            wanted = follow_array(base.value, view[1])
        except ValueError:  # A step such as a dtype view takes only some layouts.
            return
        if not arrays_overlap(base.value, wanted):
            return  # A reshape that NumPy turns into a copy in this layout.
        if parent is None:
            self.copied_alias(result, always=False)
        elif not same_elements(wanted, array):
            claim = f"{source} gives for {result.name} {_show_view(wanted, base)}"
            happened = f"{self.who} returned {_show_view(array, parent)}"
            self.fault("abstract", (result.at, "view"), claim, happened, cure)


def _show_view(view: Array, base: Slot) -> str:
    offset = address(view) - address(base.value)
    return f"the view of {base.name!r} at byte {offset} with strides {view.strides}"


def _misfits(
    name: str, want: Any, have: Any, bindings: dict[Symbol, Any]
) -> Iterator[tuple[str, str, str, str]]:
    """For each part that does not fit: its name, the claim, the fact and the cure."""
    if type(want) is Tensor and hasattr(have, "shape"):
        sizes = zip(want.shape, have.shape, strict=False)
        if want.ndim != len(have.shape) or not all(_fits(*pair, bindings) for pair in sizes):
            cure = "mend the shape. For a size that the data decides, use opreg.dynamic_size()."
            yield name, show(want), f"{show(have)}, another shape", cure
        elif have.dtype not in (want.dtype, native(want.dtype)):
            yield name, show(want), f"{show(have)}, another dtype", "mend the dtype."
    elif isinstance(want, (list, tuple, dict)) and isinstance(have, (list, tuple, dict)):
        keys, others = (v.keys() if isinstance(v, dict) else range(len(v)) for v in (want, have))
        if keys != others:
            claim, got = (f"{len(v)} item{'s' * (len(v) != 1)}" for v in (want, have))
            if len(want) == len(have):
                claim, got = f"the keys {list(keys)}", f"the keys {list(others)}"
            yield name, claim, f"{got}, another count", "mend the count."
        for key in keys if keys == others else ():
            yield from _misfits(f"{name}[{key!r}]", want[key], have[key], bindings)
    elif want is None or have is None or type(want) is Tensor:
        if want is not have:
            yield name, show(want), show(have), "return None from both or from neither."
    elif isinstance(want, (Sym, int, float, complex, str)) and not _fits(want, have, bindings):
        cure = "a graph keeps this value. For one that the data decides, use opreg.dynamic_size()."
        yield name, show(want), show(have), cure


def _fits(want: Any, have: Any, bindings: dict[Symbol, Any]) -> bool:
    if not isinstance(want, Sym):
        return bool(
            want == have or (isinstance(want, float) and np.isclose(want, have, 1e-12, 0, True))
        )
    unbound = symbols_of(want) - bindings.keys()
    if len(unbound) > 1 or (unbound and not is_solvable(want, next(iter(unbound)))):
        return True
    return solve(want, have, bindings)
