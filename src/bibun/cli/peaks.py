"""`bibun peaks`."""

from typing import Annotated

import typer

from bibun.cli import spectrum_files as shared
from bibun.cli.console import fail


@shared.command
def peaks(
    shape: Annotated[str, typer.Option(help="gaussian, lorentzian, voigt, pseudo_voigt or emg.")] = "pseudo_voigt",
    baseline: Annotated[str, typer.Option(help="none, constant, linear, a degree, shirley or smooth.")] = "linear",
    count: Annotated[int | None, typer.Option(min=0, help="The number of peaks, if you know it.")] = None,
    centers: Annotated[str | None, typer.Option(help="Starting centres, such as 84.0,87.7.")] = None,
    x_range: Annotated[str | None, typer.Option("--range", help="Fit only this range of x, as LOW:HIGH.")] = None,
    shared_width: Annotated[bool, typer.Option("--shared-width", help="Give all the peaks one width.")] = False,
    spacings: Annotated[str | None, typer.Option(help="Fixed distances between neighbours, such as 3.67.")] = None,
    dips: Annotated[bool | None, typer.Option("--dips/--no-dips", help="Whether the peaks point down.")] = None,
) -> shared.Method:
    """Find and separate the peaks in each spectrum, with their standard errors."""
    from bibun.fitting import fit_peaks
    from bibun.fitting.peaks.baselines import baseline_for
    from bibun.fitting.peaks.shapes import shape_for

    try:
        shape_for(shape)
        baseline_for(baseline)
    except ValueError as error:
        fail(str(error).replace(", or give a function", ""))
    options = {
        "count": count,
        "centers": shared.numbers("--centers", centers),
        "x_range": shared.interval("--range", x_range),
        "shared_width": shared_width,
        "spacings": shared.numbers("--spacings", spacings),
        "dips": dips,
    }
    return lambda x, y, sigma: fit_peaks(x, y, shape, baseline, sigma=sigma, **options)
