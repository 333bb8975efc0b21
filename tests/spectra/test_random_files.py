"""A slice of the hunt through every reader."""

import pytest

from hunts.parsers import HUNTS, run


@pytest.mark.parametrize("hunt", HUNTS, ids=lambda hunt: hunt.__name__)
def test_input_is_read_rightly_or_refused(hunt, tmp_path):
    outcomes, faults = run(hunt, range(100), tmp_path)
    assert not faults
    assert outcomes.total() == 100
