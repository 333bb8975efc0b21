"""Stands in for CuPy's pool, NVIDIA's driver and cuBLAS, by their documented contracts.

bibun calls it through C function pointers, as it does the real libraries, so a wrong argument shows.
"""

import ctypes
import functools
import itertools
import traceback
import weakref
from ctypes import POINTER, c_char_p, c_int, c_longlong, c_size_t, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np
from gpu.accesses import Log
from gpu.host_kernels import CONSTANTS, compile_for_host

MARGIN = 256
INVALID_VALUE, OUT_OF_MEMORY, UNKNOWN = 1, 2, 999
HANDLE = POINTER(c_void_p)


def exported(*signature):
    def mark(method):
        method.signature = signature
        return method

    return mark


class Library:
    """`functions` is what `ctypes.CDLL` would give: pointers that know nothing of their arguments' types."""

    def __init__(self):
        self.failures, self.problem = {}, b""
        self.functions, self._callbacks = SimpleNamespace(), []
        untyped = ctypes.CDLL("any", handle=ctypes.pythonapi._handle)._FuncPtr
        for name, method in vars(type(self)).items():
            if hasattr(method, "signature"):
                self._callbacks.append(ctypes.CFUNCTYPE(c_int, *method.signature)(functools.partial(self._run, name)))
                setattr(self.functions, name, untyped(ctypes.cast(self._callbacks[-1], c_void_p).value))

    def _run(self, name, *arguments):
        try:
            return self.failures.get(name) or getattr(self, name)(*arguments) or 0
        except Exception:
            self.problem = traceback.format_exc().encode()
            traceback.print_exc()
            return UNKNOWN


class OutOfMemoryError(MemoryError):
    pass


class Memory:
    def __init__(self, size):
        block = np.full(size + 3 * MARGIN, 0xFF, np.uint8)
        start = MARGIN + -block.ctypes.data % MARGIN
        self.size, self.ptr = size, block.ctypes.data + start
        weakref.finalize(self, _check_margins, block[:start], block[start + size :])  # They keep the block alive.


def _check_margins(*margins):
    assert all((each == 0xFF).all() for each in margins), "a write out of bounds"


class Pool:
    def __init__(self):
        self.limit, self.blocks, self.used = 2**32, weakref.WeakSet(), 0

    def malloc(self, size):
        if self.used + size > self.limit:
            raise OutOfMemoryError
        self.blocks.add(memory := Memory(size))
        self.used += size
        weakref.finalize(memory, lambda: setattr(self, "used", self.used - size))
        return memory

    def used_bytes(self):
        return self.used

    def holds(self, address, size):
        return any(each.ptr <= address and address + size <= each.ptr + each.size for each in self.blocks)


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v1."""

    _fields_ = [("function", c_void_p), ("shape", c_uint * 7), ("parameters", HANDLE), ("extra", c_void_p)]


class Cuda(Library):
    """Work is done at once, except that a copy from `pinned` memory waits until the stream's next piece of work.

    The kernels that are loaded while it is `watching` have their accesses to memory checked.
    """

    def __init__(self, watching):
        super().__init__()
        self.watching, self._log = watching, Log()
        self.pool, self.objects, self._numbers = Pool(), {}, itertools.count(2**40)
        self.pinned, self.pending, self._images = set(), [], {}
        self.cupy = SimpleNamespace(
            cuda=SimpleNamespace(
                MemoryPool=lambda: self.pool, memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError)
            )
        )

    def translate(self, grids):
        """Takes the place of the translation to PTX."""
        image = str(next(self._numbers)).encode()
        self._images[image] = grids
        return image

    def give(self, handle, value):
        handle[0] = number = next(self._numbers)
        self.objects[number] = value

    def enqueue(self, stream, work):
        if stream is not None:
            self.objects[stream].captured.append(work)
            return
        while self.pending:
            self.pending.pop(0)()
        work()

    def _kernel(self, function, shape, parameters, extra):
        (run, count, threads), blocks = self.objects[function], shape[0]
        assert list(shape) == [blocks, 1, 1, threads, 1, 1, 0] and 0 < threads <= 1024 and 0 < blocks < 2**31
        assert extra is None and 8 * count <= 4096
        words = (ctypes.c_int64 * count)(*(ctypes.c_int64.from_address(each).value for each in parameters[:count]))

        def work():
            run(words, blocks, self._log.address)
            self._log.check([*self.pool.blocks, self._host, *CONSTANTS] if self._log else [])

        return work

    def _add(self, node, graph, needs, count, work):
        nodes = self.objects[graph]
        assert len(set(needs[:count])) == count
        node[0] = number = next(self._numbers)
        nodes[number] = 1 + max((nodes[each][0] for each in needs[:count]), default=0), work

    @exported(c_int, POINTER(c_char_p))
    def cuGetErrorString(self, status, text):
        text[0] = self.problem

    @exported(HANDLE)
    def cuCtxGetCurrent(self, context):
        self.give(context, "context")

    @exported(c_void_p)
    def cuCtxSetCurrent(self, context):
        assert self.objects[context] == "context"

    @exported(POINTER(c_int))
    def cuCtxGetDevice(self, device):
        device[0] = 0

    @exported(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = {75: 9}[attribute]

    @exported(HANDLE, c_uint)
    def cuEventCreate(self, event, flags):
        self.give(event, "event")

    @exported(c_void_p)
    def cuEventSynchronize(self, event):
        assert self.objects[event] == "event"

    @exported(HANDLE, c_size_t)
    def cuMemAllocHost_v2(self, address, size):
        self._host = Memory(size)
        address[0] = self._host.ptr

    @exported(c_void_p, c_int, c_void_p)
    def cuPointerGetAttribute(self, value, attribute, address):
        return 0 if address in self.pinned else INVALID_VALUE

    @exported(c_void_p, c_void_p, c_size_t, c_void_p)
    def cuMemcpyHtoDAsync_v2(self, target, source, size, stream):
        work = functools.partial(ctypes.memmove, target, source, size)
        self.pending.append(work) if source in self.pinned else self.enqueue(stream, work)

    @exported(c_void_p, c_void_p, c_size_t, c_void_p)
    def cuMemcpyDtoDAsync_v2(self, target, source, size, stream):
        self.enqueue(stream, functools.partial(ctypes.memmove, target, source, size))

    @exported(c_void_p, c_void_p, c_size_t)
    def cuMemcpyDtoH_v2(self, target, source, size):
        self.enqueue(None, functools.partial(ctypes.memmove, target, source, size))

    @exported(HANDLE, c_char_p)
    def cuModuleLoadData(self, module, image):
        grids = self._images.pop(image)
        self.give(module, {f"kernel{n}": kernel for n, kernel in enumerate(compile_for_host(grids, self.watching))})

    @exported(HANDLE, c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        self.give(function, self.objects[module][name.decode()])

    @exported(c_void_p, *[c_uint] * 7, c_void_p, HANDLE, c_void_p)
    def cuLaunchKernel(self, function, *others):
        *shape, stream, parameters, extra = others
        self.enqueue(stream, self._kernel(function, shape, parameters, extra))

    @exported(HANDLE, c_uint)
    def cuStreamCreate(self, stream, flags):
        self.give(stream, SimpleNamespace(captured=None))

    @exported(c_void_p)
    def cuStreamSynchronize(self, stream):
        self.enqueue(stream, lambda: None)

    cuStreamQuery = cuStreamSynchronize

    @exported(c_void_p, c_int)
    def cuStreamBeginCapture_v2(self, stream, mode):
        assert stream is not None and self.objects[stream].captured is None
        self.objects[stream].captured = []

    @exported(c_void_p, HANDLE)
    def cuStreamEndCapture(self, stream, graph):
        self.give(graph, {n: (n, work) for n, work in enumerate(self.objects[stream].captured)})
        self.objects[stream].captured = None

    @exported(c_void_p)
    def cuStreamDestroy_v2(self, stream):
        assert self.objects.pop(stream).captured is None

    @exported(HANDLE, c_uint)
    def cuGraphCreate(self, graph, flags):
        self.give(graph, {})

    @exported(HANDLE, c_void_p, HANDLE, c_size_t, POINTER(KernelNode))
    def cuGraphAddKernelNode(self, node, graph, needs, count, given):
        given = given.contents
        self._add(node, graph, needs, count, self._kernel(given.function, given.shape, given.parameters, given.extra))

    @exported(HANDLE, c_void_p, HANDLE, c_size_t, c_void_p)
    def cuGraphAddChildGraphNode(self, node, graph, needs, count, child):
        self._add(node, graph, needs, count, _in_order(self.objects[child]))

    @exported(HANDLE, c_void_p, HANDLE, c_size_t, c_void_p)
    def cuGraphAddEventRecordNode(self, node, graph, needs, count, event):
        assert self.objects[event] == "event"
        self._add(node, graph, needs, count, lambda: None)

    @exported(c_void_p, HANDLE, HANDLE, c_void_p, c_size_t)
    def cuGraphAddDependencies_v2(self, graph, sources, targets, edges, count):
        nodes = self.objects[graph]
        assert count == 1 and targets[0] == max(nodes) and ctypes.string_at(edges, 8) == bytes([1, 0, 1, 0, 0, 0, 0, 0])
        depth, work = nodes[targets[0]]
        nodes[targets[0]] = max(depth, nodes[sources[0]][0] + 1), work

    @exported(HANDLE, c_void_p, c_uint64)
    def cuGraphInstantiateWithFlags(self, ready, graph, flags):
        self.give(ready, _in_order(self.objects[graph]))

    @exported(c_void_p, c_void_p)
    def cuGraphLaunch(self, ready, stream):
        self.enqueue(stream, self.objects[ready])

    @exported(c_void_p)
    def cuGraphDestroy(self, graph):
        del self.objects[graph]

    cuGraphExecDestroy = cuGraphDestroy


def _in_order(nodes):
    """Each node runs as early as its waits allow, and later ones first, so that a missing wait shows."""
    works = [nodes[number][1] for number in sorted(nodes, key=lambda number: (nodes[number][0], -number))]
    return lambda: [work() for work in works]


_MATRIX = (c_void_p, c_int, c_longlong)
_GEMM = (c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int)


class Blas(Library):
    """Outside the pedantic mode, or if it is `sloppy`, it rounds float32 factors to TF32."""

    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.sloppy = cuda, False

    @exported(HANDLE)
    def cublasCreate_v2(self, handle):
        self.cuda.give(handle, SimpleNamespace(mode=0, stream=None, workspace=None))

    @exported(c_void_p, c_int)
    def cublasSetMathMode(self, handle, mode):
        self.cuda.objects[handle].mode = mode

    @exported(c_void_p, c_void_p)
    def cublasSetStream_v2(self, handle, stream):
        vars(self.cuda.objects[handle]).update(stream=stream, workspace=None)

    @exported(c_void_p, c_void_p, c_size_t)
    def cublasSetWorkspace_v2(self, handle, address, size):
        assert address % 256 == 0 and self.cuda.pool.holds(address, size)
        self.cuda.objects[handle].workspace = address

    @exported(*_GEMM)
    def cublasSgemmStridedBatched(self, *arguments):
        self._gemm(np.dtype(np.float32), *arguments)

    @exported(*_GEMM)
    def cublasDgemmStridedBatched(self, *arguments):
        self._gemm(np.dtype(np.float64), *arguments)

    def _gemm(self, dtype, handle, turn_a, turn_b, m, n, k, alpha, *others):
        """C = alpha op(A) op(B) + beta C, where op(A) is m by k, op(B) is k by n, and all lie column by column."""
        state = self.cuda.objects[handle]
        a, b, beta, c, count = others[:3], others[3:6], others[6], others[7:10], others[10]
        alpha, beta = (np.ctypeslib.as_ctypes_type(dtype).from_address(each).value for each in (alpha, beta))
        assert state.workspace or state.stream is None, "it would allocate under capture"
        assert {turn_a, turn_b} <= {0, 1}

        def stack(address, leading, apart, rows, columns, turned=False):
            if turned:
                return stack(address, leading, apart, columns, rows).mT
            size = dtype.itemsize * ((count - 1) * apart + (columns - 1) * leading + rows)
            assert leading >= rows and self.cuda.pool.holds(address, size)
            strides = [dtype.itemsize * each for each in (apart, 1, leading)]
            return np.ndarray((count, rows, columns), dtype, (ctypes.c_char * size).from_address(address), 0, strides)

        @np.errstate(all="ignore")
        def work():
            left, right, result = stack(*a, m, k, turn_a), stack(*b, k, n, turn_b), stack(*c, m, n)
            assert not np.shares_memory(result, left) and not np.shares_memory(result, right)
            if dtype == np.float32 and (self.sloppy or state.mode != 2):
                left, right = (((x.view(np.int32) + 2**12) & -(2**13)).view(dtype) for x in (left, right))
            result[...] = alpha * (left @ right) + (beta * result if beta else 0)

        self.cuda.enqueue(state.stream, work)
