"""Translates kernels to PTX with LLVM's NVPTX back end. NVIDIA's driver takes it from there."""

import functools
import os
import re
import site
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bibun.backends.cuda.grids import Grid
from bibun.backends.cuda.members import Members, emit_members
from bibun.backends.cuda.threads import emit_grid
from bibun.codegen import cache, jit
from bibun.codegen.ir import Module
from bibun.codegen.machine import Machine, llvm

# The driver compiles PTX for an architecture to any later one.
TARGET = Machine("nvptx64-nvidia-cuda", "sm_75", "+ptx70", "PTX", 4, 255)
OVERLAPPING = Machine(TARGET.triple, "sm_90", "+ptx78", "PTX", 4, 255)
"""From this one on, a kernel can start before the one that it waits for has ended."""

Kernel = Grid | Members


def kernel_module(kernels: Sequence[Kernel], machine: Machine) -> Module:
    module = Module(machine, is_optimised=True)
    for number, kernel in enumerate(kernels):
        if isinstance(kernel, Grid):
            emit_grid(module, f"kernel{number}", kernel)
        else:
            emit_members(module, f"kernel{number}", kernel)
    return module


def translate(kernels: Sequence[Kernel], machine: Machine) -> bytes:
    """PTX with an entry `kernel0`, `kernel1` and so on for each kernel."""
    module = kernel_module(kernels, machine)
    # The GPU loads byte by byte what may be misaligned, and here nothing is.
    text = module.text().replace(", align 1\n", "\n").replace(", align 64\n", ", align 16\n")
    text = text.replace("noinline #0", "alwaysinline #0")
    if machine != OVERLAPPING:
        text = re.sub(r".*griddepcontrol.*\n", "", text)
    for number, kernel in enumerate(kernels):
        head = rf"define (void @kernel{number}\(.*\)) #0"
        # Left to itself, the assembler saves registers by making loads wait for one another.
        bounds = f'"nvvm.maxntid"="{kernel.threads}" "nvvm.minctasm"="1"'
        text = re.sub(head, rf"define ptx_kernel \1 #0 {bounds}", text, count=1)
    declared = module.declarations.keys() - module.definitions.keys()
    borrowed = [name for name in declared if "." not in name]
    for name in borrowed:
        text = text.replace(f"@{name}(", f"@__nv_{name}(")
    with jit.lock:
        return cache.fetch(
            f"{llvm().llvm_version_info} {machine}\n{text}", lambda: _assembly(text, machine, bool(borrowed))
        )


def _assembly(text: str, target: Machine, borrows: bool) -> bytes:
    context, machine = llvm().create_context(), _target_machine(target)
    parsed = llvm().parse_assembly(f'target datalayout = "{machine.target_data}"\n{text}', context)
    parsed.verify()
    if borrows:
        library = llvm().parse_bitcode(math_library().read_bytes(), context)
        library.triple, library.data_layout = parsed.triple, parsed.data_layout
        for function in library.functions:
            if not function.is_declaration:
                function.linkage = "linkonce_odr"  # Only what is called is linked.
        parsed.link_in(library)
    jit.optimise(parsed, machine)
    return machine.emit_assembly(parsed).encode()


@functools.cache
def _target_machine(target: Machine) -> Any:
    llvm().initialize_all_targets()
    llvm().initialize_all_asmprinters()
    return llvm().Target.from_triple(target.triple).create_target_machine(target.name, target.features, 2)


def math_library() -> Path:
    """NVIDIA's libdevice, which has the functions that the C library supplies on a CPU."""
    wheels = [str(path) for folder in site.getsitepackages() for path in Path(folder).glob("nvidia/*")]
    roots = [*filter(None, map(os.environ.get, ("CUDA_PATH", "CUDA_HOME"))), *wheels, "/usr/local/cuda"]
    for root in roots:
        if (path := Path(root, "nvvm/libdevice/libdevice.10.bc")).exists():
            return path
    raise FileNotFoundError(
        "NVIDIA's libdevice.10.bc was not found. Install it with pip install nvidia-nvvm, or set CUDA_PATH to a CUDA "
        "toolkit."
    )
