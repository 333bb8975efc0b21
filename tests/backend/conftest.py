import pytest

from hunts.kernels.comparison import short_as_long, small_as_large


@pytest.fixture
def small_is_large():
    with small_as_large():
        yield


@pytest.fixture
def short_is_long():
    with short_as_long():
        yield
