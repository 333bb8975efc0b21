"""Chooses where a command writes, so that it replaces a file only when told to."""

import itertools
from pathlib import Path
from typing import Annotated

import typer

from bibun.cli.console import fail

ForceOption = Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")]


def choose_path(named: Path | None, default: Path, force: bool) -> Path:
    """The path that the user named, if it can be written. Otherwise the default, numbered if it is taken."""
    if named is None:
        numbered = (default.with_stem(f"{default.stem}-{count}") for count in itertools.count(2))
        return next(path for path in itertools.chain([default], numbered) if force or not path.exists())
    path = named.expanduser()
    if path.is_dir():
        fail(f"{path} is a folder; name a file, such as {path / default.name}.")
    if not path.parent.is_dir():
        fail(f"cannot write {path}: there is no folder {path.parent}.")
    if path.exists() and not force:
        fail(f"{path} exists; choose another name, or add --force to replace it.")
    return path


def write(path: Path, content: bytes, force: bool) -> None:
    from bibun.data.replacing import replacing

    try:
        if path.exists() and not force:  # It appeared while the command was running.
            fail(f"{path} exists; choose another name, or add --force to replace it.")
        if path.exists() and not path.is_file():  # A pipe or a device, such as /dev/stdout.
            path.write_bytes(content)
            return
        with replacing(path) as draft:
            draft.write_bytes(content)
    except OSError as error:
        fail(error.strerror or str(error))
