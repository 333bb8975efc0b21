"""Runs each contender in a process of its own, because spinning thread pools disturb whatever shares one."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cases import Measurement
from benchmarks.frameworks import CONTENDERS

# These choose slower kernels or fewer threads than a framework would take by itself.
_HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OMP_THREAD_LIMIT", "VECLIB_MAXIMUM_THREADS", "XLA_FLAGS")
_HELD_TO_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


def environment() -> dict[str, str]:
    """Where `BIBUN_MAX_ISA` holds bibun to AVX2, the peers' own settings hold them too."""
    own = {name: x for name, x in os.environ.items() if name not in _HANDICAPS and not name.endswith("_NUM_THREADS")}
    return own | _HELD_TO_AVX2 if own.get("BIBUN_MAX_ISA") else own


def on_one_core(module: str, *arguments: str):
    """What a module prints as JSON, when it is run with one thread and an empty cache of machine code."""
    limits = dict.fromkeys(["BIBUN_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    limits["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    with tempfile.TemporaryDirectory() as cache:
        settings = environment() | limits | {"BIBUN_CACHE_DIR": cache}
        return json.loads(subprocess.check_output([sys.executable, "-m", module, *arguments], env=settings))


def measure(cases: list, name: str, variant: int, budget: float, isolated: bool) -> Iterator[Measurement | str]:
    """Yield each case's measurement, or why there is none. After a crash, a new process takes the remaining cases."""
    while cases:
        chosen = cases[:1] if isolated else cases
        process = subprocess.run(
            [sys.executable, "-m", __name__],
            input=pickle.dumps((chosen, name, variant, budget)),
            stdout=subprocess.PIPE,
            env=environment(),
            cwd=Path(__file__).parent.parent,
        )
        results = [json.loads(line) for line in process.stdout.splitlines()]
        if len(results) < len(chosen):
            results.append(f"the process ended with status {process.returncode}")
        yield from (result if isinstance(result, str) else Measurement(*result) for result in results)
        cases = cases[len(results) :]


def _serve() -> None:
    cases, name, variant, budget = pickle.load(sys.stdin.buffer)
    for case in cases:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                result = case.measure(name, CONTENDERS[name]._replace(variant=variant), budget)
        except Exception as error:
            if name.startswith("bibun"):
                traceback.print_exc(limit=-4)
            result = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    _serve()
