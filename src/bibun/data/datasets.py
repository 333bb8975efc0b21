"""Collections of samples, and how a batch is read from one."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.ops.random import random


class Dataset:
    """A subclass defines `__len__` and `__getitem__`.

    If it can read many samples at once, it may also define `read_batch(indices)`, which returns them stacked.
    """

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__.")


class ArrayDataset(Dataset):
    """Arrays of one length. Sample `i` is the tuple of their `i`th rows. The arrays are not copied."""

    def __init__(self, *arrays: Any) -> None:
        self.arrays = tuple(_plain(array) for array in arrays)
        shapes = [array.shape for array in self.arrays]
        if not shapes or () in shapes or len({shape[0] for shape in shapes}) > 1:
            raise ValueError(f"ArrayDataset needs arrays with one row for each sample, but got shapes {shapes}.")

    @property
    def tensors(self) -> tuple[np.ndarray, ...]:
        return self.arrays

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple(array[index] for array in self.arrays)

    def read_batch(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple([rows(array, indices) for array in self.arrays])


TensorDataset = ArrayDataset


class Subset(Dataset):
    """The samples of `dataset` at `indices`."""

    def __init__(self, dataset: Any, indices: Any) -> None:
        positions, count = np.asarray(indices), len(dataset)
        if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
            raise TypeError(
                f"indices must be a list of integers, but got {positions.dtype} of shape {positions.shape}; "
                "for a mask, pass np.flatnonzero(mask)."
            )
        if (outside := positions[(positions < -count) | (positions >= count)]).size:
            raise IndexError(f"index {outside[0]} is out of range for a data set of {count} samples.")
        self.dataset, self.indices = dataset, positions.astype(np.intp)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        position = self.indices[index]
        return self.dataset[int(position)] if position.ndim == 0 else batch_reader(self.dataset)(position)

    def read_batch(self, indices: np.ndarray) -> Any:
        return batch_reader(self.dataset)(self.indices[indices])


def random_split(dataset: Any, lengths: Sequence[float], generator: Any = None) -> list[Subset]:
    """Disjoint random subsets. `lengths` are counts that add up to the whole, or fractions that add up to 1."""
    count, counts = len(dataset), list(lengths)
    if math.isclose(sum(counts), 1) and min(counts) >= 0:
        counts = [math.floor(count * fraction) for fraction in counts]
        wanted = [index for index, fraction in enumerate(lengths) if fraction]
        for extra in range(count - int(sum(counts))):
            counts[wanted[extra % len(wanted)]] += 1
    if sum(counts) != count or any(each < 0 or each % 1 for each in counts):
        raise ValueError(f"lengths must be counts that add up to {count} or fractions that add up to 1, not {lengths}.")
    order = shuffled(count, draw_seed(generator))
    return [Subset(dataset, part) for part in np.split(order, np.cumsum(counts, dtype=int)[:-1])]


def draw_seed(generator: Any) -> int:
    """One draw from a NumPy or bibun generator, or from `bb.random` given None."""
    return int((random if generator is None else generator).integers(2**62))


def shuffled(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


def rows(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    # `take` is the quicker, but it would first copy all of an array that is not contiguous.
    return array.take(indices, axis=0) if isinstance(array, np.ndarray) and array.flags.c_contiguous else array[indices]


def batch_reader(dataset: Any, collate: Callable[[list[Any]], Any] | None = None) -> Callable[[np.ndarray], Any]:
    """The quickest right function from indices to a batch."""
    if collate is None:
        if type(dataset) in (np.ndarray, np.memmap):
            return lambda indices: rows(np.asarray(dataset), indices)
        for kind in type(dataset).__mro__:
            if "read_batch" in vars(kind):
                return dataset.read_batch
            if "__getitem__" in vars(kind):  # It changes what a sample is, which an inherited `read_batch` would miss.
                break
    return lambda indices: (collate or default_collate)([dataset[index] for index in indices.tolist()])


def default_collate(samples: Sequence[Any]) -> Any:
    """Stack samples along a new first axis. Tuples, lists and dicts are stacked field by field; strings are listed."""
    first = samples[0]
    if isinstance(first, str | bytes):
        return list(samples)
    if isinstance(first, Mapping):
        if any(not isinstance(sample, Mapping) or sample.keys() != first.keys() for sample in samples):
            raise ValueError(f"the samples of a batch must all have the keys {list(first)}; pass a collate_fn.")
        return {key: default_collate([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple | list):
        if len(lengths := {len(sample) for sample in samples}) > 1:
            raise ValueError(f"cannot stack samples of lengths {sorted(lengths)}; pad them, or pass a collate_fn.")
        fields = [default_collate(field) for field in zip(*samples, strict=True)]
        return getattr(first, "_make", list if isinstance(first, list) else tuple)(fields)
    arrays = [_plain(sample) for sample in samples]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ValueError(f"cannot stack samples of shapes {sorted(shapes)}; pad them, or pass a collate_fn.")
    if arrays[0].dtype == object:
        raise TypeError(f"cannot stack samples of type {type(first).__name__}; return arrays, or pass a collate_fn.")
    return np.stack(arrays)


def _plain(value: Any) -> np.ndarray:
    if hasattr(value, "filled") and hasattr(value, "mask"):
        raise TypeError("a masked array would lose its mask in a batch; pass array.filled(value).")
    # Data is constant, but a computed Variable raises here rather than lose its gradient.
    return np.asarray(value.data if isinstance(value, Variable) and value.creator is None else value)
