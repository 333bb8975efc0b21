"""Native code reads Python's and NumPy's objects directly, so a release that moves a field must be noticed."""

import numpy as np
import pytest

import bibun as bb
from bibun.backends import selection
from bibun.backends.cpu import objects


@pytest.fixture(autouse=True)
def first_use():
    def forget():
        objects.layout_mismatch.cache_clear()
        selection.obstacle_to_native_code.cache_clear()

    forget()
    yield
    forget()


@pytest.mark.parametrize("step", [-8, 8])
@pytest.mark.parametrize(
    "field", ["TYPE", "HEAD", "DATA", "NDIM", "SHAPE", "STRIDES", "DESCRIPTOR", "FLAGS", "KIND", "ITEM_SIZE"]
)
def test_a_field_that_has_moved_is_noticed(field, step, monkeypatch):
    monkeypatch.setattr(objects, field, getattr(objects, field) + step)
    assert "is not where native code reads it" in objects.layout_mismatch()


def test_compile_then_names_the_field_and_the_versions_and_eager_layers_go_on(monkeypatch):
    monkeypatch.setattr(objects, "BYTE_ORDER", objects.BYTE_ORDER + 1)
    with pytest.raises(RuntimeError, match=f"a dtype's byte order .* NumPy {np.__version__}. Upgrade bibun"):
        bb.compile(lambda x: x + 1)(np.ones(3))
    assert np.allclose(bb.nn.functional.softmax(np.ones((333, 1000)), dim=-1), 0.001)
