"""Runs the Python blocks of a Markdown page."""

import functools
import re
from types import SimpleNamespace

# A block that cannot run is fenced as `py`.
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)


@functools.cache
def run_page(page):
    """Runs the blocks in order in one namespace, which it returns. Tracebacks give the page's own lines."""
    text, names = page.read_text(encoding="utf-8"), {"__name__": page.stem}
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], str(page), "exec"), names)
    return SimpleNamespace(**names)
