import os
from pathlib import Path

import pytest


@pytest.fixture
def public_data():
    if not (folder := os.environ.get("BIBUN_TEST_DATA")):
        pytest.skip("BIBUN_TEST_DATA does not name the folder of public test data")
    return Path(folder)
