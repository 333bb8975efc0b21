"""What `bibun peaks` and `bibun fit` share: they read files, fit each spectrum, and write what was found."""

import csv
import inspect
import io
import math
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from bibun.cli.console import JsonOption, fail, print_json, progress_bars
from bibun.cli.new_files import ForceOption, choose_path, write

Files = Annotated[list[Path], typer.Argument(help="Text tables, JCAMP-DX or npy files.", show_default=False)]
X = Annotated[str | None, typer.Option("--x", help="The column of x, by name or position from 0.")]
Y = Annotated[list[str] | None, typer.Option("--y", help="A column of y. Repeat it for several.")]
Sigma = Annotated[list[str] | None, typer.Option("--sigma", help="The column of each y's standard deviation.")]
Decimal = Annotated[str | None, typer.Option("--decimal", help='The decimal mark, "." or ",", if it is ambiguous.')]
SpectraIn = Annotated[str | None, typer.Option("--spectra-in", help='"columns" or "rows", if it is ambiguous.')]
Table = Annotated[int | None, typer.Option("--table", help="Which table, if the file has several.")]
Csv = Annotated[Path | None, typer.Option("--csv", help="Write the table to this CSV file, or to stdout for -.")]
Plot = Annotated[Path | None, typer.Option("--plot", help="Save a figure (.png, .svg, .pdf), numbered if several.")]

_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_FLAGS = {"decimal=": "--decimal ", "spectra_in=": "--spectra-in ", "table=": "--table ", "sigma=": "--sigma "}
_FLAGS |= {"x=": "--x ", "y=": "--y "}


class Fitted(NamedTuple):
    file: Path
    columns: str = ""
    x_label: str = ""
    label: str = ""
    result: Any = None
    error: str | None = None


Method = Callable[[Any, Any, Any], Any]
"""Gives the result for one spectrum's x, y and sigma."""


def command(choose: Callable[..., Method]) -> Callable[..., None]:
    """Make a command that has the options of `choose`, and then those for reading files and writing results."""
    own = inspect.signature(choose).parameters

    def run(
        files: Files,
        x: X = None,
        y: Y = None,
        sigma: Sigma = None,
        decimal: Decimal = None,
        spectra_in: SpectraIn = None,
        table: Table = None,
        as_json: JsonOption = False,
        csv: Csv = None,
        plot: Plot = None,
        force: ForceOption = False,
        **options: Any,
    ) -> None:
        reading = {"x": x, "y": y, "sigma": sigma, "decimal": decimal, "spectra_in": spectra_in, "table": table}
        Job(files, reading, choose(**options)).run(as_json, csv, plot, force)

    files, *common, _ = inspect.signature(run).parameters.values()
    run.__signature__ = inspect.Signature([files, *own.values(), *common])  # type: ignore[attr-defined]
    run.__name__, run.__doc__ = choose.__name__, choose.__doc__
    run.__annotations__ |= choose.__annotations__ | {"return": None}
    return run


@dataclass
class Job:
    files: list[Path]
    reading: dict[str, Any]
    """The options of `read_spectra`."""
    method: Method

    def run(self, as_json: bool, table: Path | None, picture: Path | None, force: bool) -> None:
        from bibun.fitting import saving

        piped = str(table) == "-"
        if piped and as_json:
            fail("--json and --csv - would both print to stdout; give --csv a file name.")
        if picture is not None and picture.suffix.lower() not in _PICTURES:
            fail(f"--plot needs a name that ends in {', '.join(_PICTURES)}, but got {picture}.")
        table = None if table is None or piped else self._output(table, force)
        picture = picture and self._output(picture, force)
        if table is not None and picture is not None and table.resolve() == picture.resolve():
            fail(f"--csv and --plot both name {table}; give each its own file.")
        fits = list(self._fits())
        good = [each for each in fits if each.error is None]
        if as_json:
            print_json(
                [
                    {"file": str(each.file), "spectrum": each.label, "columns": each.columns}
                    | (saving.summary(each.result) if each.error is None else {"converged": False, "error": each.error})
                    for each in fits
                ]
            )
        elif piped:
            typer.echo(self._csv(good), nl=False)
        elif good:
            typer.echo("\n\n".join(f"{_printable(f'{each.file}: {each.label}')}\n{each.result}" for each in good))
        if table is not None and good:
            write(table, self._csv(good).encode("utf-8-sig", "replace"), force)  # Spreadsheets need the mark for UTF-8.
        if picture is not None:
            self._draw(fits, picture, force)
        if len(good) < len(fits):
            raise typer.Exit(1)

    def _output(self, named: Path, force: bool) -> Path:
        path = named.expanduser()
        if path.exists() and any(file.exists() and path.samefile(file) for file in self.files):
            fail(f"{path} is an input file, and is never replaced; choose another name.")
        return choose_path(path, path, force)

    def _fits(self) -> Iterator[Fitted]:
        with progress_bars() as progress:
            bar = progress.add_task("Fitting", total=len(self.files))
            for number, file in enumerate(self.files):
                for share, fitted in self._fits_in(file):
                    if fitted.error is not None:
                        _say(f"bibun: {fitted.error}")
                    progress.update(bar, completed=number + share, refresh=True)
                    yield fitted

    def _fits_in(self, file: Path) -> Iterator[tuple[float, Fitted]]:
        import numpy as np

        from bibun.fitting import FitError, read_spectra

        try:
            spectra = read_spectra(file, **self.reading)
            if not spectra.same_quantity and not self.reading["y"]:
                columns = spectra.list_columns()
                raise ValueError(f"{file}: the columns hold different quantities; choose with --x and --y: {columns}.")
        except (OSError, ValueError) as error:
            message = f"{file}: {error.strerror}." if isinstance(error, OSError) else str(error)
            for keyword, flag in _FLAGS.items():
                message = message.replace(f" {keyword}", f" {flag}").replace(f"{flag}.", f"{flag.strip()}.")
            yield 1, Fitted(file, error=message)
            return
        _say(f"{file}: {spectra.describe()}")
        ys = np.atleast_2d(spectra.y)
        sigmas = [None] * len(ys) if spectra.sigma is None else np.atleast_2d(spectra.sigma)
        for at, (label, y, sigma) in enumerate(zip(spectra.labels, ys, sigmas, strict=True)):
            fitted = Fitted(file, spectra.describe(), spectra.x_label, label)
            try:
                fitted = fitted._replace(result=self.method(spectra.x, y, sigma))
            except (FitError, ValueError) as error:
                fitted = fitted._replace(error=f"{file}: {label}: {error}")
            yield (at + 1) / len(ys), fitted

    def _csv(self, fits: list[Fitted]) -> str:
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        rows = [(each, row) for each in fits for row in each.result.to_rows()]
        writer.writerow(["file", "spectrum", *(rows[0][1] if rows else ())])
        for each, row in rows:
            numbers = ["" if math.isnan(value) else value for value in row.values()]
            writer.writerow([_as_text(str(each.file)), _as_text(each.label), *numbers])
        return text.getvalue()

    def _draw(self, fits: list[Fitted], picture: Path, force: bool) -> None:
        paths = [picture.with_stem(f"{picture.stem}-{at + 1}") for at in range(len(fits))] if fits[1:] else [picture]
        chosen = [(each, self._output(path, force)) for each, path in zip(fits, paths, strict=True) if not each.error]
        for each, path in chosen:
            labels = {"title": each.file.name, "xlabel": each.x_label, "ylabel": each.label}
            figure = each.result.plot(**{key: _printable(label) for key, label in labels.items()})
            figure.savefig(content := io.BytesIO(), format=path.suffix[1:].lower(), dpi=130)
            write(path, content.getvalue(), force)
            _say(f"Saved {path}")


def _say(message: str) -> None:
    print(_printable(message), file=sys.stderr)  # Looked up now, since a progress bar redirects it.


def _printable(text: str) -> str:
    """A label from a file must not be able to steer the terminal."""
    return "".join(each if each.isprintable() else " " for each in text)


def _as_text(label: str) -> str:
    """A spreadsheet would run a cell that begins like a formula, and in many countries a semicolon begins a cell."""
    return re.sub(r"(?:^|(?<=;))(?=[\s\"]*[=+@-])", "'", _printable(label))


def numbers(flag: str, text: str | None, separator: str = ",") -> Any:
    """The numbers in an option, with None where one is left empty."""
    try:
        return None if text is None else [float(each) if each.strip() else None for each in text.split(separator)]
    except ValueError:
        fail(f"{flag} takes numbers separated by {separator!r}, but got {text!r}.")


def interval(flag: str, text: str | None) -> Any:
    ends = numbers(flag, text, ":")
    if ends is not None and len(ends) != 2:
        fail(f"{flag} takes LOW:HIGH, of which one may be left empty, but got {text!r}.")
    return ends
