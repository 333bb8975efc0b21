"""Arrays on the GPU. Eagerly, each primitive is compiled as a tape of its own, so it needs no second definition."""

import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from bibun.backends.cuda import driver
from bibun.backends.cuda.launcher import Launcher, lock
from bibun.backends.cuda.trials import library_wins
from bibun.ops.devices import DeviceArray
from bibun.ops.operands import real_array
from bibun.ops.primitive import ArrayType, Primitive, Shape, Value, type_of
from bibun.tape.tracing import Traced, tracing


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

    def concretize(self) -> np.ndarray:
        device, array = driver.current(), np.empty(self.shape, self.dtype)
        device.enter()
        device.download(array, self.memory.ptr)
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

    def __reduce__(self) -> tuple[Any, ...]:
        return upload, (self.concretize(),)


def empty(shape: Shape, dtype: np.dtype) -> CudaArray:
    return CudaArray(driver.current().allocate(math.prod(shape) * dtype.itemsize), shape, dtype)


def upload(data: Any) -> CudaArray:
    data = real_array(data)
    data = np.asarray(data, data.dtype.newbyteorder("="), order="C")
    device, array = driver.current(), empty(data.shape, data.dtype)
    device.enter()
    device.upload(array.memory.ptr, data)
    return array


@functools.lru_cache(maxsize=4096)
def _compiled(primitive: Primitive, kinds: tuple[Any, ...], params: tuple[Any, ...], _: tuple[type, ...]) -> Launcher:
    with tracing() as trace:
        operands = [trace.argument(kind[0]) if isinstance(kind[0], ArrayType) else kind[0] for kind in kinds]
        result = next(x for x in operands if isinstance(x, Traced)).apply(primitive, operands, dict(params))
        tape = trace.finish(result if primitive.multiple else [result])
    places = [kind[1] for kind in kinds if isinstance(kind[0], ArrayType)]
    return Launcher(tape, {}, [n for n, on_device in enumerate(places) if not on_device], library_wins, replayed=False)
