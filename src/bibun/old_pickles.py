"""Lets pickles from release 0.2.0 load. They name functions and classes by modules that have since moved."""

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_OLD_MODULES = {
    "bibun.autodiff.custom.elementwise": ["elementwise"],
    "bibun.autodiff.custom.function": ["Function"],
    "bibun.autodiff.storage": ["keep_references"],
    "bibun.autodiff.transforms.checking": ["gradcheck"],
    "bibun.autodiff.transforms.checkpoint": ["checkpoint"],
    "bibun.autodiff.transforms.derivatives": ["grad", "value_and_grad", "jvp", "vjp", "vmap"],
    "bibun.autodiff.transforms.jacobians": ["jacobian", "hessian"],
    "bibun.autodiff.transforms.traces": ["trace", "Tape"],
    "bibun.compiler.compile": ["compile"],
    "bibun.compiler.control.flow": ["scan", "while_loop", "cond"],
    "bibun.compiler.cuda.arrays": ["upload"],
    "bibun.compiler.eager.updates": ["Updates"],
    "bibun.compiler.profiling": ["profile"],
}
_PRIVATE = {"upload": "bibun.backends.cuda.arrays", "Updates": "bibun.eager.updates"}
"""Where the names that are not public are now."""


class OldModuleFinder:
    """For the end of `sys.meta_path`, where it is asked only about modules that do not exist."""

    def __init__(self, package: ModuleType) -> None:
        self._package = package

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if any(f"{old}.".startswith(f"{name}.") for old in _OLD_MODULES):
            return ModuleSpec(name, self, is_package=name not in _OLD_MODULES)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """None asks for an ordinary empty module."""

    def exec_module(self, module: ModuleType) -> None:
        for name in _OLD_MODULES.get(module.__name__, ()):
            owner = importlib.import_module(_PRIVATE[name]) if name in _PRIVATE else self._package
            setattr(module, name, getattr(owner, name))
