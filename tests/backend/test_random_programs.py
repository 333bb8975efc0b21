import pytest
from backend.programs import check_random_loops, check_random_program

from bibun.backends.cpu import regions
from bibun.lowering import arena
from hunts.kernels.comparison import machines


@pytest.mark.parametrize("seed", range(120))
def test_native_code_equals_replay(seed):
    check_random_program(seed, threads=1 + seed % 3)


@pytest.mark.parametrize("seed", range(1000, 1025))
@pytest.mark.parametrize("instruction_set", ["SSE2", "AVX2"])
def test_narrower_vectors_equal_replay(instruction_set, seed):
    if (machine := machines().get(instruction_set)) is None:
        pytest.skip(f"this processor has no {instruction_set}")
    check_random_program(seed, machine=machine)


@pytest.mark.parametrize("seed", range(2000, 2120))
def test_small_programs_divided_and_rewritten_as_large_ones_are(seed, small_is_large):
    check_random_program(seed, threads=2 + seed % 3)


@pytest.mark.parametrize("seed", range(3000, 3090))
def test_loops_and_branches_among_many_threads_that_reuse_memory(seed, monkeypatch, small_is_large):
    for module in (arena, regions):
        monkeypatch.setattr(module, "CACHED", [arena.CACHED, 0, 1024][seed % 3])
    check_random_program(seed, control=True, threads=[2, 3, 4, 8, 16][seed % 5])


@pytest.mark.parametrize("seed", range(60))
def test_nested_loops_that_write_in_place(seed):
    check_random_loops(seed, threads=1, every_buffer=seed % 4 == 0)


@pytest.mark.parametrize("seed", range(100, 130))
def test_nested_loops_that_write_in_place_among_threads(seed, small_is_large):
    check_random_loops(seed, threads=2 + seed % 3)


@pytest.mark.parametrize("seed", range(200, 260))
def test_nested_loops_as_single_functions(seed, short_is_long):
    machine = list(machines().values())[seed % len(machines())]
    check_random_loops(seed, threads=1, every_buffer=seed % 4 == 0, machine=machine)


@pytest.mark.parametrize("seed", range(4000, 4060))
def test_loops_of_any_nests_as_single_functions(seed, short_is_long):
    check_random_program(seed, control=True, threads=1 + seed % 2, every_buffer=seed % 4 == 0)
