"""All that touches the card: memory from CuPy's pool, and launches through NVIDIA's driver.

Launches skip CuPy's argument handling, since a small step lasts only microseconds. All work goes to the default stream.
"""

import ctypes
import functools
import struct
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import Any

import numpy as np

from bibun.compiler.cuda import ptx
from bibun.compiler.cuda.scheduling import Grid

_OUT_OF_MEMORY = 2
_NO_TIMING = 2


class Driver:
    def __init__(self) -> None:
        try:
            import cupy
        except ImportError as error:
            raise ImportError('the device "cuda" needs CuPy; install it with pip install "bibun[cuda]".') from error
        self._pool = cupy.get_default_memory_pool()
        self._exhausted = cupy.cuda.memory.OutOfMemoryError
        cupy.cuda.runtime.free(0)  # This starts CUDA.
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._context = self._new("cuCtxGetCurrent")
        self._checked = self._new("cuEventCreate", _NO_TIMING)
        self._functions: dict[Grid, c_void_p] = {}
        self.alarm = ctypes.c_uint8.from_address(self._new("cuMemAllocHost_v2", c_size_t(8)).value or 0)
        """A byte of the host's that kernels can write."""

    def enter(self) -> None:
        """Let this thread use the card."""
        self._cuda.cuCtxSetCurrent(self._context)

    def allocate(self, size: int) -> Any:
        """Memory that is freed with the result, whose `ptr` is its address."""
        try:
            return self._pool.malloc(size)
        except self._exhausted:
            raise MemoryError(
                f"the GPU has no room for {size:,} more bytes, with {self._pool.used_bytes():,} in use by this "
                "process. Use a smaller batch or model, or bb.checkpoint."
            ) from None

    def upload(self, address: int, data: np.ndarray | bytes) -> None:
        """Copy C-ordered data, which may be changed as soon as this returns."""
        source, size = (data, len(data)) if isinstance(data, bytes) else (c_void_p(data.ctypes.data), data.nbytes)
        if size:
            self._call("cuMemcpyHtoDAsync_v2", c_void_p(address), source, c_size_t(size), None)

    def download(self, array: np.ndarray, address: int) -> None:
        if array.size:
            self._call("cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), c_void_p(address), c_size_t(array.nbytes))

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self._call("cuMemcpyDtoDAsync_v2", c_void_p(target), c_void_p(source), c_size_t(size), None)

    def load(self, grids: Sequence[Grid]) -> None:
        if missing := [grid for grid in dict.fromkeys(grids) if grid not in self._functions]:
            module = self._new("cuModuleLoadData", ptx.translate(missing))
            for number, grid in enumerate(missing):
                self._functions[grid] = self._new("cuModuleGetFunction", module, f"kernel{number}".encode())

    def launch(self, grid: Grid, words: list[int]) -> None:
        shape = (grid.blocks, 1, 1, grid.threads, 1, 1)
        self._call("cuLaunchKernel", self._functions[grid], *shape, 0, None, _parameters(words), None)

    def graph(
        self, launches: Sequence[tuple[Grid, list[int]]], waits: Sequence[list[int]], marked: int | None
    ) -> Callable[[], None]:
        """The function that replays the launches as one CUDA graph. `wait_for_mark` waits for the `marked` one."""
        graph = self._new("cuGraphCreate", 0)
        nodes: list[c_void_p] = []
        for (grid, words), earlier in zip(launches, waits, strict=True):
            parameters = _parameters(words)
            shape = (grid.blocks, 1, 1, grid.threads, 1, 1, 0)
            node = struct.pack("P7IPP", self._functions[grid].value, *shape, ctypes.addressof(parameters), 0)
            needs = (c_void_p * len(earlier))(*(nodes[each] for each in earlier))
            nodes.append(self._new("cuGraphAddKernelNode", graph, needs, c_size_t(len(earlier)), node))
        if marked is not None:
            self._new("cuGraphAddEventRecordNode", graph, byref(nodes[marked]), c_size_t(1), self._checked)
        ready = self._new("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
        self._call("cuGraphDestroy", graph)
        replay = functools.partial(self._call, "cuGraphLaunch", ready, None)
        weakref.finalize(replay, self._cuda.cuGraphExecDestroy, ready).atexit = False
        return replay

    def wait_for_mark(self) -> None:
        self._call("cuEventSynchronize", self._checked)

    def _new(self, name: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self._call(name, byref(handle), *arguments)
        return handle

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._cuda, name)(*arguments):
            text = c_char_p()
            self._cuda.cuGetErrorString(status, byref(text))
            kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
            raise kind(f"the GPU's driver failed in {name}: {(text.value or b'').decode()} (error {status}).")


def _parameters(words: list[int]) -> Any:
    """The driver takes the address of each word. The words follow their addresses, and so live as long."""
    count = len(words)
    both = (ctypes.c_int64 * (2 * count))()
    first = ctypes.addressof(both) + 8 * count
    both[:] = [*range(first, first + 8 * count, 8), *words]
    return both


@functools.cache
def current() -> Driver:
    return Driver()
