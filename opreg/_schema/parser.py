"""The grammar of a schema, by recursive descent.

schema   = [word "::"] word ["." word] "(" arguments ")" "->" returns
argument = "*" | "..." | type word ["=" default]
returns  = "None" | return | "(" [return {"," return}] ")"
return   = "..." | type [word]
type     = atom [mark] {"?" | "[" [size] "]" [mark]}
atom     = word {"." word} | "(" types ")" | "Dict" "(" type "," type ")"
mark     = "!" | "(" set ["!"] ["->" set] ")"
set      = (word | "*") {"|" (word | "*")}
"""

from __future__ import annotations

from typing import Final

from opreg._schema.defaults import fits, suggest_default
from opreg._schema.lexer import END, Lexer, shorten
from opreg._schema.literals import MAX_DEPTH, TOO_DEEP, read_literal
from opreg._schema.model import NO_DEFAULT, Argument, Mark, Schema, Type
from opreg._schema.typenames import BASE_TYPES, is_misspelt_base, suggest_type

_MAX_LIST_SIZE: Final = 1024  # One number as a default fills the whole list.
_DICT_KEYS: Final = ("str", "int", "SymInt", "float", "bool", "complex", "Device", "Tensor", "Any")
_CONTINUES_A_TYPE: Final = frozenset(["(", "!", "?", "[", ".", "::"])

_Marks = tuple[Mark, ...]
# A type, its marks, and how many levels of nesting it has.
_Parsed = tuple[Type, _Marks, int]


def parse_schema(text: str) -> Schema:
    """Parses text such as `"mylib::foo(Tensor(a!) x, int n=1) -> ()"` into a frozen `Schema`.

    Raises `SchemaError`, which underlines the place.
    """
    return _Parser(text).schema(None)


def parse_in_namespace(text: str, namespace: str) -> Schema:
    """Parses a schema for a `Library`: the text may leave the namespace out, but not change it."""
    return _Parser(text).schema(namespace)


def _inside(marks: _Marks, index: int) -> _Marks:
    """The marks of a type, once that type is element `index` of another."""
    return marks and tuple(Mark((index, *mark.path), *mark[1:]) for mark in marks)


class _Parser(Lexer):
    __slots__ = ()

    def schema(self, namespace: str | None) -> Schema:
        name = self.op_name(namespace)
        overload = self.word("the name of an overload") if self.accept(".") else ""
        if not self.accept("("):
            raise self.unexpected("'('", "A schema reads `namespace::name(Tensor x) -> Tensor`.")
        arguments, is_vararg = self.arguments()
        if not self.accept("->"):
            extra = self.tokens[self.at] in (")", "]")
            cure = "Write `-> Tensor`, or `-> ()` for an op that returns nothing."
            raise self.unexpected("'->'", "The brackets are unbalanced." if extra else cure)
        returns, is_varret = self.returns()
        if (token := self.tokens[self.at]) != END:
            cure = {
                ",": "Put several returns in brackets: `-> (Tensor, Tensor)`.",
                ")": "The brackets are unbalanced.",
                "]": "The brackets are unbalanced.",
            }.get(token, "Remove it.")
            raise self.error("text after the end", self.at, len(self.tokens), cure)
        return Schema(name, overload, arguments, returns, is_vararg, is_varret)

    def op_name(self, namespace: str | None) -> str:
        first = self.word("a name such as `mylib::foo`")
        if self.accept("::"):
            if namespace is not None and first != namespace:
                problem = f"the namespace is `{shorten(first)}`, but the Library's is `{namespace}`"
                raise self.error(problem, 0, 1, f"Leave it out, or write `{namespace}::`.")
            return f"{first}::{self.word('the name of the op')}"
        if self.tokens[self.at] == ":":
            raise self.unexpected("'::'")
        if namespace is None:
            cure = f"Write `mylib::{shorten(first)}`, with the name of your library."
            raise self.error("the op has no namespace", 0, 1, cure)
        return f"{namespace}::{first}"

    def arguments(self) -> tuple[tuple[Argument, ...], bool]:
        arguments: dict[str, Argument] = {}
        kwarg_only = False
        if self.accept(")"):
            return (), False
        while True:
            token = self.tokens[self.at]
            if token == "...":
                self.at += 1
                self.close(")", "')' after '...', which comes last")
                return tuple(arguments.values()), True
            if token != "*":
                argument = self.argument(kwarg_only, arguments)
                arguments[argument.name] = argument
            elif kwarg_only:
                cure = "Remove it: all arguments after the first `*` are keyword-only."
                raise self.error("a second `*`", self.at, self.at + 1, cure)
            else:
                kwarg_only = True
                self.at += 1
            if not self.accept(","):
                self.close(")", "',' or ')'")
                return tuple(arguments.values()), False

    def argument(self, kwarg_only: bool, earlier: dict[str, Argument]) -> Argument:
        type, marks, _ = self.marked_type(0)
        name = self.word("the name of the argument")
        if name in earlier:
            problem = f"the argument name `{shorten(name)}` is repeated"
            raise self.error(problem, self.at - 1, self.at, "Rename one of the two.")
        if (token := self.tokens[self.at]) in ("?", "!", "["):
            cure = "It belongs to the type, as in `Tensor? x`, `Tensor! x` or `int[] x`."
            raise self.error(f"`{token}` cannot follow the name", self.at, self.at + 1, cure)
        literal: object = NO_DEFAULT
        if self.accept("="):
            first = self.at
            literal = read_literal(self)
            if not fits(literal, type):
                problem = f"the default of `{shorten(name)}` does not fit `{shorten(str(type))}`"
                raise self.error(problem, first, self.at, suggest_default(literal, type))
        return Argument(name, type, marks, literal, kwarg_only)

    def returns(self) -> tuple[tuple[Argument, ...], bool]:
        if self.accept("None"):
            return (), False
        if not self.accept("("):
            return ((), True) if self.accept("...") else ((self.one_return(),), False)
        if self.accept(")"):
            return (), False
        returns: list[Argument] = []
        while not self.accept("..."):
            returns.append(self.one_return())
            if not self.accept(","):
                self.close(")", "',' or ')'")
                return tuple(returns), False
        self.close(")", "')' after '...', which comes last")
        return tuple(returns), True

    def one_return(self) -> Argument:
        type, marks, _ = self.marked_type(0)
        named = self.tokens[self.at].isidentifier()
        return Argument(self.word("the name of the return") if named else "", type, marks)

    def marked_type(self, depth: int) -> _Parsed:
        """Takes a type that lies inside `depth` tuples and dicts."""
        base = BASE_TYPES.get(self.tokens[self.at])
        if base is not None and self.tokens[self.at + 1] not in _CONTINUES_A_TYPE:
            self.at += 1
            return base, (), 0
        type, marks, levels = self.atom(depth)
        marks += self.mark()
        while True:
            first = self.at
            if self.accept("?"):
                if (token := self.tokens[self.at]) in ("?", "!", "("):
                    cure = "Remove it." if token == "?" else "Mark first, as in `Tensor(a!)?`."
                    raise self.error(f"`{token}` cannot follow `?`", self.at, self.at + 1, cure)
                type, marks = Type("Optional", (type,)), _inside(marks, 0)
            elif self.accept("["):
                levels += 1
                if depth + levels > MAX_DEPTH:
                    raise self.error(TOO_DEEP, first, self.at)
                type = Type("List", (type,), self.list_size())
                marks = _inside(marks, 0) + self.mark()
            else:
                return type, marks, levels

    def list_size(self) -> int | None:
        token = self.tokens[self.at]
        size = None
        if token.isdigit() and token.isascii():
            if len(token) > 9 or (size := int(token)) > _MAX_LIST_SIZE:
                problem = f"a list's fixed size may be at most {_MAX_LIST_SIZE}"
                raise self.error(problem, self.at, self.at + 1, "Write `[]`.")
            self.at += 1
        self.close("]")
        return size

    def atom(self, depth: int) -> _Parsed:
        first = self.at
        if self.accept("("):
            return self.container("Tuple", depth + 1)
        name = self.word("a type")
        if name == "Dict" and self.accept("("):
            parsed = self.container("Dict", depth + 1)
            elements = parsed[0].elements
            if len(elements) != 2 or elements[0].kind not in _DICT_KEYS:
                problem = "a Dict takes a plain key type and a value type"
                raise self.error(problem, first, self.at, "Write `Dict(str, T)`.")
            return parsed
        while (separator := self.tokens[self.at]) in (".", "::"):
            self.at += 1
            name += separator + self.word("the rest of a class name")
        if name in BASE_TYPES:
            return BASE_TYPES[name], (), 0
        if "." in name and "::" not in name and not is_misspelt_base(name):
            return Type("Class", class_name=name), (), 0
        raise self.error(f"unknown type `{shorten(name)}`", first, self.at, suggest_type(name))

    def container(self, kind: str, depth: int) -> _Parsed:
        """Takes the element types that follow an opening bracket."""
        if depth > MAX_DEPTH:
            raise self.error(TOO_DEEP, self.at - 1, self.at)
        parts = [self.marked_type(depth)]
        while self.accept(","):
            parts.append(self.marked_type(depth))
        self.close(")", "',' or ')'")
        types, marks, levels = zip(*parts, strict=True)
        moved = tuple(mark for index, own in enumerate(marks) for mark in _inside(own, index))
        return Type(kind, types), moved, max(levels) + 1

    def mark(self) -> _Marks:
        if self.accept("!"):
            return (Mark((), (), True, ()),)
        if not self.accept("("):
            return ()
        before = self.alias_set()
        writes = self.accept("!")
        after = self.alias_set() if self.accept("->") else ()
        self.close(")")
        return (Mark((), before, writes, after),)

    def alias_set(self) -> tuple[str, ...]:
        names: set[str] = set()
        while not names or self.accept("|"):
            names.add("*" if self.accept("*") else self.word("an alias letter, as in `Tensor(a!)`"))
        return tuple(sorted(names))
