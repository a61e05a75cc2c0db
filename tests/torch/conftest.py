import pytest


@pytest.fixture(scope="session", autouse=True)
def _private_torch_cache(tmp_path_factory):
    """What an earlier run compiled must not answer for this one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield
