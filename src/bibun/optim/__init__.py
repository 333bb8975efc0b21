"""Optimizers and learning-rate schedules, with PyTorch's names."""

from bibun.optim import lr_scheduler
from bibun.optim.methods import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop
from bibun.optim.optimizer import Optimizer

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
