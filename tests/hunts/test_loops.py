"""A slice of the hunt over random loops, and proof that it notices faults."""

import pytest

import bibun as bb
from hunts.loops import checks


@pytest.mark.parametrize("seed", [0, 7, 8, 13, 19, 23, 25, 26, 33, 1057, 1059])
def test_random_loops(seed):
    assert not (fault := checks.examine(seed).fault), fault


def test_a_write_that_is_lost_is_noticed(monkeypatch):
    def losing_writes(function):
        return lambda a, b, m, *others: function(a.copy(), b.copy(), m.copy(), *others)

    monkeypatch.setattr(bb, "compile", losing_writes)
    assert "values gives" in checks.examine(8).fault
