"""Turns a function of bibun's arrays into one of the book's, which gives a variable whatever it is given."""

import functools
from collections.abc import Callable
from typing import Any

from bibun.autodiff import variable as engine
from bibun.dezero.core import Variable, as_result, as_variable


def on_variables(function: Callable[..., Any]) -> Callable[..., Any]:
    """Arrays beside a variable stay constants, which saves working out gradients that nobody can read."""

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        for each in args:
            if isinstance(each, engine.Variable):
                break
        else:
            args = (*map(as_variable, args[:1]), *args[1:])
        result = function(*args, **kwargs)
        return result if type(result) is Variable else as_result(result)

    return wrapped
