"""Reads the names of parameters from the signatures of a user's functions."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any

import numpy as np

Function = Callable[..., Any]


def read_parameters(function: Function, given: int | tuple[str, ...]) -> tuple[list[str], dict[str, float]]:
    """The names of the arguments after x, and the defaults that they have."""
    if not callable(function):
        raise TypeError(f"the model must be a function model(x, a, b, ...), but is {type(function).__name__}.")
    arguments = list(inspect.signature(function).parameters.values())
    named = [each for each in arguments if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)][1:]
    rest = [each.name for each in arguments if each.kind is each.VAR_POSITIONAL]
    # An argument such as mode="same" is an option, and so is all that follows it.
    numeric = [each.default is each.empty or type(each.default) in (int, float, np.float64, NoneType) for each in named]
    named = named[: [*numeric, False].index(False)]
    # One whose default is None is a parameter only if it is given a value: by name, or by a list that reaches it.
    named = [
        each
        for at, each in enumerate(named)
        if each.default is not None or (each.name in given if isinstance(given, tuple) else at < given)
    ]
    names = [each.name for each in named]
    defaults = {each.name: float(each.default) for each in named if each.default not in (each.empty, None)}
    if isinstance(given, tuple):
        names += [name for name in given if name not in names] if rest else []
    elif rest and given > len(names):
        names += [f"{rest[0]}{at}" for at in range(given - len(names))]
    elif given > len(names) or not defaults.keys() >= set(names[given:]):
        raise ValueError(f"start has {given} values, but the model has {len(names)} parameters: {', '.join(names)}.")
    else:
        names = names[:given]
    if not names:
        raise ValueError("the model names no parameters; write model(x, a, b, ...), or give start for model(x, *args).")
    return names, defaults


def places_of(names: Sequence[str]) -> dict[str, int | slice]:
    """Where each of the model's arguments is among the parameters. A vector `c` is there as `c[0]`, `c[1]`, ..."""
    places: dict[str, int | slice] = {}
    for at, name in enumerate(names):
        whole, _, index = name.partition("[")
        places[whole] = slice(at - int(index[:-1]), at + 1) if index else at
    return places


def gathered(values: Sequence[Any], place: int | slice) -> Any:
    return values[place] if isinstance(place, int) else np.stack(values[place], axis=-1)


def taking(function: Function, names: Sequence[str]) -> Function:
    """The model as a function of x and these parameters in turn, though it may have other arguments between them."""
    if list(wholes := places_of(names)) != list(names):
        inner, parts = taking(function, list(wholes)), list(wholes.values())
        return lambda x, *values: inner(x, *[gathered(values, place) for place in parts])
    arguments = list(inspect.signature(function).parameters.values())[1:]
    places = {each.name: at for at, each in enumerate(arguments)}
    if not places.keys() >= set(names) or not any(
        each.default is None and each.name not in names for each in arguments[: max(places[name] for name in names)]
    ):
        return function
    return lambda x, *values: function(x, **dict(zip(names, values, strict=True)))


def argument_names(function: Function, names: Sequence[str], role: str) -> list[str]:
    """The parameters that a function takes, by the names of its arguments."""
    if not callable(function):
        raise TypeError(f"{role} must be a function of parameters, such as lambda {names[0]}: 2 * {names[0]}.")
    arguments = inspect.signature(function).parameters.values()
    wanted = [each.name for each in arguments if each.default is each.empty or each.name in names]
    if unknown := [name for name in wanted if name not in names]:
        raise ValueError(f"{role} takes {unknown[0]!r}, but the model's parameters are {', '.join(names)}.")
    return wanted


def ordered_ties(tied: Mapping[str, Function], names: Sequence[str]) -> list[tuple[str, list[str]]]:
    if not tied:
        return []
    import graphlib

    sources = {name: argument_names(tie, names, f"the tie of {name}") for name, tie in tied.items()}
    try:
        return [(name, sources[name]) for name in graphlib.TopologicalSorter(sources).static_order() if name in tied]
    except graphlib.CycleError as error:
        raise ValueError(f"the ties go round in a circle: {' -> '.join(error.args[1])}. Free one of them.") from None
