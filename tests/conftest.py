import pytest


@pytest.fixture(autouse=True, scope="session")
def _private_code_cache(tmp_path_factory):
    """The tests compile everything afresh, and leave the user's cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BIBUN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
