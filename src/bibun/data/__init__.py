"""Data sets, the loader that batches them, and checkpoints."""

from bibun.data.datasets import ArrayDataset, Dataset, Subset, TensorDataset, default_collate, random_split
from bibun.data.images import CIFAR10, CIFAR100, MNIST, FashionMNIST
from bibun.data.loader import DataLoader

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "MNIST",
    "ArrayDataset",
    "DataLoader",
    "Dataset",
    "FashionMNIST",
    "Subset",
    "TensorDataset",
    "default_collate",
    "random_split",
]
