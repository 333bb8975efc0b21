"""A slice of the hunt over random loops, and proof that it notices faults."""

import pytest

import bibun as bb
from hunts.loops import checks


@pytest.mark.parametrize("seed", [0, 3, 7, 9, 10, 11, 13, 19, 20, 23, 25, 26, 33])
def test_random_loops(seed):
    assert not (fault := checks.examine(seed).fault), fault


def test_a_write_that_is_lost_is_noticed(monkeypatch):
    def losing_writes(function):
        return lambda a, b, m, *others: function(a.copy(), b.copy(), m.copy(), *others)

    monkeypatch.setattr(bb, "compile", losing_writes)
    assert "values gives" in checks.examine(8).fault
