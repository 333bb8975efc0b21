"""Figures that use no global state of matplotlib's, and need no screen."""

import io
import os
from typing import Any

import matplotlib.figure

from bibun.data.replacing import replacing


class Figure(matplotlib.figure.Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows it even where pyplot was never imported."""
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def save(figure: matplotlib.figure.Figure, path: Any) -> None:
    if not isinstance(path, str | os.PathLike):  # An open file.
        figure.savefig(path, dpi=130)
        return
    suffix = "" if os.path.splitext(path)[1] else f".{figure.canvas.get_default_filetype()}"  # As matplotlib adds.
    with replacing(os.fspath(path) + suffix) as draft:
        figure.savefig(draft, dpi=130)
