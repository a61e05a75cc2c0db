"""What `opcheck` and `checked` have to say: faults, a report, and the schema that would be true."""

from __future__ import annotations

import string
import textwrap
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Final

from opreg._core import Op
from opreg._core.call_errors import suggestion
from opreg._core.schema_info import info_of
from opreg._errors import CallError, OpCheckError
from opreg._schema import Argument, Schema, Type
from opreg._schema.model import Mark

CHECKS: Final = (
    *("results", "writes", "aliases", "abstract", "layouts", "variants", "composite", "devices"),
    *("state", "reuse", "unwritten", "overrun", "gradient", "saves", "jvp", "vmap", "axes"),
)
_IF_UNMEANT: Final = "\n  If the op is not meant for such an input, let the kernel raise for it."


@dataclass(frozen=True)
class Fault:
    """One way in which an op is not what it claims. `schema` is the corrected one, if any."""

    check: str
    claim: str
    happened: str
    input: str
    cure: str
    schema: Schema | None = None

    def __str__(self) -> str:
        lines = [f"[{self.check}] {self.claim}, but {self.happened}.", f"  input: {self.input}"]
        lines += [f"  cure: {self.cure}"] * bool(self.cure)
        lines += [f"  corrected schema: {self.schema}"] * (self.schema is not None)
        return "\n".join(lines)


@dataclass(frozen=True)
class OpReport:
    """What `opcheck` tried on an op, what it could not try and why, and what it skipped."""

    op: str
    tried: tuple[str, ...]
    not_tried: tuple[str, ...]
    skipped: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"{self.op} passed opcheck."]
        for title, items in (
            ("Tried", self.tried),
            ("Could not be tried", self.not_tried),
            ("Skipped", self.skipped),
        ):
            lines += [f"{title}:"] * bool(items) + [f"  {item}" for item in items]
        return "\n".join(lines)


@dataclass
class Truth:
    """Where a schema is wrong, by the positions of its arguments and returns."""

    written: dict[int, bool] = field(default_factory=dict)
    # For a return: the argument that it aliases and whether it is that argument, or None if fresh.
    aliases: dict[int, tuple[int, bool] | None] = field(default_factory=dict)


class Findings:
    """Collects the faults of one op. Of those with one check and subject, the first is kept."""

    def __init__(self, op: Op, skip: Iterable[str] = ()) -> None:
        self.op = op
        self.skipped = tuple(dict.fromkeys([skip] if isinstance(skip, str) else skip))
        for name in self.skipped:
            if name not in CHECKS:
                hint = suggestion(str(name), [*CHECKS])
                raise CallError(
                    f"opcheck: there is no check {name!r} to skip.{hint} "
                    f"The checks are {', '.join(CHECKS)}."
                )
        self.truth = Truth()
        self.tried: dict[str, list[str]] = {}
        self.not_tried: dict[Hashable, str] = {}
        self._faults: dict[tuple[str, Hashable], tuple[Fault, bool]] = {}

    def wants(self, check: str, subject: Hashable = None) -> bool:
        return check not in self.skipped and (check, subject) not in self._faults

    def has(self, check: str) -> bool:
        return any(name == check for name, _ in self._faults)

    def add(self, subject: Hashable, fault: Fault, *, in_schema: bool = False) -> bool:
        """False if the fault is not news. With `in_schema`, the caller also updates `truth`."""
        if not self.wants(fault.check, subject):
            return False
        self._faults[fault.check, subject] = fault, in_schema
        return True

    def note_tried(self, what: str, label: str) -> None:
        self.tried.setdefault(what, []).append(label)

    def note_untried(self, text: str, subject: Hashable = None) -> None:
        self.not_tried.setdefault(subject or text, text)

    def report(self) -> OpReport:
        inputs = (fault.input for fault, _ in self._faults.values())
        is_derived = not any(text.startswith("the example") for text in inputs)
        self.raise_faults("fails opcheck", _IF_UNMEANT if is_derived else "")
        tried = (f"{what}: {'; '.join(dict.fromkeys(on))}" for what, on in self.tried.items())
        return OpReport(self.op.name, tuple(tried), tuple(self.not_tried.values()), self.skipped)

    def raise_faults(self, verdict: str, advice: str = "") -> None:
        if not self._faults:
            return
        schema = corrected(self.op, self.truth)
        faults = [replace(f, schema=schema) if mends else f for f, mends in self._faults.values()]
        faults.sort(key=lambda fault: CHECKS.index(fault.check))
        count = f"{len(faults)} fault{'s' * (len(faults) != 1)}"
        text = "\n".join(textwrap.indent(str(fault), "  ") for fault in faults) + advice
        error = OpCheckError(f"{self.op.name} {verdict}, with {count}.\n  {self.op.schema}\n{text}")
        error.faults = tuple(faults)
        raise error


def corrected(op: Op, truth: Truth) -> Schema:
    """The schema with all that was found mended at once, so that one edit is enough."""
    schema, info = op.schema, info_of(op)
    used = {letter for part in schema.arguments + schema.returns for letter in part.aliases}
    names = (f"{letter}{n or ''}" for n in range(100) for letter in string.ascii_lowercase)
    unused = (name for name in names if name not in used)
    sources = {i: role.sources for i, role in enumerate(info.returns) if i not in truth.aliases}
    sources |= {i: (alias[0],) for i, alias in truth.aliases.items() if alias}
    touched = {*truth.written, *(at for i in truth.aliases for at in info.returns[i].sources)}
    touched |= {alias[0] for alias in truth.aliases.values() if alias}

    arguments = list(schema.arguments)
    for at in sorted(touched):
        argument = arguments[at]
        writes = truth.written.get(at, argument.is_mutable)
        letter = None
        if writes or any(at in each for each in sources.values()):
            letter = min(argument.aliases - {"*"}, default=None) or next(unused)
        arguments[at] = _marked(argument, letter, writes)

    returns = list(schema.returns)
    for i, result in enumerate(returns):
        if i not in truth.aliases and not touched & set(sources[i]):
            continue
        source = arguments[sources[i][0]] if i in sources else None
        alias = truth.aliases.get(i)
        is_itself = alias[1] if alias else result.is_mutable
        letter = None if source is None else min(source.aliases, default=None)
        returns[i] = _marked(result, letter, is_itself and source is not None and source.is_mutable)
    parts = tuple(arguments), tuple(returns), schema.is_vararg, schema.is_varret
    return Schema(schema.name, schema.overload, *parts)


def _marked(part: Argument, letter: str | None, writes: bool) -> Argument:
    paths = _tensor_paths(part.type, ()) if letter else []
    return part._with_marks(tuple(Mark(path, (str(letter),), writes, ()) for path in paths))


def _tensor_paths(type: Type, path: tuple[int, ...]) -> list[tuple[int, ...]]:
    if type.kind == "Tensor":
        return [path]
    return [p for i, part in enumerate(type.elements) for p in _tensor_paths(part, (*path, i))]
