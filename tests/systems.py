"""For the tests that need what only some systems have."""

import os

import pytest

from bibun.system import IS_FREE_THREADED, set_permissions

on_windows = pytest.mark.skipif(os.name != "nt", reason="needs Windows")
on_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
counts_functions = pytest.mark.skipif(IS_FREE_THREADED, reason="only the cycle collector frees functions in this build")


def forks(test):
    test = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")(test)
    return pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")(test)


def open_to_everyone(folder):
    if os.name == "nt":
        set_permissions(folder, "D:P(A;OICI;FA;;;WD)")
    else:
        folder.chmod(0o777)
