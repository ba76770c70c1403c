"""The launchers, run for real."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from conftest import ROOT
from support.commands import run
from support.training import FLAGS, losses, train_on

ENVIRONMENT = os.environ | {"PYTHON": sys.executable, "NPROC_PER_NODE": "2"}
AWKWARD = ["--log", "a b", "it's", '"$HOME" `id` *', "", "-m", "other.py", "--nproc"]
REPORT = """
import json, os, pathlib, sys
import torch.distributed as dist

dist.init_process_group("gloo")
sockets = {os.path.realpath(fd).rpartition("[")[2][:-1] for pid in ("self", os.getppid())
           for fd in pathlib.Path(f"/proc/{pid}/fd").iterdir()}
rows = [line.split() for table in ("tcp", "tcp6") if os.path.exists(f"/proc/net/{table}")
        for line in open(f"/proc/net/{table}")]
print(json.dumps([sys.argv[1:], [row[1].split(":")[0] for row in rows if row[3] == "0A" and row[9] in sockets]]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
@pytest.mark.long
def test_a_local_launch_keeps_its_arguments_and_listens_on_loopback_only(tmp_path):
    (script := tmp_path / "my script.py").write_text(REPORT)
    command = ROOT / "launch" / "local.sh", "--nproc-per-node", 1, script, *AWKWARD
    arguments, listeners = json.loads(run(*command, python=False, env=ENVIRONMENT).splitlines()[-1])
    assert arguments == AWKWARD and len(listeners) >= 2 and set(listeners) == {"0100007F"}


@pytest.mark.parametrize("start", [["a b.py"], ["--max-restarts", "2", "a.py"], ["-m", "cpattn"], ["--", "a.py"]])
def test_the_multi_node_launcher_passes_its_arguments_on(tmp_path, start):
    (python := tmp_path / "python").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    settings = {"PYTHON": str(python), "NNODES": "2", "NODE_RANK": "1", "MASTER_ADDR": "localhost"}
    got = run(ROOT / "launch" / "multinode.sh", *start, *AWKWARD, python=False, env=ENVIRONMENT | settings).splitlines()
    assert "--node-rank=1" in got and got[7:] == [*(x for x in start[:-1] if x != "--"), "--", start[-1], *AWKWARD]


@pytest.mark.parametrize("settings, message", [({}, "NNODES: set it"), ({"NNODES": "2"}, "below NNODES=2")])
def test_the_multi_node_launcher_names_a_wrong_setting(settings, message):
    settings = settings | {"PATH": os.environ["PATH"], "NODE_RANK": "2", "MASTER_ADDR": "localhost"}
    result = subprocess.run([ROOT / "launch" / "multinode.sh", "a.py"], env=settings, capture_output=True, text=True)
    assert result.returncode and message in result.stderr


@pytest.fixture(scope="module")
def alone(ranks, tmp_path_factory):
    return train_on(ranks(1), tmp_path_factory.mktemp("alone"))


@pytest.mark.slow
@pytest.mark.long
def test_two_nodes_of_two_ranks(tmp_path, alone):
    trial = subprocess.run([ROOT / "scripts" / "two-nodes", "true"], capture_output=True, text=True, timeout=60)
    if trial.returncode:
        pytest.skip(f"network namespaces are not allowed here: {trial.stderr.strip()}")
    command = ROOT / "scripts" / "two-nodes", ROOT / "launch" / "multinode.sh", ROOT / "examples" / "train.py", *FLAGS
    flags = "--strategy", "a2a+p2p", "--device", "cpu", "--log", tmp_path / "a log"
    assert "4 context" in run(*command, *flags, python=False, env=ENVIRONMENT)
    assert losses(tmp_path / "a log") == pytest.approx(alone, abs=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
@pytest.mark.long
def test_a_job_whose_rank_is_killed_restarts_and_ends_with_the_same_losses(tmp_path, alone):
    command = [ROOT / "launch" / "local.sh", "--max-restarts", "1", ROOT / "examples" / "train.py", *FLAGS]
    command += ["--device", "cpu", "--log", tmp_path / "log", "--checkpoint-dir", tmp_path, "--checkpoint-every", "1"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as job:
        next(line for line in job.stdout if line.startswith("step  3"))
        time.sleep(0.01)  # into the save
        os.kill(int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()[-1]), 9)
        assert "resumed from" in job.communicate(timeout=200)[0] and job.returncode == 0
    assert losses(tmp_path / "log") == pytest.approx(alone, abs=1e-4)
