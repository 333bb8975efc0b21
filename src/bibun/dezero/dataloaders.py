"""Batches of a data set, as arrays."""

import math
from typing import Any, Self

import numpy as np

from bibun.dezero.cuda import as_cupy
from bibun.nn.checks import expect_count


class DataLoader:
    """An iterator that starts again after each epoch. It shuffles with NumPy's global generator."""

    def __init__(self, dataset: Any, batch_size: int, shuffle: bool = True, gpu: bool = False) -> None:
        self.dataset, self.shuffle, self.gpu = dataset, shuffle, gpu
        self.batch_size = expect_count(type(self).__name__, "batch_size", batch_size)
        self.data_size = len(dataset)
        self.max_iter = math.ceil(self.data_size / batch_size)
        self.reset()

    def reset(self) -> None:
        self.iteration = 0
        self.index = np.random.permutation(self.data_size) if self.shuffle else np.arange(self.data_size)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, Any]:
        if self.iteration >= self.max_iter:
            self.reset()
            raise StopIteration
        samples = [self.dataset[index] for index in self._indices().tolist()]
        self.iteration += 1
        x, t = np.array([sample[0] for sample in samples]), np.array([sample[1] for sample in samples])
        return (as_cupy(x), as_cupy(t)) if self.gpu else (x, t)

    def next(self) -> tuple[Any, Any]:
        return self.__next__()

    def to_cpu(self) -> None:
        self.gpu = False

    def to_gpu(self) -> None:
        self.gpu = True

    def _indices(self) -> np.ndarray:
        start = self.iteration * self.batch_size
        return self.index[start : start + self.batch_size]


class SeqDataLoader(DataLoader):
    """Each row of the batches walks through the data in order, from a start of its own."""

    def __init__(self, dataset: Any, batch_size: int, gpu: bool = False) -> None:
        super().__init__(dataset, batch_size, shuffle=False, gpu=gpu)

    def _indices(self) -> np.ndarray:
        starts = np.arange(self.batch_size) * (self.data_size // self.batch_size)
        return (starts + self.iteration) % self.data_size
