"""bibun makes plain NumPy code differentiable, and compiles a training step or curve fit into one native call."""

import importlib
import sys
from typing import Any

import numpy as np

from bibun.autodiff.graph import keep_references
from bibun.autodiff.variable import Parameter, Variable
from bibun.old_pickles import OldModuleFinder
from bibun.ops import devices as _devices
from bibun.ops import registry as _registry
from bibun.ops.levels import no_grad
from bibun.ops.nans import detect_nan
from bibun.tape.tracing import CompileError

__version__ = "0.3.0"

# Everything else is imported on first use, which keeps `import bibun` about as quick as `import numpy`.
_HOMES = {
    "custom.function": ["Function"],
    "custom.elementwise": ["elementwise"],
    "transforms.checking": ["gradcheck"],
    "transforms.derivatives": ["grad", "value_and_grad", "jvp", "vjp", "jacobian", "hessian", "vmap"],
    "transforms.checkpoint": ["checkpoint"],
    "transforms.control": ["scan", "while_loop", "cond"],
    "transforms.traces": ["trace", "Tape"],
    "autodiff.stopping": ["stop_gradient"],
    "ops.printing": ["debug_print"],
    "ops.random": ["seed", "random"],
    "compilation": ["compile"],
    "profiling": ["profile"],
    "exporting": ["export"],
    "data.checkpoints": ["save", "load"],
    "backends.dlpack": ["from_dlpack"],
    "fitting": ["fit", "fit_peaks", "read_spectra", "FitError"],
    "sampling": ["sample"],
    "viz": ["draw", "formula"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
_SUBMODULES = [
    "nn",
    "optim",
    "data",
    "models",
    "fitting",
    "sampling",
    "viz",
    "distributed",
    "distributions",
    "dezero",
    "polynomial",
    "scipy",
]
_NUMPY_ROWS = {"polynomial": "polynomial", "lib": "transforms.vectorize"}
# What someone who comes from PyTorch or JAX looks for here.
_INSTEAD = {
    "manual_seed": "bb.seed",
    "tensor": "np.array for data, or bb.Variable for a value that needs a gradient",
    "Tensor": "bb.Variable",
    "from_numpy": "the NumPy array itself",
    "randn": "bb.random.standard_normal",
    "rand": "bb.random.random",
    "cat": "np.concatenate",
    "clamp": "np.clip",
    "inference_mode": "bb.no_grad",
    "jit": "bb.compile",
    "autograd": "bb.grad or bb.Function",
    "utils": "bibun.data for Dataset and DataLoader",
    "device": 'the string "cpu" or "cuda"',
    "cuda": 'model.to("cuda"), which raises if there is no card',
    **{name: f"nn.functional.{name}" for name in ("relu", "sigmoid", "softmax", "log_softmax")},
}

__all__ = ["CompileError", "Parameter", "Variable", "detect_nan", "keep_references", "no_grad", *_HOME_OF, *_SUBMODULES]


def _upload(data: Any) -> Any:
    from bibun.backends.cuda.arrays import upload  # The GPU's code is loaded only when it is asked for.

    return upload(data)


_devices.uploaders["cuda"] = _upload
_registry.LOADERS["scipy"] = lambda name: getattr(importlib.import_module("bibun.scipy"), name, None)
_registry.LOADERS["numpy"] = lambda name: name in _NUMPY_ROWS and importlib.import_module(f"bibun.{_NUMPY_ROWS[name]}")
_registry.LOADERS["einops"] = lambda name: importlib.import_module("bibun.einops")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"bibun.{name}")
    if name not in _HOME_OF:
        instead = _INSTEAD.get(name, f"np.{name}" if name in np.__all__ else None)
        raise AttributeError(f"module 'bibun' has no attribute {name!r}" + (f"; use {instead}." if instead else ""))
    globals()[name] = value = getattr(importlib.import_module(f"bibun.{_HOME_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)


sys.meta_path.append(OldModuleFinder(sys.modules[__name__]))
