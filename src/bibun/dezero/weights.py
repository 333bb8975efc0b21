"""The book's weight files: compressed npz, with a parameter's path as its key."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bibun.data.array_files import read_arrays
from bibun.data.replacing import replacing
from bibun.dezero.cuda import as_numpy
from bibun.ops.devices import to_device

Pattern = tuple[int | None, ...]
"""A shape in which None stands for a length that is not known yet."""
_UNSET = (0,)
"""The shape that is saved for a parameter without data, since None would need a pickle."""


def save(path: str | os.PathLike[str], parameters: Mapping[str, Any]) -> None:
    """An earlier file is replaced only once the new one is whole."""
    arrays: dict[str, Any] = {
        key: np.zeros(_UNSET) if each.data is None else as_numpy(each) for key, each in parameters.items()
    }
    with replacing(_with_suffix(path)) as draft:
        np.savez_compressed(draft, **arrays)


def load(path: str | os.PathLike[str], parameters: Mapping[str, Any], patterns: Mapping[str, Pattern | None]) -> None:
    """If anything does not fit, list all that does not, and change nothing."""
    source = Path(path).expanduser()
    arrays, _ = read_arrays(source if source.is_file() or not _with_suffix(path).is_file() else _with_suffix(path))
    problems, loaded = [], []
    for key, parameter in parameters.items():
        array, pattern = arrays.get(key), patterns[key]
        if array is None:
            problems.append(f"{key} is missing")
        elif array.shape == _UNSET and parameter.data is None:
            continue
        elif array.dtype.kind not in "fiu":
            problems.append(f"{key} holds {array.dtype}, not real numbers")
        elif pattern is not None and not _fits(array.shape, pattern):
            problems.append(f"{key} has shape {array.shape}, expected {str(pattern).replace('None', 'any')}")
        else:
            device = parameter.destination if parameter.data is None else parameter.device
            loaded.append((parameter, to_device(array, device)))
    if problems:
        raise ValueError(f"the weights in {path} do not fit this model:\n  " + "\n  ".join(problems))
    for parameter, array in loaded:
        parameter.data = array


def _fits(shape: tuple[int, ...], pattern: Pattern) -> bool:
    return len(shape) == len(pattern) and all(m in (None, n) for n, m in zip(shape, pattern, strict=True))


def _with_suffix(path: str | os.PathLike[str]) -> Path:
    """The name under which NumPy saves it."""
    return Path(os.fspath(path).removesuffix(".npz") + ".npz").expanduser()
