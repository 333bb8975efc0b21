"""The `bibun` command. Each subcommand is a function in a module of its own, which is registered here."""

import io
import sys

import typer

from bibun.cli.demo import demo
from bibun.cli.fit import fit
from bibun.cli.info import info
from bibun.cli.peaks import peaks

app = typer.Typer(
    help="Differentiate NumPy code, and compile a training step or curve fit into one native call.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo)
app.command()(peaks)
app.command()(fit)
app.command()(info)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows, a pipe's code page may lack the letters of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="bibun")
