"""Runs the Python blocks of a Markdown page."""

import functools
import re
from types import SimpleNamespace

from paths import ROOT

DOCS = ROOT / "docs"
# A block that cannot run is fenced as `py`.
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def _run_blocks(page, names):
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))  # Tracebacks then give the page's own lines.
        exec(compile(lines_before + block[1], str(page), "exec"), names)


@functools.cache
def run_page(page):
    """Runs the blocks in order in one namespace, which it returns. The manual's pages start from its index's."""
    names = {"__name__": page.stem}
    if page.parent == DOCS:
        _run_blocks(DOCS / "index.md", names)
    _run_blocks(page, names)
    return SimpleNamespace(**names)
