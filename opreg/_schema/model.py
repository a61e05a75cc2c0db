"""Frozen records of a schema. Each prints back to text that parses to an equal record."""

from __future__ import annotations

from typing import Any, Final, NamedTuple, NoReturn, Self

NO_DEFAULT: Final = ...
_NO_ALIASES: Final[frozenset[str]] = frozenset()
_ESCAPES: Final = str.maketrans(
    {"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
    | {"\a": r"\a", "\b": r"\b", "\f": r"\f", "\v": r"\v", "\0": r"\000"}
)


class NamedDefault(str):
    """A default that is written as a bare name, such as `Mean` or `long`."""

    __slots__ = ()


class Mark(NamedTuple):
    """One alias annotation, such as `(a!)` or `(a -> *)`."""

    path: tuple[int, ...]  # The indices into `Type.elements` that lead to the marked part.
    before: tuple[str, ...]
    writes: bool
    after: tuple[str, ...]

    def __str__(self) -> str:
        bang = "!" if self.writes else ""
        if not self.before:
            return bang
        after = f" -> {'|'.join(self.after)}" if self.after else ""
        return f"({'|'.join(self.before)}{bang}{after})"


class _Record:
    """Frozen, and equal where the text is: unlike `==`, that keeps 1, 1.0 and True apart.

    Fields go straight into `__dict__`. A frozen dataclass takes three times as long to fill,
    and every built-in op is parsed at import.
    """

    def _key(self) -> object:
        return str(self)

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return self is other or self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"cannot set {name!r}: this {type(self).__name__} is frozen")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"cannot delete {name!r}: this {type(self).__name__} is frozen")

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Type(_Record):
    """The type of an argument or a return, without its alias marks.

    `kind` is a base name such as "Tensor", or "Optional", "List", "Tuple", "Dict" or "Class".
    """

    kind: str
    elements: tuple[Type, ...]
    size: int | None
    class_name: str
    holds_tensor: bool

    def __init__(
        self,
        kind: str,
        elements: tuple[Type, ...] = (),
        size: int | None = None,
        class_name: str = "",
    ) -> None:
        fields = self.__dict__
        fields["kind"] = kind
        fields["elements"] = elements
        fields["size"] = size
        fields["class_name"] = class_name
        fields["holds_tensor"] = kind == "Tensor" or any(e.holds_tensor for e in elements)

    def __str__(self) -> str:
        return _format_type(self, {}, ())


class Argument(_Record):
    """An argument or a return. An unnamed return has the name ""."""

    name: str
    type: Type
    has_default: bool
    kwarg_only: bool
    is_mutable: bool
    aliases: frozenset[str]
    _marks: tuple[Mark, ...]
    _literal: object  # The default as written, with tuples for lists.

    def __init__(
        self,
        name: str,
        type: Type,
        marks: tuple[Mark, ...] = (),
        literal: object = NO_DEFAULT,
        kwarg_only: bool = False,
    ) -> None:
        fields = self.__dict__
        fields["name"] = name
        fields["type"] = type
        fields["has_default"] = literal is not NO_DEFAULT
        fields["kwarg_only"] = kwarg_only
        fields["is_mutable"] = bool(marks) and any(mark.writes for mark in marks)
        fields["aliases"] = _letters(marks) if marks else _NO_ALIASES
        fields["_marks"] = marks
        fields["_literal"] = literal

    @property
    def default(self) -> Any:
        """The default, or None if there is none. A `float` has a float, and a list is a new one."""
        return _thaw(self._literal, self.type) if self.has_default else None

    def _with_marks(self, marks: tuple[Mark, ...]) -> Argument:
        return Argument(self.name, self.type, marks, self._literal, self.kwarg_only)

    def _key(self) -> object:
        return str(self), self.kwarg_only

    def __str__(self) -> str:
        text = _format_type(self.type, {mark.path: mark for mark in self._marks}, ())
        if self.name:
            text += f" {self.name}"
        if self.has_default:
            text += f"={format_literal(self._literal, self.type)}"
        return text


class Schema(_Record):
    """An op's name, arguments and returns, with what it writes and aliases."""

    name: str
    overload: str
    full_name: str
    arguments: tuple[Argument, ...]
    returns: tuple[Argument, ...]
    is_vararg: bool
    is_varret: bool
    is_mutable: bool

    def __init__(
        self,
        name: str,
        overload: str,
        arguments: tuple[Argument, ...],
        returns: tuple[Argument, ...],
        is_vararg: bool = False,
        is_varret: bool = False,
    ) -> None:
        fields = self.__dict__
        fields["name"] = name
        fields["overload"] = overload
        fields["full_name"] = f"{name}.{overload}" if overload else name
        fields["arguments"] = arguments
        fields["returns"] = returns
        fields["is_vararg"] = is_vararg
        fields["is_varret"] = is_varret
        fields["is_mutable"] = True in [argument.is_mutable for argument in arguments]

    def __str__(self) -> str:
        arguments = [str(a) for a in self.arguments if not a.kwarg_only]
        if keywords := [str(a) for a in self.arguments if a.kwarg_only]:
            arguments += ["*", *keywords]
        arguments += ["..."] * self.is_vararg
        returns = [str(r) for r in self.returns] + ["..."] * self.is_varret
        # A lone tuple keeps its outer brackets, or it would read as several returns.
        bare = len(returns) == 1 and not returns[0].startswith("(")
        result = returns[0] if bare else f"({', '.join(returns)})"
        return f"{self.full_name}({', '.join(arguments)}) -> {result}"


def without_optional(type: Type) -> Type:
    """`T` for `T?`, and any other type as it is."""
    return type.elements[0] if type.kind == "Optional" else type


def item_type(type: Type, index: int) -> Type:
    """The type of one item of a list or tuple default. The items of an `Any` are `Any`."""
    type = without_optional(type)
    if not type.elements:
        return type
    return type.elements[index if type.kind == "Tuple" else 0]


def format_literal(value: object, type: Type) -> str:
    """A default as schema text."""
    if isinstance(value, tuple):
        items = ", ".join(format_literal(v, item_type(type, i)) for i, v in enumerate(value))
        return f"({items})" if without_optional(type).kind == "Tuple" else f"[{items}]"
    if isinstance(value, NamedDefault):
        return str(value)
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    if isinstance(value, complex):
        return f"{value.real!r}{value.imag:+}j" if value.real else f"{value.imag!r}j"
    return repr(value)


def _letters(marks: tuple[Mark, ...]) -> frozenset[str]:
    return frozenset(letter for mark in marks for letter in mark.before + mark.after)


def _thaw(value: Any, type: Type) -> object:
    type = without_optional(type)
    if isinstance(value, tuple):
        items = [_thaw(v, item_type(type, i)) for i, v in enumerate(value)]
        return tuple(items) if type.kind == "Tuple" else items
    if value is not None and type.size is not None:
        return [_thaw(value, type.elements[0])] * type.size
    if value is not None and type.kind in ("float", "complex"):
        return float(value) if type.kind == "float" else complex(value)
    return value


def _format_type(type: Type, marks: dict[tuple[int, ...], Mark], path: tuple[int, ...]) -> str:
    inner = ", ".join(_format_type(e, marks, (*path, i)) for i, e in enumerate(type.elements))
    match type.kind:
        case "Optional":
            text = f"{inner}?"
        case "List":
            text = f"{inner}[{'' if type.size is None else type.size}]"
        case "Tuple":
            text = f"({inner})"
        case "Dict":
            text = f"Dict({inner})"
        case _:
            text = type.class_name or type.kind
    return text + str(marks.get(path, ""))
