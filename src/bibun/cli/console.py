"""What the commands share: results go to stdout, and progress and errors to stderr."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _console(stderr: bool = False) -> Console:
    # File names and labels are users' text, in which brackets and colons mean nothing.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(result: Any) -> None:
    typer.echo(json.dumps(result, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column holds names, and the others numbers."""
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    _console().print(table)


def progress_bars() -> Progress:
    """They are drawn only on a terminal, and only by `update(..., refresh=True)`: a thread would disturb timings."""
    console = _console(stderr=True)
    return Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)


def fail(message: str) -> NoReturn:
    typer.echo(f"bibun: {message}", err=True)
    raise typer.Exit(1)
