"""The Python in the docs runs, and their links lead somewhere."""

import re
import warnings
from importlib.util import find_spec

import pytest

from conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_examples(page):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, names)
    return names


STACKS = {"megatron.md": "megatron", "huggingface.md": "transformers"}


def run_quietly(page):
    warnings.simplefilter("ignore")
    run_examples(page)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
@pytest.mark.slow
def test_examples_run(ranks, page):
    if not find_spec(STACKS.get(page.name, "cpattn")):
        pytest.skip(f"needs {STACKS[page.name]}")
    if page.name not in STACKS:
        run_examples(page)
    ranks(4).run(run_quietly, page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]


def usage_gradient():
    return run_examples(ROOT / "docs" / "usage.md")["table"].grad


def test_the_usage_example_gives_one_processs_gradient(ranks):
    assert (ranks(2).run(usage_gradient)[0] - usage_gradient()).abs().max() < 1e-6
