"""Running the Python of the manual's pages."""

import re


def run_examples(page):
    """The blocks of a page run in order, and share their names."""
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, names)
    return names
