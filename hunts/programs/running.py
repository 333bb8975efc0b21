"""The names that a program's source may use. To try a printed program, run it in `surroundings()`."""

import types
from typing import Any
from unittest import mock

import numpy as np

import bibun as bb
from bibun.capture.forms import BRANCHES, joined
from bibun.ops.primitive import Wrapper, type_of
from tests.ops.samples import NAMES, leaves

LAYOUTS = {
    "plain": lambda x: x,
    "columns": lambda x: x.T.copy().T,
    "strided": lambda x: np.stack([x, x], -1)[..., 0],
    "reversed": lambda x: np.flip(np.flip(x).copy()) if x.ndim else x,
}
_KEPT = ["grad", "jvp", "vjp", "jacobian", "hessian", "scan", "while_loop", "cond"]


class Box:
    """An object of the user's."""


def data(values: Any, shape: tuple[int, ...], dtype: str, layout: str = "plain") -> np.ndarray:
    return LAYOUTS[layout](np.array(values, dtype).reshape(shape))


def bare(x: Any) -> Any:
    return x.data if isinstance(x, Wrapper) else x


def total(*results: Any) -> Any:
    """One float that depends on each element in its own way."""
    terms = [np.sum(x * np.cos(np.arange(x.size)).reshape(x.shape).astype(np.float32)) for x in results]
    return sum(terms[1:], terms[0])


def backward(loss: Any) -> None:
    if isinstance(loss, bb.Variable) and loss.requires_grad:
        loss.backward()


def _looped(function: Any, in_axes: int = 0) -> Any:
    return lambda xs: np.stack([function(x.copy()) for x in np.moveaxis(xs, in_axes, 0)])


class Thorough:
    """bibun, but that the branch which is not taken and the body of a loop of no steps run too, as in a trace."""

    def __getattr__(self, name: str) -> Any:
        return getattr(bb, name)

    def cond(self, chosen: Any, first: Any, second: Any, x: Any) -> Any:
        joined(type_of(first(x)), type_of(second(x)), "cond's result", BRANCHES)
        return bb.cond(chosen, first, second, x)

    def while_loop(self, test: Any, body: Any, start: Any) -> Any:
        body(start)
        return bb.while_loop(test, body, start)


def surroundings(*, plain: bool = False) -> dict[str, Any]:
    """With `plain`, parameters are ndarrays, `vmap` is a loop and `checkpoint` does nothing: their oracle."""
    library: Any = bb
    if plain:
        kept = {name: getattr(bb, name) for name in _KEPT}
        kept["optim"] = mock.Mock()  # The oracle calls the model alone.
        library = types.SimpleNamespace(**kept, Parameter=lambda x: x, vmap=_looped, checkpoint=lambda f: f)
    ours = {each.__name__: each for each in (Box, data, bare, total, backward, leaves)}
    return {"__name__": "program", **NAMES, **ours, "bb": library, "nan": np.nan, "inf": np.inf}
