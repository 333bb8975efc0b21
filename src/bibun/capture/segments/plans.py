"""What a trace computes, apart from its guards. Traces that agree in this share their native code."""

import functools
from collections.abc import Sequence
from typing import Any

from bibun.backends.selection import backend
from bibun.capture.heap.layouts import Layout
from bibun.tape.fingerprint import fingerprint
from bibun.tape.tape import Tape


class Plan:
    """A tape with the layouts of its inputs. It is compiled when first run."""

    def __init__(self, tape: Tape, layouts: Sequence[Layout]) -> None:
        self.tape, self.layouts = tape, layouts
        self.key = (fingerprint(tape), [(*layout[:3], layout.on_card) for layout in layouts])
        self.on_card = any(layout.on_card for layout in layouts)

    @property
    def is_compiled(self) -> bool:
        return "executable" in vars(self)

    @functools.cached_property
    def executable(self) -> Any:
        written = [position for position, layout in enumerate(self.layouts) if layout.written]
        on_host = [position for position, layout in enumerate(self.layouts) if not layout.on_card]
        strides = {position: each.strides for position, each in enumerate(self.layouts) if each.strides is not None}
        return backend("cuda" if self.on_card else "cpu")(self.tape, dict(enumerate(written)), strides, on_host)
