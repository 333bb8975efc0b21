"""Translates kernels to PTX with LLVM's NVPTX back end. NVIDIA's driver takes it from there."""

import functools
import os
import re
import site
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bibun.backends.cuda.scheduling import Grid
from bibun.backends.cuda.threads import emit_grid
from bibun.codegen import cache, jit
from bibun.codegen.ir import Module
from bibun.codegen.machine import Machine, llvm

# The driver compiles PTX for this architecture to any later one.
TARGET = Machine("nvptx64-nvidia-cuda", "sm_75", "+ptx70", "PTX", 4, 255)


def grid_module(grids: Sequence[Grid], machine: Machine = TARGET) -> Module:
    module = Module(machine)
    for number, grid in enumerate(grids):
        emit_grid(module, f"kernel{number}", grid)
    return module


def translate(grids: Sequence[Grid]) -> bytes:
    """PTX with an entry `kernel0`, `kernel1` and so on for each grid."""
    module = grid_module(grids)
    # The GPU loads byte by byte what may be misaligned, and here nothing is.
    text = module.text().replace(", align 1\n", "\n")
    for number, grid in enumerate(grids):
        head = rf"define (void @kernel{number}\(.*\)) #0"
        text = re.sub(head, rf'define ptx_kernel \1 nounwind "nvvm.maxntid"="{grid.threads}"', text, count=1)
    borrowed = [name for name, line in module.declarations.items() if line.startswith("declare") and "." not in name]
    for name in borrowed:
        text = text.replace(f"@{name}(", f"@__nv_{name}(")
    with jit.lock:
        return cache.fetch(f"{llvm().llvm_version_info} {TARGET}\n{text}", lambda: _assembly(text, bool(borrowed)))


def _assembly(text: str, borrows: bool) -> bytes:
    context, machine = llvm().create_context(), _target_machine()
    parsed = llvm().parse_assembly(text, context)
    parsed.data_layout = str(machine.target_data)
    parsed.verify()
    if borrows:
        library = llvm().parse_bitcode(math_library().read_bytes(), context)
        library.triple, library.data_layout = parsed.triple, parsed.data_layout
        for function in library.functions:
            if not function.is_declaration:
                function.linkage = "linkonce_odr"  # Only what is called is linked.
        parsed.link_in(library)
    return machine.emit_assembly(parsed).encode()


@functools.cache
def _target_machine() -> Any:
    llvm().initialize_all_targets()
    llvm().initialize_all_asmprinters()
    return llvm().Target.from_triple(TARGET.triple).create_target_machine(TARGET.name, TARGET.features, 2)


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
