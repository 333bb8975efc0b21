"""SciPy's functions and classes for bibun's arrays, under SciPy's names.

Inside a transform, `compile` or `fit`, SciPy's own calls come here by themselves. Import from here for bare Variables.
Each module here is the counterpart of the SciPy subpackage of its name, and hands the names that it lacks on to that.
"""

import importlib
import importlib.util
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if not name.isidentifier() or name.startswith("_") or importlib.util.find_spec(f"{__name__}.{name}") is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
