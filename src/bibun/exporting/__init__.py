"""`bb.export`: writes a function as an ONNX file.

`signature.py` flattens the arguments, `variants.py` traces the function with free first axes, and `model.py` makes the
file. `graph.py` builds ONNX's nodes from what `preparing.py` leaves of a tape, by the rules in the other files.
"""

import importlib.util
import os
from collections.abc import Callable
from typing import Any

from bibun.exporting.signature import Signature
from bibun.exporting.variants import trace_variants

__all__ = ["export"]


def export(function: Callable[..., Any], examples: tuple[Any, ...], path: str | os.PathLike[str]) -> None:
    """Write `function`, or a model, as an ONNX file. `examples` is a tuple of its arguments.

    Their arrays are the file's inputs, whose first axis stays free unless the function fixes it. All else that the
    function reads is stored as it is now. What cannot be exported raises `CompileError`, and `path` is left as it was.
    """
    if importlib.util.find_spec("onnx") is None:
        raise ImportError("bb.export needs the package onnx: pip install 'bibun[onnx]'")
    from bibun.exporting.model import write_model  # `from bibun import *` has to work without the extra.

    signature = Signature(function, examples)
    write_model(signature, *trace_variants(signature), path)
