"""Makes the images of docs/pictures.md, beside this file, by running that page's own examples."""

import contextlib
import re
from pathlib import Path

folder = Path(__file__).resolve().parent
page = folder.with_suffix(".md").read_text(encoding="utf-8")
with contextlib.chdir(folder):
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
