"""The checks, for torch's tensors and impls. Only a program that has imported PyTorch gets here.

All judging is done on NumPy's arrays. These modules lend those to PyTorch, and bring back what it
did in arrays that overlap as its tensors do.
"""
