"""What `bibun peaks` and `bibun fit` share: they read files, fit each spectrum, and write what was found."""

import csv
import inspect
import io
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from bibun.cli.console import JsonOption, fail, print_json
from bibun.cli.new_files import ForceOption, choose_path, write

Files = Annotated[
    list[Path], typer.Argument(help="Text tables, or xlsx, JCAMP-DX, EMSA or npy files.", show_default=False)
]
X = Annotated[str | None, typer.Option("--x", help="The column of x, by name or position from 0.")]
Y = Annotated[list[str] | None, typer.Option("--y", help="A column of y. Repeat it for several.")]
Sigma = Annotated[list[str] | None, typer.Option("--sigma", help="The column of each y's standard deviation.")]
Decimal = Annotated[str | None, typer.Option("--decimal", help='The decimal mark, "." or ",", if it is ambiguous.')]
SpectraIn = Annotated[str | None, typer.Option("--spectra-in", help='"columns" or "rows", if it is ambiguous.')]
Table = Annotated[int | None, typer.Option("--table", help="Which table, if the file has several.")]
Csv = Annotated[Path | None, typer.Option("--csv", help="Write the table to this CSV file, or to stdout for -.")]
Plot = Annotated[Path | None, typer.Option("--plot", help="Save a figure (.png, .svg, .pdf), numbered if several.")]
LogX = Annotated[bool | None, typer.Option("--log-x/--linear-x", help="By default log, if x is spread over decades.")]
LogY = Annotated[bool, typer.Option("--log-y", help="Draw y on a log scale.")]
Reverse = Annotated[
    bool | None, typer.Option("--reverse-x/--no-reverse-x", help="By default for binding energy and IR wavenumber.")
]
Range = Annotated[str | None, typer.Option("--range", help="Fit only this range of x, as LOW:HIGH.")]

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
    position: Any = None
    intervals: Mapping[str, Any] = {}


class Method(NamedTuple):
    fit: Callable[[Any, Any, Any, Any], Any]
    """Gives the result for one spectrum's x, y and sigma, and the range of x or None."""
    is_slow: bool = False
    """Whether many spectra are worth sharing among processes."""
    mapped: tuple[str, float] | None = None
    """A measure and an x, if the figure is to show that peak over all of a file's spectra."""
    fit_all: Callable[[list[tuple[Any, ...]]], Any] | None = None
    """If given, it takes the place of `fit`. It gives one global result for a list of what that takes."""
    profiled: Sequence[str] = ()
    """The parameters whose profile intervals are wanted."""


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
        x_range: Range = None,
        as_json: JsonOption = False,
        csv: Csv = None,
        plot: Plot = None,
        log_x: LogX = None,
        log_y: LogY = False,
        reverse_x: Reverse = None,
        force: ForceOption = False,
        **options: Any,
    ) -> None:
        reading = {"x": x, "y": y, "sigma": sigma, "decimal": decimal, "spectra_in": spectra_in, "table": table}
        xscale = None if log_x is None else "log" if log_x else "linear"
        drawing = {"xscale": xscale, "yscale": "log" if log_y else "linear", "reverse_x": reverse_x}
        Job(files, reading, interval("--range", x_range), choose(**options), drawing).run(as_json, csv, plot, force)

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
    x_range: Any
    method: Method
    drawing: dict[str, Any]
    """The options of `plot`."""

    def run(self, as_json: bool, table: Path | None, picture: Path | None, force: bool) -> None:
        from bibun.fitting import saving

        piped = str(table) == "-"
        if piped and as_json:
            fail("--json and --csv - would both print to stdout; give --csv a file name.")
        if picture is not None and picture.suffix.lower() not in _PICTURES:
            fail(f"--plot needs a name that ends in {', '.join(_PICTURES)}, but got {picture}.")
        if picture is None and self.method.mapped:
            fail("--map chooses what --plot draws; give --plot a file name too.")
        table = None if table is None or piped else self._output(table, force)
        picture = picture and self._output(picture, force)
        if table is not None and picture is not None and table.resolve() == picture.resolve():
            fail(f"--csv and --plot both name {table}; give each its own file.")
        whole, fits = self._fit_all() if self.method.fit_all else (None, list(self._fits()))
        good = [each for each in fits if each.error is None]
        if as_json:
            print_json(
                [
                    {"file": str(each.file), "spectrum": each.label, "columns": each.columns}
                    | (saving.summary(each.result) if each.error is None else {"converged": False, "error": each.error})
                    | ({"intervals": saving.plain(each.intervals)} if each.intervals else {})
                    for each in fits
                ]
            )
        elif piped:
            typer.echo(self._csv(good), nl=False)
        elif whole is not None:
            sets = (_printable(f"Set {at} is {each.file}: {each.label}") for at, each in enumerate(fits))
            typer.echo("\n".join([*sets, _described(whole, good[0].intervals)]))
        elif good:
            titles = (_printable(f"{each.file}: {each.label}") for each in good)
            texts = (_described(each.result, each.intervals) for each in good)
            typer.echo("\n\n".join(map("{}\n{}".format, titles, texts)))
        if table is not None and good:
            write(table, self._csv(good).encode("utf-8-sig", "replace"), force)  # Spreadsheets need the mark for UTF-8.
        if picture is not None:
            (self._draw_maps if self.method.mapped else self._draw)(fits, picture, force)
        if len(good) < len(fits):
            raise typer.Exit(1)

    def _output(self, named: Path, force: bool) -> Path:
        path = named.expanduser()
        if path.exists() and any(file.exists() and path.samefile(file) for file in self.files):
            fail(f"{path} is an input file, and is never replaced; choose another name.")
        return choose_path(path, path, force)

    def _fits(self) -> Iterator[Fitted]:
        from bibun.display.progress import progress

        with progress("Fitting", len(self.files) if self.files[1:] else None) as bar:
            for file in self.files:
                for fitted in self._fits_in(file):
                    if fitted.error is not None:
                        _say(f"bibun: {fitted.error}")
                    yield fitted
                bar.advance()

    def _fits_in(self, file: Path) -> Iterator[Fitted]:
        from bibun.fitting.peaks.maps import each_on_cores

        found, spectra = self._read(file)
        if not spectra:
            yield from found
            return
        rows = [(self.method.fit, self.method.profiled, *each) for each in spectra]
        outcomes = each_on_cores(_attempt, rows, may_share=self.method.is_slow)
        for each, (result, intervals, problem) in zip(found, outcomes, strict=True):
            yield each._replace(
                result=result, intervals=intervals, error=problem and f"{file}: {each.label}: {problem}"
            )

    def _fit_all(self) -> tuple[Any, list[Fitted]]:
        """Without one of the files it would be another fit, so a bad file stops it."""
        read = [self._read(file) for file in self.files]
        found, spectra = ([each for pair in read for each in pair[side]] for side in (0, 1))
        if errors := [each.error for each in found if each.error]:
            fail(errors[0])
        whole, intervals, problem = _attempt(self.method.fit_all, self.method.profiled, spectra)
        if problem:
            fail(problem)
        return whole, [
            each._replace(result=result, intervals=intervals, error=None if result.converged else result.message)
            for each, result in zip(found, whole, strict=True)
        ]

    def _read(self, file: Path) -> tuple[list[Fitted], list[Any]]:
        """What names each spectrum, and what the method takes for it. For a bad file, its error and no spectra."""
        import numpy as np

        from bibun.fitting import read_spectra

        try:
            spectra = read_spectra(file, **self.reading)
            if not spectra.same_quantity and not self.reading["y"]:
                columns = spectra.list_columns()
                raise ValueError(f"{file}: the columns hold different quantities; choose with --x and --y: {columns}.")
        except (OSError, ValueError) as error:
            message = f"{file}: {error.strerror}." if isinstance(error, OSError) else str(error)
            for keyword, flag in _FLAGS.items():
                message = message.replace(f" {keyword}", f" {flag}").replace(f"{flag}.", f"{flag.strip()}.")
            return [Fitted(file, error=message)], []
        _say(f"{file}: {spectra.describe()}")
        ys = np.atleast_2d(spectra.y)
        sigmas = [None] * len(ys) if spectra.sigma is None else np.atleast_2d(spectra.sigma)
        positions = [None] * len(ys) if spectra.positions is None else spectra.positions
        found = [
            Fitted(file, spectra.describe(), spectra.x_label, label, position=position)
            for label, position in zip(spectra.labels, positions, strict=True)
        ]
        return found, [(spectra.x, y, sigma, self.x_range) for y, sigma in zip(ys, sigmas, strict=True)]

    def _csv(self, fits: list[Fitted]) -> str:
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        rows = [(each, row | _ends(each.intervals)) for each in fits for row in each.result.to_rows()]
        writer.writerow(["file", "spectrum", *(rows[0][1] if rows else ())])
        for each, row in rows:
            numbers = ["" if isinstance(value, float) and math.isnan(value) else value for value in row.values()]
            writer.writerow([_as_text(str(each.file)), _as_text(each.label), *numbers])
        return text.getvalue()

    def _draw(self, fits: list[Fitted], picture: Path, force: bool) -> None:
        for each, path in [pair for pair in zip(fits, self._paths(picture, fits, force), strict=True) if pair[1]]:
            labels = {"title": each.file.name, "xlabel": each.x_label, "ylabel": each.label}
            figure = each.result.plot(**{key: _printable(label) for key, label in labels.items()}, **self.drawing)
            _save(figure, path, force)

    def _draw_maps(self, fits: list[Fitted], picture: Path, force: bool) -> None:
        from bibun.fitting import PeakMap

        maps = [[each for each in fits if each.file == file] for file in self.files]
        firsts = [next((each for each in spectra if not each.error), spectra[0]) for spectra in maps]
        for spectra, path in [pair for pair in zip(maps, self._paths(picture, firsts, force), strict=True) if pair[1]]:
            assert self.method.mapped is not None
            first = spectra[0].position
            positions = None if first is None or len(first) > 2 else [each.position for each in spectra]
            _save(PeakMap(each.result for each in spectra).plot(*self.method.mapped, positions=positions), path, force)

    def _paths(self, picture: Path, fits: list[Fitted], force: bool) -> list[Any]:
        """One for each fit, numbered if there are several, and None for a failure."""
        paths = [picture.with_stem(f"{picture.stem}-{at + 1}") for at in range(len(fits))] if fits[1:] else [picture]
        return [None if each.error else self._output(path, force) for each, path in zip(fits, paths, strict=True)]


def _attempt(fit: Any, profiled: Sequence[str], *data: Any) -> tuple[Any, dict[str, Any], str | None]:
    from bibun.fitting import FitError

    try:
        result = fit(*data)
        return result, {name: result.interval(name) for name in profiled}, None
    except (FitError, ValueError) as error:
        return None, {}, str(error)


def _described(result: Any, intervals: Mapping[str, Any]) -> str:
    from bibun.fitting import reports

    return reports.as_text(reports.with_intervals(result.report(), intervals))


def _ends(intervals: Mapping[str, Any]) -> dict[str, float]:
    return {f"{name} {side}": end for name, pair in intervals.items() for side, end in pair._asdict().items()}


def _save(figure: Any, path: Path, force: bool) -> None:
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


def pairs(flag: str, texts: list[str] | None, names: list[str] | None = None) -> list[tuple[str, str]]:
    """The names and values in options such as a=1,b=2."""
    parts = [item.partition("=") for text in texts or () for item in text.split(",")]
    for name, sign, value in parts:
        if not (sign and value.strip()) or (names is not None and name.strip() not in names):
            known = f" for {', '.join(names)}" if names else ""
            fail(f"{flag} takes NAME=VALUE{known}, but got {name + sign + value!r}.")
    return [(name.strip(), value) for name, _, value in parts]


def interval(flag: str, text: str | None) -> Any:
    ends = numbers(flag, text, ":")
    if ends is not None and len(ends) != 2:
        fail(f"{flag} takes LOW:HIGH, of which one may be left empty, but got {text!r}.")
    return ends
