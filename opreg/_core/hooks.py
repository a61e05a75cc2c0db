"""The calls from the core up to the layers that stand on it.

Each layer fills in its own entries when it is imported. `import opreg` imports all but the
last two.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opreg._backends import Driver
    from opreg._core.interpreter import Interpreter
    from opreg._core.op import Op
    from opreg._core.tensor import Tensor
    from opreg.jax._hooks import Hooks as JaxHooks
    from opreg.torch._entry import Hooks

# opreg._ops
copy: Callable[[Tensor], Tensor]
functional_form: Callable[[Op], Op]

# opreg._backends: all that is done to Tensors on another device than the CPU.
driver: Driver

# opreg.numpy: NumPy's own factories make arrays that take traced data in the user's impls.
run_user_code: Callable[[Callable[..., Any], Any, dict[str, Any]], Any]
tensor_behind: Callable[[Any], Tensor]

# opreg._transforms.autograd
tape: Interpreter  # The eager stack.
edge_of: Callable[[Tensor], Any]
lend: Callable[[Tensor], None]

# opreg.torch
torch: Hooks | None = None

# opreg.jax
jax: JaxHooks | None = None

# Whether a condition on a host's symbolic sizes holds. One that only data decides is asserted.
assume: Any = bool
