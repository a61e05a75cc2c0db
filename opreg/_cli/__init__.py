"""The `opreg` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

import opreg
from opreg._cli import commands
from opreg._errors import OpregError

_MODULE = "a module's name, or a .py file"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opreg", description="Look at ops, backends and graphs.")
    parser.add_argument("--version", action="version", version=f"opreg {opreg.__version__}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    ops = choices.add_parser("ops", help="list a module's ops against their keys, with locations")
    ops.add_argument("modules", nargs="+", metavar="MODULE", help=_MODULE)
    ops.set_defaults(run=commands.ops)

    backends = choices.add_parser("backends", help="list each backend, and why one does not load")
    backends.set_defaults(run=commands.backends)

    show = choices.add_parser("show", help="show a saved graph as text or as a picture")
    show.add_argument("file", help="a file from graph.save")
    show.add_argument(
        "-o", "--output", help="write to a .txt, .svg or .dot file; .png and .pdf need Graphviz"
    )
    show.set_defaults(run=commands.show)

    for command in (backends, show):
        command.add_argument(
            *("-i", "--import"),
            dest="modules",
            action="append",
            default=[],
            metavar="MODULE",
            help=f"import this first, for what it registers: {_MODULE}",
        )
    for command in (ops, backends):
        command.add_argument("--json", action="store_true", help="print JSON in place of a table")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        if text := options.run(options):
            print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OpregError, OSError) as error:
        named = isinstance(error, OSError) and error.filename is not None
        problem = f"{error.filename}: {error.strerror}" if named else error  # type: ignore[union-attr]
        print(f"opreg: {problem}", file=sys.stderr)
        return 1
    return 0
