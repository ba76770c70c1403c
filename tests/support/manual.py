"""The manual's pages: running their Python, and reading their tables."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def run_examples(page):
    """The blocks of a page run in order, and share their names."""
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, names)
    return names


def table(page, heading):
    """The first table under `heading`: its cells by the first cell of their row, and then by their column."""
    section = (DOCS / page).read_text().split(f"{heading}\n")[1]
    lines = next(block for block in section.strip().split("\n\n") if block.startswith("|")).splitlines()
    head, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {row[0]: {name.strip("`"): cell for name, cell in zip(head[1:], row[1:], strict=True)} for row in rows}
