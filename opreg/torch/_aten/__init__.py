"""The built-in ops as ATen's. See "Lowering to a host" in `opreg/_lowering`."""

from opreg.torch._aten import primitives  # noqa: F401
from opreg.torch._aten.table import RULES, holds

__all__ = ["RULES", "holds"]
