"""With BIBUN_TEST_GPU=1 these tests run on the card. Otherwise its kernels run on the CPU."""

import os

import pytest
from gpu.emulator import Emulator

from bibun.compiler.cuda import driver

EMULATOR = Emulator()


@pytest.fixture(autouse=True)
def card(monkeypatch):
    if not os.environ.get("BIBUN_TEST_GPU"):
        monkeypatch.setattr(driver, "current", lambda: EMULATOR)
    return driver.current()
