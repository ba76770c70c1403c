"""`examples/minimal.py`."""

import pytest

from conftest import ROOT
from support.commands import run

EXAMPLE = ROOT / "examples" / "minimal.py"


def test_it_is_short():
    assert len(EXAMPLE.read_text().splitlines()) <= 80


@pytest.mark.slow
def test_it_learns_the_same_on_one_rank_and_on_two():
    printed = [run("-m", "cpattn.cli.launch", ranks, EXAMPLE) for ranks in (1, 2)]
    alone, together = ([float(line.split()[-1]) for line in text.splitlines()] for text in printed)
    assert together == pytest.approx(alone, abs=0.005) and together[-1] < together[0] / 2
