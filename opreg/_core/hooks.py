"""The one table of calls from the core up to the layers that stand on it.

Each layer fills in its own entries when it is imported, and `import opreg` imports them all.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opreg._core.device import Device
    from opreg._core.op import Op
    from opreg._core.schema_info import SchemaInfo
    from opreg._core.tensor import Tensor

# opreg.numpy
run_user_code: Callable[[Callable[..., Any], Any, dict[str, Any]], Any]
tensor_behind: Callable[[Any], Tensor]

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
run_on_device: Callable[[Op, SchemaInfo, list[Any], Device], Any]
run_without_kernel: Callable[[Op, SchemaInfo, list[Any], Device], Any]
store: Callable[[Tensor, Tensor, str], None]
strides_on_device: Callable[[Tensor], tuple[int, ...]]
transfer: Callable[[Tensor, Device], Tensor]

# opreg._autograd
record: Callable[[Op, SchemaInfo, list[Any], list[Tensor], Device, Any], Any]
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
