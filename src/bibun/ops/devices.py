"""Where an array lies: "cpu" for an ndarray, and "cuda" for an array on the GPU."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from bibun.ops.array import Array
from bibun.ops.primitive import Value, Wrapper

LEVEL = -(2**63)
"""Below every trace and transform, which is where an ndarray stands."""

uploaders: dict[str, Callable[[Value], Value]] = {}
"""For each device but the CPU, what copies an array to it. The back ends, which stand above, are entered here."""
suits_a_thread: dict[str, Callable[[Any, int], bool]] = {}
"""For each device that is in use: whether it would give a thread of its own to each of a number of runs of a tape."""


class DeviceArray(Array):
    """An array in a GPU's memory. It applies a primitive by running it there."""

    __slots__ = ()
    level = LEVEL

    @property
    def device(self) -> str:
        return "cuda"

    def fetch_into(self, array: np.ndarray) -> None:
        """Fill a C-ordered array of the same dtype with the first elements."""
        raise NotImplementedError

    def adopt(self, array: np.ndarray) -> Value:
        return to_device(array, self.device)


def device_of(data: Value) -> str:
    return data.device if isinstance(data, Wrapper) else "cpu"


def is_in_memory(data: Value) -> bool:
    """Whether it is an array on some device, rather than one that a transform or the compiler interprets."""
    return not isinstance(data, Wrapper) or data.level == LEVEL


def checked_device(device: Any) -> str:
    if device not in ("cpu", "cuda", "cuda:0"):
        raise ValueError(
            f'the device {device!r} is not supported; use "cpu" or "cuda". CUDA_VISIBLE_DEVICES chooses among cards.'
        )
    return device.removesuffix(":0")


def to_device(data: Value, device: str) -> Value:
    """The array itself if it is on `device`, and otherwise a copy that is."""
    if device_of(data) == (device := checked_device(device)):
        return data
    return np.array(data) if device == "cpu" else uploaders[device](data)


def refuse_mixture(name: str) -> NoReturn:
    raise ValueError(
        f'{name} is on "cpu", but is used with arrays on "cuda". Move one of them with .to("cuda") or .to("cpu"), '
        "and move a model before making its optimizer."
    )
