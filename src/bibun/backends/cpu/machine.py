"""What the generated code needs to know of the processor that will run it."""

import functools
import importlib
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bibun.ops.ranks import local_ranks


@dataclass(frozen=True)
class Machine:
    triple: str
    name: str
    features: str
    instruction_set: str
    vector_bytes: int
    registers: int
    fused_multiply_add: bool = True

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")


def describe(triple: str, name: str, features: str) -> Machine:
    """A machine from LLVM's names for it."""
    has = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if not triple.startswith("x86"):
        return Machine(triple, name, features, "NEON" if triple.startswith(("aarch64", "arm64")) else "generic", 16, 32)
    if has >= {"avx512f", "avx512vl", "avx512bw", "avx512dq"}:
        return Machine(triple, name, features, "AVX-512", 64, 32)
    if has >= {"avx2", "fma"}:
        return Machine(triple, name, features, "AVX2", 32, 16)
    return Machine(triple, name, features, "SSE2", 16, 16, fused_multiply_add=False)


def llvm() -> Any:
    """llvmlite's binding, which takes long to load, and so is loaded only when code is generated."""
    return importlib.import_module("llvmlite.binding")


@functools.cache
def host() -> Machine:
    binding = llvm()
    return describe(
        binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    )


@functools.cache
def thread_count() -> int:
    """`BIBUN_NUM_THREADS`, or else as many cores as the affinity mask and the container's quota allow, up to 16.

    The ranks of an MPI job that are on one machine divide its cores.
    """
    if chosen := os.environ.get("BIBUN_NUM_THREADS"):
        if not chosen.strip().isdecimal() or not 1 <= int(chosen) <= 1024:
            raise ValueError(f"BIBUN_NUM_THREADS is {chosen!r}, but must be a whole number from 1 to 1024.")
        return int(chosen)
    ranks = local_ranks()
    # A launcher may have bound each rank to its share already, so it is the launcher's cores that are divided.
    available = min(_cores(os.getppid() if ranks > 1 else 0), _quota())
    return max(1, math.floor(min(_cores(0), available / ranks, 16)))


def _cores(process: int) -> int:
    return len(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _quota() -> float:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        paths = [Path("/sys/fs/cgroup", name) for name in names]
        if all(os.access(path, os.R_OK) for path in paths):
            quota, period = " ".join(path.read_text() for path in paths).split()
            if quota.isdecimal():
                return int(quota) / int(period)
    return math.inf
