"""The table of rules, and what their makers ask of a node."""

from __future__ import annotations

from typing import Any, Final

import numpy as np
import torch

from opreg._errors import UnsupportedError
from opreg._ir.nodes import Node
from opreg._lowering.rules import Rules
from opreg.torch._arrays import torch_dtype

RULES: Final = Rules()


def holds(dtype: np.dtype[Any]) -> bool:
    try:
        torch_dtype(dtype)
    except UnsupportedError:
        return False
    return True


def result_dtype(node: Node) -> torch.dtype:
    """That of the first result.

    A maker also sees the nodes that are then refused for a dtype, so any dtype serves for those.
    """
    return dtype_for(node.outputs[0].dtype)


def dtype_for(dtype: np.dtype[Any]) -> torch.dtype:
    return torch_dtype(dtype) if holds(dtype) else torch.float64
