"""The `axes` of a definition, such as "... [d], [d] -> ... [d]": its records and its parser."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, NamedTuple

from opreg._errors import SchemaError
from opreg._schema.lexer import END, Lexer
from opreg._schema.model import Argument, Schema

ELLIPSIS: Final = "..."
_EXAMPLE: Final = '"... [d], [d] -> ... [d]"'
_TYPOGRAPHY: Final = {"\u2026": ELLIPSIS, "\u22ef": ELLIPSIS, "\u2192": "->", "\u27f6": "->"}


class Term(NamedTuple):
    """The axes of one argument or result."""

    names: tuple[str, ...] | None  # None for `_`.
    is_sum: bool = False

    def place(self, name: str) -> int | None:
        """The axis that has this name, counted from the end if it follows `...`."""
        if self.names is None or name not in self.names:
            return None
        at = self.names.index(name)
        return at - len(self.names) if ELLIPSIS in self.names[:at] else at


class Axes(NamedTuple):
    arguments: tuple[Term, ...]  # One for each argument that holds tensors.
    results: tuple[Term, ...]  # One for each fresh result.
    # One for each output of the functional form, with None for one that holds no tensor.
    outputs: tuple[Term | None, ...]
    free: tuple[str, ...]  # The names outside brackets, `...` among them.

    def show(self, term: Term) -> str:
        names = [n if n in self.free else f"[{n}]" for n in term.names or ()]
        return " ".join(["+"] * term.is_sum + ["_"] * (term.names is None) + names)

    def __str__(self) -> str:
        sides = (", ".join(map(self.show, side)) for side in (self.arguments, self.results))
        return " -> ".join(sides).strip()


def parse_axes(text: str, schema: Schema) -> Axes:
    """Refuses axes that do not fit the schema, and underlines the place."""
    try:
        if not isinstance(text, str):
            raise SchemaError(f"`axes` is a str such as {_EXAMPLE}, not {type(text).__name__}")
        return _Parser(text, schema).parse()
    except SchemaError as error:
        raise SchemaError(f"{schema.full_name}: {error}") from None


class _Written(NamedTuple):
    """A term, with the tokens that it takes."""

    term: Term
    first: int
    stop: int


class _Parser:
    def __init__(self, text: str, schema: Schema) -> None:
        self.schema = schema
        self.lexer = Lexer(text, "the axes")
        self.lexer.tokens = [_TYPOGRAPHY.get(token, token) for token in self.lexer.tokens]
        self.is_whole: dict[str, bool] = {}
        self.first_at: dict[str, int] = {}

    def parse(self) -> Axes:
        lexer, schema = self.lexer, self.schema
        left = self._side(is_result=False)
        arrow = lexer.at
        if not lexer.accept("->"):
            raise self._unexpected("an axis, ',' or '->'")
        right = self._side(is_result=True)
        if lexer.tokens[lexer.at] != END:
            raise self._unexpected("an axis, ',' or the end")

        free = tuple(name for name, is_whole in self.is_whole.items() if not is_whole)
        self._check_schema(free, arrow)
        tensors = [a for a in schema.arguments if a.type.holds_tensor]
        outputs = [r for r in schema.returns if not r.is_mutable]
        fresh = [r for r in outputs if r.type.holds_tensor]
        left = self._counted(left, tensors, "tensor argument")
        right = self._counted(right, fresh, "fresh result")
        for name in free:
            if self.first_at[name] > arrow:
                cure = f"If the kernel decides its size, write [{name}]."
                raise self._at(self.first_at[name], f"no argument has the free axis {name}", cure)
        written = [(a, each) for a, each in zip(tensors, left, strict=True) if a.is_mutable]
        for argument, each in written:
            self._check_covers(each, free, f"the written argument {argument.name!r}", "")
        for each in right:
            cure = " If the result is a sum over that axis, start its term with +."
            self._check_covers(each, free, "this result", cure)

        results = iter(each.term for each in right)
        terms = [next(results) if r.type.holds_tensor else None for r in outputs]
        return Axes(
            tuple(each.term for each in left),
            tuple(each.term for each in right),
            (*terms, *(each.term for _, each in written)),
            free,
        )

    def _side(self, is_result: bool) -> list[_Written]:
        terms = [self._term(is_result)]
        while self.lexer.accept(","):
            terms.append(self._term(is_result))
        return terms

    def _term(self, is_result: bool) -> _Written:
        lexer = self.lexer
        first = lexer.at
        is_sum = lexer.accept("+")
        if is_sum and not is_result:
            raise self._at(first, "only a result can be a sum", "Leave the + out.")
        if lexer.accept("_"):
            if self._has_name() or lexer.tokens[lexer.at] == "[":
                raise self._lone_underscore(lexer.at - 1)
            return _Written(Term(None, is_sum), first, lexer.at)
        names: list[str] = []
        while True:
            if lexer.accept("["):
                self._name(names, is_whole=True)
                while self._has_name() or self._accept_inner_comma():
                    self._name(names, is_whole=True)
                lexer.close("]", "an axis or ']'")
            elif self._has_name():
                self._name(names, is_whole=False)
            else:
                return _Written(Term(tuple(names), is_sum), first, lexer.at)

    def _accept_inner_comma(self) -> bool:
        """In "[a, b]", and not in "[a, [b]", where a bracket was left open."""
        rest = (self.lexer.tokens[i] for i in range(self.lexer.at, len(self.lexer.tokens)))
        return next(t for t in rest if t in ("[", "]", "->", END)) == "]" and self.lexer.accept(",")

    def _has_name(self) -> bool:
        token = self.lexer.tokens[self.lexer.at]
        return token == ELLIPSIS or token.isidentifier()

    def _name(self, names: list[str], is_whole: bool) -> None:
        if not self._has_name():
            raise self._unexpected("an axis")
        at = self.lexer.at
        name = self.lexer.tokens[at]
        if name == "_":
            raise self._lone_underscore(at)
        if self.is_whole.setdefault(name, is_whole) != is_whole:
            problem = f"the axis {name} is in brackets in one place and not in another"
            raise self._at(at, problem, f"If the kernel needs it whole, write [{name}] in each.")
        if name == ELLIPSIS and name in names:
            raise self._at(at, "a term has at most one ...", "Name the other axes.")
        if not is_whole and name in names:
            cure = f"Give each its own name, or write [{name}] everywhere."
            raise self._at(at, f"the free axis {name} is twice in one term", cure)
        self.first_at.setdefault(name, at)
        names.append(name)
        self.lexer.at += 1

    def _check_schema(self, free: tuple[str, ...], arrow: int) -> None:
        if self.schema.is_vararg or self.schema.is_varret:
            problem = "a schema with ... has no fixed tensors to give terms to"
            raise self._at(arrow, problem, "Take a Tensor[], or leave `axes` out.")
        for result in self.schema.returns:
            if result.type.holds_tensor and result.aliases and not result.is_mutable:
                cure = "Return a new tensor, or leave `axes` out and give the op a Composite."
                raise self._at(arrow, f"the result {result} is a view, which has no term", cure)
            if free and not result.type.holds_tensor:
                problem = f"the result {result} is no tensor, so it lacks the free axis {free[0]}"
                cure = "Return a tensor, or put every axis in brackets."
                raise self._at(self.first_at[free[0]], problem, cure)

    def _counted(
        self, terms: list[_Written], wanted: Sequence[Argument], what: str
    ) -> list[_Written]:
        """A side with no text is one 0-d term, or no term if the schema wants none."""
        if not wanted and len(terms) == 1 and terms[0].first == terms[0].stop:
            return []
        if len(terms) == len(wanted):
            return terms
        listed = f" ({', '.join(a.name or str(a) for a in wanted)})" if wanted else ""
        problem = f"found {_count(len(terms), 'term')} for {_count(len(wanted), what)}{listed}"
        cure = "Commas part the terms, and spaces the axes of one."
        if what == "fresh result" and self.schema.is_mutable:
            cure += " A written argument has its term before the arrow only."
        first = terms[len(wanted) if len(terms) > len(wanted) else 0].first
        raise self.lexer.error(problem, first, max(terms[-1].stop, first + 1), cure)

    def _check_covers(self, each: _Written, free: tuple[str, ...], what: str, cure: str) -> None:
        for name in () if each.term.is_sum else free:
            if each.term.place(name) is None:
                cure = f"If the kernel needs that axis whole, write [{name}] everywhere.{cure}"
                stop = max(each.stop, each.first + 1)
                raise self.lexer.error(f"{what} lacks the free axis {name}", each.first, stop, cure)

    def _at(self, at: int, problem: str, cure: str) -> SchemaError:
        return self.lexer.error(problem, at, at + 1, cure)

    def _lone_underscore(self, at: int) -> SchemaError:
        return self._at(at, "_ is a whole term, and no axis", "Give this axis a name.")

    def _unexpected(self, wanted: str) -> SchemaError:
        token = self.lexer.tokens[self.lexer.at]
        cure = f"Axes are written as in {_EXAMPLE}."
        if token[:1].isdigit():
            cure = "An axis has a name, such as [d], and no fixed size."
        return self.lexer.unexpected(wanted, cure)


def _count(n: int, noun: str) -> str:
    return f"{n} {noun}{'s' * (n != 1)}"
