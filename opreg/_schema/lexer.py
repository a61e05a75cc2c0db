"""Cuts schema text into tokens, and points at them when something is wrong."""

from __future__ import annotations

import re
from typing import Final

from opreg._errors import SchemaError

MAX_BYTES: Final = 64 * 1024
END: Final = ""
_CONTEXT: Final = 60  # Characters that an error shows on each side of the place.

# `\s` has every Unicode space and line end, but not the BOM and the other characters of no width
# that come along when text is pasted.
_BLANK: Final = r"\s\ufeff\u00ad\u180e\u200b-\u200f\u2060"
# A word or number takes all the letters that follow it, so that `1f` is one bad token.
_TOKEN: Final = re.compile(
    r"[^\W\d]\w*|[(),]|->|::|\.\.\."
    r"|0[xX]\w*|\.?\d(?:[eE][+-]|[\w.])*"
    r"""|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?"""
    rf"|[^{_BLANK}]",
    re.DOTALL,
)


class Lexer:
    """A cursor over the tokens of one schema. The last token is `END`.

    A token is its own text. Its position is found from its index, and only for an error.
    """

    __slots__ = ("at", "text", "tokens", "what")

    def __init__(self, text: str, what: str = "the schema") -> None:
        if not isinstance(text, str):
            raise SchemaError(
                'a schema is a str such as "mylib::foo(Tensor x) -> Tensor", '
                f"not {type(text).__name__}"
            )
        if len(text) > MAX_BYTES or len(text.encode(errors="replace")) > MAX_BYTES:
            raise SchemaError(f"a schema may take at most 64 KiB: {text[:40]!r}... is longer")
        self.text, self.what = text, what
        self.tokens: list[str] = _TOKEN.findall(text)
        self.tokens.append(END)
        self.at = 0

    def accept(self, token: str) -> bool:
        """Steps over the next token if it is `token`."""
        if self.tokens[self.at] == token:
            self.at += 1
            return True
        return False

    def word(self, wanted: str) -> str:
        """Takes an identifier."""
        token = self.tokens[self.at]
        if not (token.isidentifier() and token.isascii()):
            raise self.unexpected(wanted)
        self.at += 1
        return token

    def close(self, bracket: str, wanted: str = "") -> None:
        """Takes a closing bracket."""
        if not self.accept(bracket):
            unclosed = self.tokens[self.at] in (END, "->", ")", "]")
            cure = f"The brackets are unbalanced: close with {bracket!r}." if unclosed else ""
            raise self.unexpected(wanted or repr(bracket), cure)

    def unexpected(self, wanted: str, cure: str = "") -> SchemaError:
        """The error for a next token that is not the wanted one."""
        token = self.tokens[self.at]
        found = "the end" if token == END else repr(shorten(token))
        if not token.isascii() and not cure:
            cure = "Outside a string, a schema is plain ASCII."
        return self.error(f"expected {wanted}, found {found}", self.at, self.at + 1, cure)

    def error(self, problem: str, first: int, stop: int, cure: str = "") -> SchemaError:
        """An error that underlines the tokens from `first` up to `stop`."""
        spans = [match.span() for match in _TOKEN.finditer(self.text)]
        end = spans[-1][1] if spans else 0
        spans.append((end, end))
        place = spans[first][0], spans[stop - 1][1]
        return SchemaError(_report(self.text, self.what, *place, problem, cure))


def shorten(text: str) -> str:
    """Text cut to a length that suits a message."""
    return text if len(text) <= _CONTEXT else text[:_CONTEXT] + "..."


def _report(text: str, what: str, start: int, end: int, problem: str, cure: str) -> str:
    # The added character keeps a last, empty line.
    *earlier, before = (text[:start] + "^").splitlines()
    before = before[:-1]
    rest = (text[start:].splitlines() or [""])[0]
    place, after = shorten(rest[: end - start]), shorten(rest[end - start :])
    line = f"line {len(earlier) + 1}, " if earlier or len(text.splitlines()) > 1 else ""
    heading = f"{problem} ({line}column {len(before) + 1} of {what})"
    if len(before) > _CONTEXT:
        before = "..." + before[-_CONTEXT:]
    # Tabs and characters of no width would push the text out of line with the carets.
    shown = "".join(c if c.isprintable() else " " for c in before + place + after).rstrip()
    carets = " " * len(before) + "^" * max(len(place), 1)
    return "\n".join(filter(None, [heading, f"  {shown}", f"  {carets}", cure]))
