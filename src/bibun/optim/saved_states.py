"""Checks a saved state against an optimizer, before any of it is loaded."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bibun.optim.groups import checked
from bibun.optim.rule import UpdateRule


def misfits(optimizer: UpdateRule, saved: Mapping[str, Any]) -> list[str]:
    """Everything in a saved state that does not fit the optimizer."""
    if not isinstance(saved, Mapping) or set(saved) != {"state", "param_groups"}:
        found = list(saved) if isinstance(saved, Mapping) else type(saved).__name__
        return [f"expected the keys 'state' and 'param_groups', but got {found}"]
    entries = saved["state"].values() if isinstance(saved["state"], Mapping) else [None]
    groups = saved["param_groups"] if isinstance(saved["param_groups"], list | tuple) else [None]
    if not all(isinstance(each, Mapping) for each in (*entries, *groups)):
        return ["expected 'state' to be a dict of dicts, and 'param_groups' a list of dicts"]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes != (held := [len(group.get("params", ())) for group in saved["param_groups"]]):
        return [f"its groups hold {held} parameters, but the optimizer's hold {sizes}"]
    problems = []
    for number, (group, settings) in enumerate(zip(optimizer.param_groups, saved["param_groups"], strict=True)):
        problems += [
            f"missing: param_groups[{number}][{name!r}]" for name in optimizer.defaults if name not in settings
        ]
        for name, value in settings.items():
            try:
                checked(name, value)
            except (TypeError, ValueError) as error:
                problems.append(f"invalid: param_groups[{number}]: {error}")
        if not optimizer._declares_state():
            continue
        settings = {**group.fixed, **settings}
        for parameter, key in zip(group["params"], settings["params"], strict=True):
            shapes = dict.fromkeys(optimizer.buffers(settings), parameter.shape)
            shapes |= dict.fromkeys(optimizer.scalars, ())
            if optimizer.counts_steps(settings):
                shapes["step"] = ()
            # Momentum that has been turned off leaves its state behind.
            allowed = {"step": (), **dict.fromkeys(optimizer.buffers({**settings, "momentum": True}), parameter.shape)}
            problems += _entry_misfits(f"state[{key}]", saved["state"].get(key, {}), shapes, allowed | shapes)
    keys = {key for group in saved["param_groups"] for key in group["params"]}
    return problems + [f"extra: state[{key!r}]" for key in saved["state"] if key not in keys]


def _entry_misfits(where: str, entry: Mapping[str, Any], needed: Mapping, allowed: Mapping) -> list[str]:
    problems = [f"missing: {where}[{name!r}]" for name in needed if name not in entry]
    for name, value in entry.items():
        if name not in allowed:
            problems.append(f"extra: {where}[{name!r}]")
        elif np.asarray(value).dtype.kind not in "fciu":
            problems.append(f"not numbers: {where}[{name!r}]")
        elif np.shape(value) != allowed[name]:
            problems.append(f"misshapen: {where}[{name!r}] is {np.shape(value)}, expected {allowed[name]}")
    return problems
