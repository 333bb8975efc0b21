"""A progress bar on the terminal or in a notebook, for work that turns out to last."""

import contextlib
import html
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
        self._shown: _OnTerminal | _InNotebook | None = None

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
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + _INTERVAL
        if self._shown is None:
            self._shown = _opened(self.title)
        if self._shown is not None:
            self._shown.show(self.share())

    def close(self) -> None:
        if self._shown is not None:
            self._shown.close()


class _OnTerminal:
    def __init__(self, title: str) -> None:
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._progress = Progress(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._task = self._progress.add_task(title, total=None)
        self._progress.start()

    def show(self, share: float | None) -> None:
        self._progress.update(self._task, total=None if share is None else 1, completed=share, refresh=True)

    def close(self) -> None:
        self._progress.stop()


class _InNotebook:
    """Plain HTML, since rich needs ipywidgets there."""

    def __init__(self, title: str, ipython: Any) -> None:
        self._title, self._output = title, ipython.display.display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, share: float | None) -> None:
        value = "" if share is None else f' value="{share:.3f}"'
        self._output.update({"text/html": f"{html.escape(self._title)} <progress{value}></progress>"}, raw=True)

    def close(self) -> None:
        self._output.update({"text/plain": ""}, raw=True)


def _opened(title: str) -> _OnTerminal | _InNotebook | None:
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return _InNotebook(title, ipython)
    return _OnTerminal(title) if sys.stderr and sys.stderr.isatty() else None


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
