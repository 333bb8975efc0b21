"""Writes a file so that a full disk, an error or a kill leaves the earlier one whole."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from bibun.system import make_private, permissions, replace, set_permissions

_DRAFTS = ".bibun-saving-"
_ABANDONED_SECONDS = 3600


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a draft to write, with the suffix of `path`. It takes the place of `path` if the block does not raise."""
    target = Path(path).expanduser().resolve()  # Writing through a link keeps the link.
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {target.parent}; make it first.")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save {path}: it is a folder or a device; name a file.")
    if target.exists() and not os.access(target, os.W_OK):  # A rename would not ask.
        raise PermissionError(f"cannot save {path}: the file is read-only; choose another name, or make it writable.")
    _remove_abandoned_drafts(target.parent)
    try:
        with _folder_for_drafts(target.parent) as folder:
            draft, blank = folder / ("draft" + Path(path).suffix), folder / "blank"
            blank.touch()
            wanted = permissions(target if target.exists() else blank)
            if wanted != permissions(blank):  # Those who may not read the earlier file may not read the draft.
                make_private(folder)
            draft.touch()
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            if permissions(draft) != wanted:
                set_permissions(draft, wanted)
            replace(draft, target)
    except OSError as error:
        message = f"cannot save {path}: {error.strerror or error}. Any earlier file is unchanged."
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from error


@contextlib.contextmanager
def _folder_for_drafts(parent: Path) -> Iterator[Path]:
    """Beside the target, as a rename is atomic only within one file system.

    Unlike one from `tempfile`, it passes on to its files the permissions that they would inherit in `parent`.
    """
    folder = parent / (_DRAFTS + os.urandom(4).hex())
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    """A killed process leaves its draft, and a job that is often killed would fill the disk with them."""
    for drafts in folder.glob(_DRAFTS + "*"):
        with contextlib.suppress(OSError):
            if time.time() - max(each.stat().st_mtime for each in (drafts, *drafts.iterdir())) > _ABANDONED_SECONDS:
                shutil.rmtree(drafts)
