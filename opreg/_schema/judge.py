"""What `define` does with slips that the grammar lets through."""

from __future__ import annotations

import sys
import warnings
from types import FrameType

from opreg._schema.model import Argument, Mark, Schema


def judge(schema: Schema) -> Schema:
    """The schema without the marks that mean nothing, with a warning for each slip."""
    arguments = tuple([_on_tensors_only(schema, argument) for argument in schema.arguments])
    returns = tuple(
        [_matched(schema, _on_tensors_only(schema, r), arguments) for r in schema.returns]
    )
    if arguments == schema.arguments and returns == schema.returns:
        return schema
    return Schema(
        schema.name, schema.overload, arguments, returns, schema.is_vararg, schema.is_varret
    )


def _on_tensors_only(schema: Schema, argument: Argument) -> Argument:
    if not argument._marks:
        return argument
    kept = tuple(mark for mark in argument._marks if _marks_a_tensor(argument, mark))
    if kept == argument._marks:
        return argument
    mended = argument._with_marks(kept)
    _warn(
        f"{schema.full_name}: the mark in `{argument}` is ignored, as only a tensor can be "
        f"written or aliased. Write `{mended}`."
    )
    return mended


def _marks_a_tensor(argument: Argument, mark: Mark) -> bool:
    marked = argument.type
    for index in mark.path:
        marked = marked.elements[index]
    return marked.holds_tensor


def _matched(schema: Schema, result: Argument, arguments: tuple[Argument, ...]) -> Argument:
    """A return with only the marks that some argument answers to."""
    marks = []
    for mark in result._marks:
        sources = [a for a in arguments if not a.aliases.isdisjoint(mark.before)]
        if not sources:
            _warn(
                f"{schema.full_name}: the alias of the return `{result}` matches no argument, so "
                "the result is treated as fresh. Remove the mark, or give the return and the "
                "argument that it aliases the same letter."
            )
        elif mark.writes and not any(source.is_mutable for source in sources):
            _warn(
                f"{schema.full_name}: the return `{result}` is marked as written but "
                f"`{sources[0]}` is not, so the result is treated as a view. If the op writes "
                f"`{sources[0].name}`, add `!` to its mark."
            )
            marks.append(mark._replace(writes=False))
        else:
            marks.append(mark)
    return result if tuple(marks) == result._marks else result._with_marks(tuple(marks))


def _warn(message: str) -> None:
    """Warns at the first line outside opreg, however many of its frames lie between."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "opreg":
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)
