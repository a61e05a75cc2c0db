"""After `import opreg.torch`, every op takes torch tensors: eagerly, compiled and exported."""

from opreg._errors import MissingExtraError as _MissingExtraError

try:
    import torch as _torch
except ImportError as _error:
    raise _MissingExtraError(
        f"opreg.torch needs PyTorch ({_error}). Install it: pip install 'opreg[torch]'"
    ) from _error
if _torch.__version__ < "2.13.dev0":
    raise _MissingExtraError(
        f"opreg.torch needs PyTorch 2.13 or 2.14, not {_torch.__version__}. Install it: "
        "pip install 'opreg[torch]'"
    )

from opreg.torch._adopt import adopt
from opreg.torch._custom_op import custom_op
from opreg.torch._entry import install as _install
from opreg.torch._importer import from_exported
from opreg.torch._module import to_module

__all__ = ["adopt", "custom_op", "from_exported", "to_module"]

_install()
