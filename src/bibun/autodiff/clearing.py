"""Clears gradients, for modules and optimizers."""

from collections.abc import Iterable

from bibun.autodiff import presence
from bibun.autodiff.variable import Variable


def clear_gradients(variables: Iterable[Variable], set_to_none: bool) -> None:
    for variable in variables:
        if set_to_none:
            variable._grad = None
        elif (present := presence.of(variable.grad)) is not False:
            variable.grad = 0
            if present is not True:  # Eagerly it would stay None where a branch that was not taken had left it so.
                presence.keep(variable.grad, present)
