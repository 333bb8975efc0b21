"""`draw`, and the picture that it returns."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bibun.data.replacing import replacing
from bibun.viz.animation import to_animated_svg, to_gif
from bibun.viz.diagram import Diagram, diagram_of
from bibun.viz.dot import GraphvizMissing, render, to_dot
from bibun.viz.mermaid import to_mermaid
from bibun.viz.program import program_of

_SUFFIXES = (".svg", ".png", ".pdf", ".gif", ".dot", ".gv", ".mmd", ".mermaid", ".md")


@dataclass(frozen=True, repr=False)
class Drawing:
    """A picture of a graph or a tape. A notebook shows it inline."""

    diagram: Diagram
    animated: bool = False

    @property
    def dot(self) -> str:
        return to_dot(self.diagram)

    @property
    def mermaid(self) -> str:
        return to_mermaid(self.diagram)

    @property
    def svg(self) -> str:
        return (to_animated_svg(self.diagram) if self.animated else render(self.diagram, "svg")).decode()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture, in the format that the suffix names."""
        suffix = _suffix(path)
        if self.animated and suffix not in (".svg", ".gif"):
            raise ValueError(f"a {suffix} file cannot hold an animation; use .svg or .gif.")
        if suffix == ".gif":
            content = to_gif(self.diagram)
        elif suffix in (".png", ".pdf"):
            content = render(self.diagram, suffix[1:])
        elif suffix == ".svg":
            content = self.svg.encode()
        elif suffix == ".md":
            content = self._markdown().encode()
        else:
            content = (self.dot if suffix in (".dot", ".gv") else self.mermaid).encode()
        with replacing(path) as draft:
            draft.write_bytes(content)

    def _markdown(self) -> str:
        return f"```mermaid\n{self.mermaid}```\n"

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        try:
            return {"image/svg+xml": self.svg}
        except GraphvizMissing as error:
            return {"text/markdown": f"{self._markdown()}\nThis is Mermaid, because {error}"}

    def __str__(self) -> str:
        return self.dot

    def __repr__(self) -> str:
        return f"<Drawing of {len(self.diagram.boxes)} nodes: see .dot, .mermaid, .svg and .save(path)>"


def draw(
    variable_or_tape: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    values: bool = False,
    gradients: bool = False,
    animate: bool = False,
    max_nodes: int = 100,
) -> Drawing:
    """Picture a Variable's graph or a Tape, and write it to `path` if there is one.

    The suffix picks the format: .svg, .png, .pdf and .gif need Graphviz; .dot, .mmd and .md do not.
    `gradients` are those of the result's sum; no `.grad` is read or changed. `animate`, which .gif implies, shows
    values flowing forward and gradients flowing back. A Tape is evaluated at its examples.
    A larger graph is cut to the `max_nodes` nearest its result.
    """
    if not max_nodes >= 1:
        raise ValueError(f"max_nodes must be at least 1, but it is {max_nodes}.")
    if (path is not None and _suffix(path) == ".gif") or animate:
        values = gradients = animate = True
    program = program_of(variable_or_tape, values=values, gradients=gradients)
    drawing = Drawing(diagram_of(program, values, gradients, max_nodes), animate)
    if path is not None:
        drawing.save(path)
    return drawing


def _suffix(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in _SUFFIXES:
        raise ValueError(f"{os.fspath(path)!r} names no picture format; end it with one of {', '.join(_SUFFIXES)}.")
    return suffix
