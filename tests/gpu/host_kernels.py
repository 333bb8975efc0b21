"""Compiles the GPU's kernels for the CPU, where they run one thread after another; or assembles them for a GPU."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

from gpu.accesses import logging_accesses

from bibun.backends.cuda.ptx import grid_module, translate
from bibun.codegen import jit
from bibun.codegen.machine import host

ENGINES = []

# A block's threads run from the last to the first. Each reads only what later ones have shared, so barriers can go.
LAUNCHER = """
define void @launch{number}(ptr %words, i32 %blocks, i32 %threads, ptr %log) {{
start:
  store ptr %log, ptr @log
  {loads}
  %total = mul i32 %blocks, %threads
  br label %next
next:
  %left = phi i32 [%total, %start], [%now, %next]
  %now = sub i32 %left, 1
  %block = udiv i32 %now, %threads
  %thread = urem i32 %now, %threads
  store i32 %block, ptr @ctaid
  store i32 %thread, ptr @tid
  store i64 0, ptr @barriers
  %table = inttoptr i64 %w0 to ptr
  call void @kernel{number}(ptr %table, {operands})
  %more = icmp ne i32 %now, 0
  br i1 %more, label %next, label %done
done:
  ret void
}}
"""


def compile_for_host(grids, logged):
    """For each grid, a function of its words, its blocks, its threads, and the address of a `Log` if `logged`."""
    module = grid_module(grids, host())
    text = re.sub(r"call i32 @llvm.nvvm.read.ptx.sreg.(\w+).x\(\)", r"load i32, ptr @\1", module.text())
    text = logging_accesses(text) if logged else text
    text = re.sub(r".*llvm.nvvm.*\n", "", text).replace(' syncscope("device")', "")
    text = re.sub(r"addrspacecast ptr addrspace\(3\) (\S+) to ptr", r"getelementptr i8, ptr \1, i64 0", text)
    text = text.replace(" addrspace(3)", "") + "@tid = internal global i32 0\n@ctaid = internal global i32 0\n"
    text += "@log = internal global ptr null\n@barriers = internal global i64 0\n"
    for number, grid in enumerate(grids):
        words = range(len(grid.accesses) + 1)
        loads = "\n".join(f"%p{n} = getelementptr i64, ptr %words, i64 {n}\n%w{n} = load i64, ptr %p{n}" for n in words)
        text += LAUNCHER.format(number=number, loads=loads, operands=", ".join(f"i64 %w{n}" for n in words[1:]))
    module.text = lambda: text
    module.declarations = {name: line for name, line in module.declarations.items() if "_shared" not in name}
    ENGINES.append(engine := jit.load(module))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32, ctypes.c_void_p)
    return [signature(engine.get_function_address(f"launch{number}")) for number in range(len(grids))]


def assemble(grids):
    """Their PTX, once NVIDIA's assembler has taken it."""
    text = translate(grids)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.ptx").write_bytes(text)
        subprocess.run(["ptxas", "-arch=sm_90", "kernels.ptx"], cwd=folder, check=True)
    return text
