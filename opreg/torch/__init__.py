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
        f"opreg.torch needs PyTorch 2.13, not {_torch.__version__}. Install it: "
        "pip install 'opreg[torch]'"
    )

from opreg.torch._entry import install as _install
from opreg.torch._exporting import watch_effects as _watch_effects
from opreg.torch._importer import from_exported
from opreg.torch._library import bridge_of as _bridge_of

__all__ = ["from_exported"]

_install()
_watch_effects(lambda op, values: _bridge_of(op).call(values))
