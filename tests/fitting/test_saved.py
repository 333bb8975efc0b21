"""Results that earlier releases wrote still open. The files in saved/ must never be written again."""

import json
from pathlib import Path

import numpy as np
import pytest

from bibun.fitting import FitResult

SAVED = Path(__file__).parent / "saved"


def line(x, slope, offset):
    return slope * x + offset


@pytest.mark.parametrize("name", ["fit", "batch", "peaks"])
def test_version_1_gives_the_numbers_that_it_was_saved_with(name):
    text = (SAVED / f"version1_{name}.json").read_text()
    saved, result = json.loads(text), FitResult.from_json(text, None if name == "peaks" else line)
    for key in ("values", "stderr"):
        for parameter, expected in saved[key].items():
            assert getattr(result, key)[parameter] == pytest.approx(np.array(expected, dtype=float), nan_ok=True)
    assert result.aic == pytest.approx(np.array(saved["aic"], dtype=float), nan_ok=True)
    assert result.predict(result.x) == pytest.approx(np.array(saved["state"]["fitted"], dtype=float), nan_ok=True)
    assert result.at_bounds == (["offset"] if name == "fit" else [])
    if name == "peaks":
        (peak,), (expected,) = result.peaks, saved["peaks"]
        assert (peak.area, peak.stderr["area"]) == pytest.approx((expected["area"], expected["stderr"]["area"]))


def test_a_newer_version_is_refused():
    saved = json.loads((SAVED / "version1_fit.json").read_text()) | {"version": 999}
    with pytest.raises(ValueError, match=r"version 999.*upgrade"):
        FitResult.from_json(json.dumps(saved))
