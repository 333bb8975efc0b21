"""Optimizers and learning-rate schedules, with PyTorch's names."""

from bibun.optim import lr_scheduler
from bibun.optim.lbfgs import LBFGS
from bibun.optim.methods import SGD, Adadelta, Adagrad, Adam, AdamW, NAdam, RAdam, RMSprop
from bibun.optim.muon import Muon
from bibun.optim.optimizer import Optimizer

__all__ = [
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "lr_scheduler",
]
