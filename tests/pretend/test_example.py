"""Whole scripts on the pretend GPU, where the vendors' own Python layers judge every call."""

import json
import os

import pytest

from conftest import ROOT
from support import flash_models, vendors
from support.commands import run
from support.training import losses

FLAGS = ["--model", "small", "--layers", 2, "--seq-len", 384, "--steps", 3]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.long,
    pytest.mark.skipif(
        not vendors.are_installed() or not flash_models.available("flash_attn_4"),
        reason="needs the gpu extra, and scripts/fetch-flash-attn",
    ),
]


@pytest.fixture(scope="module")
def on_a_cpu(tmp_path_factory):
    log = tmp_path_factory.mktemp("cpu") / "log"
    run(ROOT / "examples" / "train.py", *FLAGS, "--device", "cpu", "--log", log)
    return losses(log)


def steps_by_rank(model, *script):
    paths = os.pathsep.join([str(ROOT / "tests"), os.environ["PYTHONPATH"]])
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": paths}
    printed = run("-m", "cpattn.cli.launch", 2, "-m", "--", "support.pretend_gpu", model, *script, env=environment)
    records = [json.loads(line.partition(": ")[2]) for line in printed.splitlines() if line.startswith("pretend")]
    return [[record for record in records if record["rank"] == rank] for rank in range(2)]


TREES = """
import torch, cpattn
torch.distributed.init_process_group("nccl")
cp, x = cpattn.ContextParallel(strategy="p2p"), torch.ones(1, 32, 2, 64, device="cuda").bfloat16().requires_grad_()
for lengths in ([20, 14, 30], [40, 1, 23]):
    mask = cpattn.Mask.tree(lengths, [-1, 0, 0])
    cpattn.attention(x, x, x, mask, cp.sharding(64, mask=mask)).sum().backward()
    torch.optim.SGD([x]).step()
"""


@pytest.mark.parametrize("model", ["H100", "B200"])
def test_trees_run_on_cudnn_flex_and_compile_only_in_the_first_step(tmp_path, model):
    (tmp_path / "trees.py").write_text(TREES)
    for steps in steps_by_rank(model, tmp_path / "trees.py"):
        assert [bool(step["compiled"]) for step in steps] == [True, False]
        assert all(step["launches"]["FlexAttentionBwd"] for step in steps)


@pytest.mark.parametrize("model", ["H100", "B200"])
def test_the_example_trains_on_flash_attn_4_and_compiles_only_in_its_first_step(tmp_path, on_a_cpu, model):
    for steps in steps_by_rank(model, ROOT / "examples" / "train.py", *FLAGS, "--log", tmp_path / "log"):
        assert [bool(step["compiled"]) for step in steps] == [True, False, False]
        for step in steps:
            kernels = {name for name in step["launches"] if not name.startswith(("NCCL", "triton.rows"))}
            assert kernels == {"_flash_attn_fwd", "_flash_attn_bwd"}
    assert losses(tmp_path / "log") == pytest.approx(on_a_cpu, rel=0.01)  # bf16 beside fp32
