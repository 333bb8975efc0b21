"""A user's function of trees, seen as a function from a list of arrays to a list of arrays."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from types import MethodType
from typing import Any, ParamSpec

import numpy as np

from bibun import dialect
from bibun.autodiff.boundaries import fresh, is_numeric
from bibun.ops.operands import Proxy, array_operand
from bibun.ops.primitive import Value, Wrapper
from bibun.ops.views import Mutable
from bibun.trees import Structure, flatten, paths, unflatten

Options = ParamSpec("Options")


class Partition:
    """A tree, of which the leaves that are `chosen` can be swapped for others."""

    def __init__(self, tree: Any, chosen: Callable[[Any], bool]) -> None:
        leaves, self.structure = flatten(tree, hold_integers=True)
        self.flags = [chosen(leaf) for leaf in leaves]
        self.chosen = [leaf for leaf, flag in zip(leaves, self.flags, strict=True) if flag]
        self.others = [leaf for leaf, flag in zip(leaves, self.flags, strict=True) if not flag]

    def rebuild(self, chosen: Iterable[Any]) -> Any:
        new, others = iter(chosen), iter(self.others)
        return unflatten(self.structure, [next(new if flag else others) for flag in self.flags])


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, Wrapper | Proxy | np.ndarray) and is_numeric(leaf)


_NO_AUX = Partition(None, _is_array)


class FlatFunction:
    """Calls `function` on the tree of its arguments, and returns the leaves of its output, then the arrays in its aux.

    A call leaves behind what is needed to put those together again.
    """

    output: Structure
    aux: Partition

    def __init__(
        self,
        function: Callable[[Any], Any],
        argument: Structure,
        has_aux: bool,
        transform: str,
        arrays: Sequence[int] = (),
    ) -> None:
        self.function, self.argument, self.has_aux, self.transform = function, argument, has_aux, transform
        self.arrays = arrays
        """The positions of the leaves that were given as 0-d arrays. Any other with no axes is a scalar."""

    def __call__(self, *leaves: Value) -> list[Value]:
        for position in self.arrays:
            if isinstance(leaves[position], Mutable):
                leaves[position].mark_as_array()
        output, aux = self.function(unflatten(self.argument, leaves)), None
        if self.has_aux:
            if not isinstance(output, tuple | list) or len(output) != 2:
                raise TypeError(
                    f"with has_aux=True, the function given to {self.transform} must return a pair (value, aux), "
                    f"but it returned the structure {flatten(output)[1]}."
                )
            output, aux = output
        results, self.output = flatten(output, hold_integers=True)
        for index, y in enumerate(results):
            if not is_numeric(y):
                raise TypeError(
                    f"{self.transform} needs a function that returns arrays of numbers, but "
                    f"{paths(self.output, 'its result')[index]} is {described(y)}."
                    + " Return the .data of an xarray result."
                    * type(y).__module__.startswith("xarray")
                )
        self.aux = _NO_AUX if aux is None else Partition(aux, _is_array)
        return results + self.aux.chosen

    def output_of(self, results: Sequence[Value]) -> Any:
        return unflatten(self.output, map(fresh, results[: self.output.size]))

    def aux_of(self, results: Sequence[Value]) -> Any:
        return self.aux.rebuild(map(fresh, results[self.output.size :]))


def select(
    function: Callable[..., Any], argnums: Any, args: tuple, kwargs: dict[str, Any], has_aux: bool, transform: str
) -> tuple[FlatFunction, list[Value]]:
    """The function of the arguments at `argnums` alone, and the leaves of those."""
    several = type(argnums) is not int and isinstance(argnums, Sequence)
    positions = [operator.index(each) for each in (argnums if several else [argnums])]
    if positions and not -len(args) <= min(positions) <= max(positions) < len(args):
        raise TypeError(
            f"{transform} has argnums={argnums}, but the call has {len(args)} positional arguments. "
            "Pass by position each argument to differentiate."
        )
    positions = [each % len(args) for each in positions]
    if len(set(positions)) != len(positions):
        raise ValueError(f"argnums={argnums} names an argument twice.")

    def with_the_rest(chosen: Any) -> Any:
        given = list(args)
        for at, position in enumerate(positions):
            given[position] = chosen[at] if several else chosen
        return dialect.call(function, *given, **kwargs)

    tree = tuple(args[each] for each in positions) if several else args[positions[0]]
    return of_floats(with_the_rest, tree, has_aux, transform)


def of_floats(
    function: Callable[[Any], Any], tree: Any, has_aux: bool, transform: str
) -> tuple[FlatFunction, list[Value]]:
    """The flat form of a function of `tree`, and the leaves of that, which must be floats."""
    leaves, structure = flatten(tree, hold_integers=True)
    arrays = []
    for index, x in enumerate(leaves):
        if isinstance(x, np.ndarray | Mutable) and not x.shape and not getattr(x, "is_scalar", False):
            arrays.append(index)
        if not isinstance(x, Wrapper | float | int | complex) and not hasattr(x, "__array__"):
            remedy = (
                "Pass arrays, alone or in tuples, lists, dicts and dataclasses; for a Module, see nn.functional_call."
            )
        elif (x := array_operand(x)).dtype.kind not in "fc":
            remedy = "Write 3.0 for 3, or convert it with astype(float)."
        else:
            leaves[index] = x
            continue
        raise TypeError(
            f"{transform} differentiates with respect to floats, but {paths(structure, 'the argument')[index]} "
            f"is {described(x)}. {remedy}"
        )
    return FlatFunction(function, structure, has_aux, transform, arrays), leaves


def described(x: Any) -> str:
    return f"of dtype {x.dtype}" if isinstance(x, Wrapper | np.ndarray | np.generic) else f"of type {type(x).__name__}"


class Derived(functools.partial):
    """The function that a transform returns. It is pickled and copied as the call that made it."""

    _recipe: tuple[Callable[..., Any], tuple]
    __name__: str

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        return self._recipe

    def __repr__(self) -> str:
        return f"<function {self.__name__}>"


def function_transform(make: Callable[Options, Callable[..., Any]]) -> Callable[Options, Callable[..., Any]]:
    """Declare a function of functions. What it makes gets a name, and the signature of the original."""
    name = make.__name__

    @functools.wraps(make)
    def public(fun: Any, *args: Any, **kwargs: Any) -> Any:
        if not callable(fun):
            raise TypeError(f"{name} takes a function, but got a value {described(fun)}; write {name}(f)(x).")
        derived = Derived(make(fun, *args, **kwargs))
        label = f"{name}({getattr(fun, '__name__', type(fun).__name__)})"
        recipe = functools.partial(public, **kwargs), (fun, *args)
        vars(derived).update(__name__=label, __qualname__=label, __wrapped__=fun, _recipe=recipe)
        return derived

    return public  # type: ignore[return-value]
