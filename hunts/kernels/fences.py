"""Memory between pages that nothing may touch. A stray access crashes at one end of a buffer, so try both ends."""

import ctypes
import mmap
import sys
from unittest import mock

import numpy as np
from numpy.lib.array_utils import byte_bounds

from bibun.backends.cpu import linking
from bibun.backends.cpu.executable import CpuExecutable
from bibun.backends.cpu.workspace import Workspace
from bibun.lowering.arena import plan_arena
from bibun.lowering.memory import all_steps, views_of

PAGE = mmap.PAGESIZE
CANARY = 0x5A


def _forbid(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(PAGE)
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(*page, 1, ctypes.byref(ctypes.c_uint32()))  # PAGE_NOACCESS
    else:
        assert ctypes.CDLL(None).mprotect(*page, 0) == 0


class Fences:
    """Gives each buffer pages of its own. It starts at a guard page, or ends at one; canaries fill the rest."""

    def __init__(self, at_end):
        self.at_end, self.margins = at_end, []

    def intact(self):
        return all((margin == CANARY).all() for margin in self.margins)

    def allocate(self, sizes):
        """One piece of memory, and where in it a buffer of each size starts."""
        rooms = [-(-size // PAGE) * PAGE for size in sizes]
        guards = np.cumsum([0, *(PAGE + room for room in rooms)]).tolist()
        memory = np.frombuffer(mmap.mmap(-1, guards[-1] + PAGE, access=mmap.ACCESS_COPY), np.uint8)
        for guard in guards:
            _forbid(memory.ctypes.data + guard)
        starts = []
        for guard, room, size in zip(guards, rooms, sizes, strict=False):
            first = guard + PAGE
            starts.append(start := first + (room - size) * self.at_end)
            memory[first : first + room] = CANARY
            memory[start : start + size] = 0xFF  # NaN, for whatever is read before it is written.
            self.margins += [memory[first:start], memory[start + size : first + room]]
        return memory, starts

    def copy(self, array):
        """A copy with the same strides."""
        low, high = byte_bounds(array) if array.size else [array.ctypes.data] * 2
        memory, (start,) = self.allocate([high - low])
        copy = np.ndarray(array.shape, array.dtype, memory, start + array.ctypes.data - low, array.strides)
        copy[...] = array
        return copy

    def executable(self, *arguments, **options):
        """An `CpuExecutable` whose constants and temporaries all lie between these fences, and so share no memory."""
        workspace = Workspace(0)

        def plan_apart(steps):
            for buffer in {view.buffer for step in all_steps(steps) for view in views_of(step)}:
                if buffer.contents is not None:
                    buffer.contents = self.copy(buffer.contents)
            temporaries = list(plan_arena(steps)[0])
            workspace.memory, starts = self.allocate([buffer.size for buffer in temporaries])
            return dict(zip(temporaries, starts, strict=True)), len(workspace.memory)

        with mock.patch.object(linking, "plan_arena", side_effect=plan_apart) as planner:
            executable = CpuExecutable(*arguments, **options, workspace=lambda size: workspace)
        planner.assert_called_once()
        return executable
