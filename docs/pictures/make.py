"""Makes the manual's images, beside this file, by running the examples of the pages that show them."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

folder = Path(__file__).resolve().parent
for name in ("pictures.md", "tutorial.md"):
    page = (folder.parent / name).read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
        for image in re.findall(r"\]\(pictures/(.*?)\)", page):
            shutil.copy(image, folder)
