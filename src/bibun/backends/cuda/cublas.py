"""Calls cuBLAS directly, since CuPy's wrappers refuse to be captured in a graph."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_longlong, c_size_t, c_void_p
from importlib import import_module
from typing import Any

from bibun.backends.cuda.products import Product

WORKSPACE_BYTES = 2**25
_PEDANTIC = 2
"""The math mode that computes in the precision asked for, and so never in TF32."""
_NO_MEMORY = 3


def library() -> Any:
    return ctypes.CDLL(import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas").abs_path)


class Cublas:
    def __init__(self, workspace: Any) -> None:
        """All products share `workspace`, so no two may run at once."""
        self._library, self._workspace, self._handle = library(), workspace, c_void_p()
        self._call("cublasCreate_v2", byref(self._handle))
        self._call("cublasSetMathMode", self._handle, _PEDANTIC)

    def multiply(self, product: Product, addresses: Sequence[int], stream: c_void_p | None) -> None:
        # Setting the stream drops the workspace. Without one, cuBLAS would allocate, which a child graph may not.
        self._call("cublasSetStream_v2", self._handle, stream)
        self._call("cublasSetWorkspace_v2", self._handle, c_void_p(self._workspace.ptr), c_size_t(WORKSPACE_BYTES))
        dtype, stack, rows, columns, depth, left, right = product
        letter, real = ("S", ctypes.c_float) if dtype.itemsize == 4 else ("D", ctypes.c_double)
        # The library reads column by column, so it is asked for the transposed product, with the factors swapped.
        self._call(
            f"cublas{letter}gemmStridedBatched",
            *(self._handle, int(right.by_columns), int(left.by_columns), columns, rows, depth, byref(real(1))),
            *(c_void_p(addresses[1]), right.between_lines, c_longlong(right.between_matrices)),
            *(c_void_p(addresses[0]), left.between_lines, c_longlong(left.between_matrices)),
            *(byref(real(0)), c_void_p(addresses[2]), columns, c_longlong(rows * columns), stack),
        )

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise (MemoryError if status == _NO_MEMORY else RuntimeError)(f"cuBLAS failed in {name} (error {status}).")
