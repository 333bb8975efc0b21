import json
import os
from pathlib import Path

import numpy as np
import pytest

from bibun.fitting.spectra import read_spectra

DATA = Path(os.environ.get("BIBUN_TEST_DATA", ""))
pytestmark = pytest.mark.skipif("BIBUN_TEST_DATA" not in os.environ, reason="BIBUN_TEST_DATA is not set")
EXPECTED = json.loads((DATA / "spectra.json").read_text()) if "BIBUN_TEST_DATA" in os.environ else {}
CHOICES = {"raman_bwtek_polystyrene.txt": {"x": "Raman Shift", "y": "Dark Subtracted #1"}}
COUNTS = {"raman_horiba_linescan_map.txt": 30, "xrd_triazine_25scans.txt": 25}


@pytest.mark.parametrize("name", EXPECTED)
def test_file_is_read_as_described(name):
    spectra = read_spectra(DATA / "spectra" / name, **CHOICES.get(name, {}))
    expected = EXPECTED[name]
    assert spectra.y.shape == ((COUNTS[name], expected["rows"]) if name in COUNTS else (expected["rows"],))
    y = np.atleast_2d(spectra.y)[0]
    assert [spectra.x[0], y[0]] == pytest.approx(expected["first"], rel=1e-12)
    assert [spectra.x[-1], y[-1]] == pytest.approx(expected["last"], rel=1e-12)
    assert np.isfinite(spectra.y).all()
    assert (spectra.sigma is not None) == name.endswith(".xye")
    assert spectra.same_quantity


def test_columns_of_different_quantities_are_flagged():
    spectra = read_spectra(DATA / "spectra" / "raman_bwtek_polystyrene.txt")
    assert spectra.x_label == "Pixel"
    assert spectra.y.shape == (10, 2048)
    assert not spectra.same_quantity
    assert "3 'Raman Shift'" in spectra.list_columns()
