"""NumPy's functions on Tensors, as a namespace of the array API standard.

Each takes Tensors, bare arrays, scalars and nested lists, and gives Tensors.
"""

# ruff: noqa: F403
