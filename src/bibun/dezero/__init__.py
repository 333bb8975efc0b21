"""DeZero, the framework of *Deep Learning from Scratch* 3 and 4, on bibun's engine."""

from bibun.dezero import (
    core,
    cuda,
    dataloaders,
    datasets,
    functions,
    functions_conv,
    layers,
    models,
    optimizers,
    transforms,
    utils,
)
from bibun.dezero.core import Function, Parameter, Variable, as_array, as_variable, setup_variable
from bibun.dezero.dataloaders import DataLoader, SeqDataLoader
from bibun.dezero.datasets import Dataset
from bibun.dezero.layers import Layer
from bibun.dezero.models import Model
from bibun.dezero.modes import Config, no_grad, test_mode, using_config

is_simple_core = False

__all__ = [
    "Config", "DataLoader", "Dataset", "Function", "Layer", "Model", "Parameter", "SeqDataLoader", "Variable",
    "as_array", "as_variable", "core", "cuda", "dataloaders", "datasets", "functions", "functions_conv",
    "is_simple_core", "layers", "models", "no_grad", "optimizers", "setup_variable", "test_mode", "transforms",
    "using_config", "utils",
]  # fmt: skip
