"""The Python in the manual runs, its links lead somewhere, and the messages that it quotes exist."""

import contextlib
import io
import re
import warnings
from importlib.util import find_spec

import pytest
import torch

from conftest import ROOT
from support.accelerated import launched
from support.hf_models import assert_mean_is, collate, loss_and_gradients
from support.manual import run_examples

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [page for page in PAGES if page.name != "gpu-report.md"]
NEEDS = {
    "megatron.md": "megatron",
    "huggingface.md": "trl",
    "reinforcement-learning.md": "trl",
    "porting.md": "cpattn",
    "tutorial.md": "cpattn",
}  # and a process group
TESTED_ELSEWHERE = ("diffusers.md",)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def run_quietly(page):
    warnings.simplefilter("ignore")
    if page.name != "huggingface.md":
        run_examples(page)
        return
    with launched():
        names = run_examples(page)
    plain, tiled, batch = names["tiny_model"](), names["tiny_model"](), collate("packed")
    for layer in tiled.model.layers:
        names["tile"](layer.mlp, 4)
    tiled.activation_checkpointing_enable()
    names["huggingface"].parallelize(tiled, names["cp"])
    assert_mean_is(loss_and_gradients(tiled, batch), loss_and_gradients(plain, batch | {"use_cache": False}))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text() and page.name not in TESTED_ELSEWHERE],
    ids=lambda page: page.name,
)
@pytest.mark.slow
@pytest.mark.long
def test_examples_run(ranks, page):
    if not find_spec(NEEDS.get(page.name, "cpattn")):
        pytest.skip(f"needs {NEEDS[page.name]}")
    if page.name not in NEEDS:
        run_examples(page)
    ranks(4).run(run_quietly, page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]+))?\)", prose_of(page)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", prose_of(linked))
            assert anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_quoted_messages_are_in_the_source():
    quoted = re.findall(
        r"(?m)^\| `(.*?)` \|", (ROOT / "docs" / "troubleshooting.md").read_text().split("## Messages")[1]
    )
    source = "".join(path.read_text() for folder in ("cpattn", "kernels") for path in (ROOT / folder).rglob("*.py"))
    assert quoted and [message for message in quoted if message not in source] == []


def test_the_drawn_mask_is_what_the_example_prints():
    page = ROOT / "docs" / "masks-and-layouts.md"
    with contextlib.redirect_stdout(io.StringIO()) as printed, torch.random.fork_rng():
        run_examples(page)
    assert f"```text\n{printed.getvalue()}```" in page.read_text()
