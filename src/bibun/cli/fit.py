"""`bibun fit`."""

import inspect
from typing import Annotated, Any

import typer

from bibun.cli import spectrum_files as shared
from bibun.cli.console import fail


@shared.command
def fit(
    model: Annotated[str, typer.Option(help='A formula in x, such as "a*exp(-x/tau)".', show_default=False)],
    start: Annotated[list[str] | None, typer.Option(help="Starting values, such as a=1,tau=20.")] = None,
    fix: Annotated[list[str] | None, typer.Option(help="Values to hold, such as c=0.")] = None,
    bounds: Annotated[list[str] | None, typer.Option(help="Bounds, such as a=0:10,tau=0:")] = None,
    loss: Annotated[str, typer.Option(help="linear, or for outliers huber, soft_l1, cauchy or arctan.")] = "linear",
    absolute_sigma: Annotated[bool, typer.Option("--absolute-sigma", help="Do not rescale the errors.")] = False,
    noise: Annotated[str, typer.Option(help="normal, or poisson for counts.")] = "normal",
    common: Annotated[
        list[str] | None, typer.Option("--shared", help="Fit all the spectra at once, with these in common: tau,c.")
    ] = None,
    intervals: Annotated[bool, typer.Option("--intervals", help="Also give 95% profile intervals.")] = False,
) -> shared.Method:
    """Fit a formula to each spectrum. Every name in it but x and pi is a parameter."""
    from bibun import fitting
    from bibun.fitting.formulas import parse
    from bibun.fitting.inputs import within

    try:
        function = parse(model)
    except ValueError as error:
        fail(str(error))
    names = list(inspect.signature(function).parameters)[1:]
    options: dict[str, Any] = {
        "start": {name: shared.numbers("--start", text)[0] for name, text in shared.pairs("--start", start, names)},
        "fixed": {name: shared.numbers("--fix", text)[0] for name, text in shared.pairs("--fix", fix, names)},
        "bounds": {name: shared.interval("--bounds", text) for name, text in shared.pairs("--bounds", bounds, names)},
        "loss": loss,
        "absolute_sigma": absolute_sigma,
        "noise": noise,
    }
    joined = [name.strip() for text in common or () for name in text.split(",")]
    if unknown := [name for name in joined if name not in names]:
        fail(f"--shared takes names among {', '.join(names)}, but got {unknown[0]!r}.")
    if noise not in ("normal", "poisson"):
        fail(f"--noise takes normal or poisson, but got {noise!r}.")

    def in_range(x: Any, y: Any, sigma: Any, x_range: Any) -> tuple[Any, Any, Any]:
        inside = slice(None) if x_range is None else within(x, x_range)
        return x[inside], y[inside], None if sigma is None else sigma[inside]

    def fit_one(*spectrum: Any) -> Any:
        x, y, sigma = in_range(*spectrum)
        return fitting.fit(function, x, y, sigma=sigma, **options)

    def fit_all(spectra: list[tuple[Any, ...]]) -> Any:
        x, y, sigma = zip(*(in_range(*each) for each in spectra), strict=True)
        if len({each is None for each in sigma}) > 1:
            raise ValueError("only some of the files have a column of errors, so they cannot be weighed together.")
        return fitting.fit(function, x, y, sigma=None if sigma[0] is None else sigma, shared=joined, **options)

    profiled = [name for name in joined or names if name not in options["fixed"]] if intervals else []
    return shared.Method(fit_one, fit_all=fit_all if joined else None, profiled=profiled)
