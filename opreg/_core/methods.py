"""The operators and NumPy methods of `Tensor`."""


class ArrayMethods:
    """The part of `Tensor` that follows `np.ndarray`."""
