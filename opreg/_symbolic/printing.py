"""Terms as Python source, in an order that does not depend on when their parts were made."""

from __future__ import annotations

from typing import TypeAlias

from .integers import sub
from .nodes import Node, Symbol, Term, walk
from .operators import integer_gap

_Text: TypeAlias = tuple[str, int]  # with how tightly it binds
_OR, _AND, _NOT, _COMPARE, _BITS, _SUM, _PRODUCT, _SIGN, _POWER, _ATOM = range(10)
_INFIX = {
    "or": ("or", _OR),
    "and": ("and", _AND),
    "eq": ("==", _COMPARE),
    "lt": ("<", _COMPARE),
    "le": ("<=", _COMPARE),
    "identical": ("is", _COMPARE),
    "bitand": ("&", _BITS),
    "bitor": ("|", _BITS),
    "bitxor": ("^", _BITS),
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "mul": ("*", _PRODUCT),
    "truediv": ("/", _PRODUCT),
    "floordiv": ("//", _PRODUCT),
    "mod": ("%", _PRODUCT),
    "pow": ("**", _POWER),
}
_MAX_LENGTH = 1000  # shared parts can make the full text exponentially long


def show(term: Term) -> str:
    if not isinstance(term, Node):
        return repr(term)
    texts: dict[Node, _Text] = {}
    for node in walk(term, texts):
        text, level = _node(node, texts)
        texts[node] = (text, level) if len(text) <= _MAX_LENGTH else (f"({text[:60]}...)", _ATOM)
    return texts[term][0]


def _operand(term: Term, texts: dict[Node, _Text], level: int) -> str:
    if not isinstance(term, Node):
        text, own = repr(term), _SIGN if repr(term)[0] == "-" else _ATOM
    else:
        text, own = texts[term] if term in texts else _node(term, texts)
    return text if own >= level else f"({text})"


def _node(node: Node, texts: dict[Node, _Text]) -> _Text:
    if isinstance(node, Symbol):
        return node.name, _ATOM
    if node.op == "poly":
        return _polynomial(node, texts)
    if node.op == "not":
        if node.args[0].op == "eq":
            a, b = node.args[0].args
            return _infix("!=", _COMPARE, a, b, texts)
        return f"not {_operand(node.args[0], texts, _ATOM)}", _NOT
    if node.op == "neg":
        return f"-{_operand(node.args[0], texts, _POWER)}", _SIGN
    if node.op not in _INFIX:
        name = "round" if node.op == "round_to" else node.op
        return f"{name}({', '.join(_operand(arg, texts, _OR) for arg in node.args)})", _ATOM
    sign, level = _INFIX[node.op]
    a, b = node.args
    if sign in ("<", "<=") and not isinstance(a, Node):
        sign, a, b = sign.replace("<", ">"), b, a
    elif sign == "<=" and integer_gap(node) is not None and a.terms.get(()) == 1:
        sign, a = "<", sub(a, 1)
    return _infix(sign, level, a, b, texts)


def _infix(sign: str, level: int, a: Term, b: Term, texts: dict[Node, _Text]) -> _Text:
    chains = level in (_OR, _AND, _SUM, _PRODUCT)
    left, right = _operand(a, texts, level + (not chains)), _operand(b, texts, level + 1)
    if sign in ("==", "!=") and isinstance(a, Node) and isinstance(b, Node):
        left, right = sorted((left, right))
    return f"{left} {sign} {right}", level


def _polynomial(node: Node, texts: dict[Node, _Text]) -> _Text:
    parts = []
    for monomial, factor in node.terms.items():
        alone = len(monomial) == 1 and abs(factor) == 1 and max(node.terms.values()) > 0
        names = sorted(
            _operand(atom, texts, _PRODUCT if alone else _ATOM)
            + (f"**{monomial.count(atom)}" if monomial.count(atom) > 1 else "")
            for atom in set(monomial)
        )
        number = [str(abs(factor))] if abs(factor) != 1 or not names else []
        parts.append((factor < 0, -len(monomial), names, "*".join(number + names)))
    parts.sort()
    text = "".join(f" {'-' if negative else '+'} {part}" for negative, _, _, part in parts)
    return ("-" if parts[0][0] else "") + text[3:], _SUM if len(parts) > 1 else _PRODUCT
