"""Where an array lies: "cpu" for an ndarray, and "cuda" for an array on the GPU."""

from importlib import import_module
from typing import Any, NoReturn

import numpy as np

from bibun.ops.array import Array
from bibun.ops.primitive import Value

LEVEL = -(2**63)
"""Below every trace and transform, which is where an ndarray stands."""


class DeviceArray(Array):
    """An array in a GPU's memory. It applies a primitive by running it there."""

    __slots__ = ()
    level = LEVEL


def device_of(data: Value) -> str:
    return "cuda" if isinstance(data, DeviceArray) else "cpu"


def checked_device(device: Any) -> str:
    if device not in ("cpu", "cuda", "cuda:0"):
        raise ValueError(
            f'the device {device!r} is not supported; use "cpu" or "cuda". CUDA_VISIBLE_DEVICES chooses among cards.'
        )
    return device.removesuffix(":0")


def to_device(data: Value, device: str) -> Value:
    """The array itself if it is on `device`, and otherwise a copy that is."""
    if device_of(data) == checked_device(device):
        return data
    if device == "cpu":
        return np.array(data)
    # The GPU's code stands above this layer, and is loaded only when it is asked for.
    return import_module("bibun.backends.cuda.arrays").upload(data)


def refuse_mixture(name: str) -> NoReturn:
    raise ValueError(
        f'{name} is on "cpu", but is used with arrays on "cuda". Move one of them with .to("cuda") or .to("cpu"), '
        "and move a model before making its optimizer."
    )
