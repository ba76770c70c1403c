"""`scripts/gpu-report` and its benchmark, as far as they run without a GPU."""

import runpy

import pytest
import torch

import gpu_targets
from conftest import ROOT
from cpattn.reference import dense_mask
from support.commands import run


def test_parts_that_fail_or_hang_stop_no_other(tmp_path):
    script = runpy.run_path(str(ROOT / "scripts" / "gpu-report"))
    assert sum(part.seconds for part in script["IN_TURN"]) + max(part.seconds for part in script["TOGETHER"]) < 8 * 60
    part = script["Part"]
    hangs = part("Hangs", ["-c", "import time; print('stuck here'); time.sleep(600)"], 1)
    fails, works = part("Fails", ["-c", "1 / 0"], 60), part("Works", ["-c", "print('fine')"], 60)
    assert not script["report"]([hangs, fails], [works], tmp_path / "page.md")
    page = (tmp_path / "page.md").read_text()
    for words in ("Hangs | STOPPED", "Fails | FAILED", "ZeroDivisionError", "Works | passed", "fine"):
        assert words in page


@pytest.mark.slow
@pytest.mark.long
def test_the_benchmark_of_the_targets_goes_on_without_its_peers():
    printed = run(str(ROOT / "benchmarks" / "gpu_targets.py"), "--device", "cpu", "--seq-len", 128, "--repeats", 1)
    assert printed.count("one rank of 8") == 5 and "flash-attn 4 does not run here" in printed


@pytest.mark.parametrize("name", ["tree", "staircase"])
def test_flex_attention_gets_the_same_mask(name):
    load, index = gpu_targets.workload(name, 256), torch.arange(256)
    shown = gpu_targets.mask_function(load, index.device)(0, 0, index[:, None], index)
    assert torch.equal(shown, dense_mask(load.mask, 256, 256)[0, 0])
