"""How a ufunc of `scipy.special` gets its meaning: as a primitive over SciPy's C function, or as a formula."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from bibun.codegen.elementwise import LOWERING_RULES, LoweringRule
from bibun.codegen.support import NATIVE_ELEMENTWISE
from bibun.codegen.transcendental import from_scipy
from bibun.ops.complex_parts import real_counterpart
from bibun.ops.primitive import ArrayType, Value, type_of
from bibun.ops.registry import SCIPY_UFUNCS, Implementation, Unsupported, unsupported
from bibun.ops.shaping import as_dtype
from bibun.ops.slopes import Elementwise, Slope, loop_dtypes
from bibun.ops.special import scipy_ufunc


class Special(Elementwise):
    """An operand whose slope is None, such as an order, has a derivative that is not known. Asking for it raises."""

    def __init__(self, name: str, slopes: Sequence[Slope]) -> None:
        super().__init__(self._in_floats, slopes, name)
        self.ufunc = scipy_ufunc(name)

    def dtypes(self, *types: ArrayType) -> Sequence[np.dtype]:
        return _inexact_loop(self.ufunc, types)

    def _in_floats(self, *operands: Any) -> Any:
        """In double precision, as compiled code's calls are."""
        *dtypes, result = self.dtypes(*map(type_of, operands))
        wide = [as_dtype(x, np.promote_types(x.dtype, float)) for x in map(as_dtype, operands, dtypes)]
        return self.ufunc(*wide).astype(result, copy=False)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value, active: Any = ()) -> Value:
        self._check([tangent is not None for tangent in tangents])
        return super().jvp(tangents, operands, result, active)

    def masked_vjp(self, gradient: Any, mask: Any, wanted: Any, operands: Any, result: Any, params: Any) -> tuple:
        self._check(wanted)
        return super().masked_vjp(gradient, mask, wanted, operands, result, params)

    def differentiable_operands(self, operands: Sequence[Any]) -> list[bool]:
        return [True] * len(operands)

    def _check(self, wanted: Sequence[bool]) -> None:
        for flag, slope, place in zip(wanted, self.slopes, ("first", "second", "third"), strict=False):
            if flag and slope is None:
                self._refuse(place)

    def _refuse(self, place: str) -> NoReturn:
        raise Unsupported(
            f"scipy.special.{self.name} has no derivative in its {place} argument. If that is meant to be a "
            "constant, pass it through bb.stop_gradient."
        )


def _inexact_loop(ufunc: np.ufunc, types: Iterable[ArrayType]) -> list[np.dtype]:
    """The dtypes of SciPy's loop, but with floats where it takes an order as an integer."""
    dtypes = loop_dtypes(ufunc, types)
    return [dtype if dtype.kind in "fc" else real_counterpart(dtypes[-1]) for dtype in dtypes]


def formula_for(name: str, *, takes_complex: bool = False) -> Callable[[Implementation], Implementation]:
    """Declare the meaning of a ufunc. It gets its operands in the dtypes in which SciPy would compute."""

    def register(function: Implementation) -> Implementation:
        def dispatched(*operands: Value) -> Value:
            dtypes = _inexact_loop(scipy_ufunc(name), map(type_of, operands))
            if dtypes[-1].kind == "c" and not takes_complex:
                raise unsupported(f"scipy.special.{name} of complex numbers")
            with np.errstate(all="ignore"):
                return function(*map(as_dtype, operands, dtypes))

        SCIPY_UFUNCS[name] = dispatched
        return function

    return register


def declare_complex(name: str, *slopes: Slope) -> Special:
    """A holomorphic ufunc, with a slope for each operand. Compiled code calls Python for it."""
    return formula_for(name, takes_complex=True)(Special(name, slopes))


def declare(name: str, *slopes: Slope, takes_complex: bool = False) -> Special:
    """A ufunc with a slope for each operand. For real numbers, compiled code calls SciPy's C function."""
    primitive = formula_for(name, takes_complex=takes_complex)(Special(name, slopes))
    LOWERING_RULES[name] = LoweringRule(from_scipy(name), cycles=400, needs_host=True)
    NATIVE_ELEMENTWISE[primitive] = "f"
    return primitive


def series(x: Value, coefficients: Sequence[float]) -> Value:
    """The polynomial with these coefficients, the constant first."""
    return functools.reduce(lambda total, each: total * x + each, reversed(coefficients))
