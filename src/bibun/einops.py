"""A back end of einops for bibun's arrays, which einops finds once this is imported.

A transform or `compile` imports it on meeting one of einops' functions. For bare Variables, import it yourself.
"""

from typing import Any

from einops._backends import NumpyBackend

from bibun.ops.primitive import Wrapper


class BibunBackend(NumpyBackend):
    framework_name = "bibun"

    def is_appropriate_type(self, tensor: Any) -> bool:
        return isinstance(tensor, Wrapper)
