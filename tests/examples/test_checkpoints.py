"""The training example's checkpoints: exact resumption, and nothing lost or overwritten."""

import errno
import fcntl
import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

import resume
import train
from conftest import ROOT
from support.training import train_on

FLAGS = ["--dropout", 0.2, "--checkpoint-every", 2]


def go(pool, folder, steps, *flags, **keywords):
    return train_on(pool, folder, *FLAGS, "--checkpoint-dir", folder / "saved", "--steps", steps, *flags, **keywords)


def contents(folder):
    return {path: path.read_bytes() for path in (folder / "saved").glob("step-*/*")}


@pytest.fixture(scope="module")
def whole(ranks, tmp_path_factory):
    return go(ranks(1), tmp_path_factory.mktemp("whole"), 9)


@pytest.fixture(scope="module")
def four_steps(ranks, tmp_path_factory):
    go(ranks(2), folder := tmp_path_factory.mktemp("four"), 4)
    return folder


@pytest.fixture
def folder(four_steps, tmp_path):
    return shutil.copytree(four_steps, tmp_path / "run")


@pytest.mark.slow
def test_other_ranks_and_strategies_continue_the_curve(ranks, folder, whole):
    with (folder / "log").open("a") as log:
        log.write('{"step": 5, "loss": 0}\n{"step": 6, "lo')  # as a kill leaves it
    (folder / "saved" / "step-00000006.partial").mkdir()
    go(ranks(3), folder, 7, "--strategy", "a2a")
    assert go(ranks(1), folder, 9) == go(ranks(1), folder, 9) == pytest.approx(whole, abs=1e-5)
    assert sorted(os.listdir(folder / "saved")) == ["lock", "step-00000008", "step-00000009"]


@pytest.mark.slow
def test_tensor_and_data_parallel_ranks_continue_the_curve(ranks, tmp_path):
    want = train_on(ranks(1), tmp_path / "whole", "--steps", 6)
    for size, steps, split in ((4, 2, "--tp-size 2"), (2, 4, "--cp-size 1"), (2, 6, "--tp-size 2")):
        got = train_on(ranks(size), tmp_path, "--checkpoint-dir", tmp_path, "--steps", steps, *split.split())
    assert got == pytest.approx(want, abs=1e-5)


def sigterm_on_the_last_rank():
    def summed_loss(*arguments, real=train.summed_loss):
        if dist.get_rank() == dist.get_world_size() - 1:
            signal.raise_signal(signal.SIGTERM)
        return real(*arguments)

    return mock.patch.object(train, "summed_loss", summed_loss)


@pytest.mark.slow
def test_sigterm_to_one_rank_saves_on_all(ranks, folder, whole):
    assert "SIGTERM after saving step 5" in go(ranks(2), folder, 9, context=sigterm_on_the_last_rank)
    assert go(ranks(2), folder, 9) == pytest.approx(whole, abs=1e-5)


def failing(function, rank):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return mock.patch(function, side_effect=full) if dist.get_rank() == rank else mock.MagicMock()


@pytest.mark.parametrize("where", [("os.fsync", 1), ("pathlib.Path.write_text", 0), ("pathlib.Path.rename", 0)])
def test_a_full_disk_costs_no_checkpoint(ranks, folder, where):
    before = contents(folder)
    assert "No space left" in go(ranks(2), folder, 6, context=partial(failing, *where))
    assert contents(folder) == before


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def edit(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "name, harm, message",
    [
        ("__1_0.distcp", flip, "__1_0.distcp is damaged"),
        (".metadata", Path.unlink, "No such file"),
        ("manifest.json", Path.unlink, "No such file"),
        ("manifest.json", lambda path: path.write_text("[1"), "manifest.json is damaged"),
        ("manifest.json", edit(rows=3), "manifest.json is damaged"),
        ("manifest.json", edit(format=2), "format 2, which needs a newer"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_kept(ranks, folder, name, harm, message):
    harm(folder / "saved" / "step-00000004" / name)
    before, log = contents(folder), (folder / "log").read_text()
    error = go(ranks(2), folder, 9)
    assert message in error and "move it away to use step-00000002" in error
    assert (contents(folder), (folder / "log").read_text()) == (before, log)


@pytest.mark.parametrize("flag, value", [("--layers", 3), ("--seq-len", 99), ("--data", ROOT / "README.md")])
def test_a_checkpoint_of_another_run_is_refused_and_kept(ranks, folder, flag, value):
    before = contents(folder)
    assert f"was trained with {flag} " in go(ranks(2), folder, 9, flag, value)
    assert contents(folder) == before


def test_two_jobs_cannot_share_a_folder(ranks, folder):
    with (folder / "saved" / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another job is using" in go(ranks(2), folder, 9)


def test_format_1_still_loads(ranks, tmp_path):
    """The stored run has the first two of these steps. Never write it anew."""
    data = ROOT / "tests" / "data" / "format-1"
    flags = "--data", data / "corpus.txt", "--dim", 4, "--heads", 1, "--kv-heads", 1, "--ffn-dim", 4, "--layers", 1
    got = go(ranks(1), shutil.copytree(data, tmp_path / "run"), 5, *flags)
    assert got == pytest.approx(json.loads((data / "losses.json").read_text()), abs=1e-5)


@pytest.mark.parametrize("run", ["format-1/tables", "53f05df/tables"])
def test_a_run_goes_on_with_the_documents_that_its_release_read(ranks, tmp_path, run):
    """Its folder has a README, a CSV and a TSV with quotes. The stored run has the first two steps."""
    data = ROOT / "tests" / "data" / run
    flags = "--data", data / "data", "--dim", 4, "--heads", 1, "--kv-heads", 1, "--ffn-dim", 4, "--layers", 1
    folder = shutil.copytree(data, tmp_path / "run")
    go(ranks(1), folder, 4, *flags)
    got = go(ranks(1), folder, 5, *flags)
    assert got == pytest.approx(json.loads((data / "losses.json").read_text()), abs=1e-5)


def test_a_new_run_replaces_any_log(tmp_path):
    for text in ('{"step": 1}\n', "not JSON\n", "[1]\n"):
        (tmp_path / "log").write_text(text)
        resume.cut_log(tmp_path / "log", 0)
        assert not (tmp_path / "log").read_text()
