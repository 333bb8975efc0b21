"""The array API's namespace for bibun's arrays. It is NumPy's, but for a conversion that keeps derivatives."""

from typing import Any

import numpy as np

from bibun.ops.operands import operand
from bibun.ops.primitive import Wrapper
from bibun.ops.special import scipy_ufunc

__array_api_version__ = np.__array_api_version__


def asarray(obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None) -> Any:
    x = operand(obj) if isinstance(obj, Wrapper | np.ndarray | list | tuple) else obj
    if not isinstance(x, Wrapper):
        return np.asarray(obj, dtype, device=device, copy=copy)
    if copy is False and dtype is not None and dtype != x.dtype:
        raise ValueError(f"a {x.dtype} array cannot become {np.dtype(dtype)} without a copy.")
    return np.astype(x, x.dtype if dtype is None else dtype, copy=bool(copy))  # type: ignore[call-overload]


class _Ufuncs:
    def __getattr__(self, name: str) -> Any:
        return found if isinstance(found := scipy_ufunc(name), np.ufunc) else None


def __getattr__(name: str) -> Any:
    if name == "special":  # SciPy looks here for a library's own versions of its ufuncs.
        return _Ufuncs()
    if name.startswith("_") and name != "__array_namespace_info__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(np, name)
