import pytest

from bibun.compiler.cpu import scheduling, sharing
from bibun.compiler.kernels import division, fusion, slices


@pytest.fixture
def small_is_large(monkeypatch):
    """Divide and rewrite small programs as large ones are."""
    for module in (division, scheduling, sharing):
        monkeypatch.setattr(module, "FORK", 3)
        monkeypatch.setattr(module, "REMOTE", 0.01)
    monkeypatch.setattr(slices, "_LARGE", 1)
    monkeypatch.setattr(fusion, "_WORTH_RECOMPUTING", 2)
