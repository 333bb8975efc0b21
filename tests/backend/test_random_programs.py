import pytest
from backend.programs import check_random_program

from bibun.compiler.cpu import scheduling, sharing
from bibun.compiler.cpu.machine import describe, host
from bibun.compiler.kernels import division, slices

LOWER_SETS = {"SSE2": ("x86-64", "+sse2"), "AVX2": ("haswell", "+avx2,+fma")}


@pytest.mark.parametrize("seed", range(120))
def test_native_code_equals_replay(seed):
    check_random_program(seed, threads=1 + seed % 3)


@pytest.mark.parametrize("seed", range(1000, 1025))
@pytest.mark.parametrize("instruction_set", LOWER_SETS)
def test_narrower_vectors_equal_replay(instruction_set, seed):
    name, features = LOWER_SETS[instruction_set]
    if not set(features.split(",")) <= set(host().features.split(",")):
        pytest.skip(f"this processor has no {instruction_set}")
    machine = describe(host().triple, name, features)
    assert machine.instruction_set == instruction_set
    check_random_program(seed, machine=machine)


@pytest.mark.parametrize("seed", range(2000, 2120))
def test_small_programs_divided_and_rewritten_as_large_ones_are(seed, monkeypatch):
    for module in (division, scheduling, sharing):
        monkeypatch.setattr(module, "FORK", 3)
        monkeypatch.setattr(module, "REMOTE", 0.01)
    monkeypatch.setattr(slices, "_LARGE", 1)
    check_random_program(seed, threads=2 + seed % 3)
