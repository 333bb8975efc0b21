"""Takes other libraries' arrays through DLPack."""

from typing import Any

import numpy as np

from bibun.ops.operands import numeric_array

_CPU, _PINNED = 1, 3


def from_dlpack(array: Any) -> Any:
    """An array of PyTorch's, CuPy's or JAX's as one that bibun can use, on the same device and in the same memory.

    That is an ndarray on the CPU, and a `CudaArray` on the GPU, where an array that is not in C order is copied.
    """
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(f"a {type(array).__name__} does not support DLPack; pass an array, or a Variable's .data.")
    if array.__dlpack_device__()[0] in (_CPU, _PINNED):
        return numeric_array(np.from_dlpack(array))
    from bibun.backends.cuda.arrays import borrow  # Most programs never need the GPU's modules.

    return borrow(array)
