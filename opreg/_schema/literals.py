"""Reads the text of a default: a number, a string, a name, or a list of those."""

from __future__ import annotations

import math
import re
from typing import Final

from opreg._schema.lexer import Lexer, shorten
from opreg._schema.model import NamedDefault

MAX_DEPTH: Final = 32
TOO_DEEP: Final = f"a schema may nest at most {MAX_DEPTH} levels deep"

_CONSTANTS: Final = {"None": None, "True": True, "False": False, "inf": math.inf, "nan": math.nan}
_CLOSERS: Final = {"[": "]", "(": ")"}
_UNESCAPED: Final = dict(zip("\\\"'abfnrtv\n", "\\\"'\a\b\f\n\r\t\v\n", strict=True))


def read_literal(lexer: Lexer, depth: int = 0) -> object:
    """Takes one default. A list comes back as a tuple."""
    token = lexer.tokens[lexer.at]
    if token in _CONSTANTS:
        lexer.at += 1
        return _CONSTANTS[token]
    if token in _CLOSERS:
        return _sequence(lexer, _CLOSERS[token], depth + 1)
    if token.startswith(("'", '"')):
        return _string(lexer)
    if token == "-" or _is_number(token):
        return _number(lexer)
    if token in ("\u2018", "\u2019", "\u201c", "\u201d"):
        raise lexer.unexpected("a default", "Write a string in straight quotes.")
    return NamedDefault(lexer.word("a default"))


def _sequence(lexer: Lexer, closer: str, depth: int) -> tuple[object, ...]:
    if depth > MAX_DEPTH:
        raise lexer.error(TOO_DEEP, lexer.at, lexer.at + 1)
    lexer.at += 1
    if lexer.accept(closer):
        return ()
    items = [read_literal(lexer, depth)]
    while lexer.accept(","):
        items.append(read_literal(lexer, depth))
    lexer.close(closer, f"',' or {closer!r}")
    return tuple(items)


def _string(lexer: Lexer) -> str:
    at = lexer.at
    quote, body = lexer.tokens[at][0], lexer.tokens[at][1:-1]
    backslashes = len(body) - len(body.rstrip("\\"))
    if not lexer.tokens[at][1:].endswith(quote) or backslashes % 2:
        raise lexer.error("this string never ends", at, at + 1, f"Close it with {quote}.")
    lexer.at += 1

    def unescape(match: re.Match[str]) -> str:
        code = match[1]
        if len(code) == 3:
            return chr(int(code, 8))
        if code not in _UNESCAPED:
            cure = r"Write `\\` for a backslash."
            raise lexer.error(f"unknown escape `{match[0]}` in a string", at, at + 1, cure)
        return _UNESCAPED[code]

    return re.sub(r"(?s)\\([0-7]{3}|.)", unescape, body) if "\\" in body else body


def _is_number(token: str) -> bool:
    return token.removeprefix(".")[:1].isdigit()


def _number(lexer: Lexer) -> complex:
    first = lexer.at
    value = _signed(lexer)
    sign = lexer.tokens[lexer.at]
    if sign in ("+", "-") and type(value) is not complex and lexer.tokens[lexer.at + 1][-1:] == "j":
        lexer.accept("+")
        value = complex(value.real, _signed(lexer).imag)
    if type(value) is complex and not (math.isfinite(value.real) and math.isfinite(value.imag)):
        raise lexer.error("a complex default must be finite", first, lexer.at)
    return value


def _signed(lexer: Lexer) -> complex:
    first = lexer.at
    negative = lexer.accept("-")
    token = lexer.tokens[lexer.at]
    if token != "inf" and not (_is_number(token) and token.isascii()):
        raise lexer.unexpected("a number")
    lexer.at += 1
    text = "-" * negative + token
    try:
        if token.endswith("j"):
            return complex(0, float(text[:-1]))
        if not (token.isdigit() or token.startswith(("0x", "0X"))):
            return float(text)
        value = int(text, 10 if token.isdigit() else 16)
    except ValueError:
        cure = "Write it like 1, -1, 0x2F, 1. or 1e-5, with no suffix."
        raise lexer.error(f"`{shorten(text)}` is not a number", first, lexer.at, cure) from None
    if not -(2**63) <= value < 2**63:
        raise lexer.error("an integer default must fit in 64 bits", first, lexer.at)
    return value
