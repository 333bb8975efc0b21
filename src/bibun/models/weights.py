"""Finds published weights in a file, a folder or the Hugging Face hub, and puts them in a model."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from bibun import nn
from bibun.data.checkpoints import load

Source: TypeAlias = str | os.PathLike[str]
"""A folder with model.safetensors, a weights file, or a name on the hub such as "timm/resnet18.a1_in1k"."""

Model = TypeVar("Model", bound=nn.Module)
_MOST_BLOCKS = 1000


def with_weights(build: Callable[[], Model], source: Source | None, revision: str | None = None) -> Model:
    """A fresh model given no source, and else one with the source's weights, in evaluation mode."""
    if source is None:
        return build()
    path = Path(source).expanduser()
    state = load(path if path.is_file() else _locate(source, "model.safetensors", revision))
    with nn.init.skipped():
        model = build()
    model.load_state_dict(state)
    return model.eval()


def read_config(source: Source, revision: str | None = None) -> dict[str, Any]:
    path = _locate(source, "config.json", revision)
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, but holds a {type(config).__name__}.")
    return config


def require_settings(config: dict[str, Any], **supported: Any) -> None:
    """Refuse settings that would change the result without changing any weight's shape."""
    if wrong := [f"{name}={config[name]!r}" for name, value in supported.items() if config.get(name, value) != value]:
        raise ValueError(f"config.json sets {', '.join(wrong)}, but bibun supports only {supported}.")


def expect_depth(blocks: int) -> None:
    """A model is built before its weights are checked, so a damaged number could otherwise fill the memory."""
    if blocks > _MOST_BLOCKS:
        raise ValueError(f"config.json asks for {blocks} blocks, but the limit is {_MOST_BLOCKS}; check the file.")


def _locate(source: Source, name: str, revision: str | None) -> Path:
    path = Path(source).expanduser()
    if path.exists():
        if revision is not None:
            raise ValueError(f"revision applies to the hub, but {source} is on this computer.")
        folder = path if path.is_dir() else path.parent
        if not (folder / name).is_file():
            raise FileNotFoundError(
                f"{folder} has no {name}. A model's folder holds config.json and model.safetensors; "
                "pickled weights (.bin, .pt) are never read."
            )
        return folder / name
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) or _names_file(source):
        raise FileNotFoundError(f"there is no file or folder {source}.")
    try:
        import huggingface_hub
    except ImportError as error:
        raise ImportError(
            f"there is no folder {source!r}, and fetching it from the hub needs: pip install 'bibun[hub]'"
        ) from error
    try:
        return Path(huggingface_hub.hf_hub_download(source, name, revision=revision))
    except (OSError, huggingface_hub.errors.EntryNotFoundError) as error:
        raise OSError(f"there is no folder {source!r}, and the hub gave no {name} for that name: {error}") from error


def _names_file(source: str) -> bool:
    return source.endswith((".safetensors", ".npz", ".pt", ".pth", ".bin"))
