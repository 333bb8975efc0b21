"""`bibun demo`."""

import io
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.progress import Progress

import bibun as bb
from bibun.cli import demo_problems, new_files
from bibun.cli.console import JsonOption, fail, print_json, print_table, progress_bars
from bibun.cli.demo_problems import Problem

_SUFFIXES = (".png", ".svg", ".pdf")
# The first calls include compilation, so their time is reported apart.
_FIRST_CALLS = 3
_STEPS_BETWEEN_REDRAWS = 250


def demo(
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The figure's file. By default bibun-demo.png, numbered if that exists."),
    ] = None,
    steps: Annotated[int, typer.Option(min=10, help="Steps of gradient descent on each problem.")] = 10_000,
    force: new_files.ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Train a small network and fit two peaks, eagerly and compiled, and save a figure of the fits."""
    path = new_files.choose_path(output, Path("bibun-demo.png"), force)
    if path.suffix.lower() not in _SUFFIXES:
        fail(f"{path} names no figure format; end it with one of {', '.join(_SUFFIXES)}.")
    pairs = [(make(), make()) for make in (demo_problems.sine, demo_problems.peaks)]
    results = {}
    with progress_bars() as progress:
        for first, second in pairs:
            eager = _train(first.step, steps, progress, f"{first.name}, eager")
            compiled = _train(bb.compile(second.step), steps, progress, f"{first.name}, compiled")
            results[first.name] = {
                "eager": eager,
                "compiled": compiled,
                "speed_up": eager["seconds_per_step"] / compiled["seconds_per_step"],
                "noise_variance": first.noise_variance,
            }
    new_files.write(path, _figure(pairs, path.suffix[1:].lower()), force)
    if as_json:
        print_json({"steps": steps, "problems": results, "figure": str(path)})
    else:
        _print(results, steps)
        typer.echo(f"The fits are in {path}")


def _train(step: Callable[[], Any], steps: int, progress: Progress, title: str) -> dict[str, float]:
    bar = progress.add_task(title, total=steps)

    def run(count: int) -> tuple[float, float]:
        start = time.perf_counter()
        for _ in range(count):
            loss = step()
        seconds = time.perf_counter() - start
        progress.update(bar, advance=count, refresh=True)
        return seconds, loss.item()

    first_seconds, loss = run(_FIRST_CALLS)
    times = []
    for done in range(_FIRST_CALLS, steps, _STEPS_BETWEEN_REDRAWS):
        count = min(_STEPS_BETWEEN_REDRAWS, steps - done)
        seconds, loss = run(count)
        times.append(seconds / count)
    return {"loss": loss, "seconds_per_step": statistics.median(times), "first_calls_seconds": first_seconds}


def _print(results: dict[str, Any], steps: int) -> None:
    rows = []
    for name, result in results.items():
        for mode, speed_up in (("eager", ""), ("compiled", f"{result['speed_up']:.1f}x")):
            loss, seconds, first = (result[mode][key] for key in ("loss", "seconds_per_step", "first_calls_seconds"))
            rows.append(
                [f"{name}, {mode}", f"{loss:.6f}", f"{seconds * 1e6:.1f} us", speed_up, f"{first * 1e3:.0f} ms"]
            )
    print_table([f"{steps:,} steps", "loss", "a step", "speed-up", "first three steps"], rows)
    floors = " and ".join(f"{result['noise_variance']:.3g} for {name}" for name, result in results.items())
    typer.echo(f"\nThe noise alone gives a loss of about {floors}.")


def _figure(pairs: list[tuple[Problem, Problem]], form: str) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (eager, compiled) in zip(figure.subplots(1, len(pairs)), pairs, strict=True):
        grid = np.linspace(eager.x.min(axis=0), eager.x.max(axis=0), 300)
        axes.plot(eager.x, eager.y, ".", color="0.6", label="data")
        axes.plot(grid, eager.model(grid).data, linewidth=4, alpha=0.5, label="eager")
        axes.plot(grid, compiled.model(grid).data, "--", color="C3", label="compiled")
        axes.set(title=eager.name, xlabel="x", ylabel="y")
        axes.legend(frameon=False)
    file = io.BytesIO()
    figure.savefig(file, format=form, dpi=120)
    return file.getvalue()
