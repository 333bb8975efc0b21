"""A progress bar on the terminal, for work that turns out to last."""

import contextlib
import sys
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

_PATIENCE, _INTERVAL = 1.0, 0.1  # In seconds.


class Bar:
    """Only the outermost is drawn. Those inside it say how far its present step has come."""

    def __init__(self, title: str, total: int | None) -> None:
        self.title, self.total, self.done = title, total, 0
        self.inner: Bar | None = None
        self._due = time.monotonic() + _PATIENCE
        self._shown: Any = None

    def advance(self) -> None:
        self.done += 1
        tick()

    def share(self) -> float | None:
        """Of the work that is done, if that can be known."""
        inner = self.inner.share() if self.inner else None
        if self.total is None or (self.total == 1 and inner is None):
            return inner
        return (self.done + (inner or 0)) / self.total

    def draw(self) -> None:
        if (now := time.monotonic()) < self._due or not (sys.stderr and sys.stderr.isatty()):
            return
        if self._shown is None:
            from rich.console import Console
            from rich.progress import Progress

            console = Console(stderr=True, markup=False, emoji=False, highlight=False)
            self._shown = Progress(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
            self._shown.add_task(self.title, total=None)
            self._shown.start()
        self._due, share = now + _INTERVAL, self.share()
        self._shown.update(self._shown.task_ids[0], total=None if share is None else 1, completed=share, refresh=True)

    def close(self) -> None:
        if self._shown is not None:
            self._shown.stop()


_bars: ContextVar[tuple[Bar, ...]] = ContextVar("bars", default=())


def tick() -> None:
    """Show that the work goes on."""
    if bars := _bars.get():
        bars[0].draw()


@contextlib.contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Bar]:
    """Without a total the bar pulses."""
    bar, outer = Bar(title, total), _bars.get()
    token = _bars.set((*outer, bar))
    if outer:
        outer[-1].inner = bar
    try:
        yield bar
    finally:
        _bars.reset(token)
        if outer:
            outer[-1].inner = None
        bar.close()
