"""`rewrite`: one small function in place of another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from opreg._context import using
from opreg._core.results import wrap_bare
from opreg._errors import CallError, GraphError
from opreg._ir.nodes import Node, device_of, values_in
from opreg._passes import gradient_marks
from opreg._passes.editor import Editor, PieceTracer, editing
from opreg._passes.fitting import fit
from opreg._passes.matching import Match, Matcher
from opreg._passes.patterns import Pattern, required_arguments, run_on

if TYPE_CHECKING:
    from opreg._compile.graph import Graph

Function = Callable[..., Any]


def rewrite(
    graph: Graph, pattern: Function, replacement: Function, *, examples: Sequence[Any] | None = None
) -> tuple[Graph, int]:
    """The graph with `replacement` wherever it computes `pattern`, and the number of such places.

    Both are functions of the same arrays. A match has the pattern's ops, constants and order of
    operands, in any shapes and dtypes. One whose inner values are used outside it is skipped.

    For state of its own at each match, give a class, or a function of no arguments that returns
    the replacement. It is called once for each match, and the Tensors that it makes become
    parameters. A class that needs arguments gets the match's `Value`s, for their shapes.

    `examples` are arguments for the pattern, for when `rewrite` finds none that it takes.
    """
    for name, fn in (("pattern", pattern), ("replacement", replacement)):
        if not callable(fn):
            raise CallError(f"rewrite: the {name} must be a function, but got {type(fn).__name__}")
    likes = None if examples is None else list(map(wrap_bare, examples))
    with editing(graph, "rewrite") as editor:
        traced = Pattern(editor, pattern)
        matcher = Matcher(graph, traced, traced.outlines(likes))
        matches = dict(filter(None, map(matcher.claim, graph.nodes)))
        for node in graph.nodes:
            if node in matches:
                _replace(editor, node, matches[node], _instance(replacement, matches[node]))
            elif node not in matcher.claimed:
                editor.emit(node)
        return editor.finish(), len(matches)


def _instance(replacement: Function, match: Match) -> Function:
    needs = required_arguments(replacement)
    if needs != 0 and not isinstance(replacement, type):
        return replacement
    made = replacement(*(match.inputs if needs else ()))
    if not callable(made):
        raise CallError(
            f"rewrite: {replacement!r} must make a function of the pattern's arguments, but made "
            f"a {type(made).__name__}"
        )
    return made  # type: ignore[no-any-return]


def _replace(editor: Editor, at: Node, match: Match, fn: Function) -> None:
    def run(tracer: PieceTracer) -> Any:
        with using(device=device_of(at)):
            returned, written = tracer.values_of(run_on(fn, match.inputs, tracer))
        if extra := written.keys() - match.written.keys():
            raise GraphError(
                f"at {at.source} the replacement writes its argument {min(extra)}, which the "
                "pattern does not. Write to a copy."
            )
        return [returned, *[written.get(i, match.inputs[i]) for i in match.written]]

    record = partial(editor.record, run, at.source, match.grad_mode, True, match.errstate)
    piece = editor.record_steady("the replacement", fn, record)
    assert piece is not None
    wanted = [match.returned, *match.written.values()]
    nodes, made = fit(editor, piece, wanted, at.source, "the replacement")
    if match.grad_mode is False and match.written:
        olds = [match.inputs[i] for i in match.written]
        made[1:] = gradient_marks.keep_history(olds, made[1:], nodes, at)
    editor.replace(nodes, values_in(wanted), values_in(made))
    editor.replaced.update(value for node in match.nodes for value in values_in(node.outputs))
