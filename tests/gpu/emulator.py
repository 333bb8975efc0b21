"""Stands in for the GPU's driver: the same kernels are compiled for the CPU, and run one thread after another."""

import ctypes
import re

import numpy as np

from bibun.compiler.cpu import jit
from bibun.compiler.cpu.machine import host
from bibun.compiler.cuda.ptx import grid_module

MARGIN = 64

# A block's threads run from the last to the first. Each reads only what later ones have shared, so barriers can go.
LAUNCHER = """
define void @launch{number}(ptr %words, i32 %blocks, i32 %threads) {{
start:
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
  %table = inttoptr i64 %w0 to ptr
  call void @kernel{number}(ptr %table, {operands})
  %more = icmp ne i32 %now, 0
  br i1 %more, label %next, label %done
done:
  ret void
}}
"""


class Memory:
    def __init__(self, size):
        self.bytes = np.full(size + 2 * MARGIN, 0xFF, np.uint8)
        self.ptr = self.bytes.ctypes.data + MARGIN

    def __del__(self):
        assert (self.bytes[:MARGIN] == 0xFF).all() and (self.bytes[-MARGIN:] == 0xFF).all(), "a write out of bounds"


class Emulator:
    def __init__(self):
        self.alarm, self.functions, self.engines = ctypes.c_uint8(), {}, []

    allocate = Memory

    def upload(self, address, data):
        data = bytes(data) if isinstance(data, bytes) else data.tobytes()
        ctypes.memmove(address, data, len(data))

    def download(self, array, address):
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def copy(self, target, source, size):
        ctypes.memmove(target, source, size)

    def load(self, grids):
        if not (grids := [grid for grid in dict.fromkeys(grids) if grid not in self.functions]):
            return
        module = grid_module(grids, host())
        text = re.sub(r"call i32 @llvm.nvvm.read.ptx.sreg.(\w+).x\(\)", r"load i32, ptr @\1", module.text())
        text = re.sub(r".*llvm.nvvm.*\n", "", text).replace(' syncscope("device")', "")
        text = re.sub(r"addrspacecast ptr addrspace\(3\) (\S+) to ptr", r"getelementptr i8, ptr \1, i64 0", text)
        text = text.replace(" addrspace(3)", "") + "@tid = internal global i32 0\n@ctaid = internal global i32 0\n"
        for number, grid in enumerate(grids):
            words = range(len(grid.accesses) + 1)
            loads = "\n".join(
                f"%p{n} = getelementptr i64, ptr %words, i64 {n}\n%w{n} = load i64, ptr %p{n}" for n in words
            )
            text += LAUNCHER.format(number=number, loads=loads, operands=", ".join(f"i64 %w{n}" for n in words[1:]))
        module.text = lambda: text
        module.declarations = {name: line for name, line in module.declarations.items() if "_shared" not in name}
        self.engines.append(engine := jit.load(module))
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32)
        for number, grid in enumerate(grids):
            self.functions[grid] = signature(engine.get_function_address(f"launch{number}"))

    def launch(self, grid, words):
        assert 0 < grid.threads <= 1024 and grid.blocks > 0
        self.functions[grid]((ctypes.c_int64 * len(words))(*words), grid.blocks, grid.threads)

    def graph(self, launches, waits, marked):
        """Each kernel runs as early as its waits allow, and later ones first, so that a missing wait shows."""
        depths = []
        for earlier in waits:
            depths.append(1 + max((depths[each] for each in earlier), default=0))
        order = sorted(range(len(launches)), key=lambda number: (depths[number], -number))
        return lambda: [self.launch(*launches[number]) for number in order]

    def enter(self):
        """Like `wait_for_mark`, it has nothing to do where all work is done at once."""

    wait_for_mark = enter
