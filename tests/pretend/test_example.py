"""`examples/train.py` with no flag for it takes flash-attn 4, whose own Python layer judges every call."""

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


@pytest.mark.parametrize("model", ["H100", "B200"])
def test_it_trains_on_flash_attn_4_and_compiles_only_in_its_first_step(tmp_path, on_a_cpu, model):
    paths = os.pathsep.join([str(ROOT / "tests"), os.environ["PYTHONPATH"]])
    command = ["support.pretend_gpu", model, ROOT / "examples" / "train.py", *FLAGS, "--log", tmp_path / "log"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": paths}
    printed = run("-m", "cpattn.cli.launch", 2, "-m", "--", *command, env=environment)
    records = [json.loads(line.partition(": ")[2]) for line in printed.splitlines() if line.startswith("pretend")]
    for rank in range(2):
        steps = [record for record in records if record["rank"] == rank]
        assert [bool(step["compiled"]) for step in steps] == [True, False, False]
        for step in steps:
            kernels = {name for name in step["launches"] if not name.startswith(("NCCL", "triton.rows"))}
            assert kernels == {"_flash_attn_fwd", "_flash_attn_bwd"}
    assert losses(tmp_path / "log") == pytest.approx(on_a_cpu, rel=0.01)  # bf16 beside fp32
