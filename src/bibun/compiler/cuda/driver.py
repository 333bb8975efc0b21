"""All that touches the card: memory from CuPy's pool, and launches through NVIDIA's driver.

Launches skip CuPy's argument handling, since a small step lasts only microseconds. All work goes to the default stream.
"""

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import Any

import numpy as np

from bibun.compiler.cuda import ptx
from bibun.compiler.cuda.scheduling import Grid

_OUT_OF_MEMORY = 2
_NON_BLOCKING, _RELAXED, _EXTERNAL, _NO_TIMING = 1, 2, 1, 2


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
        self._capturing = self._new("cuStreamCreate", _NON_BLOCKING)
        self._checked = self._new("cuEventCreate", _NO_TIMING)
        self._stream: c_void_p | None = None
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
        values = (ctypes.c_int64 * len(words))(*words)
        start = ctypes.addressof(values)
        pointers = (c_void_p * len(words))(*range(start, start + 8 * len(words), 8))
        shape = (grid.blocks, 1, 1, grid.threads, 1, 1)
        self._call("cuLaunchKernel", self._functions[grid], *shape, 0, self._stream, pointers, None)

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Record launches as one CUDA graph, and give the function that replays it."""
        graph = c_void_p()
        self._call("cuStreamBeginCapture_v2", self._capturing, _RELAXED)
        self._stream = self._capturing
        try:
            launches()
        finally:
            self._stream = None
            self._call("cuStreamEndCapture", self._capturing, byref(graph))
        ready = self._new("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
        self._call("cuGraphDestroy", graph)
        replay = functools.partial(self._call, "cuGraphLaunch", ready, None)
        weakref.finalize(replay, self._cuda.cuGraphExecDestroy, ready).atexit = False
        return replay

    def mark(self) -> None:
        """While capturing, mark the point that `wait_for_mark` waits for."""
        self._call("cuEventRecordWithFlags", self._checked, self._stream, _EXTERNAL)

    def wait_for_mark(self) -> None:
        self._call("cuEventSynchronize", self._checked)

    def wait(self) -> None:
        self._call("cuStreamSynchronize", None)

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


@functools.cache
def current() -> Driver:
    return Driver()
