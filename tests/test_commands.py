"""The `cpattn` command, the training example, and the built wheel, each run as a user runs it."""

import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from unittest import mock

import pytest
import torch

import corpus
import train
from conftest import ROOT
from cpattn.cli import main, options
from cpattn_kernels import dispatch

NAMES = [name for name in options.NAMES if name != "triton"]
SMALL = ["--seq-len", "256", "--heads", "4", "--kv-heads", "2", "--dim", "16", "--repeats", "1", "--device", "cpu"]


def run(*arguments, **keywords):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **keywords)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_bench_starts_its_own_ranks():
    results = json.loads(
        run("-m", "cpattn", "bench", *SMALL, "--mask", "causal", "packed", "--median", 30, "--json", "--option", *NAMES)
    )
    causal, packed = ({row["name"]: row for row in each["rows"]} for each in results["results"])
    assert all(packed[f"p2p with {option}"]["over_plain"] > 0 for option in NAMES)
    assert [name for name in causal if " " not in name] == ["limit", "pytorch_ring", "p2p", "all_gather", "a2a", "auto"]
    for rows in (causal, packed):
        assert rows["p2p"]["sent_over_needed"] == rows["p2p"]["saved_over_share"] == rows["limit"]["of_limit"] == 1
        assert all(row["seconds"] > 0 for row in rows.values())


def test_bench_replays_one_rank_of_many():
    table = run("-m", "cpattn", "bench", *SMALL, "--replay", 8, "--window", 40)
    assert "one replayed rank of 8" in table and "a2a+p2p" in table


def test_doctor_checks_every_backend_and_strategy():
    lines = run("-m", "cpattn.cli.launch", 2, "-m", "--", "cpattn", "doctor", "--device", "cpu").splitlines()
    found = dict(line.split(maxsplit=1) for line in lines[1:])
    assert list(found) == [*dispatch.BACKENDS, "p2p", "all_gather", "a2a", "a2a+p2p"]
    assert "GPU" in found["cudnn"] and torch.__version__ in found["cpu"] and found["a2a"] == "ok on 2 ranks"


def test_doctor_fails_with_a_wrong_backend(capsys):
    with mock.patch.object(dispatch.Cpu, "backward"), pytest.raises(SystemExit, match="1"):
        main(["doctor", "--device", "cpu"])
    assert "FAILED: its dq is off" in capsys.readouterr().out


def test_plan_models_a_thousand_ranks(capsys):
    main(["plan", "--ranks", "1024", "--seq-len", str(2**20), "--window", "512", "--json"])
    rows = {row["name"]: row for row in json.loads(capsys.readouterr().out)["rows"]}
    assert rows["p2p"]["sent_bytes"] < rows["all_gather"]["sent_bytes"] / 100
    assert rows["p2p"]["balance"] < 1.01 and rows["a2a"]["balance"] == pytest.approx(32, rel=0.01)
    assert sum(row["auto"] for row in rows.values()) == 1


def test_plan_draws_a_picture(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    main(["plan", "--median", "2048", "--plot", str(tmp_path / "plan.png")])
    assert "Modelled, not measured" in capsys.readouterr().out
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("plan --ranks 2000", "2 to 1024"),
        ("plan --heads 7", "multiple of --kv-heads"),
        ("plan --mask causal --window 9", "no effect"),
        ("bench --replay 8 --ranks 2 --device cpu", "one process"),
        ("bench --ranks 4 --a2a-size 3 --device cpu", "must divide"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(arguments.split())


FLAGS = ["--steps", "12", "--seq-len", "301", "--window", "150", "--dim", "64"]


def losses(log):
    records = [json.loads(line) for line in log.splitlines()]
    assert [record["step"] for record in records] == list(range(1, 13))
    return [record["loss"] for record in records]


def train_on_this_rank(*flags, device="cpu"):
    args, log = train.parse_arguments([*FLAGS, *flags]), io.StringIO()
    train.train(args, corpus.Corpus(corpus.read_documents(None), args.seed), torch.device(device), log)
    return losses(log.getvalue())


@pytest.fixture(scope="module")
def alone(ranks):
    (curve,) = ranks(1).run(train_on_this_rank)
    assert curve[-1] < curve[0] - 1
    return curve


@pytest.mark.parametrize(
    "size, strategy, layout",
    [(3, "p2p", "balanced"), (2, "all_gather", "contiguous"), (3, "a2a", "zigzag"), (4, "a2a+p2p", "auto")],
)
def test_training_losses_equal_one_processs(ranks, alone, size, strategy, layout):
    curves = ranks(size).run(train_on_this_rank, "--strategy", strategy, "--layout", layout)
    assert curves[0] == pytest.approx(alone, abs=1e-4)


def test_training_in_fp8_stays_close(ranks, alone):
    curve = ranks(2).run(train_on_this_rank, "--fp8")[0]
    assert curve == pytest.approx(alone, rel=0.02) and curve != pytest.approx(alone, abs=1e-4)


@pytest.mark.gpu
def test_training_on_a_gpu(tmp_path):
    assert "cuda in bfloat16" in run(ROOT / "examples" / "train.py", *FLAGS, "--log", tmp_path / "log")
    curve = losses((tmp_path / "log").read_text())
    assert curve[-1] < curve[0] - 1


def test_the_wheel_runs_the_example_outside_the_checkout(tmp_path, alone):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    run("-c", "from setuptools.build_meta import build_wheel; build_wheel('..')", cwd=source)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        packed = {name for name in archive.namelist() if name.endswith(".py")}
    roots = (ROOT, "cpattn"), (ROOT / "kernels", "cpattn_kernels")
    assert packed == {path.relative_to(root).as_posix() for root, name in roots for path in (root / name).rglob("*.py")}
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    where = "from importlib.util import find_spec; print(find_spec('cpattn').origin)"
    assert str(tmp_path / "site") in run("-c", where, **outside)
    command = "-m", "cpattn.cli.launch", 2, "--", source / "examples" / "train.py", *FLAGS, "--device", "cpu"
    assert "tokens/s" in run(*command, "--log", "logs/losses.jsonl", **outside)
    assert losses((tmp_path / "logs" / "losses.jsonl").read_text()) == pytest.approx(alone, abs=1e-4)


def test_the_kernels_never_import_cpattn():
    assert run("-c", "import sys, cpattn_kernels.dispatch; print('cpattn' in sys.modules)").strip() == "False"
