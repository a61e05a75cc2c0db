"""Graphs as ONNX models. See docs/onnx.md."""

from __future__ import annotations

import os as _os
import typing as _typing

from opreg._errors import MissingExtraError as _MissingExtraError

if _typing.TYPE_CHECKING:
    from opreg._compile import Graph

__all__ = ["export"]

_CURE = "Install it with: pip install 'opreg[onnx]'"


def export(graph: Graph, path: str | _os.PathLike[str], *, checks: bool = True) -> None:
    """Writes the graph to `path` as an ONNX model, after decomposing the ops that ONNX lacks.

    Symbolic sizes are named dimensions, the new values of written inputs are extra outputs, and
    leaves are nodes of their own domain. A run of the model fails where the graph would refuse its
    sizes or data, unless `checks` is False. What ONNX cannot express raises `ExportError`, and any
    failure leaves `path` as it was.
    """
    try:
        import onnx
    except ImportError as error:
        raise _MissingExtraError(f"opreg.onnx needs the onnx package ({error}). {_CURE}") from error
    from opreg.onnx import _dtypes, _files

    if onnx.defs.onnx_opset_version() < _dtypes.OPSET:
        raise _MissingExtraError(f"opreg.onnx needs a newer onnx than {onnx.__version__}. {_CURE}")
    _files.export(graph, path, checks)
