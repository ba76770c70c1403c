"""The manual's pages, and running their Python."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_examples(page):
    """The blocks of a page run in order, and share their names."""
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, names)
    return names
