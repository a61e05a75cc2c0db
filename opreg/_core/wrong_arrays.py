"""The cures for another framework's values, or its functions, where opreg's own arrays belong."""

from __future__ import annotations

import re
import sys
import traceback
from typing import TYPE_CHECKING, Any, Final

import numpy as np

from opreg._C import TensorBase, leaves
from opreg._errors import OpregError

if TYPE_CHECKING:
    from opreg._core.op import Op

_IN_TORCH: Final = 'An impl that is written in torch says arrays="torch".'
_TORCH_ONLY: Final = ("torch", "triton")


def _packages_of(value: object) -> set[str]:
    return {str(base.__module__).partition(".")[0] for base in type(value).__mro__}


def is_torch(value: object) -> bool:
    return "torch" in _packages_of(value)


def bridge_for(value: object) -> str | None:
    """How to use the arrays of another framework, if this is one."""
    packages = _packages_of(value)
    if not packages.isdisjoint(("jax", "jaxlib")):
        return "To call an op on JAX arrays, use `opreg.jax.wrap(op)`."
    if "torch" not in packages:
        return None
    if "opreg.torch" not in sys.modules:
        return (
            "To call ops on torch tensors, `import opreg.torch` first, or define one with "
            'arrays="torch". Elsewhere, pass x.numpy().'
        )
    return f"Only an op's own call takes torch tensors, so pass x.numpy() here. {_IN_TORCH}"


def returned_torch(result: object) -> str:
    """The cure for an impl in NumPy whose result holds a torch value, else nothing."""
    torch = sys.modules.get("torch")
    return _IN_TORCH if torch and leaves(result, (torch.Tensor, torch.Size, torch.dtype)) else ""


def wrong_generator(value: object) -> str:
    if is_torch(value):
        return 'A torch.Generator serves an impl with arrays="torch". Pass np.random.default_rng().'
    return "An impl in NumPy takes a np.random.Generator, and one in torch a torch.Generator."


def torch_function_refusal(function: Any) -> str:
    return (
        f"torch's {getattr(function, '__name__', 'function')} got one of opreg's Tensors. "
        f"{_IN_TORCH} Elsewhere, use NumPy's function, or pass torch.from_dlpack(x)."
    )


def name_arrays_in(op: Op, error: Exception) -> Exception:
    """Adds the cure to what a user's impl raised, if that came from using torch on its arrays."""
    torch, text = sys.modules.get("torch"), str(error)
    is_mismatch = isinstance(error, TypeError | AttributeError | RuntimeError)
    if torch is None or not is_mismatch or op._builtin or isinstance(error, OpregError):
        return error
    if 'arrays="torch"' in text or error.args != (text,):
        return error
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames}
    if any(frame.f_globals.get("__name__") == "opreg.torch._adapters" for frame in frames):
        return error  # The impl is in torch already.
    if isinstance(error, AttributeError) and isinstance(error.obj, np.ndarray | TensorBase):
        is_torch = hasattr(torch.Tensor, str(error.name))
    else:
        is_torch = bool(re.search(r"ndarray|numpy\.|array\(", text)) and bool(
            re.search(r"Tensor|torch\.", text) or not packages.isdisjoint(_TORCH_ONLY)
        )
        # `x.size(0)` and `x.sum(dim=0)`.
        is_torch |= bool(re.search(r"^'int' object is not callable|argument '(keep)?dim'", text))
    if is_torch:
        error.args = (f"{text}\nThis impl of {op.name} gets NumPy's arrays. {_IN_TORCH}",)
    return error
