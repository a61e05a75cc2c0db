"""The symbolic numbers that user code meets. They behave as Python's int, float and bool."""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from opreg._context import context

from .._errors import CallError
from .callers import (
    asks_class_for_user,
    is_traced_code,
    is_users,
    tests_identity,
    use_of_text,
)
from .context import batch_of, current_facts, decide
from .nodes import Node, Term, kind_of
from .operators import as_condition, as_number, build
from .printing import show
from .programs import Step, example_of, from_steps, to_steps

UfuncHandler: TypeAlias = Callable[[np.ufunc, str, tuple[Any, ...], dict[str, Any]], Any]
_Rule: TypeAlias = Callable[[Term, Term], Any]


def _decide_and_call(
    ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if any(isinstance(out, Sym) for out in kwargs.get("out", ())):
        return NotImplemented
    options = {name: _decided(value) for name, value in kwargs.items()}
    return getattr(ufunc, method)(*map(_decided, inputs), **options)


_ufunc_handler: UfuncHandler = _decide_and_call


def set_ufunc_handler(handler: UfuncHandler | None) -> UfuncHandler:
    """Sets what a ufunc does with a Sym (None: decide it), and returns the handler before."""
    global _ufunc_handler
    previous, _ufunc_handler = _ufunc_handler, handler or _decide_and_call
    return previous


def _decided(value: Any) -> Any:
    return decide(value.node) if isinstance(value, Sym) else value


def wrap(term: Term) -> Any:
    """The number or the one Sym for a term."""
    if not isinstance(term, Node):
        return term
    if term.wrapper is None:
        sym = object.__new__(_CLASSES[term.kind])
        object.__setattr__(sym, "node", term)
        term.wrapper = sym
    return term.wrapper


def unwrap(value: Any) -> Term:
    """The term for a Sym, or for a number of Python or NumPy."""
    if isinstance(value, Sym):
        return value.node
    if type(value) in (int, bool, float):
        return value
    if isinstance(value, np.bool_):
        return bool(value)
    return float(value) if isinstance(value, (float, np.floating)) else operator.index(value)


def apply(op: str, *terms: Term) -> Any:
    return wrap(current_facts().simplify(build(op, *terms)))


def _power(base: Term, exponent: Term) -> Any:
    # Python's result is an int or a float according to the exponent's sign.
    if "float" not in (kind_of(base), kind_of(exponent)) and decide(build("lt", exponent, 0)):
        base = build("float", base)
    return apply("pow", base, exponent)


def _bitwise(op: str) -> _Rule:
    def rule(a: Term, b: Term) -> Any:
        if "float" in (kind_of(a), kind_of(b)):
            return NotImplemented
        if op == "bitand" and type(b) is int and b >= 0 and b & (b + 1) == 0:
            return apply("mod", a, b + 1)
        return apply(op, a, b)

    return rule


def _shift(op: str) -> _Rule:
    def rule(a: Term, count: Term) -> Any:
        if "float" in (kind_of(a), kind_of(count)):
            return NotImplemented
        if decide(build("lt", count, 0)):
            raise ValueError("negative shift count")
        return apply(op, a, build("pow", 2, count))

    return rule


def _plain(op: str) -> _Rule:
    return lambda a, b: apply(op, a, b)


_COMPARISONS: dict[np.ufunc, _Rule] = {
    np.equal: _plain("eq"),
    np.not_equal: lambda a, b: apply("not", build("eq", a, b)),
    np.less: _plain("lt"),
    np.less_equal: _plain("le"),
    np.greater: lambda a, b: apply("lt", b, a),
    np.greater_equal: lambda a, b: apply("le", b, a),
}


def _method(
    rule: _Rule, ufunc: np.ufunc, python: Callable[[Any, Any], Any], reflected: bool = False
) -> Callable[[Sym, Any], Any]:
    def method(self: Sym, other: Any) -> Any:
        if type(other) is int or isinstance(other, Sym):
            # Shape code asks the same few questions at every op.
            term: Term = other.node if isinstance(other, Sym) else other
            results, key = current_facts().results, (method, self.node, term)
            if (result := results.get(key)) is None:
                result = rule(term, self.node) if reflected else rule(self.node, term)
                results[key] = result
            return result
        if isinstance(other, np.generic):
            # A NumPy scalar has a dtype, which the result must keep.
            return ufunc(other, self) if reflected else ufunc(self, other)
        if isinstance(other, (int, float)):
            term = unwrap(other)
        elif isinstance(other, complex) or hasattr(type(other), "as_integer_ratio"):
            # Complex numbers, fractions and decimals have no symbolic form.
            value = decide(self.node)
            return python(other, value) if reflected else python(value, other)
        else:
            return NotImplemented
        return rule(term, self.node) if reflected else rule(self.node, term)

    return method


def _methods(
    rule: _Rule, ufunc: np.ufunc, python: Callable[[Any, Any], Any]
) -> tuple[Callable[[Sym, Any], Any], Callable[[Sym, Any], Any]]:
    return _method(rule, ufunc, python), _method(rule, ufunc, python, reflected=True)


def _comparison(ufunc: np.ufunc, python: Callable[[Any, Any], Any]) -> Any:
    method = _method(_COMPARISONS[ufunc], ufunc, python)

    def compare(self: Sym, other: Any) -> Any:
        result = method(self, other)
        if type(result) is not SymBool or context.get().user_scope is None:
            return result
        frame = sys._getframe(1)
        return bool(result) if is_users(frame) and tests_identity(frame) else result

    return compare


def _is_integer(value: Any) -> bool:
    if isinstance(value, (np.generic, np.ndarray)):
        return value.ndim == 0 and value.dtype.kind in "iu"
    return isinstance(value, SymInt)


def _restore(steps: list[Step]) -> Any:
    return wrap(from_steps(steps))


def _is_traced(node: Node) -> bool:
    """Whether it stands for a number that the untraced function would have."""
    return context.get().shape_env is not None or batch_of(node, None) is not None


def _text(node: Node, frame: FrameType) -> str:
    """In traced code it is that of the number, which it pins."""
    if not (_is_traced(node) and is_traced_code(frame)):
        return show(node)
    if example_of(current_facts().simplify(node)) is None and use_of_text(frame) != "kept":
        return show(node)
    return repr(decide(node))


class Sym:
    """A number that is not known until a graph runs.

    Arithmetic and comparison stay symbolic. Whatever needs the Python value (`bool`, `int`,
    `float`, `hash`, text) *decides* it: it takes the example and records a guard.
    """

    __slots__ = ("node",)
    node: Node

    def __new__(cls, *args: object) -> Sym:
        raise CallError(
            f"A {cls.__name__} cannot be made directly. Take a size of an abstract tensor, "
            "or call opreg.dynamic_size."
        )

    __add__, __radd__ = _methods(_plain("add"), np.add, operator.add)
    __sub__, __rsub__ = _methods(_plain("sub"), np.subtract, operator.sub)
    __mul__, __rmul__ = _methods(_plain("mul"), np.multiply, operator.mul)
    __truediv__, __rtruediv__ = _methods(_plain("truediv"), np.true_divide, operator.truediv)
    __floordiv__, __rfloordiv__ = _methods(_plain("floordiv"), np.floor_divide, operator.floordiv)
    __mod__, __rmod__ = _methods(_plain("mod"), np.remainder, operator.mod)
    __divmod__, __rdivmod__ = _methods(
        lambda a, b: (apply("floordiv", a, b), apply("mod", a, b)), np.divmod, divmod
    )
    __pow__, __rpow__ = _methods(_power, np.power, operator.pow)
    __and__, __rand__ = _methods(_bitwise("bitand"), np.bitwise_and, operator.and_)
    __or__, __ror__ = _methods(_bitwise("bitor"), np.bitwise_or, operator.or_)
    __xor__, __rxor__ = _methods(_bitwise("bitxor"), np.bitwise_xor, operator.xor)
    __lshift__, __rlshift__ = _methods(_shift("mul"), np.left_shift, operator.lshift)
    __rshift__, __rrshift__ = _methods(_shift("floordiv"), np.right_shift, operator.rshift)
    __eq__ = _comparison(np.equal, operator.eq)
    __ne__ = _comparison(np.not_equal, operator.ne)
    __lt__ = _comparison(np.less, operator.lt)
    __le__ = _comparison(np.less_equal, operator.le)
    __gt__ = _comparison(np.greater, operator.gt)
    __ge__ = _comparison(np.greater_equal, operator.ge)

    def __neg__(self) -> Any:
        return apply("neg", self.node)

    def __pos__(self) -> Any:
        return wrap(as_number(self.node))

    def __abs__(self) -> Any:
        return apply("abs", self.node)

    def __floor__(self) -> Any:
        return apply("floor", self.node)

    def __ceil__(self) -> Any:
        return apply("ceil", self.node)

    def __trunc__(self) -> Any:
        return apply("trunc", self.node)

    def __round__(self, ndigits: Any = None) -> Any:
        if ndigits is None:
            return apply("round", self.node)
        return apply("round_to", self.node, operator.index(ndigits))

    def __bool__(self) -> bool:
        return bool(decide(as_condition(self.node)))

    def __int__(self) -> int:
        return int(decide(build("trunc", self.node) if self.node.kind == "float" else self.node))

    def __float__(self) -> float:
        return float(decide(self.node))

    def __hash__(self) -> int:
        value = decide(self.node)
        for symbol in self.node.symbols:
            symbol.hashed = True
        return hash(value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(decide(self.node), dtype=dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        # Integers compare exactly whatever their dtype, so a branch on that can be a guard.
        compares = method == "__call__" and not kwargs and ufunc in _COMPARISONS
        if compares and all(map(_is_integer, inputs)):
            return _COMPARISONS[ufunc](*map(unwrap, inputs))
        return _ufunc_handler(ufunc, method, inputs, kwargs)

    def __format__(self, spec: str) -> str:
        return format(decide(self.node), spec) if spec else _text(self.node, sys._getframe(1))

    def __repr__(self) -> str:
        return _text(self.node, sys._getframe(1))

    if not TYPE_CHECKING:

        @property
        def __class__(self):
            if context.get().user_scope is None or not _is_traced(self.node):
                return type(self)
            is_asked = asks_class_for_user(sys._getframe(1))
            return NUMBER_TYPES[self.node.kind] if is_asked else type(self)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable")

    def __copy__(self) -> Sym:
        return self

    def __deepcopy__(self, memo: object) -> Sym:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (to_steps(self.node),)


class _Whole(Sym):
    __slots__ = ()

    def __index__(self) -> int:
        return int(self)

    def __invert__(self) -> Any:
        # Also for a condition: Python's ~True is -2, and a graph must agree. See `sym_not`.
        return apply("sub", -1, self.node)

    def bit_length(self) -> int:
        return int(self).bit_length()


class SymInt(_Whole):
    """A symbolic int, such as a size."""

    __slots__ = ()


class SymBool(_Whole):
    """A condition that is not known to be true or false."""

    __slots__ = ()


class SymFloat(Sym):
    """A symbolic float."""

    __slots__ = ()

    def is_integer(self) -> Any:
        return self % 1 == 0


# So that np.isscalar, and checks against these classes, take them for the numbers that they are.
numbers.Integral.register(_Whole)
numbers.Real.register(SymFloat)

_CLASSES: dict[str, type[Sym]] = {"int": SymInt, "bool": SymBool, "float": SymFloat}
NUMBER_TYPES: dict[str, type] = {"int": int, "bool": bool, "float": float}
Size: TypeAlias = int | SymInt
