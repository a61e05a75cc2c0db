"""`opreg.leaf`: a Python callable that a graph holds as one node, like a leaf module of FX.

The registry has one op for a leaf's name, which only collects impls. A node's op is a *variant*
outside the registry: one body, with the schema that one kind of call gave it, and those impls.
"""

from opreg._leaves.leaf import Leaf, leaf
from opreg._leaves.variants import leaf_key, leaf_op

__all__ = ["Leaf", "leaf", "leaf_key", "leaf_op"]
