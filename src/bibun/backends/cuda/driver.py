"""All that touches the GPU: memory from CuPy's pool, and launches through NVIDIA's driver.

Launches skip CuPy's argument handling, since a small step lasts only microseconds. All work goes to the default stream.
"""

import ctypes
import functools
import mmap
import struct
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_size_t, c_uint, c_void_p
from typing import Any

import numpy as np

from bibun.backends.cuda import ptx
from bibun.backends.cuda.cublas import WORKSPACE_BYTES, Cublas
from bibun.backends.cuda.grids import Grid
from bibun.backends.cuda.members import Members
from bibun.backends.cuda.products import Product

_OUT_OF_MEMORY = 2
_NO_TIMING = 2
_NON_BLOCKING = 1
_RELAXED_CAPTURE = 2
_MEMORY_TYPE = 2
_MAJOR_VERSION = 75
_LARGE_BYTES, _MAPPERS = 2**23, 8
_NOT_READY = 600
_OVERLAPPING_EDGE = struct.pack("3B5x", 1, 0, 1)
"""A CUgraphEdgeData from the programmatic port, and of the programmatic type."""


class Driver:
    def __init__(self, cupy: Any, cuda: Any) -> None:
        # CuPy's default pool could hand a block that our kernels still use to the user's work on another stream.
        self._pool = cupy.cuda.MemoryPool()
        self._exhausted = cupy.cuda.memory.OutOfMemoryError
        self.cupy, self._cuda = cupy, cuda
        self._cublas: Any = None
        self._context = self._new("cuCtxGetCurrent")
        self._checked = self._new("cuEventCreate", _NO_TIMING)
        self._functions: dict[Grid | bytes, c_void_p] = {}
        self.ordinal = self._new("cuCtxGetDevice").value or 0
        self._call("cuDeviceGetAttribute", byref(major := c_uint()), _MAJOR_VERSION, self.ordinal)
        self._machine = ptx.OVERLAPPING if major.value >= 9 else ptx.TARGET
        self.failure_flag = ctypes.c_uint8.from_address(self._new("cuMemAllocHost_v2", c_size_t(8)).value or 0)
        """A byte of the host's that kernels can write."""
        self.stop_flag = ctypes.c_uint8.from_address(ctypes.addressof(self.failure_flag) + 1)
        """One that stops the loops in a kernel."""

    def enter(self) -> None:
        """Let this thread use the GPU."""
        self._call("cuCtxSetCurrent", self._context)

    def allocate(self, size: int) -> Any:
        """Memory that is freed with the result, whose `ptr` is its address."""
        self.enter()  # The pool serves the thread's current GPU.
        try:
            return self._pool.malloc(size)
        except self._exhausted:
            raise MemoryError(
                f"the GPU has no room for {size:,} more bytes, with {self._pool.used_bytes():,} in use by "
                "bibun. Use a smaller batch or model, or bb.checkpoint."
            ) from None

    def upload(self, address: int, data: np.ndarray | bytes) -> None:
        """Copy C-ordered data, which may be changed as soon as this returns."""
        source, size = (data, len(data)) if isinstance(data, bytes) else (c_void_p(data.ctypes.data), data.nbytes)
        if not size:
            return
        self._call("cuMemcpyHtoDAsync_v2", c_void_p(address), source, c_size_t(size), None)
        # The driver has read ordinary memory by now. Pinned memory, the only kind that it knows, is read later.
        if not isinstance(data, bytes) and not self._cuda.cuPointerGetAttribute(byref(c_uint()), _MEMORY_TYPE, source):
            self.wait()

    def download(self, array: np.ndarray, address: int) -> None:
        if array.nbytes >= _LARGE_BYTES:  # Mapping fresh pages takes longer than the copy, but threads can share it.
            with ThreadPoolExecutor(_MAPPERS) as pool:
                pages = array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE]
                list(pool.map(lambda part: part.fill(0), np.array_split(pages, _MAPPERS)))
        if array.size:
            self._call("cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), c_void_p(address), c_size_t(array.nbytes))

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self._call("cuMemcpyDtoDAsync_v2", c_void_p(target), c_void_p(source), c_size_t(size), None)

    def load(self, kernels: Sequence[Grid | Product]) -> None:
        grids = [kernel for kernel in kernels if isinstance(kernel, Grid)]
        if len(grids) < len(kernels) and self._cublas is None:
            self._cublas = Cublas(self.allocate(WORKSPACE_BYTES))
        if missing := [grid for grid in dict.fromkeys(grids) if grid not in self._functions]:
            module = self._new("cuModuleLoadData", ptx.translate(missing, self._machine))
            for number, grid in enumerate(missing):
                self._functions[grid] = self._new("cuModuleGetFunction", module, f"kernel{number}".encode())

    def launch(self, grid: Grid, words: list[int]) -> None:
        shape = (grid.blocks, 1, 1, grid.threads, 1, 1)
        self._call("cuLaunchKernel", self._functions[grid], *shape, 0, None, _parameters(words), None)

    def members(self, members: Members) -> Callable[[list[int]], None]:
        """The function that runs this kernel and waits for it. Ctrl-C stops its threads."""
        if (code := ptx.translate([members], self._machine)) not in self._functions:
            self._functions[code] = self._new("cuModuleGetFunction", self._new("cuModuleLoadData", code), b"kernel0")
        function, shape = self._functions[code], (members.blocks, 1, 1, members.threads, 1, 1)

        def run(words: list[int]) -> None:
            self.stop_flag.value = 0
            try:
                self._call("cuLaunchKernel", function, *shape, 0, None, _parameters(words), None)
                while self._cuda.cuStreamQuery(None) == _NOT_READY:
                    pass
            finally:
                self.stop_flag.value = 1
                self.wait()

        return run

    def multiply(self, product: Product, addresses: list[int]) -> None:
        self._cublas.multiply(product, addresses, None)

    def graph(
        self, launches: Sequence[tuple[Grid | Product, list[int]]], waits: Sequence[list[int]], marked: int | None
    ) -> Callable[[], None]:
        """The function that replays the launches as one CUDA graph. `wait_for_mark` waits for the `marked` one."""
        graph = self._new("cuGraphCreate", 0)
        nodes: list[c_void_p] = []
        try:
            for (kernel, words), earlier in zip(launches, waits, strict=True):
                overlaps = self._machine == ptx.OVERLAPPING and isinstance(kernel, Grid)
                early = [each for each in earlier if overlaps and isinstance(launches[each][0], Grid)]
                whole = [nodes[each] for each in earlier if each not in early]
                place = graph, (c_void_p * len(whole))(*whole), c_size_t(len(whole))
                if isinstance(kernel, Product):
                    nodes.append(self._add_product(place, kernel, words))
                else:
                    nodes.append(self._add_grid(place, kernel, words))
                for each in early:
                    ends = byref(nodes[each]), byref(nodes[-1])
                    self._call("cuGraphAddDependencies_v2", graph, *ends, _OVERLAPPING_EDGE, c_size_t(1))
            if marked is not None:
                self._new("cuGraphAddEventRecordNode", graph, byref(nodes[marked]), c_size_t(1), self._checked)
            ready = self._new("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
        finally:
            self._cuda.cuGraphDestroy(graph)
        replay = functools.partial(self._call, "cuGraphLaunch", ready, None)
        weakref.finalize(replay, self._cuda.cuGraphExecDestroy, ready).atexit = False
        return replay

    def wait_for_mark(self) -> None:
        self._call("cuEventSynchronize", self._checked)

    def wait(self) -> None:
        self._call("cuStreamSynchronize", None)

    def _add_grid(self, place: tuple[Any, ...], grid: Grid, words: list[int]) -> c_void_p:
        # The function's name without a suffix takes the first version of CUDA_KERNEL_NODE_PARAMS.
        parameters, shape = _parameters(words), (grid.blocks, 1, 1, grid.threads, 1, 1, 0)
        node = struct.pack("P7IPP", self._functions[grid].value, *shape, ctypes.addressof(parameters), 0)
        return self._new("cuGraphAddKernelNode", *place, node)

    def _add_product(self, place: tuple[Any, ...], product: Product, addresses: list[int]) -> c_void_p:
        """Capture what cuBLAS launches. The default stream cannot be captured, and a blocking one would stall it."""
        stream, child = self._new("cuStreamCreate", _NON_BLOCKING), c_void_p()
        try:
            self._call("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
            try:
                self._cublas.multiply(product, addresses, stream)
            finally:
                self._call("cuStreamEndCapture", stream, byref(child))
            return self._new("cuGraphAddChildGraphNode", *place, child)
        finally:
            self._cuda.cuStreamDestroy_v2(stream)
            if child:
                self._cuda.cuGraphDestroy(child)

    def _new(self, name: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self._call(name, byref(handle), *arguments)
        return handle

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._cuda, name)(*arguments):
            text = c_char_p()
            self._cuda.cuGetErrorString(status, byref(text))
            if status == _OUT_OF_MEMORY:
                raise MemoryError(f"the GPU has no room for what {name} needs. Use a smaller batch or model.")
            raise RuntimeError(f"the GPU's driver failed in {name}: {(text.value or b'').decode()} (error {status}).")


def _parameters(words: list[int]) -> Any:
    """The driver takes the address of each word. The words follow their addresses, and so live as long."""
    count = len(words)
    both = (ctypes.c_int64 * (2 * count))()
    first = ctypes.addressof(both) + 8 * count
    # Assigning to the array would silently cut a word that does not fit.
    struct.pack_into(f"{2 * count}q", both, 0, *range(first, first + 8 * count, 8), *words)
    return both


@functools.cache
def current() -> Driver:
    try:
        import cupy
    except ImportError as error:
        raise ImportError('the device "cuda" needs CuPy; install it with pip install "bibun[cuda]".') from error
    try:
        cupy.cuda.runtime.free(0)  # This starts CUDA.
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(f'the device "cuda" needs an NVIDIA GPU and a driver for CUDA 13, but: {error}') from error
    return Driver(cupy, ctypes.CDLL("libcuda.so.1"))
