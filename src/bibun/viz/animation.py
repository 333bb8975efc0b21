"""Lights a diagram's boxes in turn: values flowing forward, then gradients flowing back."""

import io
import math
from xml.etree import ElementTree

from bibun.viz.diagram import Diagram
from bibun.viz.dot import Moment, render

_SVG = "http://www.w3.org/2000/svg"
_FRAME_SECONDS, _PAUSE_SECONDS = 0.6, 2.4
# Beyond this many frames each way, several boxes light at once.
_MOST_FRAMES = 20
_MOST_PIXELS = 50_000_000


def _moments(diagram: Diagram) -> list[Moment]:
    count = len(diagram.boxes)
    stride = math.ceil(count / _MOST_FRAMES)
    returning = [place for place, box in enumerate(diagram.boxes) if box.gradient]
    forward = [Moment(place, count) for place in [*range(0, count, stride), count]]
    return forward + [Moment(count, place) for place in reversed(returning[::stride])]


def to_gif(diagram: Diagram) -> bytes:
    from PIL import Image

    outline = ElementTree.fromstring(render(diagram, "svg"))
    width, height = (int(outline.attrib[side].removesuffix("pt")) * 4 // 3 for side in ("width", "height"))
    if width * height > _MOST_PIXELS:
        raise ValueError(
            f"a GIF can have {_MOST_PIXELS:,} pixels a frame, but this would have {width:,} × {height:,}. Lower "
            "max_nodes, or write an .svg file with animate=True."
        )
    pictures = [render(diagram, "png", each) for each in _moments(diagram)]
    durations = [1000 * _FRAME_SECONDS] * (len(pictures) - 1) + [1000 * _PAUSE_SECONDS]
    file = io.BytesIO()
    frames = (Image.open(io.BytesIO(each)).convert("RGB") for each in pictures)
    next(frames).save(file, "GIF", save_all=True, append_images=frames, duration=durations, loop=0)
    return file.getvalue()


def to_animated_svg(diagram: Diagram) -> bytes:
    """The unlit picture, and over it two lit copies of each box and arrow, which appear when their turn comes."""
    moments, count = _moments(diagram), len(diagram.boxes)
    picture, *layers = [
        ElementTree.fromstring(render(diagram, "svg", moment))
        for moment in (moments[0], Moment(count, count), moments[-1])
    ]
    seconds = (len(moments) - 1) * _FRAME_SECONDS + _PAUSE_SECONDS
    for layer, is_backward in zip(layers, (False, True), strict=True):
        for group in layer[0].findall(f"{{{_SVG}}}g"):
            name = group.attrib.pop("id")
            source, target = (int(name[1:]),) * 2 if name[0] == "n" else diagram.arrows[int(name[1:])][:2]
            if is_backward and not (diagram.boxes[source].gradient and diagram.boxes[target].gradient):
                continue
            lit = [source >= moment.backward if is_backward else target < moment.forward for moment in moments]
            start = f"0;{lit.index(True) * _FRAME_SECONDS / seconds:.4f}"
            timing = {"dur": f"{seconds:.1f}s", "keyTimes": start, "calcMode": "discrete", "repeatCount": "indefinite"}
            ElementTree.SubElement(group, f"{{{_SVG}}}animate", timing, attributeName="opacity", values="0;1")
            picture[0].append(group)
    ElementTree.register_namespace("", _SVG)
    return ElementTree.tostring(picture, "utf-8")
