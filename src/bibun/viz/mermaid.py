"""Writes a diagram as a Mermaid flowchart."""

import re

from bibun.viz.diagram import FILLS, Diagram

# Mermaid reads a label as Markdown and HTML. This is all punctuation but what is harmless in the middle of a line.
# It also takes any line that holds "direction TB" or the like for a statement.
_SPECIAL = re.compile(r"[^\w ,.=\[\]…-]|_|^[^\w…]|\.(?= |$)|(?<=direction) ")


def to_mermaid(diagram: Diagram) -> str:
    lines = ["flowchart TD"]
    for place, box in enumerate(diagram.boxes):
        rows = filter(None, [box.title, *box.details, box.value, box.gradient])
        label = "<br>".join(_SPECIAL.sub(lambda match: f"#{ord(match[0])};", row) for row in rows)
        lines.append(f'  n{place}("{label}"):::{box.role}')
    lines += [f"  n{source} -->{f'|{label}|' * bool(label)} n{target}" for source, target, label in diagram.arrows]
    roles = {box.role for box in diagram.boxes}
    lines += [f"  classDef {role} fill:{FILLS[role]},stroke:#666,color:#1b1b1b" for role in FILLS if role in roles]
    return "\n".join([*lines, ""])
