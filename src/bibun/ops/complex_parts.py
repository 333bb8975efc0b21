"""The primitives that take complex numbers apart and put them together. They are linear, but only over the reals.

Inside the engine a cotangent `g` of `z` means that the loss changes by `real(g * dz)`. Every rule of a holomorphic
function is then the one for real numbers, with no conjugate in it. Users see the conjugate of `g`, as in PyTorch, since
that is the direction of steepest ascent.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.ops.primitive import ArrayType, Params, Value, is_complex, type_of
from bibun.ops.registry import implements
from bibun.ops.shaping import cast
from bibun.ops.slopes import Elementwise, common_dtype
from bibun.ops.windows import filled


def real_counterpart(dtype: np.dtype) -> np.dtype:
    """The dtype of a complex number's parts. Any other stays."""
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype


def complex_counterpart(dtype: np.dtype) -> np.dtype:
    return np.promote_types(dtype, np.complex64)


class RealLinear(Elementwise):
    """It is its own forward derivative, and has a transpose for each operand."""

    def __init__(self, function: Callable[..., Any], name: str, *transposes: Callable[[Value], Value]) -> None:
        super().__init__(function, [1] * len(transposes), name)
        self.transposes = transposes

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value, active: Any = ()) -> Value:
        return self(*filled(tangents, operands))

    def masked_vjp(self, gradient: Any, mask: Any, wanted: Any, operands: Any, result: Any, params: Params) -> tuple:
        parts = [transpose(gradient) if flag else None for transpose, flag in zip(self.transposes, wanted, strict=True)]
        return parts, [mask] * len(parts)


class Component(RealLinear):
    """The real or the imaginary part of a complex array. As in NumPy, it is a view."""

    views = True

    def dtypes(self, *types: ArrayType) -> Sequence[np.dtype]:
        return [types[0].dtype, real_counterpart(types[0].dtype)]

    def written(self, z: Value, part: Value) -> Value:
        """A copy of `z` with `part` in this place."""
        return join(part, imag(z)) if self is real else join(real(z), part)


class Join(RealLinear):
    def dtypes(self, *types: ArrayType) -> Sequence[np.dtype]:
        return _join_dtypes(common_dtype(*types))


def _join_dtypes(dtype: np.dtype) -> list[np.dtype]:
    whole = complex_counterpart(dtype)
    return [real_counterpart(whole), real_counterpart(whole), whole]


def _join(x: Any, y: Any) -> Any:
    result = np.empty(np.broadcast(x, y).shape, _join_dtypes(np.result_type(x, y))[-1])
    result.real, result.imag = x, y
    return result[()]


real: Component = Component(np.real, "real", lambda g: join(g, 0.0))
imag: Component = Component(np.imag, "imag", lambda g: join(0.0, -g))
join: Join = Join(_join, "complex", real, lambda g: -imag(g))
"""`x + 1j * y`, but exact where a part is infinite or a signed zero."""
_conjugate: RealLinear = RealLinear(np.conjugate, "conjugate", lambda g: _conjugate(g))


@implements(np.conjugate)
def conjugate(x: Value) -> Value:
    return _conjugate(x) if is_complex(x) else cast(x, dtype=_conjugate.dtypes(type_of(x))[-1])


def conj(x: Value) -> Value:
    """The conjugate. What is not complex comes back itself, None too."""
    return _conjugate(x) if x is not None and is_complex(x) else x


def adjoint(a: Value) -> Value:
    """The conjugate transpose of each matrix."""
    return conj(a).mT


def real_part(x: Value) -> Value:
    """A value, not a live view. What is not complex comes back itself."""
    if not is_complex(x):
        return x
    return real(x)


def squared_size(x: Value) -> Value:
    """`abs(x) ** 2`, with no root taken."""
    return np.square(real(x)) + np.square(imag(x)) if is_complex(x) else np.square(x)
