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


@pytest.mark.slow
def test_a_destroyed_group_is_freed():
    """One that lives on can abort the process at its exit."""
    lines = [
        "import weakref, cpattn, torch.distributed as dist",
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)",
        "group = weakref.ref(dist.group.WORLD)",
        "cpattn.ContextParallel().sharding(8)",
        "dist.destroy_process_group()",
        "print(group())",
    ]
    assert run("-c", "\n".join(lines)).strip() == "None"
