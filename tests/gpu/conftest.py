"""With BIBUN_TEST_GPU=1 the whole of these tests runs on the GPU. Unset, a slice of them runs on the emulator.

With BIBUN_TEST_GPU=emulated the whole runs on the emulator, and every kernel is also assembled and watched.
"""

import os

import pytest
from gpu.emulator import Blas, Cuda
from gpu.host_kernels import assemble

from bibun.backends.cuda import cublas, driver, ptx

MODE = os.environ.get("BIBUN_TEST_GPU")
ON_GPU = bool(MODE) and MODE != "emulated"
CUDA = Cuda(watching=bool(MODE))
BLAS = Blas(CUDA)
EMULATED = driver.Driver(CUDA.cupy, CUDA.functions)


def translate(grids, machine):
    if MODE:
        assemble(grids, machine)
    return CUDA.translate(grids)


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(driver, "current", lambda: EMULATED)
        monkeypatch.setattr(cublas, "library", lambda: BLAS.functions)
        monkeypatch.setattr(ptx, "translate", translate)
    return driver.current()


@pytest.fixture
def cuda():
    if ON_GPU:
        pytest.skip("it steers the emulator")
    return CUDA


@pytest.fixture
def blas(cuda):
    return BLAS
