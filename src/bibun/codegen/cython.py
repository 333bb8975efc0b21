"""The C functions that SciPy's Cython modules export, which generated code calls with no Python between."""

import ctypes
import functools
import importlib
import re


@functools.cache
def exported(module: str, name: str) -> dict[bytes, int]:
    """A function's address for each C signature that it has."""
    api, found = ctypes.pythonapi, {}
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", api))
    for key, capsule in importlib.import_module(module).__pyx_capi__.items():
        if re.fullmatch(rf"(__pyx_fuse_\d+)?{name}", key):
            found[name_of(capsule)] = unwrap(capsule, name_of(capsule))
    return found
