"""The one table of calls from the core up to the layers that stand on it.

Each layer fills in its own entries when it is imported, and `import opreg` imports them all.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opreg._core.device import Device
    from opreg._core.op import Op
    from opreg._core.roles import Roles
    from opreg._core.tensor import Tensor

# opreg._core.reachable, which needs the registry
may_hide_gradient: Callable[[Op], bool]

# opreg.numpy
xp: Any
# By ufunc: its call with only inputs, its operator, and its in-place operator.
ufuncs: dict[Any, Callable[..., Any]] = {}
operators: dict[Any, Callable[[Any, Any], Any]] = {}
in_place: dict[Any, Callable[[Any, Any], Any]] = {}

# opreg._prims
assign: Callable[[Tensor, Tensor], None]
copy: Callable[[Tensor], Tensor]
detach: Callable[[Tensor], Tensor]
item: Callable[[Tensor], Any]
to_device: Callable[[Tensor, Device], Tensor]

# opreg._backends
buffer_of: Callable[[Tensor], Any]
load_vendor_of: Callable[[object], bool]
route_of: Callable[[Op, Device, tuple[Any, ...], dict[str, Any]], Any]
run_on_device: Callable[[Op, Roles, list[Any], Device], Any]
run_without_kernel: Callable[[Op, Roles, list[Any], Device], Any]
store: Callable[[Tensor, Tensor, str], None]
strides_on_device: Callable[[Tensor], tuple[int, ...]]
transfer: Callable[[Tensor, Device], Tensor]

# opreg._autograd
record: Callable[[Op, Roles, list[Any], list[Tensor], Device, Any], Any]
edge_of: Callable[[Tensor], Any]
is_leaf: Callable[[Tensor], bool]
is_view_of_leaf: Callable[[Tensor], bool]
lend: Callable[[Tensor], None]
mirror_edge: Callable[[Tensor, Tensor], None]
set_requires_grad: Callable[[Tensor, bool], None]
backward: Callable[[Tensor, Any, bool], None]

# opreg._functional
functional_form: Callable[[Op], Op]
expand_functional: Callable[[Op, list[Any]], Any]
