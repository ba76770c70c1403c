"""The Python in the docs runs, and their links lead somewhere."""

import re

import pytest

from conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_examples(page):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, names)
    return names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page):
    run_examples(page)
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", linked.read_text())
            ]


def usage_gradient():
    return run_examples(ROOT / "docs" / "usage.md")["table"].grad


def test_the_usage_example_gives_one_processs_gradient(ranks):
    assert (ranks(2).run(usage_gradient)[0] - usage_gradient()).abs().max() < 1e-6
