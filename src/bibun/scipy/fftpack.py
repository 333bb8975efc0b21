"""`scipy.fftpack`'s complex, cosine and sine transforms, in terms of `scipy.fft`'s."""

from collections.abc import Callable
from typing import Any

import scipy.fftpack

from bibun.ops.primitive import Value
from bibun.scipy import fft as modern
from bibun.scipy.rows import stands_for, the_rest_of

__getattr__ = the_rest_of(scipy.fftpack)


def _complex(name: str) -> Callable[..., Value]:
    function = getattr(modern, name)
    if name.endswith("fft"):
        return lambda x, n=None, axis=-1, overwrite_x=False: function(x, n, axis)
    default = (-2, -1) if name.endswith("2") else None
    return lambda x, shape=None, axes=default, overwrite_x=False: function(x, shape, axes)


def _real(name: str) -> Callable[..., Value]:
    """With no norm, an inverse here divides by nothing."""
    function, plain = getattr(modern, name), "forward" if name.startswith("i") else None

    def transform(x: Any, type: int, size: Any, axes: Any, norm: str | None) -> Value:
        if norm not in (None, "ortho"):
            raise ValueError(f"scipy.fftpack's norm is None or 'ortho', not {norm!r}.")
        return function(x, type, size, axes, norm or plain)

    if name.endswith("n"):
        return lambda x, type=2, shape=None, axes=None, norm=None, overwrite_x=False: transform(
            x, type, shape, axes, norm
        )
    return lambda x, type=2, n=None, axis=-1, norm=None, overwrite_x=False: transform(x, type, n, axis, norm)


for _stem in ("fft", "fft2", "fftn", "dct", "dctn", "dst", "dstn"):
    for _name in (_stem, f"i{_stem}"):
        globals()[_name] = stands_for(getattr(scipy.fftpack, _name))((_complex if "f" in _name else _real)(_name))
