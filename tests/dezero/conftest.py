import numpy as np
import pytest

from bibun.dezero import utils


@pytest.fixture(autouse=True)
def seeded_and_apart(tmp_path, monkeypatch):
    np.random.seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(utils, "cache_dir", str(tmp_path / "cache"))
