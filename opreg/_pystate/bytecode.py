"""What a code object can read and store, by its bytecode alone."""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

UNKNOWN = object()
BY_NAME = {"getattr": False, "hasattr": False, "setattr": True, "delattr": True}  # Which store.

Step = str | tuple[Any]  # An attribute's name, or a constant key in a tuple.
Scope = Literal["global", "cell", "module", "any"]

_IGNORED = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CELL_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}


class Access(NamedTuple):
    """A path such as `cfg.layers[0].lr`. Its first step is a name in `scope`.

    In the scope "any" it starts from a value that the bytecode does not show, such as `self`.
    """

    scope: Scope
    steps: tuple[Step, ...]
    is_store: bool
    where: str  # "file:line"


class Operand(NamedTuple):
    is_variable: bool
    value: Any  # The constant, or the variable's name.


class Summary(NamedTuple):
    accesses: tuple[Access, ...]
    # By a call's offset, its arguments. None for one that is no constant or variable.
    calls: dict[int, tuple[Operand | None, ...]]
    # For each `is` with no constant, its right operand if that is the path of a global or a cell.
    identity_tests: tuple[Access | None, ...]
    bool_tests: frozenset[str]  # The variables on the left of an `is True` or an `is False`.
    reflects: bool  # It can read attributes that neither it nor a watched call names.


def summary_of(code: CodeType) -> Summary:
    return _summary(code, code.co_filename)  # Code objects of two files can be equal.


@functools.lru_cache(maxsize=4096)
def _summary(code: CodeType, file: str) -> Summary:
    instructions = _instructions(code)
    accesses: list[Access] = []
    identity_tests: list[Access | None] = []
    ends = {}
    for end, access in _paths(code, instructions):
        accesses.append(access)
        ends[end] = access
    for i, instruction in enumerate(instructions):
        if instruction.opname == "IS_OP" and not _is_constant(instructions[i - 1]):
            right = ends.get(i)
            identity_tests.append(right if right and right.scope in ("global", "cell") else None)
    # A function that this code makes is not there to be found, so its cells count as this code's.
    for inner in code.co_consts:
        if type(inner) is CodeType and code.co_freevars:
            found = summary_of(inner).accesses
            accesses += [a for a in found if a.scope == "cell" and a.steps[0] in code.co_freevars]
    calls = dict(_calls(instructions))
    return Summary(
        tuple({access[:3]: access for access in reversed(accesses)}.values())[::-1],
        calls,
        tuple(identity_tests),
        frozenset(_tested_as_bools(instructions)),
        any(map(_reflects, instructions)),
    )


class _Instruction(NamedTuple):
    opname: str
    value: Any
    offset: int
    line: int
    is_target: bool  # Of a jump, so what is on the stack may come from elsewhere.
    is_called: bool  # A global that is loaded only to be called.


def _instructions(code: CodeType) -> list[_Instruction]:
    found, is_target, line = [], False, code.co_firstlineno
    for each in dis.get_instructions(code):
        is_target = is_target or each.is_jump_target
        if each.opname not in _IGNORED:
            line = (each.positions and each.positions.lineno) or line
            is_subscript = each.opname == "BINARY_OP" and each.argrepr == "[]"
            name = "BINARY_SUBSCR" if is_subscript else each.opname
            is_called = name == "LOAD_GLOBAL" and bool((each.arg or 0) & 1)
            found.append(_Instruction(name, each.argval, each.offset, line, is_target, is_called))
            is_target = False
    return found


def _tested_as_bools(instructions: list[_Instruction]) -> Iterator[str]:
    """The last variable that is loaded before each test, which is the root of most operands."""
    variable = None
    for each, following in itertools.pairwise(instructions):
        if "LOAD_FAST" in each.opname or each.opname == "LOAD_DEREF":
            variable = each.value[-1] if type(each.value) is tuple else each.value
        elif variable and following.opname == "IS_OP" and type(each.value) is bool:
            yield variable


def _reflects(instruction: _Instruction) -> bool:
    """As `case Point(x, y)` does, or `reduce(getattr, ...)`: the hook sees no call that C makes."""
    if instruction.opname not in (*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS):
        return instruction.opname == "MATCH_CLASS"
    if instruction.value in BY_NAME or instruction.value == "vars":
        return instruction.opname == "LOAD_GLOBAL" and not instruction.is_called
    return instruction.value in ("attrgetter", "methodcaller", "__getattribute__")


def _is_constant(instruction: _Instruction) -> bool:
    return instruction.opname in _CONSTANTS or instruction.opname == "LOAD_COMMON_CONSTANT"


def _paths(code: CodeType, instructions: list[_Instruction]) -> Iterator[tuple[int, Access]]:
    """Each path, after the index of the instruction that follows it."""
    i = 0
    fresh: set[tuple[Any, Any]] = set()  # The attributes of variables that it has surely stored.
    while i < len(instructions):
        first = instructions[i]
        if first.is_target or first.opname.startswith(("STORE_FAST", "DELETE_")):
            fresh = {pair for pair in fresh if _survives(pair[0], first)}
        if (pair := _attribute_of_variable(instructions, i)) and first.opname == "STORE_ATTR":
            fresh.add(pair)
        elif pair in fresh:  # The function has put that value there, so it reads no state.
            i += 1
            continue
        scope, steps = _scope(code, first), [first.value]
        is_store = first.opname.startswith(("STORE_", "DELETE_"))
        if scope == "module":
            level = instructions[i - 2].value
            steps = ["." * (level if type(level) is int else 0) + first.value]
        i += 1
        while scope and not is_store and (step := _step(instructions[i : i + 2])):
            steps.append(step[0])
            i += step[1]
            is_store = instructions[i - 1].opname.startswith(("STORE_", "DELETE_"))
        if scope and not is_store and _sets_item(instructions[i : i + 2]):
            steps.append("__setitem__")
        if scope:
            yield i, Access(scope, tuple(steps), is_store, f"{code.co_filename}:{first.line}")


def _attribute_of_variable(instructions: list[_Instruction], at: int) -> tuple[Any, Any] | None:
    holder, each = instructions[at - 1], instructions[at]
    is_attribute = each.opname in (*_ATTRIBUTE_LOADS, "STORE_ATTR") and not each.is_target
    if not is_attribute or not holder.opname.startswith("LOAD_FAST"):
        return None
    return holder.value[-1] if type(holder.value) is tuple else holder.value, each.value


def _survives(variable: str, instruction: _Instruction) -> bool:
    """Whether it is still sure, after an instruction that binds names or ends a branch."""
    bound = instruction.value if type(instruction.value) is tuple else (instruction.value,)
    return (
        instruction.opname.startswith("STORE_")
        and not instruction.is_target
        and variable not in bound
    )


def _sets_item(ahead: Sequence[_Instruction]) -> bool:
    """Whether the next instructions are `[key] = ...` or begin `[key] += ...`."""
    is_key = len(ahead) == 2 and ahead[0].opname.startswith("LOAD_")
    return is_key and ahead[1].opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "COPY")


def _scope(code: CodeType, first: _Instruction) -> Scope | None:
    name = first.opname
    if name in _GLOBAL_LOADS or name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
        return "global"
    if name in _CELL_LOADS or name in ("STORE_DEREF", "DELETE_DEREF"):
        return "cell" if first.value in code.co_freevars else None
    if name == "IMPORT_NAME":
        return "module"
    is_attribute = name in _ATTRIBUTE_LOADS or name.endswith("_ATTR") or name == "IMPORT_FROM"
    return "any" if is_attribute else None


def _step(ahead: Sequence[_Instruction]) -> tuple[Step, int] | None:
    """The step that the next instructions take from the value on top, and how many they are."""
    if not ahead or ahead[0].is_target:
        return None
    if ahead[0].opname in (*_ATTRIBUTE_LOADS, "STORE_ATTR", "DELETE_ATTR"):
        return ahead[0].value, 1
    if ahead[0].opname not in _CONSTANTS or type(ahead[0].value) not in (int, str):
        return None
    is_item = ahead[-1].opname in ("BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR")
    return ((ahead[0].value,), 2) if is_item and not ahead[-1].is_target else None


def _calls(instructions: list[_Instruction]) -> Iterator[tuple[int, tuple[Operand | None, ...]]]:
    top: list[Operand | None] = []
    for name, value, offset, _, is_target, _ in instructions:
        if is_target:
            top = []
        if name in _CONSTANTS or name == "LOAD_COMMON_CONSTANT":
            top.append(Operand(False, value))
        elif name.startswith("LOAD_FAST") or name == "LOAD_DEREF":
            top += [Operand(True, each) for each in (value if type(value) is tuple else [value])]
        else:
            if name == "CALL" and value:
                yield offset, tuple(([None] * value + top)[-value:])
            top = []


def argument(frame: FrameType, position: int) -> Any:
    """An argument of the call that `frame` is making. UNKNOWN unless a constant or a variable."""
    operands = summary_of(frame.f_code).calls.get(frame.f_lasti, ())
    operand = operands[position] if position < len(operands) else None
    if operand is None:
        return UNKNOWN
    return frame.f_locals.get(operand.value, UNKNOWN) if operand.is_variable else operand.value
