import pytest

from hunts.kernels.comparison import small_as_large


@pytest.fixture
def small_is_large():
    with small_as_large():
        yield
