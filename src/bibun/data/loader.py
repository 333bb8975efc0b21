"""Walks a data set in batches, and can be saved in the middle of an epoch."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from bibun.data.datasets import batch_reader, draw_seed, shuffled
from bibun.ops import ranks


class DataLoader:
    """Batches of NumPy arrays. With `shuffle`, each epoch draws its order from `generator`, by default `bb.random`.

    In a job that uses `bibun.distributed`, each rank gets its own part of every batch, unless `split` is false.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        generator: Any = None,
        split: bool = True,
    ) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise TypeError(f"a data set needs __len__ and __getitem__, which a {type(dataset).__name__} lacks.")
        if type(dataset) is tuple and dataset and all(isinstance(item, np.ndarray) for item in dataset):
            raise TypeError("a tuple of arrays is ambiguous; pass ArrayDataset(x, y) for columns, a list for samples.")
        if isinstance(dataset, Mapping) and dataset and 0 not in dataset:
            raise TypeError("a dict of columns is not a data set; pass ArrayDataset(*columns.values()).")
        if isinstance(batch_size, bool) or not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ValueError(f"batch_size must be a positive integer, but got {batch_size!r}.")
        if num_workers != 0:
            raise ValueError(f"batches are read in this process, so num_workers must be 0, not {num_workers}.")
        if generator is not None and not hasattr(generator, "integers"):
            raise TypeError(f"generator must be like np.random.default_rng(0), but got {generator!r}.")
        self.dataset, self.batch_size, self.shuffle = dataset, int(batch_size), bool(shuffle)
        self.collate_fn, self.drop_last, self.generator = collate_fn, bool(drop_last), generator
        self.split = bool(split)
        self._latest: _Epoch | None = None
        self._resuming = False

    def __len__(self) -> int:
        return self._count_batches(self._job().size)

    def _count_batches(self, parts: int = 1) -> int:
        """A last batch that is too small for each rank to have a sample joins the one before."""
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + (rest >= (parts if whole else 1) and not self.drop_last)

    def _job(self) -> ranks.Job:
        return ranks.job if self.split else ranks.Job()

    def __iter__(self) -> Iterator[Any]:
        if not self._resuming or self._latest is None:
            if self.drop_last and 0 < len(self.dataset) < self.batch_size:
                raise ValueError(
                    f"drop_last leaves no batch of {self.batch_size} among {len(self.dataset)} samples; "
                    "lower batch_size."
                )
            self._latest = _Epoch(draw_seed(self.generator) if self.shuffle else 0)
        self._resuming = False
        job, epoch = self._job(), self._latest
        purpose = f"starting a DataLoader with {self._settings()} at batch {epoch.position}"
        epoch.seed = job.from_first(epoch.seed, f"{purpose} (one that only some ranks use needs split=False)")
        return self._batches(epoch, job)

    def _batches(self, epoch: "_Epoch", job: ranks.Job) -> Iterator[Any]:
        count, size, read = len(self.dataset), self.batch_size, batch_reader(self.dataset, self.collate_fn)
        order = shuffled(count, epoch.seed) if self.shuffle else np.arange(count)
        # Positions are those of a single rank, so that any number of ranks can resume.
        end, last = self._count_batches(), self._count_batches(job.size) - 1
        while epoch.position < end:
            following = epoch.position + 1 if epoch.position < last else end
            indices = order[epoch.position * size : following * size]
            if len(indices) < job.size:
                raise ValueError(
                    f"{job.size} ranks cannot share a batch of {len(indices)}. batch_size counts the samples of all "
                    "ranks together; raise it, start fewer ranks, or pass split=False for whole batches."
                )
            batch = read(indices if job.size == 1 else np.array_split(indices, job.size)[job.rank])
            epoch.position = following
            yield batch
        if self._latest is epoch:
            self._latest = None

    def state_dict(self) -> dict[str, Any]:
        """Where the latest epoch stands; `position` is None if it has ended. Later epochs depend on the generator."""
        epoch = self._latest
        state = {**self._settings(), "seed": epoch and epoch.seed, "position": epoch and epoch.position}
        if isinstance(self.generator, np.random.Generator):
            state["generator"] = self.generator.bit_generator.state
        elif self.generator is not None:
            state["generator"] = self.generator.state_dict()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next loop finish the saved epoch. If any of the state does not fit, list it, and change nothing."""
        own = self.state_dict()
        problems = [f"missing: {name}" for name in own if name not in state_dict]
        problems += [f"extra: {name}" for name in state_dict if name not in own]
        problems += [
            f"different: {name} was {state_dict[name]}, but is {value} here"
            for name, value in self._settings().items()
            if state_dict.get(name, value) != value
        ]
        seed, position = state_dict.get("seed"), state_dict.get("position")
        count = self._count_batches()
        if position is not None and not (position in range(count + 1) and isinstance(seed, int) and seed >= 0):
            problems.append(f"invalid: position {position!r} of {count} batches, with seed {seed!r}")
        if problems:
            raise ValueError("the state does not fit this DataLoader:\n  " + "\n  ".join(problems))
        if isinstance(self.generator, np.random.Generator):
            self.generator.bit_generator.state = state_dict["generator"]
        elif self.generator is not None:
            self.generator.load_state_dict(state_dict["generator"])
        self._latest = None if position is None else _Epoch(state_dict["seed"], int(position))
        self._resuming = True

    def _settings(self) -> dict[str, Any]:
        return {
            "samples": len(self.dataset),
            "batch_size": self.batch_size,
            "shuffle": self.shuffle,
            "drop_last": self.drop_last,
        }


class _Epoch:
    def __init__(self, seed: int, position: int = 0) -> None:
        self.seed, self.position = seed, position
