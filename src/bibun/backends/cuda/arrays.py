"""Arrays on the GPU. Eagerly, each primitive is compiled as a tape of its own, so it needs no second definition."""

import functools
import math
import weakref
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from bibun.backends.cuda import driver, members
from bibun.backends.cuda.launcher import Launcher, lock
from bibun.backends.cuda.trials import library_wins
from bibun.ops.devices import DeviceArray, suits_a_thread
from bibun.ops.operands import numeric_array, numeric_dtype
from bibun.ops.primitive import ArrayType, Primitive, Shape, Value, type_of
from bibun.tape.tracing import Traced, tracing

_DLPACK_CUDA = 2

suits_a_thread["cuda"] = members.suits_a_thread


class Borrowed:
    """The memory of another library's array. Nothing of bibun's writes into it."""

    def __init__(self, owner: Any) -> None:
        self.owner, self.ptr = owner, owner.data.ptr
        weakref.finalize(self, _give_back, driver.current(), owner).atexit = False


def _give_back(device: driver.Driver, _: Any) -> None:
    """The owner may hand the memory straight to work on another stream, so bibun's kernels must be done with it."""
    device.enter()
    device.wait()


class CudaArray(DeviceArray):
    """Its values lie in C order in `memory`. Snapshots share that, so an eager write takes new memory instead."""

    __slots__ = ("dtype", "memory", "scalar", "shape")
    shape: Shape
    dtype: np.dtype
    base = None
    flags = SimpleNamespace(c_contiguous=True, writeable=True)

    def __init__(self, memory: Any, shape: Shape, dtype: np.dtype, scalar: bool = False) -> None:
        self.memory, self.shape, self.dtype, self.scalar = memory, shape, dtype, scalar
        self._origin = self._views = None

    @property
    def is_scalar(self) -> bool:
        return self.scalar

    def mark_as_array(self) -> None:
        self.scalar = False

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Value:
        kinds = tuple((x,) if type(x) in (int, bool) else (type_of(x), type(x) is CudaArray) for x in operands)
        # The types of the numbers count too, since 1 == True.
        launcher = _compiled(primitive, kinds, tuple(params.items()), tuple(map(type, operands)))
        results = [empty(kind.shape, kind.dtype) for kind in launcher.result_types]
        with lock:
            launcher.launch([*(x for x in operands if type(x) not in (int, bool)), *results])
        for result in results:
            result.scalar = not result.shape and not primitive.views
        return tuple(results) if primitive.multiple else results[0]

    def snapshot(self) -> "CudaArray":
        return CudaArray(self.memory, self.shape, self.dtype, self.scalar)

    def duplicate(self) -> "CudaArray":
        """A copy in memory of its own."""
        copy = empty(self.shape, self.dtype)
        driver.current().copy(copy.memory.ptr, self.memory.ptr, self.nbytes)
        return copy

    def rebind(self, value: "CudaArray") -> None:
        self.memory = value.memory

    def fetch_into(self, array: np.ndarray) -> None:
        assert array.dtype == self.dtype and array.flags.c_contiguous and array.size <= self.size
        device = driver.current()
        device.enter()
        device.download(array, self.memory.ptr)

    def concretize(self) -> np.ndarray:
        self.fetch_into(array := np.empty(self.shape, self.dtype))
        array.flags.writeable = False  # A write into this copy would be lost.
        return array

    def item(self) -> Any:
        return self.concretize().item()

    def __bool__(self) -> bool:
        return bool(self.concretize())

    def __index__(self) -> int:
        return self.concretize().__index__()

    def __format__(self, spec: str) -> str:
        return format(self.concretize(), spec)

    def __repr__(self) -> str:
        shown = np.array2string(self.concretize(), separator=", ", prefix="CudaArray(")
        return f"CudaArray({shown}, dtype={self.dtype})"

    def __dlpack__(self, **options: Any) -> Any:
        """The consumer holds `memory` as a snapshot does, so bibun's later writes go elsewhere."""
        cupy = driver.current().cupy
        with cupy.cuda.Stream.null:  # The consumer's stream is made to wait for this one.
            if isinstance(self.memory, Borrowed):
                return self.memory.owner.view().__dlpack__(**options)
            return cupy.ndarray(self.shape, self.dtype, self.memory).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, driver.current().ordinal

    def __reduce__(self) -> tuple[Any, ...]:
        return upload, (self.concretize(),)


def empty(shape: Shape, dtype: np.dtype) -> CudaArray:
    return CudaArray(driver.current().allocate(math.prod(shape) * dtype.itemsize), shape, dtype)


def upload(data: Any) -> CudaArray:
    data = numeric_array(data)
    data = np.asarray(data, data.dtype.newbyteorder("="), order="C")
    device, array = driver.current(), empty(data.shape, data.dtype)
    device.enter()
    device.upload(array.memory.ptr, data)
    return array


def borrow(source: Any) -> CudaArray:
    """Another library's array on this GPU. It is copied only if it is not in C order."""
    device, place = driver.current(), tuple(map(int, source.__dlpack_device__()))
    if place != (_DLPACK_CUDA, device.ordinal):
        raise ValueError(
            f"the array is on DLPack's device {place}, but bibun uses the CPU and CUDA's GPU {device.ordinal}; move it."
        )
    device.enter()
    with device.cupy.cuda.Stream.null:  # This stream is made to wait for the producer's.
        array = device.cupy.from_dlpack(source)
        dtype = numeric_dtype(array.dtype)
        return CudaArray(Borrowed(device.cupy.asarray(array, order="C")), array.shape, dtype)


@functools.lru_cache(maxsize=4096)
def _compiled(primitive: Primitive, kinds: tuple[Any, ...], params: tuple[Any, ...], _: tuple[type, ...]) -> Launcher:
    with tracing() as trace:
        operands = [trace.argument(kind[0]) if isinstance(kind[0], ArrayType) else kind[0] for kind in kinds]
        result = next(x for x in operands if isinstance(x, Traced)).apply(primitive, operands, dict(params))
        tape = trace.finish(result if primitive.multiple else [result])
    places = [kind[1] for kind in kinds if isinstance(kind[0], ArrayType)]
    return Launcher(tape, {}, [n for n, on_device in enumerate(places) if not on_device], library_wins, replayed=False)
