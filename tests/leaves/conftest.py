from tests.passes.conftest import _forget_leaves, lib, make  # noqa: F401
