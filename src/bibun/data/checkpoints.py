"""Nested state in a safetensors file. docs/checkpoints.md describes the format."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.data.array_files import STORABLE, read_arrays
from bibun.data.replacing import replacing
from bibun.ops.complex_parts import join
from bibun.ops.devices import DeviceArray

VERSION = 2
"""It added complex numbers. A file without them is written as version 1."""
_FIELDS = ("bibun.version", "bibun.structure", "bibun.crc32")


def save(state: Any, path: str | os.PathLike[str]) -> None:
    """Write nested dicts, lists and tuples of arrays, numbers, strings and None.

    An object with a `state_dict` method stands for what that returns. If saving fails, the old file stays whole.
    """
    import safetensors.numpy

    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"the order is save(state, path), but the path is a {type(path).__name__}.")
    arrays: dict[str, np.ndarray] = {}
    try:
        structure = json.dumps(_describe(state, (), arrays), separators=(",", ":"))
    except RecursionError:
        raise ValueError("the state contains itself, or is nested hundreds of levels deep.") from None
    version = VERSION if '{"complex":' in structure else 1
    metadata = dict(zip(_FIELDS, (str(version), structure, _checksum(structure, arrays)), strict=True))
    with replacing(path) as draft:
        try:
            safetensors.numpy.save_file(arrays, draft, metadata)
            with safetensors.safe_open(draft, "np"):  # Never replace a good file with one that cannot be read.
                pass
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote, or any safetensors or npz file as a dict of arrays. Nothing is ever unpickled."""
    arrays, metadata = read_arrays(Path(path).expanduser())
    if not any(field in metadata for field in _FIELDS):
        return arrays
    version, structure, checksum = (metadata.get(field, "") for field in _FIELDS)
    if version.isdecimal() and int(version) > VERSION:
        raise ValueError(f"{path} has format version {version}, but this bibun reads up to {VERSION}; upgrade bibun.")
    if version not in ("1", "2") or checksum != _checksum(structure, arrays):
        raise ValueError(f"{path} is corrupt: its contents do not match the checksum and version saved with them.")
    try:
        return _rebuild(json.loads(structure), arrays)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"{path} is corrupt: its structure cannot be read ({error!r}).") from error


def _describe(value: Any, keys: tuple[Any, ...], arrays: dict[str, np.ndarray]) -> Any:
    """The value as JSON, with its arrays moved into `arrays`."""
    if isinstance(value, Variable):
        value = value.data
    if isinstance(value, DeviceArray):
        value = np.asarray(value)
    if isinstance(value, complex | np.ndarray | np.number) and np.iscomplexobj(value) and not hasattr(value, "mask"):
        form = "array" if isinstance(value, np.ndarray) else "scalar" if isinstance(value, np.generic) else "number"
        return {"complex": _set_aside(np.stack([value.real, value.imag], -1), keys, arrays), "as": form}
    if isinstance(value, np.ndarray | np.number | np.bool_):
        return {"array" if isinstance(value, np.ndarray) else "scalar": _set_aside(value, keys, arrays)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if callable(getattr(value, "state_dict", None)):
        return _describe(value.state_dict(), keys, arrays)
    if isinstance(value, Mapping):
        items = [(key.item() if isinstance(key, np.generic) else key, item) for key, item in value.items()]
        if wrong := [key for key, _ in items if not isinstance(key, str | int | float)]:
            raise TypeError(f"cannot save the key {wrong[0]!r} of {_place(keys)}; keys must be strings or numbers.")
        return {"dict": [[key, _describe(item, (*keys, key), arrays)] for key, item in items]}
    if isinstance(value, list | tuple):
        described = [_describe(item, (*keys, index), arrays) for index, item in enumerate(value)]
        return described if isinstance(value, list) else {"tuple": described}
    raise TypeError(
        f"cannot save {_place(keys)}, a {type(value).__name__}: a checkpoint holds arrays, numbers, strings and None, "
        "in dicts, lists and tuples. Convert it to one of those"
        + (", as with its to_json()." if hasattr(value, "to_json") else ".")
    )


def _set_aside(value: Any, keys: tuple[Any, ...], arrays: dict[str, np.ndarray]) -> str:
    if value.dtype.name not in STORABLE.values() or hasattr(value, "mask"):
        kind = "a masked array" if hasattr(value, "mask") else f"an array of dtype {value.dtype}"
        raise ValueError(f"cannot save {_place(keys)}, {kind}; convert it to an array of numbers, or to a list.")
    name = path = ".".join(map(str, keys))
    while name in arrays or name == "__metadata__":
        name = f"{path}#{len(arrays)}" if name == path else name + "#"
    # safetensors writes an array's memory as it lies, whatever its strides.
    arrays[name] = np.asarray(value, value.dtype.newbyteorder("<"), order="C")
    return name


def _rebuild(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    match node:
        case {"array": name}:
            return arrays[name]
        case {"scalar": name}:
            return arrays[name][()]
        case {"complex": name, "as": form}:
            whole = np.asarray(join(*np.unstack(arrays[name], axis=-1)))
            return whole if form == "array" else whole[()] if form == "scalar" else whole.item()
        case {"dict": items}:
            return {key: _rebuild(item, arrays) for key, item in items}
        case {"tuple": items}:
            return tuple(_rebuild(item, arrays) for item in items)
        case list():
            return [_rebuild(item, arrays) for item in node]
        case dict():
            raise ValueError(f"unknown entry {list(node)}")
    return node


def _checksum(structure: str, arrays: dict[str, np.ndarray]) -> str:
    total = zlib.crc32(structure.encode())
    for name, array in sorted(arrays.items(), key=lambda item: item[0]):
        total = zlib.crc32(f"{name} {array.dtype.name} {list(array.shape)}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def _place(keys: tuple[Any, ...]) -> str:
    return "state" + "".join(f"[{key!r}]" for key in keys)
