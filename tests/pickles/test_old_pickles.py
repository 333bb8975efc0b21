"""What release 0.2.0 pickled still loads, and does what it did then."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pickles import cases

STORED = pickle.loads(Path(__file__).with_name("version-0.2.0.pickle").read_bytes())


@pytest.mark.parametrize("name", cases.CASES)
def test_it_loads_and_carries_on(name):
    pickled, expected = STORED[name]
    np.testing.assert_allclose(cases.used(name, pickled), expected, rtol=1e-4, atol=1e-6, strict=True)


def test_it_loads_where_bibun_has_not_been_imported():
    code = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)[1]).__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], input=STORED["compiled module"][0]).strip() == b"Adam"


def test_it_is_pickled_again_under_the_present_names():
    assert b"bibun.compiler" not in pickle.dumps(pickle.loads(STORED["compiled module"][0]))


def test_the_old_modules_hold_only_what_pickles_name():
    with pytest.raises(ImportError):
        importlib.import_module("bibun.compiler.cpu.jit")
    assert not hasattr(importlib.import_module("bibun.compiler.compile"), "grad")
