"""`bibun peaks`."""

from typing import Annotated, Any

import typer

from bibun.cli import spectrum_files as shared
from bibun.cli.console import fail


@shared.command
def peaks(
    shape: Annotated[
        str,
        typer.Option(
            help="auto, gaussian, lorentzian, voigt, pseudo_voigt, pearson7, emg, fronting_emg, skewed or flat_topped;"
            " or one for each peak."
        ),
    ] = "auto",
    baseline: Annotated[str, typer.Option(help="auto, none, constant, linear, a degree, shirley or smooth.")] = "auto",
    count: Annotated[int | None, typer.Option(min=0, help="The number of peaks, if you know it.")] = None,
    centers: Annotated[str | None, typer.Option(help="Where the peaks roughly are, such as 84.0,87.7.")] = None,
    shared_width: Annotated[bool, typer.Option("--shared-width", help="Give all the peaks one width.")] = False,
    spacings: Annotated[str | None, typer.Option(help="Fixed distances between neighbours, such as 3.67.")] = None,
    ratios: Annotated[str | None, typer.Option(help="Each area over the one at lower x, such as 0.5.")] = None,
    fix: Annotated[list[str] | None, typer.Option(help="Values to hold, such as center1=84,fwhm=0.7.")] = None,
    bounds: Annotated[list[str] | None, typer.Option(help="Bounds, such as fwhm=0.5:2,center2=87:88.")] = None,
    threshold: Annotated[float, typer.Option(help="List only peaks with this percentage of the area.")] = 0,
    dips: Annotated[bool | None, typer.Option("--dips/--no-dips", help="Whether the peaks point down.")] = None,
    keep_spikes: Annotated[bool, typer.Option("--keep-spikes", help="Fit spikes as data.")] = False,
    mapped: Annotated[
        str | None, typer.Option("--map", help="Make --plot show one peak over a file's spectra, such as area=520.")
    ] = None,
) -> shared.Method:
    """Find and separate the peaks in each spectrum, with their standard errors."""
    from bibun.fitting import fit_peaks
    from bibun.fitting.peaks.baselines import baseline_for
    from bibun.fitting.peaks.maps import MAPPED
    from bibun.fitting.peaks.shapes import shape_for

    shapes = [each.strip() for each in shape.split(",")]
    try:
        for each in shapes if shape.lower() != "auto" else ():
            shape_for(each)
        baseline_for(baseline)
    except ValueError as error:
        fail(str(error).replace(", or give a function", ""))
    options = {
        "shape": shapes if shapes[1:] else shape,
        "baseline": baseline,
        "count": count,
        "centers": shared.numbers("--centers", centers),
        "shared_width": shared_width,
        "spacings": shared.numbers("--spacings", spacings),
        "ratios": shared.numbers("--ratios", ratios),
        "fixed": {name: shared.numbers("--fix", text)[0] for name, text in shared.pairs("--fix", fix)},
        "bounds": {name: shared.interval("--bounds", text) for name, text in shared.pairs("--bounds", bounds)},
        "threshold": threshold,
        "dips": dips,
        "spikes": not keep_spikes,
    }
    asked = shared.pairs("--map", [mapped] if mapped else None, list(MAPPED))
    measure = next(((name, shared.numbers("--map", text)[0]) for name, text in asked), None)

    def separate(x: Any, y: Any, sigma: Any, x_range: Any) -> Any:
        return fit_peaks(x, y, sigma=sigma, x_range=x_range, **options)

    return shared.Method(separate, is_slow=True, mapped=measure)
