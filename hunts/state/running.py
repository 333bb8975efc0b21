"""Executes a program from scratch, and observes it after each call."""

import contextlib
import io
import logging.handlers
import os
import random
import sys
import tempfile
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import bibun as bb
from bibun.autodiff.variable import UnknownGradientError
from hunts.state.observing import MODULE, Facts, observe
from hunts.state.writing import Program

Decorator = Callable[[Any], Any]
_VARIABLES = "HUNT_STATE"
"""How the names of a program's environment variables begin."""


@dataclass
class Run:
    observations: list[Facts] = field(default_factory=list)
    """One for each call that returned."""
    error: Exception | None = None
    """What the next call raised. A compiled call that raises may have had fewer effects, so the run ends there."""
    traced_calls: int = 0
    """The calls after which there was new native code."""


def _environment() -> dict[str, str]:
    return {name: os.environ[name] for name in sorted(os.environ) if name.startswith(_VARIABLES)}


@contextlib.contextmanager
def _fresh_process_state(module: types.ModuleType) -> Iterator[Callable[[], dict[str, Any]]]:
    """Resets the state that lies outside the module, and yields a function that reads it."""
    logger, handler = logging.getLogger(MODULE), logging.handlers.BufferingHandler(sys.maxsize)
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    for seed in (random.seed, np.random.seed, bb.seed):
        seed(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()) as printed,
        warnings.catch_warnings(record=True) as warned,
        np.errstate(all="ignore"),
    ):
        # Native code gives no floating-point warnings, and `compile` has warnings of its own.
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", UserWarning)
        sys.modules[MODULE], module.FOLDER = module, Path(folder)
        try:
            yield lambda: {
                "printed text": printed.getvalue(),
                "logged records": repr([(record.levelname, record.getMessage()) for record in handler.buffer]),
                "warnings": repr([str(each.message) for each in warned]),
                "files": repr({path.name: path.read_text() for path in sorted(Path(folder).iterdir())}),
                "os.environ": repr(_environment()),
                "np.geterr()": repr(np.geterr()),
                "random": hash(random.getstate()[1]),
                "np.random": repr(np.random.get_state()[2:]),
                "bb.random": repr(bb.random.state_dict()),
            }
        finally:
            del sys.modules[MODULE]
            for name in _environment():
                del os.environ[name]


def _execute(source: str, module: types.ModuleType) -> None:
    exec(compile(source, f"<{MODULE}>", "exec"), vars(module))


def run(program: Program, decorator: Decorator | None = None) -> Run:
    """Without a decorator the run is eager."""
    module, result = types.ModuleType(MODULE), Run()
    functions: list[Any] = []
    executables: dict[int, Any] = {}

    def compiled(function: Any) -> Any:
        functions.append(decorator(function) if decorator else function)
        return functions[-1]

    with _fresh_process_state(module) as process_state:
        module.compiled = compiled
        given = set(vars(module))
        _execute(program.module, module)
        # What `compiled` returned differs between the runs by design.
        hidden = given | {"__builtins__", "__warningregistry__", "step", "Trainer"}
        for call in program.calls:
            failed_changes = []
            for change in call.changes:
                try:
                    _execute(program.with_arguments(change), module)
                except Exception as error:
                    failed_changes.append((change, type(error).__name__))
            try:
                _execute(program.with_arguments(call.statement), module)
            except Exception as error:
                result.error = error
                break
            state = {
                name: value
                for name, value in sorted(vars(module).items())
                if name not in hidden and not any(value is each for each in functions)
            }
            facts = {"changes that raised": failed_changes, **process_state()}
            try:
                result.observations.append(facts | observe(state))
            except UnknownGradientError as error:
                result.error = error
                break
            current = {id(each): each for function in functions for each in getattr(function, "executables", ())}
            result.traced_calls += not current.keys() <= executables.keys()
            executables |= current
    return result
