"""Compiles the GPU's kernels for the CPU, where they run one thread after another; or assembles them for a GPU."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

from gpu.accesses import BARRIER, logging_accesses

from bibun.backends.cuda.ptx import OVERLAPPING, kernel_module, translate
from bibun.codegen import jit
from bibun.codegen.machine import host

ENGINES = []
CONSTANTS = []
"""Where the arrays lie that are part of the code."""

# At its first barrier a thread starts the next one, so all have got there before any goes on. They then finish from the
# last to the first. After a second barrier a thread reads only what later ones have shared.
LAUNCHER = """
define internal void @others{number}() {{
start:
  %own = load i32, ptr @tid
  %phase = load i64, ptr @barriers
  br label %test
test:
  %thread = load i32, ptr @started
  %more = icmp ult i32 %thread, {threads}
  br i1 %more, label %run, label %done
run:
  %next = add i32 %thread, 1
  store i32 %next, ptr @started
  store i32 %thread, ptr @tid
  store i64 0, ptr @barriers
  %words = load ptr, ptr @words
  {loads}
  %table = inttoptr i64 %w0 to ptr
  call void @kernel{number}(ptr %table, {operands})
  br label %test
done:
  store i32 %own, ptr @tid
  store i64 %phase, ptr @barriers
  ret void
}}
define void @launch{number}(ptr %words, i32 %blocks, ptr %log) {{
start:
  store ptr %log, ptr @accesses
  store ptr %words, ptr @words
  br label %next
next:
  %left = phi i32 [%blocks, %start], [%block, %next]
  %block = sub i32 %left, 1
  store i32 %block, ptr @ctaid
  store i32 0, ptr @started
  call void @others{number}()
  %more = icmp ne i32 %block, 0
  br i1 %more, label %next, label %done
done:
  ret void
}}
"""
STATE = {"tid": "i32", "ctaid": "i32", "started": "i32", "barriers": "i64", "accesses": "ptr", "words": "ptr"}


def compile_for_host(grids, logged):
    """For each kernel: a function of its words, its blocks and the address of a `Log`; and its words and threads."""
    module = kernel_module(grids, host())
    text = re.sub(r"call i32 @llvm.nvvm.read.ptx.sreg.(\w+).x\(\)", r"load i32, ptr @\1", module.text())
    text = re.sub(r"inttoptr (i64 \S+) to ptr addrspace\(1\)", r"inttoptr \1 to ptr", text)
    text = re.sub(r"addrspacecast ptr addrspace\(1\) (\S+) to ptr", r"getelementptr i8, ptr \1, i64 0", text)
    text = re.sub(
        r"(?s)define void @kernel(\d+)\(.*?\n}",
        lambda found: found[0].replace(BARRIER, f"call void @others{found[1]}()\n  {BARRIER}", 1),
        text,
    )
    text = logging_accesses(text) if logged else text
    text = re.sub(r".*(llvm.nvvm|griddepcontrol).*\n", "", text).replace(' syncscope("device")', "")
    text = re.sub(r"addrspacecast ptr addrspace\(3\) (\S+) to ptr", r"getelementptr i8, ptr \1, i64 0", text)
    text = text.replace(" addrspace(3)", "").replace("= private constant", "= constant")
    text += "".join(f"@{name} = internal global {kind} zeroinitializer\n" for name, kind in STATE.items())
    counts = [len(module.definitions[f"kernel{number}"].parameters) for number in range(len(grids))]
    for number, grid in enumerate(grids):
        words = range(counts[number])
        loads = "\n".join(f"%p{n} = getelementptr i64, ptr %words, i64 {n}\n%w{n} = load i64, ptr %p{n}" for n in words)
        operands = ", ".join(f"i64 %w{n}" for n in words[1:])
        text += LAUNCHER.format(number=number, threads=grid.threads, loads=loads, operands=operands)
    module.text, module.is_optimised = lambda: text, False
    ENGINES.append(engine := jit.load(module))
    for name, size in re.findall(r"@(\w+) = constant \[(\d+)", text):
        CONSTANTS.append(SimpleNamespace(ptr=engine.get_global_value_address(name), size=int(size)))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p)
    return [(signature(engine.get_function_address(f"launch{n}")), counts[n], x.threads) for n, x in enumerate(grids)]


def assemble(grids, machine=OVERLAPPING):
    """Their PTX, once NVIDIA's assembler has taken it."""
    text = translate(grids, machine)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.ptx").write_bytes(text)
        subprocess.run(["ptxas", "-arch=sm_90", "kernels.ptx"], cwd=folder, check=True)
    return text
