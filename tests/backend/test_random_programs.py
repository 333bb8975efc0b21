import pytest
from backend.programs import check_random_program

from bibun.compiler.cpu.machine import describe, host

LOWER_SETS = {"SSE2": ("x86-64", "+sse2"), "AVX2": ("haswell", "+avx2,+fma")}


@pytest.mark.parametrize("seed", [*range(120), 1211, 2734])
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
