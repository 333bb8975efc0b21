"""The rows of `polyval`, `chebder`, `leg2poly` and the like."""

from collections.abc import Callable
from typing import Any

from bibun.dialect.table import wrappers_in
from bibun.ops.functions.queries import leave_to_numpy
from bibun.polynomial.bases import BASES, OPERATIONS, apply
from bibun.scipy.rows import stands_for

FUNCTIONS: dict[str, Callable[..., Any]] = {}
_TRIMMING = ("add", "sub", "mulx", "mul", "div", "pow", "int", "roots", "substituted")


def _declare(module: str, name: str, operation: str, basis: str, **options: Any) -> None:
    def implementation(*args: Any, **kwargs: Any) -> Any:
        if operation in _TRIMMING:
            leave_to_numpy(name, *wrappers_in([*args, *kwargs.values()]))
        return apply(operation, basis, *args, **kwargs, **options)

    if callee := getattr(BASES[module].module, name, None):
        FUNCTIONS[name] = stands_for(callee)(implementation)


for _name, _basis in BASES.items():
    for _operation in OPERATIONS:
        _declare(_name, _basis.prefix + _operation, _operation, _name)
    _declare(_name, f"{_basis.prefix}2poly", "substituted", _name, target="Polynomial")
    _declare(_name, f"poly2{_basis.prefix}", "substituted", "Polynomial", target=_name)
