"""A variable's graph in the book's style: orange variables and blue functions."""

import os
from pathlib import Path
from typing import Any

from bibun.data.replacing import replacing
from bibun.dezero.graph import label_of
from bibun.tape.tape import argument, constant
from bibun.viz.dot import check_size, needs_haste, run_graphviz
from bibun.viz.notation import printable
from bibun.viz.program import Step, program_of


def get_dot_graph(output: Any, verbose: bool = True) -> str:
    """The graph in the DOT language. With `verbose`, each variable shows its shape and dtype."""
    return _source(program_of(output).steps, verbose)


def _source(steps: list[Step], verbose: bool) -> str:
    import graphviz

    graph = graphviz.Digraph("g", graph_attr={"nslimit": "1"} if needs_haste(_uses(steps)) else {})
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


def _uses(steps: list[Step]) -> list[tuple[int, int]]:
    """The arrows that `bibun.draw` would have, so that both draw the same graphs."""
    return [(operand, index) for index, step in enumerate(steps) for operand in step.operands]


def plot_dot_graph(output: Any, verbose: bool = True, to_file: str | os.PathLike[str] = "graph.png") -> Any:
    """Draw the graph, in the format that the suffix names. A notebook shows what this returns."""
    path, steps = Path(to_file).expanduser(), program_of(output).steps
    form = path.suffix[1:].lower()
    if not form:
        raise ValueError(f"{os.fspath(to_file)!r} names no picture format; end it with .png, .svg, .pdf or .dot.")
    if form in ("dot", "gv"):
        content = _source(steps, verbose).encode()
    else:
        check_size(len(steps), _uses(steps), "Write a .dot file, or draw the graph's last part with bibun.draw.")
        content = run_graphviz(_source(steps, verbose), form)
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
