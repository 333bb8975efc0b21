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
    }

    def fit_range(x: Any, y: Any, sigma: Any, x_range: Any) -> Any:
        inside = slice(None) if x_range is None else within(x, x_range)
        return fitting.fit(function, x[inside], y[inside], sigma=None if sigma is None else sigma[inside], **options)

    return shared.Method(fit_range)
