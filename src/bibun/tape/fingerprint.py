"""Tells whether two tapes are the same."""

from typing import Any

import numpy as np

from bibun.tape.tape import Tape


def fingerprint(value: Any) -> Any:
    """Something that is equal for tapes that compute the same thing in the same way."""
    if type(value) is Tape:
        nodes = [
            (*node[:2], node.type, [*node.params], [*map(fingerprint, node.params.values())]) for node in value.nodes
        ]
        return nodes, value.inputs, value.outputs
    if isinstance(value, tuple):
        return [*map(fingerprint, value)]
    return (value.shape, value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else value
