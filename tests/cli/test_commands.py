"""The `cpattn` command, run as a user runs it."""

import io
import json
import os
from contextlib import redirect_stdout
from unittest import mock

import pytest
import torch

from cpattn import Mask
from cpattn.cli import main
from cpattn.cli.bench import options, overhead
from cpattn.planning.blocks import local_block
from cpattn_kernels.backends.cpu import Cpu
from cpattn_kernels.dispatch import preference
from cpattn_kernels.indexing import row_ops
from cpattn_kernels.indexing.rows import Rows
from cpattn_kernels.scores import Scores
from support.commands import run

NAMES = [name for name in options.NAMES if name != "triton"]
SMALL = ["--seq-len", "256", "--heads", "4", "--kv-heads", "2", "--dim", "16", "--repeats", "1", "--device", "cpu"]


@pytest.mark.slow
@pytest.mark.long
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


@pytest.mark.slow
def test_bench_replays_one_rank_of_many():
    table = run("-m", "cpattn", "bench", *SMALL, "--replay", 8, "--window", 40)
    assert "one replayed rank of 8" in table and "a2a+p2p" in table


def bench_here(*flags):
    with redirect_stdout(io.StringIO()) as printed, mock.patch.dict(os.environ):
        main(["bench", "--heads", "2", "--dim", "8", "--repeats", "1", "--device", "cpu", "--json", *flags])
    return json.loads(printed.getvalue())["results"][0]["rows"]


def test_bench_times_jagged_input_and_decoding():
    assert [row["speedup"] > 0 for row in bench_here("--jagged", "--median", "8")] == [True, True]
    rows = bench_here("--decode", "10", "300", "--ranks", "1", "--page-size", "16")
    assert [(row["context"], row["seconds"] > 0) for row in rows] == [(10, True), (300, True)]


def test_bench_counts_every_rank_without_a_gpu(capsys):
    main(["bench", "--overhead", "--replay", "4", "--json"])
    results = json.loads(capsys.readouterr().out)["results"]
    assert [each["mask"] for each in results] == ["causal", "packed", "window"]
    for row in (row for each in results for row in each["rows"]):
        assert 0 < row["mean_share"] <= row["worst_share"] and 0 < row["mean_launches"] <= row["worst_launches"]
        assert 0 < row["mean_host_seconds"] <= row["worst_host_seconds"] and 0 < row["mean_posts"] <= row["worst_posts"]
    # The plain ring has three rounds. Keys go out twice and gradients back once, as k and v, sent and received.
    assert {row["worst_posts"] for row in results[0]["rows"]} == {3 * 3 * 2 * 2}


def test_bench_counts_the_strategy_that_auto_chooses(capsys):
    main(["bench", "--overhead", "--strategy", "auto", "--mask", "packed", "--backend", "torch_flash", "--json"])
    (row,) = json.loads(capsys.readouterr().out)["results"][0]["rows"]
    assert (row["name"], row["worst_posts"]) == ("auto (p2p), torch_flash", 3)


def test_the_count_charges_our_own_kernels_and_pytorchs_but_not_attention():
    x = torch.empty(1, 100, 2, 64, dtype=torch.bfloat16, device="meta")
    rows, block = Rows([0, 50], [10, 90]), local_block(Mask(), 100, 100)

    def step():
        row_ops.take(rows, [x, x])  # half the rows of two tensors, read and written
        x.float()
        preference.BACKENDS["hopper"].whole_forward(x, x, x, block, Scores(1.0))

    assert overhead.count(step) == overhead.Count(launches=3, bytes=2 * x.nbytes + 3 * x.nbytes)


def test_bench_times_the_host(capsys):
    main(["bench", "--host-time", "--repeats", "1", "--device", "cpu", "--json"])
    rows = json.loads(capsys.readouterr().out)["results"][0]["rows"]
    assert len(rows) == 3 and rows[0]["over_sdpa"] == 1 and all(row["seconds"] > 0 for row in rows)


@pytest.mark.long
@pytest.mark.slow
def test_doctor_checks_every_backend_and_strategy():
    flags = "--device", "cpu", "--dim", "24/16", "--group", 3
    lines = run("-m", "cpattn.cli.launch", 2, "-m", "--", "cpattn", "doctor", *flags).splitlines()
    found = {line[:18].strip(): line[19:] for line in lines[1:]}
    kinds = ("dense", "packed", "window", "irregular")
    jobs = [f"{work} {direction}" for work in kinds for direction in ("forward", "backward")]
    assert list(found) == [*preference.BACKENDS, "p2p", "all_gather", "a2a", "a2a+p2p", "tuning", *jobs]
    assert "Run `cpattn tune" in found["tuning"] and found["packed forward"].startswith(
        "cpu: the first in the built-in"
    )
    assert "GPU" in found["cudnn"] and torch.__version__ in found["cpu"] and found["a2a"] == "ok on 2 ranks"


def test_doctor_fails_with_a_wrong_backend(capsys):
    with mock.patch.object(Cpu, "backward"), pytest.raises(SystemExit, match="1"):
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
        ("bench --jagged --window 5", "--window does not go with --jagged"),
        ("bench --page-size 16", "needs --decode"),
        ("bench --overhead --repeats 3", "--repeats does not go with --overhead; drop it"),
        ("bench --overhead --ranks 4", "pass --replay"),
        ("bench --overhead --mask window --backend cudnn", "cannot run the window mask"),
        ("bench --host-time --seq-len 64", "--seq-len does not go with --host-time"),
        ("bench --ranks 4 --a2a-size 3 --device cpu", "must divide"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(arguments.split())


@pytest.mark.parametrize("mode", ["--overhead", "--host-time"])
def test_under_torchrun_only_the_first_rank_times_the_host(mode, capsys, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    main(["bench", mode])
    assert capsys.readouterr().out == ""


def test_a_json_file_that_cannot_be_written_is_refused_before_the_run(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--overhead", "--json", str(tmp_path / "missing" / "results.json")])
    printed = capsys.readouterr()
    assert "a folder that exists" in printed.err and printed.out == ""
