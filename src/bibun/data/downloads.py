"""Fetches a data set's files, checks them, and shows the progress."""

from pathlib import Path


def download(url: str, sha256: str | None, path: Path) -> Path:
    """Nothing appears at `path` unless the whole file has arrived and has the right checksum, if there is one."""
    import pooch

    bar, known, log = _Bar(path.name), None if sha256 is None else f"sha256:{sha256}", pooch.get_logger()
    disabled, log.disabled = log.disabled, True  # Its advice is for those who call it themselves.
    try:
        pooch.retrieve(url, known, path.name, path.parent, downloader=pooch.HTTPDownloader(progressbar=bar))
    except OSError as error:
        raise OSError(f"could not download {url}: {error}. Put the file in {path.parent}, or pass a mirror.") from error
    finally:
        log.disabled = disabled
        bar.close()
    return path


class _Bar:
    """A Rich progress bar on stderr, with the interface that pooch drives."""

    def __init__(self, name: str) -> None:
        from rich import console, progress

        columns = progress.TextColumn(name, markup=False), progress.BarColumn(), progress.DownloadColumn()
        self.progress = progress.Progress(*columns, console=console.Console(stderr=True))
        self.task = self.progress.add_task(name, total=None)
        self.total = 0

    def update(self, count: int) -> None:
        self.progress.start()
        self.progress.update(self.task, total=self.total or None, advance=count)

    def reset(self) -> None:
        self.progress.reset(self.task)

    def close(self) -> None:
        if self.progress.live.is_started:
            self.progress.stop()
