"""What the generated code needs to know of the processor that will run it."""

import dataclasses
import functools
import importlib
import os
from typing import Any

from bibun.system import second_level_cache


@dataclasses.dataclass(frozen=True)
class Machine:
    triple: str
    name: str
    features: str
    instruction_set: str
    vector_bytes: int
    registers: int
    fused_multiply_add: bool = True
    cache_bytes: int = 512 * 1024
    """Of a core's second-level cache."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def is_arm(self) -> bool:
        return self.instruction_set == "NEON"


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
    binding, widest = llvm(), os.environ.get("BIBUN_MAX_ISA", "").lower()
    if widest not in ("", "avx2"):
        raise ValueError(f"BIBUN_MAX_ISA is {widest!r}; set it to avx2, or leave it unset.")
    features = binding.get_host_cpu_features()
    if widest:
        features.update({name: False for name in features if name.startswith(("avx512", "avx10", "evex"))})
    machine = describe(binding.get_process_triple(), binding.get_host_cpu_name(), features.flatten())
    return dataclasses.replace(machine, cache_bytes=second_level_cache() or machine.cache_bytes)
