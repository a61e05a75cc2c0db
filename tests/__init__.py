"""A package, so that `tests/numpy` and `tests/torch` never stand for those libraries."""
