"""`examples/minimal.py`."""

import pytest

from conftest import ROOT
from support.commands import run

EXAMPLE = ROOT / "examples" / "minimal.py"


def test_it_is_short():
    assert len(EXAMPLE.read_text().splitlines()) <= 80


@pytest.mark.long
@pytest.mark.slow
def test_it_learns_on_two_ranks():
    losses = [float(line.split()[-1]) for line in run("-m", "cpattn.cli.launch", 2, EXAMPLE).splitlines()]
    assert losses[0] > 2 and losses[-1] < 0.3
