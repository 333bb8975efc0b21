"""A variable's graph in the book's style: orange variables and blue functions."""

import os
from pathlib import Path
from typing import Any

from bibun.data.replacing import replacing
from bibun.dezero.graph import label_of
from bibun.tape.tape import argument, constant
from bibun.viz.dot import run_graphviz
from bibun.viz.notation import printable
from bibun.viz.program import Step, program_of


def get_dot_graph(output: Any, verbose: bool = True) -> str:
    """The graph in the DOT language. With `verbose`, each variable shows its shape and dtype."""
    import graphviz

    graph = graphviz.Digraph("g")
    steps = program_of(output).steps
    for index, step in enumerate(steps):
        if step.type is not None:
            graph.node(str(2 * index), graphviz.escape(_caption(step, verbose)), color="orange", style="filled")
        if step.primitive in (argument, constant):
            continue
        # A function with several results is a step with no type, from which later steps pick.
        if steps[step.operands[0]].type is None:
            graph.edge(str(2 * step.operands[0] + 1), str(2 * index))
            continue
        box = str(2 * index + 1)
        graph.node(box, graphviz.escape(label_of(step.primitive)), color="lightblue", style="filled", shape="box")
        graph.edges((str(2 * operand), box) for operand in step.operands)
        if step.type is not None:
            graph.edge(box, str(2 * index))
    return graph.source


def plot_dot_graph(output: Any, verbose: bool = True, to_file: str | os.PathLike[str] = "graph.png") -> Any:
    """Draw the graph, in the format that the suffix names. A notebook shows what this returns."""
    path, source = Path(to_file).expanduser(), get_dot_graph(output, verbose)
    form = path.suffix[1:].lower()
    if not form:
        raise ValueError(f"{os.fspath(to_file)!r} names no picture format; end it with .png, .svg, .pdf or .dot.")
    content = source.encode() if form in ("dot", "gv") else run_graphviz(source, form)
    with replacing(path) as draft:
        draft.write_bytes(content)
    return Picture(path, content)


class Picture:
    def __init__(self, path: Path, content: bytes) -> None:
        self.path, self.content = path, content

    def _repr_png_(self) -> bytes | None:
        return self.content if self.path.suffix.lower() == ".png" else None

    def _repr_svg_(self) -> str | None:
        return self.content.decode() if self.path.suffix.lower() == ".svg" else None

    def __repr__(self) -> str:
        return f"<Picture in {self.path}>"


def _caption(step: Step, verbose: bool) -> str:
    parts = [] if step.name is None else [printable(step.name).replace("&", "&amp;")]  # Graphviz reads entities.
    if verbose and step.type is not None:
        parts.append(f"{step.type.shape} {step.type.dtype}")
    return ": ".join(parts)
